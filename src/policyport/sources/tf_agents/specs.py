"""What a PolicySaver folder takes and returns: its specs, matched to the flat names of its signatures."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import struct_pb2

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_NESTING
from policyport.contract.spaces import KeyPath, Space
from policyport.files.reading import check_file
from policyport.frontends.tensorflow.saved_model import Port, SavedModel

SPECS_FILE = "policy_specs.pbtxt"
_OLDER_SPECS_FILE = "collect_data_spec.pbtxt"
_SCALARS = ("step_type", "reward", "discount")


@dataclass(frozen=True)
class Nest:
    """A nest of specs, and the signature's key for each leaf."""

    space: Space
    keys: dict[KeyPath, str]


@dataclass(frozen=True)
class PolicySpecs:
    observation: Nest
    action: Nest
    state: Nest
    next_state: dict[KeyPath, str]
    initial_state: dict[KeyPath, str]  # in the signature get_initial_state
    scalars: dict[str, list[str]]  # the keys of step_type, and of reward and discount, which may nest
    rows: int | None  # the batch size that it was saved with


def read_specs(saved: SavedModel) -> PolicySpecs:
    inputs, outputs = saved.inputs("action"), saved.outputs("action")
    file = specs_file(saved)
    parts = _from_file(file) if file else {}
    if "state" not in parts:
        parts = _from_functions(saved) | parts
    state = parts["state"]
    specs = PolicySpecs(
        _match(parts["observation"], ("0", "observation"), inputs),
        _match(parts["action"], ("action",), outputs),
        _match(state, ("1",), inputs),
        _match(state, ("state",), outputs).keys,
        _match(state, (), saved.outputs("get_initial_state")).keys,
        {name: list(_match(parts[name], ("0", name), inputs).keys.values()) for name in _SCALARS},
        next((port.shape[0] for port in inputs.values() if port.shape), None),
    )
    scalars = (key for keys in specs.scalars.values() for key in keys)
    if others := set(inputs) - {*specs.observation.keys.values(), *specs.state.keys.values(), *scalars}:
        raise _mismatch(f"has no place for {', '.join(sorted(others))}")
    return specs


def specs_file(saved: SavedModel) -> Path | None:
    return next(filter(Path.exists, (saved.folder / SPECS_FILE, saved.folder / _OLDER_SPECS_FILE)), None)


def _from_file(file: Path) -> dict[str, Any]:
    check_file(file)
    with as_input_error(f"{file} is damaged", "Copy it again, or remove it and do without the bounds."):
        specs = _children(text_format.Parse(file.read_text(), struct_pb2.StructuredValue()))
        state = {"state": specs["policy_state_spec"]} if "policy_state_spec" in specs else {}
        trajectory = _children(specs["collect_data_spec"]) if "collect_data_spec" in specs else specs
        return {name: trajectory[name] for name in ("observation", "action", *_SCALARS)} | state


def _from_functions(saved: SavedModel) -> dict[str, Any]:
    """Read the nests from the arguments and results of the saved `action` function."""
    objects = saved.meta.object_graph_def
    with as_input_error(f"{saved.folder} has no {SPECS_FILE}, and no nests either", "Save the policy again."):
        (node,) = (objects.nodes[x.node_id] for x in objects.nodes[0].children if x.local_name == "action")
        function = objects.concrete_functions[node.function.concrete_functions[0]]
        arguments = _children(_children(function.canonicalized_input_signature)[0])
        step = _children(function.output_signature)
        state = arguments[1] if len(arguments) > 1 else step["state"]
        return _children(arguments[0]) | {"action": step["action"], "state": state}


def _children(value: Any) -> dict[Any, Any]:
    kind = value.WhichOneof("kind")
    if kind == "dict_value":
        return dict(sorted(value.dict_value.fields.items()))
    if kind == "named_tuple_value":
        return {pair.key: pair.value for pair in value.named_tuple_value.values}
    return dict(enumerate(getattr(value, kind).values)) if kind in ("list_value", "tuple_value") else {}


def _match(root: Any, prefix: tuple[str, ...], ports: Mapping[str, Port]) -> Nest:
    keys: dict[KeyPath, str] = {}

    def build(value: Any, path: KeyPath) -> Space:
        kind = value.WhichOneof("kind")
        if len(path) > MAX_NESTING:
            raise InputError(f"A spec is nested deeper than the limit of {MAX_NESTING} levels.")
        if kind in ("tensor_spec_value", "bounded_tensor_spec_value"):
            spec = getattr(value, kind)
            keys[path] = _key_of("/".join(map(str, (*prefix, *path))), spec.name, ports)
            return _leaf(spec, ports[keys[path]])
        parts = {key: build(child, (*path, key)) for key, child in _children(value).items()}
        is_named = kind in ("dict_value", "named_tuple_value")
        return spaces.Dict(parts) if is_named else spaces.Tuple(tuple(parts.values()))

    return Nest(build(root, ()), keys)


def _key_of(path: str, name: str, ports: Mapping[str, Port]) -> str:
    """Find a port by its path or its spec's name. Releases differ: `0/observation`, `arg_0_observation`."""

    def plain(text: str) -> str:
        return re.sub(r"[^a-z0-9]", "_", text.lower()).removeprefix("arg_")

    for wanted in (path, name):
        matches = [wanted] if wanted in ports else [key for key in ports if plain(key) == plain(wanted)]
        if len(matches) == 1:
            return matches[0]
    if len(ports) == 1 and path in ("", "action"):
        return next(iter(ports))
    raise _mismatch(f"has no tensor for {path}, only {', '.join(ports)}")


def _leaf(spec: Any, port: Port) -> Space:
    if not port.shape or None in port.shape[1:]:  # TensorFlow does not always infer what a signature returns
        port = replace(port, shape=(None, *tf.TensorShape(spec.shape)))
    shape = port.row_shape
    if not hasattr(spec, "minimum"):
        return spaces.box(shape, port.dtype)
    with as_input_error(f"The bounds of {port.tensor} do not fit it", f"Use this policy's own {SPECS_FILE}."):
        low, high = (np.broadcast_to(tf.make_ndarray(x), shape) for x in (spec.minimum, spec.maximum))
    return spaces.box(shape, port.dtype, low, high)


def _mismatch(problem: str) -> InputError:
    return InputError(
        f"The policy's `action` signature {problem}. Check that {SPECS_FILE} is this policy's own, and "
        "save it without input_fn_and_spec and with use_nest_path_signatures=True."
    )
