"""The one way in which YAML is read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_YAML_BYTES
from policyport.files.reading import check_file

_LEADING_ZERO = r"[-+]?0\d+"


class Located(dict[Any, Any]):
    """A mapping as a person wrote it, which knows the line of each key."""

    def __init__(self, entries: Any = (), lines: Mapping[str, int] | None = None) -> None:
        super().__init__(entries)
        self.lines = dict(lines or {})


def line_of(data: Any, key: str) -> str:
    """Say where `key` stands in `data`, in words that can follow a file's name."""
    return f", line {data.lines[key]}," if isinstance(data, Located) and key in data.lines else ""


class _PlainLoader(yaml.SafeLoader):
    """Reads a node with any unknown tag, such as `!!python/object`, as the plain data beneath the tag.

    It refuses what YAML's readers take in different ways, and keeps the line of each key.
    """

    def construct_located(self, node: yaml.MappingNode) -> Located:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        lines: dict[str, int] = {}
        for key in keys:
            if key.value in lines:
                raise _error(key, f"the key {key.value} stands twice, first in line {lines[key.value]}")
            lines[key.value] = key.start_mark.line + 1
        return Located(self.construct_mapping(node, deep=True), lines)

    def construct_list(self, node: yaml.SequenceNode) -> list[Any]:
        """Build it depth first, so that the loader refuses an anchor that holds itself."""
        return self.construct_sequence(node, deep=True)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        if not re.fullmatch(_LEADING_ZERO, node.value):
            return self.construct_yaml_int(node)
        if abs(decimal := int(node.value)) > 9 and not set(node.value) & set("89"):
            raise _error(node, f"{node.value} is octal to some programs: write it without the leading zero")
        return decimal

    def construct_plain(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_located(node)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_list(node)
        return node.value or node.tag.rpartition(":")[2]  # `!!python/name:a.B ''` holds only its tag


_PlainLoader.add_constructor(None, _PlainLoader.construct_plain)
_PlainLoader.add_constructor("tag:yaml.org,2002:map", _PlainLoader.construct_located)
_PlainLoader.add_constructor("tag:yaml.org,2002:seq", _PlainLoader.construct_list)
_PlainLoader.add_constructor("tag:yaml.org,2002:int", _PlainLoader.construct_integer)
_PlainLoader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(f"{_LEADING_ZERO}$"), "-+0")


def _error(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_yaml(path: Path) -> Any:
    """Parse a YAML file into dicts, lists and scalars. No class that it names is imported or built."""
    check_file(path)
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_YAML_BYTES:,} bytes for a YAML file.")
    with as_input_error(f"{path} is not valid YAML", "Correct it, or write it again."):
        try:
            parsed = yaml.load(data := path.read_bytes(), _PlainLoader)
        except yaml.reader.ReaderError as error:
            line = data[: error.position].count(b"\n") + 1
            raise InputError(f"{path} is not plain UTF-8 text, in line {line}. Save it as UTF-8.") from error
        except yaml.MarkedYAMLError as error:
            where = f", in line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(f"{path} is not valid YAML{where}: {error.problem}. Correct it.") from error
        if _expanded_size(parsed, {}) > MAX_YAML_BYTES:
            raise ValueError(f"its aliases expand to over the limit of {MAX_YAML_BYTES:,} values")
    return parsed


def _expanded_size(value: Any, known: dict[int, int]) -> int:
    if not isinstance(value, (dict, list)):
        return 1
    if id(value) not in known:
        parts = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_expanded_size(part, known) for part in parts)
    return known[id(value)]
