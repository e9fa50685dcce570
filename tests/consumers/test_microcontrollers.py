"""The embedded library's self-test on processors with no floating-point unit, and through PlatformIO."""

import json
import shutil

import pytest

from policyport import package
from tests.packaging.test_embedded import STRICT, needs, reverse_weights, run, succeed

pytestmark = [pytest.mark.consumers, pytest.mark.xdist_group("microcontrollers")]

# The compiler with its flags, the emulator, and the start and size of the flash and the RAM.
BOARDS = {
    "Cortex-M0": (
        "arm-none-eabi-gcc -mcpu=cortex-m0 -mthumb",
        "qemu-system-arm -M microbit",
        {"flash": "0", "flash_size": "256K", "ram": "0x20000000", "ram_size": "16K"},
    ),
    "RISC-V": (
        "riscv64-unknown-elf-gcc -march=rv32imac -mabi=ilp32",
        "qemu-system-riscv32 -M virt -bios none",
        {"flash": "0x80000000", "flash_size": "256K", "ram": "0x80200000", "ram_size": "16K"},
    ),
}
HEADLESS = "-display none -monitor none -serial none -nic none -semihosting"
HOST_BUILDER = """from SCons.Script import DefaultEnvironment, Default
env = DefaultEnvironment()
env.Tool("gcc")
Default(env.BuildProgram())
"""


def self_test(board, library, folder):
    compiler, emulator, memory = BOARDS[board]
    needs(compiler.split()[0], emulator.split()[0])
    flags = f"-Os {STRICT} --specs=picolibc.specs --oslib=semihost --crt0=semihost".split()
    layout = [f"-Wl,--defsym=__{name}={value}" for name, value in memory.items()]
    sources = [f"-I{library / 'src'}", *library.glob("src/*.c"), library / "extras/self_test_main.c"]
    succeed(*compiler.split(), *flags, *layout, *sources, "-lm", "-o", folder / "firmware")
    return run(*emulator.split(), *HEADLESS.split(), "-kernel", folder / "firmware")


@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize("name", ["lstm", "masked", "sampling", "int8"])
def test_the_self_test_passes(board, name, bundles, tmp_path):
    result = self_test(board, package(bundles(name), "embedded", tmp_path / "library").folder, tmp_path)
    assert result.returncode == 0 and "passed all" in result.stdout + result.stderr, result


@pytest.mark.parametrize("board", BOARDS)
def test_the_self_test_can_fail(board, bundles, tmp_path):
    library = package(bundles("lstm"), "embedded", tmp_path / "library").folder
    reverse_weights(library / "src/policy.c")
    result = self_test(board, library, tmp_path)
    assert result.returncode == 1 and "FAILED at step 0" in result.stdout + result.stderr, result


def test_platformio_finds_and_builds_the_library(side_python, bundles, tmp_path):
    """For this machine, with a platform of the test's own, so that nothing is downloaded."""
    python, project, home = side_python("platformio"), tmp_path / "project", tmp_path / "home"
    library = package(bundles("lstm"), "embedded", project / "lib/walker").folder
    (project / "src").mkdir()
    shutil.copy(library / "extras/self_test_main.c", project / "src")
    (project / "platformio.ini").write_text("[env:host]\nplatform = host\nbuild_flags = -lm\n")
    wanted = "from platformio.dependencies import get_core_dependencies as get; print(get()['tool-scons'])"
    version = succeed(python, "-c", wanted).strip("~\n")
    spec = {"owner": "platformio", "id": None, "name": "tool-scons", "requirements": None, "uri": None}
    for name, text in {
        "platforms/host/platform.json": json.dumps({"name": "host", "title": "Host", "version": "1.0.0"}),
        "platforms/host/builder/main.py": HOST_BUILDER,
        "packages/tool-scons/package.json": json.dumps({"name": "tool-scons", "version": version}),
        "packages/tool-scons/.piopm": json.dumps(
            {"type": "tool", "name": "tool-scons", "version": version, "spec": spec}
        ),
        "packages/tool-scons/scons.py": "import SCons.Script\nSCons.Script.main()\n",
    }.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    settings = [f"PLATFORMIO_CORE_DIR={home}", "PLATFORMIO_SETTING_ENABLE_TELEMETRY=no"]
    offline = ("unshare", "--net", "--map-root-user", "env", *settings)
    succeed(*offline, python, "-m", "platformio", "run", "--project-dir", project)
    assert "passed all" in succeed(project / ".pio/build/host/program")
