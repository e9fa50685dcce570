"""Reading bytes, zip archives and JSON, within the limits."""

import hashlib
import io
import json
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import (
    FREE_ARCHIVE_BYTES,
    MAX_ARCHIVE_BYTES,
    MAX_ARCHIVE_EXPANSION,
    MAX_ARCHIVE_MEMBERS,
    MAX_JSON_BYTES,
    MAX_NESTING,
)

PathLike = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"
_ONNX_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")  # an IR version, then a field
_ONNX_METADATA, _ENTRY_KEY, _ENTRY_VALUE = 14, 1, 2  # field numbers in onnx.proto
_LENGTH_PREFIXED = 2  # a wire type. The other fields of an ONNX model are single varints.


def as_path(given: PathLike) -> Path:
    """Read a path as a user typed it, in which `~` is the home folder."""
    with as_input_error(f"{given!r} is no path", "Pass it as a str or a Path."):
        return Path(os.path.expanduser(os.fspath(given)))  # noqa: PTH111  (Path's own raises for ~nobody)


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


def head(path: Path, size: int = 16) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def zip_members(source: Any) -> list[str]:
    """List the names in a zip file, or none for anything else. A damaged zip is refused."""
    if not isinstance(source, Path) or not source.is_file() or not head(source).startswith(b"PK"):
        return []
    with open_archive(source) as archive:
        return archive.namelist()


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
        try:
            parsed = json.loads(data, object_pairs_hook=_without_repeats)
        except UnicodeDecodeError as error:
            raise not_utf8(origin, error.object, error.start) from error
        except KeyError as error:
            raise _repeated_key(error.args[0], data, origin) from None
    level = [parsed]
    for _ in range(4 * MAX_NESTING):  # one level of a space takes up to three levels of JSON
        children = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
        level = [child for group in children for child in group if _nests(child)]
        if not level:
            return parsed
    raise InputError(f"{origin} is nested deeper than the limit of {4 * MAX_NESTING} levels.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise KeyError(key)
    return entries


def _repeated_key(key: str, data: bytes | str, origin: str) -> InputError:
    """The parser does not tell where, so name the first lines that have the key."""
    lines = (data if isinstance(data, bytes) else data.encode()).splitlines()
    found = [str(number) for number, line in enumerate(lines, 1) if f'"{key}"'.encode() in line]
    where = f": see line {' and '.join(found[:10])}" if found else ""
    return InputError(f"The key {key} stands twice in one section of {origin}{where}. Remove one of them.")


def not_utf8(origin: object, data: bytes, position: int) -> InputError:
    line = data[:position].count(b"\n") + 1
    return InputError(f"{origin} is not plain UTF-8 text, in line {line}. Save it as UTF-8.")


def _nests(item: object) -> bool:
    return isinstance(item, (dict, list))


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def is_safetensors(path: Path) -> bool:
    """Say whether the file starts with the length of a header, in eight bytes, and then its JSON."""
    return head(path)[4:10] == b'\0\0\0\0{"'


def is_onnx(path: Path) -> bool:
    start = head(path)
    return bool(_ONNX_START.match(start)) or (path.suffix.lower() == ".onnx" and not start.startswith(b"PK"))


def onnx_metadata(path: Path) -> dict[str, str]:
    """Read an ONNX file's metadata, and skip its graph.

    The parsers of onnx, protobuf and onnxruntime all copy the weights, which makes a load half as slow again.
    """
    with as_input_error(f"{path} is not an ONNX file", "Export the policy again."), path.open("rb") as file:
        entries = [io.BytesIO(entry) for _, entry in _protobuf_fields(file, _ONNX_METADATA)]
        pairs = [dict(_protobuf_fields(entry, _ENTRY_KEY, _ENTRY_VALUE)) for entry in entries]
        return {pair[_ENTRY_KEY].decode(): pair.get(_ENTRY_VALUE, b"").decode() for pair in pairs}


def _protobuf_fields(file: BinaryIO, *wanted: int) -> Iterator[tuple[int, bytes]]:
    while tag := _varint(file):
        (number, wire_type), size = divmod(tag, 8), _varint(file)
        if wire_type == _LENGTH_PREFIXED and number in wanted:
            yield number, file.read(min(size, MAX_JSON_BYTES))
        elif wire_type == _LENGTH_PREFIXED:
            file.seek(size, os.SEEK_CUR)


def _varint(file: BinaryIO) -> int:
    """Read a protobuf integer, or 0 at the end of the file."""
    value = 0
    for shift in range(0, 64, 7):
        byte = int.from_bytes(file.read(1), "little")
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value
