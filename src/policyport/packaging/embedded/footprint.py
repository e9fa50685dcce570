"""The flash, RAM and stack that a library takes: from its header, and from a build for a Cortex-M4."""

import logging
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from policyport.packaging.embedded.library import Library, size_of

_log = logging.getLogger(__name__)

_FLAGS = (
    *("-Os", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
    *("-ffunction-sections", "-fdata-sections", "--specs=nano.specs"),
)
_FUNCTION = re.compile(r"^[0-9a-f]+ <(.+)>:\n((?:.+\n)*)", re.MULTILINE)
_PUSH = re.compile(r"\t(?:v?push\S*\t|v?stmdb\S*\tsp!, )\{(.+)\}")
_RESERVE = re.compile(r"\tsub\S*\tsp, (?:sp, )?#(\d+)|\[sp, #-(\d+)\]!")
_BRANCH = re.compile(r"\t(?:b|cb)\S*\t(?:r\d, )?[0-9a-f]+ <([^+>]+)")
_LEAVE = re.compile(r"\t(?:b|b\.[nw]|bx)\t|\t(?:pop|ldmia)(?:\.w)?\t.*pc\}|\tldr(?:\.w)?\tpc,")
_PADDING = re.compile(r".*\t(?:nop|\.word|\.short|\.byte|\.\.\.).*\n")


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
            return Build(code + data, data + zeroed, _deepest_stack(listing, entry))

        tool("gcc", *_FLAGS, "-c", *sources.glob("*.c"))
        return build(f"{library.prefix}_act_with"), build(f"{library.prefix}_self_test").flash


def _deepest_stack(listing: str, entry: str) -> int:
    """Bound the bytes of stack that a call of `entry` takes, from the output of `objdump -d` for Thumb code.

    gcc's -fstack-usage would leave out libm and libgcc, which come compiled. A policy has no recursion, no
    call through a pointer and no array of variable length, so its deepest chain of frames is the bound.
    """
    bodies = dict(_FUNCTION.findall(listing))
    callees = {name: set(_BRANCH.findall(body)) for name, body in bodies.items()}
    for name, following in pairwise(bodies):
        if not _LEAVE.search(_PADDING.sub("", bodies[name]).rstrip().rpartition("\n")[2]):
            callees[name].add(following)  # libgcc's assembly runs on from one function into the next

    def depth(name: str, callers: set[str]) -> int:
        chain = callers | {name}
        return _frame(bodies[name]) + max((depth(x, chain) for x in callees[name] - chain), default=0)

    return depth(entry, set())


def _frame(body: str) -> int:
    pushed = sum(_width(item) for registers in _PUSH.findall(body) for item in registers.split(", "))
    return pushed + sum(int(reserved or stored) for reserved, stored in _RESERVE.findall(body))


def _width(registers: str) -> int:
    """Count the bytes of one register, such as lr, or of a run, such as d8-d15."""
    first, _, last = registers.partition("-")
    count = int(last[1:]) - int(first[1:]) + 1 if last else 1
    return count * (8 if first.startswith("d") else 4)
