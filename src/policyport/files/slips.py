"""Telling a mistyped key from a key of the user's own, in a section that may hold any."""

import re
from collections.abc import Collection, Iterable

_SHORTEST = 5  # shorter names, such as `pos` and `rot`, often differ by one letter on purpose


def meant_by(key: str, known: Iterable[str], present: Collection[object]) -> str | None:
    """Find the name in `known` that `key` is one slip away from, unless that name is `present` too.

    A slip is a letter that is added, lost, changed or moved, or a value that is joined to its key.
    """
    typed = _with_one_lost(re.split(r"[:=\s]", key.strip())[0])
    absent = (name for name in known if name not in present and len(name) >= _SHORTEST)
    return next((name for name in absent if typed & _with_one_lost(name)), None)


def _with_one_lost(name: str) -> set[str]:
    letters = re.sub(r"[-_]", "", name[:100].lower())
    return {letters[:at] + letters[at + 1 :] for at in range(len(letters) + 1)}
