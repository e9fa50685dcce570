"""The one way in which YAML is read."""

from pathlib import Path
from typing import Any

import yaml

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_YAML_BYTES
from policyport.files.reading import check_file


class _PlainLoader(yaml.SafeLoader):
    """Reads a node with any unknown tag, such as `!!python/object`, as the plain data beneath the tag."""

    def construct_plain(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or node.tag.rpartition(":")[2]  # `!!python/name:a.B ''` holds only its tag


_PlainLoader.add_constructor(None, _PlainLoader.construct_plain)


def read_yaml(path: Path) -> Any:
    """Parse a YAML file into dicts, lists and scalars. No class that it names is imported or built."""
    check_file(path)
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_YAML_BYTES:,} bytes for a YAML file.")
    with as_input_error(f"{path} is not valid YAML", "Correct it, or write it again."):
        try:
            parsed = yaml.load(path.read_bytes(), _PlainLoader)
        except yaml.MarkedYAMLError as error:
            line = f", in line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(f"{path} is not valid YAML{line}: {error.problem}. Correct it.") from error
        if _expanded_size(parsed, {}) > MAX_YAML_BYTES:
            raise ValueError(f"its aliases expand to over the limit of {MAX_YAML_BYTES:,} values")
    return parsed


def _expanded_size(value: Any, known: dict[int, int]) -> int:
    if not isinstance(value, (dict, list)):
        return 1
    if id(value) not in known:
        known[id(value)] = 0  # for one that holds itself
        parts = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_expanded_size(part, known) for part in parts)
    return known[id(value)]
