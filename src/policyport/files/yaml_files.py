"""The one way in which YAML is read."""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.cyaml import CParser
from yaml.resolver import BaseResolver

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_YAML_BYTES
from policyport.files.reading import check_file, not_utf8

_TAG = "tag:yaml.org,2002:"
# As in YAML 1.2, `-.4` and `1e-3` are numbers, and `2:5` and dates are text. As in 1.1, `no` is false.
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(\d+|[1-9]\d*(_\d+)+|0x[\da-fA-F]+)",
    "float": r"[-+]?((\d+|\d[\d_]*\.[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?|\.inf|\.Inf|\.INF)|\.nan|\.NaN|\.NAN",
    "merge": r"<<",
}
_SPACING = "Check that line and the key before it: indent with plain spaces, and put one after each colon."


class Located(dict[Any, Any]):
    """A mapping as a person wrote it, which knows each key's line, and the keys with nothing after them."""

    def __init__(self, entries: Any) -> None:
        super().__init__(entries)
        self.lines: dict[str, int | str] = {}
        self.blank: set[str] = set()


def line_of(data: Any, key: str) -> str:
    """Say where `key` stands in `data`, in words that can follow a file's name."""
    return f", line {data.lines[key]}," if isinstance(data, Located) and key in data.lines else ""


def is_blank(data: Any, key: str) -> bool:
    """Tell a key with nothing after it, which is often a slip, from one that is `null`."""
    return isinstance(data, Located) and key in data.blank


class _PlainLoader(Composer, CParser, SafeConstructor, BaseResolver):
    """Reads a node with any unknown tag, such as `!!python/object`, as the plain data beneath the tag.

    It refuses what YAML's readers take in different ways, and keeps the line of each key. libyaml parses,
    since it takes tabs wherever YAML allows them. Python composes, since it survives any depth of nesting.
    """

    def __init__(self, data: bytes) -> None:
        CParser.__init__(self, data)
        for base in (Composer, SafeConstructor, BaseResolver):
            base.__init__(self)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                raise _error(key, f"the key {key.value} stands twice, first in line {lines[key.value]}")
            lines[key.value] = key.start_mark.line + 1
        return node

    def construct_located(self, node: yaml.MappingNode) -> Located:
        mapping = Located(self.construct_mapping(node, deep=True))  # which puts merged keys first in `node`
        nodes = {key.value: (key, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)}
        mapping.lines = {name: key.start_mark.line + 1 for name, (key, _) in nodes.items()}
        mapping.blank = {name for name, (_, x) in nodes.items() if (x.tag, x.value) == (f"{_TAG}null", "")}
        return mapping

    def construct_list(self, node: yaml.SequenceNode) -> list[Any]:
        """Build it depth first, so that the loader refuses an anchor that holds itself."""
        return self.construct_sequence(node, deep=True)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        if not re.fullmatch(r"[-+]?0\d+", node.value):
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

    def only_document(self) -> Any:
        """Read the file's one document. A closing `---` starts an empty one, which does not count."""
        found = None
        while self.check_node():
            if (node := self.get_node()) and node.value != "":
                if found:
                    raise _error(node, "a second document starts here, after `---`")
                found = node
        return self.construct_document(found) if found else None


_PlainLoader.add_constructor(None, _PlainLoader.construct_plain)
_PlainLoader.add_constructor(f"{_TAG}map", _PlainLoader.construct_located)
_PlainLoader.add_constructor(f"{_TAG}seq", _PlainLoader.construct_list)
_PlainLoader.add_constructor(f"{_TAG}int", _PlainLoader.construct_integer)
for _kind, _pattern in _PLAIN_SCALARS.items():
    _PlainLoader.add_implicit_resolver(_TAG + _kind, re.compile(f"({_pattern})$", re.ASCII), None)


def _error(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_yaml(path: Path) -> Any:
    """Parse a YAML file into dicts, lists and scalars. No class that it names is imported or built."""
    check_file(path)
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_YAML_BYTES:,} bytes for a YAML file.")
    with as_input_error(f"{path} is not valid YAML", "Correct it, or write it again."):
        try:
            parsed = _PlainLoader(data := path.read_bytes()).only_document()
        except yaml.reader.ReaderError as error:
            raise not_utf8(path, data, error.position) from error
        except yaml.MarkedYAMLError as error:
            raise _explained(error, path) from error
        if _expanded_size(parsed, {}) > MAX_YAML_BYTES:
            raise ValueError(f"its aliases expand to over the limit of {MAX_YAML_BYTES:,} values")
    return parsed


def _explained(error: yaml.MarkedYAMLError, path: Path) -> InputError:
    line, start = (mark.line + 1 if mark else None for mark in (error.problem_mark, error.context_mark))
    problem = (
        error.problem if start in (None, line) else f"{error.problem}, {error.context} from line {start}"
    )
    is_of_syntax = isinstance(error, (yaml.scanner.ScannerError, yaml.parser.ParserError))
    fix = _SPACING if is_of_syntax else "Correct it."
    return InputError(f"{path} is not valid YAML, in line {line}: {problem}. {fix}")


def _expanded_size(value: Any, known: dict[int, int]) -> int:
    if not isinstance(value, (dict, list)):
        return 1
    if id(value) not in known:
        parts = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_expanded_size(part, known) for part in parts)
    return known[id(value)]
