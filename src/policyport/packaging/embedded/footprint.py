"""The flash, RAM and stack that a library takes: from its header, and from a build for a Cortex-M4."""

import logging
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from policyport.packaging.embedded.library import Library, size_of
from policyport.packaging.embedded.stack import deepest_stack

_log = logging.getLogger(__name__)

_FLAGS = (
    *("-Os", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
    *("-ffunction-sections", "-fdata-sections", "--specs=nano.specs"),
)


@dataclass(frozen=True)
class Build:
    """What one entry point links in, with the parts of the C library that it calls. All are in bytes."""

    flash: int
    ram: int
    stack: int


@dataclass(frozen=True)
class Footprint:
    weights: int
    workspace: int
    structs: int
    has_status: bool  # the C of earlier releases checks nothing
    policy: Build | None = None  # None without a cross-compiler
    flash_with_self_test: int | None = None
    flags: str = " ".join(_FLAGS)

    @property
    def ram(self) -> int:
        return self.workspace + self.structs + (self.policy.ram if self.policy else 0)

    @property
    def summary(self) -> str:
        if self.policy:
            return (
                f"On a Cortex-M4 it takes {self.policy.flash:,} bytes of flash, {self.ram:,} of RAM, and at "
                f"most {self.policy.stack:,} of stack."
            )
        return (
            f"It takes {self.weights:,} bytes of flash for its weights, and {self.ram:,} of RAM. Its code "
            "and stack were not measured: that needs arm-none-eabi-gcc with newlib."
        )


def footprint_of(sources: Path, library: Library) -> Footprint:
    header = (sources / f"{library.stem}.h").read_text("ascii")
    stated = dict(re.findall(rf"#define {library.prefix.upper()}_(\w+)_BYTES (\d+)", header))
    structs = sum(map(size_of, (library.inputs, library.state, library.outputs)))
    has_status = f"#define {library.prefix.upper()}_STATUS_OK " in header
    unmeasured = Footprint(int(stated["WEIGHT"]), int(stated["WORKSPACE"]), structs, has_status)
    try:
        policy, flash = _measure(sources, library)
    except (OSError, subprocess.CalledProcessError) as error:
        _log.info(f"Cannot build for a Cortex-M4: {getattr(error, 'stderr', error)}")
        return unmeasured
    return replace(unmeasured, policy=policy, flash_with_self_test=flash)


def _measure(sources: Path, library: Library) -> tuple[Build, int]:
    with tempfile.TemporaryDirectory(prefix="policyport-") as scratch:

        def tool(name: str, *arguments: str | Path) -> str:
            command = [f"arm-none-eabi-{name}", *arguments]
            return subprocess.check_output(command, cwd=scratch, stderr=subprocess.PIPE, errors="replace")

        def build(entry: str) -> Build:
            roots = f"-Wl,--gc-sections,--entry={entry},--undefined={library.prefix}_reset"
            tool("gcc", *_FLAGS, "-nostartfiles", roots, *Path(scratch).glob("*.o"), "-lm", "-o", "built.elf")
            code, data, zeroed = map(int, tool("size", "built.elf").splitlines()[1].split()[:3])
            listing = tool("objdump", "-d", "--no-show-raw-insn", "built.elf")
            return Build(code + data, data + zeroed, deepest_stack(listing, entry))

        tool("gcc", *_FLAGS, "-c", *sources.glob("*.c"))
        return build(f"{library.prefix}_act_with"), build(f"{library.prefix}_self_test").flash
