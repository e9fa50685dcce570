"""Checking that a .pt2 archive is plain data, since PyTorch's loader would run whatever else it holds.

That loader unpickles, evaluates expressions for sizes, and writes the names in the graph into Python code.
"""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError, as_input_error
from policyport.files.reading import open_archive, parse_json

_DATA = re.compile(
    r"[^/]+/(archive_(format|version)|byteorder|\.data/\w+|data/(weights/weight|constants/tensor)_\d+)"
)
_JSON = re.compile(r"[^/]+/(models/model|data/\w+/model_\w+_config)\.json")
_OP = re.compile(
    r"torch\.ops\.aten\.(?!save\b|from_file\b|_print\b)(__[a-z]+__|_?[a-z]\w*)\.(?!__)\w+|_operator\.(getitem|add|sub|mul|floordiv|mod|eq|ne|[lg][et])"
)
_SIZE = re.compile(
    r"(Symbol\('\w+'(, \w+=(True|False))*\)|(Add|Mul|Integer|FloorDiv|Mod|Max|Min)\(|[-\d(), ])*"
)
_CONTAINERS = {None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict"}
_PLAIN = re.compile(r"[\w.+]*")
_DROPPED: dict[str, Any] = {"metadata": {}, "guards_code": []}


def as_plain_data(path: Path) -> io.BytesIO:
    """Copy the archive without what acting does not need, and refuse it unless the rest is plain data."""
    copy = io.BytesIO()
    with open_archive(path) as archive, zipfile.ZipFile(copy, "w") as plain:
        for name in archive.namelist():
            with as_input_error(f"{path} is truncated or damaged", "Copy or download it again."):
                data = archive.read(name)
            try:
                plain.writestr(name, _member(name, data))
            except ValueError as error:
                raise InputError(
                    f"{path} is a torch.export archive with parts that could run code when loaded: {error}. "
                    "If you trust where it came from, pass --trust."
                ) from None
    copy.seek(0)
    return copy


def _member(name: str, data: bytes) -> bytes:
    if _JSON.fullmatch(name):
        return json.dumps(_checked("", parse_json(data, name))).encode()
    if "/sample_inputs/" in name or "/extra/" in name:
        return b""
    if not _DATA.fullmatch(name):
        raise ValueError(name)
    return data


def _checked(key: str, value: Any) -> Any:
    if key in _DROPPED:
        return _DROPPED[key]
    if isinstance(value, dict):
        return {_checked("", name): _checked(name, part) for name, part in value.items()}
    if isinstance(value, list):
        return [_checked(key, part) for part in value]
    if key in ("in_spec", "out_spec"):
        _check_containers(json.loads(value)[1])
    elif (key == "use_pickle" and value) or (isinstance(value, str) and not _pattern(key).fullmatch(value)):
        raise ValueError(f"{key} {value!r:.80}")
    return value


def _pattern(key: str) -> re.Pattern[str]:
    text = re.compile(r"[\w .,:>=<-]*")  # an op's argument, such as an equation of einsum
    return {"target": _OP, "as_operator": _OP, "expr_str": _SIZE, "as_string": text}.get(key, _PLAIN)


def _check_containers(spec: dict[str, Any]) -> None:
    keys = json.loads(spec["context"] or "null") or []
    are_plain = (isinstance(key, (str, int)) and re.fullmatch(r"[\w ./-]*", str(key)) for key in keys)
    if spec["type"] not in _CONTAINERS or not all(are_plain):
        raise ValueError(f"a {spec['type']}")
    for child in spec["children_spec"]:
        _check_containers(child)
