"""Limits on what is read from a stranger's file, set well above real use, and the readers that apply them."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any

from policyport.spec.errors import InputError, as_input_error

MAX_NESTING = 32
MAX_JSON_BYTES = 256 * 2**20
MAX_MODEL_BYTES = 2**31 - 2**24  # what one protobuf or flatbuffer holds, with room for the graph
MAX_TENSOR_ELEMENTS = 2**27
MAX_ARCHIVE_MEMBERS = 20_000
MAX_ARCHIVE_BYTES = 8 * 2**30
MAX_ARCHIVE_EXPANSION = 200
# Small archives may expand freely: a trace of blank images compresses a thousandfold.
FREE_ARCHIVE_BYTES = 256 * 2**20

_LFS_POINTER = b"version https://git-lfs"


def check_file(path: Path) -> None:
    """Refuse the ways in which a file is not really there."""
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    with as_input_error(f"{path} cannot be read", "Check its permissions."), path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    if not head:
        raise InputError(f"{path} is empty. Copy or download it again.")
    if head == _LFS_POINTER:
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it.")


def open_archive(path: Path) -> zipfile.ZipFile:
    """Open a zip file, unless it would expand beyond the limits."""
    check_file(path)
    with as_input_error(f"{path} is truncated, damaged or not a zip archive", "Copy or download it again."):
        archive = zipfile.ZipFile(path)
    members = archive.infolist()
    expanded = sum(member.file_size for member in members)
    allowed = min(MAX_ARCHIVE_BYTES, max(FREE_ARCHIVE_BYTES, MAX_ARCHIVE_EXPANSION * path.stat().st_size))
    if len(members) > MAX_ARCHIVE_MEMBERS or expanded > allowed:
        archive.close()
        raise InputError(
            f"{path} expands to {expanded:,} bytes in {len(members):,} files, over the limit of {allowed:,} "
            f"bytes and {MAX_ARCHIVE_MEMBERS:,} files for an archive of its size. Check where it came from."
        )
    return archive


def read_json(path: Path) -> Any:
    check_file(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for a JSON file.")
    return parse_json(path.read_bytes(), str(path))


def parse_json(data: bytes | str, origin: str) -> Any:
    """Parse JSON. Bytes may be UTF-8, -16 or -32, with or without a byte order mark."""
    with as_input_error(f"{origin} is not valid JSON", "Correct it, or write it again."):
        parsed = json.loads(data)
    level = [parsed]
    for _ in range(4 * MAX_NESTING):  # one level of a space takes up to three levels of JSON
        children = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
        level = [child for group in children for child in group if _nests(child)]
        if not level:
            return parsed
    raise InputError(f"{origin} is nested deeper than the limit of {4 * MAX_NESTING} levels.")


def _nests(item: object) -> bool:
    return isinstance(item, (dict, list))
