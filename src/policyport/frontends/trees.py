"""The nested dicts, tuples and dataclasses that a step takes and returns, with any library's arrays."""

import copy
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_NESTING
from policyport.contract.spaces import KeyPath, Space


def children(tree: Any) -> dict[Any, Any] | None:
    """List the parts of a container by key. A leaf gives None."""
    if isinstance(tree, Mapping):
        return {key if isinstance(key, tuple) else spaces.plain_key(key): part for key, part in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type) and not is_array(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return dict(zip(tree._fields, tree, strict=True))
    return dict(enumerate(tree)) if isinstance(tree, (tuple, list)) else None


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "fiub"
    return hasattr(leaf, "dtype")


def leaves(tree: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    if len(path) > MAX_NESTING:
        raise InputError(f"The example is nested deeper than the limit of {MAX_NESTING} levels.")
    parts = children(tree)
    if parts is None:
        return {path: tree}
    return {at: leaf for key, part in parts.items() for at, leaf in leaves(part, (*path, key)).items()}


def arrays(tree: Any) -> dict[KeyPath, Any]:
    return {path: leaf for path, leaf in leaves(tree).items() if is_array(leaf)}


def map_arrays(change: Callable[[Any], Any], tree: Any) -> Any:
    return filled(tree, {path: change(array) for path, array in arrays(tree).items()})


def as_numpy(array: Any) -> np.ndarray:
    if not hasattr(array, "detach"):
        return np.asarray(array)
    return (array.float() if array.is_floating_point() else array).detach().cpu().numpy()


def with_arrays(example: Any) -> Any:
    """Turn tensors and lists of numbers into numpy arrays; lone numbers too, if there is no array at all."""
    lone_numbers = not arrays(example)

    def convert(tree: Any) -> Any:
        if _is_numbers(tree) and (isinstance(tree, list) or lone_numbers):
            with as_input_error(
                "A list in the example is no array", "Give parts of unequal length as a tuple."
            ):
                return np.asarray(tree)
        parts = children(tree)
        return tree if parts is None else _like(tree, {key: convert(part) for key, part in parts.items()})

    return map_arrays(_keeping_float64, convert(example))


def _keeping_float64(array: Any) -> np.ndarray:
    return array.detach().cpu().numpy() if str(array.dtype) == "torch.float64" else as_numpy(array)


def _is_numbers(tree: Any) -> bool:
    return (
        bool(tree) and all(map(_is_numbers, tree))
        if isinstance(tree, list)
        else isinstance(tree, (int, float))
    )


def space_of(tree: Any) -> Space:
    """Describe `tree`, whose arrays have numpy's types and the shape of one row."""
    parts = children(tree)
    if parts is None:
        return spaces.box(tree.shape, tree.dtype) if is_array(tree) else spaces.Constant(as_json(tree))
    nested = {key: space_of(part) for key, part in parts.items()}
    return spaces.Tuple(tuple(nested.values())) if type(tree) in (tuple, list) else spaces.Dict(nested)


def path_name(path: KeyPath, lone: str = "h") -> str:
    return "_".join(map(str, path)) or lone


def state_names(keys: Iterable[Any], spell: Callable[[Any], str] = path_name) -> dict[Any, str]:
    """Give each part of a state its own name, by default from its path."""
    names: dict[Any, str] = {}
    for key in keys:
        name = spell(key)
        names[key] = f"{name}_{len(names)}" if name in names.values() else name
    return names


def as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return repr(value)


def filled(template: Any, values: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    """New containers like those of `template`, with `values` in the place of its arrays."""
    parts = children(template)
    if parts is None:
        return values.get(path, template)
    return _like(template, {key: filled(part, values, (*path, key)) for key, part in parts.items()})


def _like(container: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(container, (tuple, list)):
        return (
            type(container)(*parts.values())
            if hasattr(container, "_fields")
            else type(container)(parts.values())
        )
    if not dataclasses.is_dataclass(container):
        return parts
    duplicate = copy.copy(container)
    for name, part in parts.items():
        object.__setattr__(duplicate, name, part)  # also for a frozen dataclass
    return duplicate


def without_batch_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop a batch axis of length one, which recurrent layers keep in second place."""
    if len(shape) == 3 and shape[1] == 1:
        return (shape[0], shape[2])
    return shape[1:] if shape[:1] == (1,) else shape
