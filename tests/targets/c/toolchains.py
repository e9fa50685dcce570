"""The compilers and instruction sets under which the C target is tested."""

import json
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from policyport.runtime.c.library import Struct
from policyport.targets import c

HERE = Path(__file__).parent
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wdouble-promotion", "-Werror")
SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
AVX2 = ("-mavx2", "-mfma")
QEMU_CORTEX_M4 = (
    *("qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-monitor", "none", "-serial", "none"),
    *("-nic", "none", "-semihosting", "-kernel"),
)


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    flags: tuple[str, ...]
    needs_cpu: str = ""  # to run what it builds
    emulator: str = ""
    needs_file: str = ""

    def build(self, output, *arguments):
        """Compile with every warning as an error, or skip the test if this machine cannot."""
        if not shutil.which(self.compiler):
            pytest.skip(f"{self.compiler} is not installed")
        if self.needs_cpu and platform.machine() != "x86_64":
            pytest.skip(f"this is not an x86-64 machine, so it has no {self.needs_cpu}")
        if self.needs_file and not Path(self.needs_file).exists():
            pytest.skip(f"{self.needs_file} is not installed")
        command = [self.compiler, *STRICT, *self.flags, *map(str, arguments), "-o", str(output)]
        if "-c" not in self.flags:
            command.append("-lm")
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0 and not result.stderr, result.stderr[:4000]
        return output

    def require_cpu(self):
        if self.needs_cpu and self.needs_cpu not in _cpu_flags():
            pytest.skip(f"it compiled, but this processor has no {self.needs_cpu} to run it")

    def run(self, executable, data=b""):
        self.require_cpu()
        if self.emulator and not shutil.which(self.emulator):
            pytest.skip(f"it compiled, but {self.emulator} is not installed to run it")
        command = [self.emulator, str(executable)] if self.emulator else [str(executable)]
        # Nothing here allocates in earnest, and the leak check does not work in every container.
        env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        result = subprocess.run(command, input=data, capture_output=True, env=env, check=False)
        assert result.returncode == 0, result.stderr.decode()[:4000]
        return result.stdout


class Board(Toolchain):
    """QEMU's Cortex-M4, whose standard input and output are files."""

    def run(self, executable, data=b""):
        if not shutil.which(self.emulator):
            pytest.skip(f"it compiled, but {self.emulator} is not installed to run it")
        (executable.parent / "stdin").write_bytes(data)
        subprocess.run([*QEMU_CORTEX_M4, executable], cwd=executable.parent, timeout=120, check=True)
        return (executable.parent / "stdout").read_bytes()


def program_runner(program, toolchain, folder):
    """Builds `program`, and gives a function from its inputs to its outputs."""
    c.write_program(program, folder, "policy")
    executable = toolchain.build(
        folder / "program", "-I", folder, folder / "policy.c", HERE / "run_program.c"
    )
    layout = json.loads((folder / "policy.json").read_text())
    given, returned = Struct(layout["inputs"]).dtype, Struct(layout["outputs"]).dtype

    def run(inputs):
        struct = np.array(tuple(inputs.values()), given)
        (outputs,) = np.frombuffer(toolchain.run(executable, struct.tobytes()), returned)
        return {name: outputs[name] for name in returned.names}

    return run


def _cpu_flags():
    info = Path("/proc/cpuinfo")
    return info.read_text().split() if info.exists() else []


TOOLCHAINS = {
    "avx2-gcc": Toolchain("gcc", ("-std=c99", "-O2", *AVX2), "avx2"),
    "avx2-clang++": Toolchain("clang++", ("-x", "c++", "-std=c++11", "-O2", *AVX2), "avx2"),
    "avx2-sanitized": Toolchain("gcc", ("-std=c99", "-O0", *AVX2, *SANITIZERS), "avx2"),
    "sse2-gcc": Toolchain("gcc", ("-std=c99", "-O3"), "sse2"),
    "portable-clang": Toolchain("clang", ("-std=c99", "-O2", "-DPOLICY_PORTABLE")),
    "portable-sanitized": Toolchain("gcc", ("-std=c99", "-O0", "-DPOLICY_PORTABLE", *SANITIZERS)),
    "avx512-g++": Toolchain("g++", ("-x", "c++", "-O2", "-mavx512f"), "avx512f"),
    # The AVX-512 source, with its intrinsics emulated, for processors that lack them.
    "avx512-simde": Toolchain(
        "gcc",
        ("-O0", *AVX2, "-Wno-psabi", "-include", str(HERE / "emulated_avx512.h")),
        "avx2",
        needs_file="/usr/include/simde/x86/avx512.h",
    ),
    "neon-qemu": Toolchain("aarch64-linux-gnu-gcc", ("-std=c99", "-O2", "-static"), emulator="qemu-aarch64"),
}

_FOR_M4 = (
    *("-std=c99", "-Os", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
    *("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", "--specs=nano.specs"),
)
CORTEX_M4 = Toolchain("arm-none-eabi-gcc", (*_FOR_M4, "--specs=nosys.specs"))


def _also(name, *flags, **changes):
    return replace(TOOLCHAINS[name], flags=(*TOOLCHAINS[name].flags, *flags), **changes)


# Instructions that only the kernels for float16 and int8 use.
FOR_LOWER_PRECISION = {
    "f16c": _also("avx2-gcc", "-mf16c", needs_cpu="f16c"),
    "zen-4": _also("avx512-g++", "-march=znver3", "-mno-sse4a", needs_cpu="avx512_vbmi2"),
    "zen-4-simde": _also("avx512-simde", "-mf16c", "-D__znver4__"),
    "avx-vnni": _also("avx2-gcc", "-mavxvnni", needs_cpu="avx_vnni"),
    "avx-vnni-simde": _also("avx512-simde", "-DEMULATE_AVX_VNNI"),
    "avx512-bw": _also("avx512-g++", "-mavx512bw", needs_cpu="avx512bw"),
    "avx512-bw-simde": _also("avx512-simde", "-DEMULATE_BW"),
    "avx512-vnni": _also("avx512-g++", "-mavx512vnni", needs_cpu="avx512_vnni"),
    "avx512-vnni-simde": _also("avx512-simde", "-DEMULATE_VNNI"),
    "neon-dot-qemu": _also("neon-qemu", "-march=armv8.2-a+dotprod"),
    "cortex-m4-qemu": Board(
        "arm-none-eabi-gcc",
        (
            *_FOR_M4,
            "--specs=rdimon.specs",
            "-DTHROUGH_FILES",
            f"-T{HERE / 'mps2_an386.ld'}",
            str(HERE / "mps2_an386.c"),
        ),
        emulator="qemu-system-arm",
    ),
}
