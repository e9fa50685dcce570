"""An upper bound on the stack of linked Thumb code, from its disassembly.

gcc's -fstack-usage would leave out libm and libgcc, which come compiled. A policy has no recursion, no call
through a pointer and no array of variable length, so its deepest chain of frames is the bound.
"""

import re
from itertools import pairwise

_FUNCTION = re.compile(r"^[0-9a-f]+ <(.+)>:\n((?:.+\n)*)", re.MULTILINE)
_PUSH = re.compile(r"\t(?:v?push\S*\t|v?stmdb\S*\tsp!, )\{(.+)\}")
_RESERVE = re.compile(r"\tsub\S*\tsp, (?:sp, )?#(\d+)|\[sp, #-(\d+)\]!")
_BRANCH = re.compile(r"\t(?:b|cb)\S*\t(?:r\d, )?[0-9a-f]+ <([^+>]+)")
_LEAVE = re.compile(r"\t(?:b|b\.[nw]|bx)\t|\t(?:pop|ldmia)(?:\.w)?\t.*pc\}|\tldr(?:\.w)?\tpc,")
_PADDING = re.compile(r".*\t(?:nop|\.word|\.short|\.byte|\.\.\.).*\n")


def deepest_stack(listing: str, entry: str) -> int:
    """Give the most bytes of stack that a call of `entry` takes, from the output of `objdump -d`."""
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
