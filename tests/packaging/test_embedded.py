"""The library for microcontrollers: built by its own CMakeLists.txt, and run on an emulated Cortex-M4."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import policyport
from policyport import InputError, VerificationError, package
from policyport.bundle.reading import open_bundle
from policyport.files.reading import sha256
from policyport.packaging.self_test import record
from tests.policies.bundles import AWKWARD
from tests.policies.modules import mlp
from tests.support import HAS_COMPILER, manifest_of
from tests.targets.c.toolchains import HERE as BOARD
from tests.targets.c.toolchains import QEMU_CORTEX_M4

pytestmark = [pytest.mark.xdist_group("deploy"), pytest.mark.skipif(not HAS_COMPILER, reason="needs cc")]

HERE = Path(__file__).parent
CORTEX_M4 = "-Os -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
STRICT = "-Wall -Wextra -Wpedantic -Werror"


class Seeing(torch.nn.Module):
    """Its workspace would overflow a small stack, and its sine calls deep into libm."""

    def __init__(self):
        super().__init__()
        self.net = mlp(8 * 9 * 9, 2)
        self.eye = torch.nn.Conv2d(1, 8, 3, padding=1)

    def forward(self, obs):
        seen = torch.nn.functional.max_pool2d(self.eye(obs / 255), 4).flatten(1)
        return self.net(seen) + torch.sin(1000.0 * obs[:, 0, 0, :2].float())


def needs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def run(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=120, check=False)


def succeed(*command):
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def stated(library):
    rows = re.findall(r"^\| ([\w -]+) \| ([\d,]+) \|", (library / "README.md").read_text(), re.MULTILINE)
    return {label: int(number.replace(",", "")) for label, number in rows}


@pytest.fixture(scope="module")
def libraries(bundles, tmp_path_factory):
    """Gives the library of a bundle, which is packaged on first use. Tests that change one take a copy."""
    root = tmp_path_factory.mktemp("embedded")

    def find(name):
        out = root / re.sub(r"\W", "_", name)
        if name == "seeing" and not out.exists():
            example = torch.zeros(1, 36, 36, dtype=torch.uint8).numpy()
            policyport.export(Seeing(), root / "bundle", example=example, to="c", prefix="math")
        if not out.exists():
            package(root / "bundle" if name == "seeing" else bundles(name), "embedded", out)
        return out

    return find


def build_firmware(library, folder, prefix="policy"):
    needs("arm-none-eabi-gcc", "qemu-system-arm", "cmake", "make")
    board, entry = folder / "board.o", f"{prefix}_act_with"
    succeed(
        "arm-none-eabi-gcc", *CORTEX_M4.split(), f"-DACT={entry}", "-c", BOARD / "mps2_an386.c", "-o", board
    )
    settings = {
        "SYSTEM_NAME": "Generic",
        "C_COMPILER": "arm-none-eabi-gcc",
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "C_FLAGS": f"{CORTEX_M4} {STRICT} --specs=nano.specs",
        "EXE_LINKER_FLAGS": f"{board} -T{BOARD / 'mps2_an386.ld'} --specs=rdimon.specs -u _printf_float "
        f"-Wl,--gc-sections,--wrap=main,--wrap={entry},-Map={folder / 'firmware.map'}",
    }
    succeed(
        "cmake", "-S", library, "-B", folder / "build", *(f"-DCMAKE_{k}={v}" for k, v in settings.items())
    )
    succeed("cmake", "--build", folder / "build")
    return next((folder / "build").glob("*_self_test"))


def emulate(firmware):
    return run(*QEMU_CORTEX_M4, firmware)


def sizes_by_symbol(firmware):
    rows = (line.split() for line in succeed("arm-none-eabi-nm", "-S", firmware).splitlines())
    return {row[3]: int(row[1], 16) for row in rows if len(row) == 4}


def flash_from(archive, link_map):
    """Adds up the code and constants that the linker kept from an archive."""
    kept = link_map.read_text().partition("Linker script and memory map")[2]
    pattern = rf"^ \.(?:text|rodata)\S*\s+0x\w+\s+0x(\w+) \S*{archive}\("
    return sum(int(size, 16) for size in re.findall(pattern, kept, re.MULTILINE))


@pytest.mark.parametrize("name", ["lstm", AWKWARD, "masked", "sampling", "seeing", "int8"])
def test_passes_on_a_cortex_m4_in_the_stated_memory(libraries, tmp_path, name):
    library, prefix = libraries(name), "math" if name == "seeing" else "policy"
    firmware = build_firmware(library, tmp_path, prefix)
    result, claims, symbols = emulate(firmware), stated(library), sizes_by_symbol(firmware)
    assert result.returncode == 0, result.stdout + result.stderr
    steps = int(re.search(r"passed all (\d+) steps", result.stdout)[1])
    assert steps >= 8

    stack = int(re.search(r"stack: (\d+)", result.stdout)[1])
    assert 0.6 * claims["Stack"] <= stack <= claims["Stack"]  # not every path of libm is taken
    linked = flash_from(r"lib(?:\w*policy|m)\.a", tmp_path / "firmware.map")
    shared_with_printf = 1024  # memcpy, memset and libgcc
    assert 0 <= claims["Flash with the self-test"] - linked < shared_with_printf
    recording = symbols[f"{prefix}_self_test_steps"]
    assert 0 < claims["Flash with the self-test"] - claims["Flash"] - recording < 1024
    inputs = recording // steps - 2 * symbols["out"]  # and the flag of a step, padded
    buffers = symbols["workspace"] + symbols["state"] + symbols["out"] + inputs
    errno = 128
    assert -8 < claims["RAM"] - buffers < errno


def reverse_weights(source):
    """Reverses the longest array of numbers."""
    text = source.read_text()
    longest = max(re.findall(r"= \{([-+\d.ef,\s]+)\}", text), key=len)
    source.write_text(text.replace(longest, ",".join(longest.strip().rstrip(",").split(",")[::-1])))


def forget_to_reset(source):
    source.write_text(source.read_text().replace("memset(state, 0, sizeof *state);", "(void)state;"))


@pytest.mark.parametrize(
    ("name", "damage", "step"),
    [
        ("lstm", reverse_weights, "0"),
        ("masked", reverse_weights, r"\d+"),
        ("lstm", forget_to_reset, r"[1-9]\d*"),
    ],
)
def test_fails_on_a_damaged_policy(libraries, tmp_path, name, damage, step):
    library = shutil.copytree(libraries(name), tmp_path / "library")
    damage(library / "src/policy.c")
    firmware = build_firmware(library, tmp_path)
    result = emulate(firmware)
    assert result.returncode == 1
    assert re.search(rf"FAILED at step {step}: action\[\d+\] is -?\d.*, but the original gave", result.stdout)


def test_a_short_self_test_holds_every_choice(bundles):
    with open_bundle(bundles("masked")) as bundle:
        assert set(record(bundle, "c", capacity=0).steps.outputs["action"]) == {0, 1, 2, 3}


def test_a_library_that_acts_otherwise_is_not_written(copy_of, tmp_path):
    bundle = copy_of("lstm")
    reverse_weights(bundle / "c/policy.c")
    manifest = manifest_of(bundle)
    manifest["files"]["c/policy.c"] = sha256(bundle / "c/policy.c")
    (bundle / "policy.json").write_text(json.dumps(manifest))
    with pytest.raises(VerificationError, match=r"not written, .* at step 0, action\[0\] is"):
        package(bundle, "embedded", tmp_path / "out", trust=True)
    assert not (tmp_path / "out").exists()


def test_builds_for_a_processor_without_atomics(libraries, tmp_path):
    needs("arm-none-eabi-gcc")
    library, flags = libraries("seeing"), f"-Os -mcpu=cortex-m0 -mthumb --specs=nosys.specs {STRICT}".split()
    sources = [*library.glob("src/*.c"), library / "extras/self_test_main.c"]
    succeed("arm-none-eabi-gcc", *flags, f"-I{library / 'src'}", *sources, "-lm", "-o", tmp_path / "firmware")


def test_the_sketch_and_the_readmes_code_build_as_cpp(libraries, tmp_path):
    needs("gcc", "g++")
    library = libraries(AWKWARD)
    usage = re.search(r"```c\n(.*?)```", (library / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "usage.cpp").write_text(usage)
    sources = [
        "-x",
        "c",
        *library.glob("src/*.c"),
        "-x",
        "c++",
        HERE / "arduino_core.cpp",
        tmp_path / "usage.cpp",
    ]
    folders = [f"-I{library / 'src'}", f"-I{library / 'examples/SelfTest'}"]
    succeed("gcc", *STRICT.split(), *folders, *sources, "-lstdc++", "-lm", "-o", tmp_path / "sketch")
    assert succeed(tmp_path / "sketch").startswith("The self-test passed.")


def test_arduino_and_platformio_get_a_name_that_they_take(libraries):
    library = libraries(AWKWARD)
    properties = dict(
        line.split("=", 1) for line in (library / "library.properties").read_text().splitlines()
    )
    assert properties["name"] == json.loads((library / "library.json").read_text())["name"] == "Q_u000a_x_50"
    assert (library / "src" / properties["includes"]).exists()


def test_two_libraries_link_into_one_cmake_project(libraries, tmp_path):
    needs("cmake", "make")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(robot C)\nadd_executable(robot main.c)\n"
        f"add_subdirectory({libraries('lstm')} first)\nadd_subdirectory({libraries('seeing')} second)\n"
        "target_link_libraries(robot policy math_policy)\n"
    )
    (tmp_path / "main.c").write_text("""
        #include "math_policy_self_test.h"
        #include "policy_self_test.h"
        static char shared[MATH_WORKSPACE_BYTES + POLICY_WORKSPACE_BYTES];
        int main(void) {
            policy_state state;
            policy_outputs first;
            math_outputs second;
            if (!policy_self_test(&state, &first, shared).passed) return 1;
            return !math_self_test(0, &second, shared).passed;
        }""")
    succeed("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    succeed("cmake", "--build", tmp_path / "build")
    succeed(tmp_path / "build/robot")


def test_says_what_it_could_not_measure(bundles, libraries, tmp_path, monkeypatch):
    source, measured = bundles("lstm"), stated(libraries("lstm"))
    without_newlib = tmp_path / "bin/arm-none-eabi-gcc"
    without_newlib.parent.mkdir()
    without_newlib.write_text("#!/bin/sh\nexit 1\n")
    without_newlib.chmod(0o755)
    monkeypatch.setenv("PATH", str(without_newlib.parent), prepend=os.pathsep)
    assert "stack were not measured" in package(source, "embedded", tmp_path / "out").notes[0]
    claims = stated(tmp_path / "out")
    assert claims.keys() == {"Flash", "RAM"}
    assert all(0 < claims[label] <= measured[label] for label in claims)


def test_needs_the_c_target(bundles, tmp_path):
    with pytest.raises(InputError, match=r"but not c\. Add it with"):
        package(bundles("doubling"), "embedded", tmp_path / "out")
