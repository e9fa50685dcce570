"""Names that come from users' files, made safe for code and terminals."""

import re
from collections.abc import Iterable


def identifiers(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """A distinct ASCII identifier for each name. One that already is valid and free stays as it is."""
    wanted = list(names)
    taken = set(reserved)
    chosen: dict[int, str] = {}
    for position, name in enumerate(wanted):
        if name.isascii() and name.isidentifier() and name not in taken:
            chosen[position] = name
            taken.add(name)
    for position, name in enumerate(wanted):
        if position not in chosen:
            chosen[position] = _free(_identifier(name), taken)
            taken.add(chosen[position])
    return [chosen[position] for position in range(len(wanted))]


def _identifier(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return safe if safe[:1].isalpha() else f"t_{safe}"


def _free(base: str, taken: set[str]) -> str:
    name, count = base, 1
    while name in taken:
        count += 1
        name = f"{base}_{count}"
    return name


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
