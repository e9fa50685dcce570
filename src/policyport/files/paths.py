"""Finding the folders that a text names, so that what ships says nothing of the machine that wrote it."""

import os
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

T = TypeVar("T")

HIDDEN = "(folder)"

_CHARACTER = r"[^\s/\\'\"`<>|:,;=()\[\]{}]"
_WORD = rf"(?:(?!\.){_CHARACTER})+"
_START = re.compile(
    rf"(?<![\w/\\.~-])(?:(?P<certain>file://|~\w*[/\\]|[A-Za-z]:[/\\]|\\\\(?=\w)|\.\.?[/\\])"
    rf"|/(?P<root>{_CHARACTER}+)(?=/)|{_CHARACTER}+(?=[/\\]))"
)
# The name of a folder may hold spaces.
_REST = re.compile(rf"(?:(?:{_CHARACTER}*|{_WORD}(?: {_WORD}){{1,3}})[/\\])*{_CHARACTER}*(?<!\.)")
_FILE_NAME = re.compile(r"(?<=[/\\])[^/\\]+\.[A-Za-z][A-Za-z0-9]{0,10}$")
_USERS_FILES = (".py", ".ipynb", ".pt", ".pth", ".zip", ".pkl", ".ckpt")
_USERS_ROOTS = ("home", "Users", "root", "tmp", "mnt", "media", "Volumes", "scratch", "workspace", "content")
_SYSTEM_ROOTS = ("dev", "net", "proc", "sys", ".", "..")
_LONGEST_PATH = 400


def without_folders(text: str) -> str:
    """Cut each path in `text` down to its file's name. A path that names no file is hidden whole."""
    for start, stop in reversed(list(folder_spans(text))):
        text = text[:start] + ("" if _names_a_file(text, stop) else HIDDEN) + text[stop:]
    return text


def record_without_folders(record: T) -> T:
    """Apply `without_folders` to each text in nested dataclasses, dicts, lists and tuples."""
    value: Any = record
    if type(value) is str:
        value = without_folders(value)
    elif type(value) is dict:
        value = dict(map(record_without_folders, value.items()))
    elif type(value) in (list, tuple):
        value = type(value)(map(record_without_folders, value))
    elif is_dataclass(value) and not isinstance(value, type):
        parts = {x.name: record_without_folders(getattr(value, x.name)) for x in fields(value) if x.init}
        value = replace(value, **parts)
    return value


def folder_spans(text: str) -> Iterator[tuple[int, int]]:
    """Find where the folders of each path start and stop, with the separator before a file's name.

    A layer such as /actor/0/Gemm, a ROS topic and ALE/Pong-v5 look like paths too. So a path must also start
    where users keep files, end as their files do, or be on this machine.
    """
    position = 0
    while found := _START.search(text, position):
        start, root = found.start(), found["root"]
        is_rooted = bool(found["certain"] or (root and _is_root(root)))
        known = _existing_end(text, start) if is_rooted or os.path.isdir(found[0]) else 0  # noqa: PTH112
        rest = _REST.match(text, max(known, found.end()))
        position = rest.end() if rest else found.end()
        if not is_rooted and not known and (space := text.find(" ", start, position)) >= 0:
            position = space
        path = text[start:position]
        if is_rooted or (known and not root) or path.endswith(_USERS_FILES):
            name = None if os.path.isdir(path) else _FILE_NAME.search(path)  # noqa: PTH112
            yield start, start + name.start() if name else position


def _is_root(name: str) -> bool:
    return name in _USERS_ROOTS or (name not in _SYSTEM_ROOTS and os.path.isdir(f"/{name}"))  # noqa: PTH112


def _existing_end(text: str, start: int) -> int:
    """Find the end of the longest path of two or more parts that exists, whatever characters it holds."""
    stretch = text[start : start + _LONGEST_PATH]
    paths = (stretch[: boundary.start()] for boundary in re.finditer(r"(?<![/\\.])(?:\W|$)", stretch))
    ends = (len(path) for path in paths if re.search(r".[/\\]", path) and os.path.lexists(path))
    return max((start + end for end in ends), default=0)


def _names_a_file(text: str, stop: int) -> bool:
    return text[stop - 1] in "/\\" and re.match(_CHARACTER, text[stop : stop + 1]) is not None
