"""The nested dicts, tuples and dataclasses that a forward pass takes and returns."""

from __future__ import annotations

import copy
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from policyport.spec import spaces
from policyport.spec.errors import InputError, as_input_error
from policyport.spec.limits import MAX_NESTING
from policyport.spec.spaces import KeyPath, Space


def children(tree: Any) -> dict[str | int, Any] | None:
    """The parts of a container by key, or None for a leaf."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, Mapping):
        return {spaces.plain_key(key): part for key, part in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return dict(zip(tree._fields, tree, strict=True))
    return dict(enumerate(tree)) if isinstance(tree, (tuple, list)) else None


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) or (
        isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "fiub"
    )


def leaves(tree: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    if len(path) > MAX_NESTING:
        raise InputError(f"The example is nested deeper than the limit of {MAX_NESTING} levels.")
    parts = children(tree)
    if parts is None:
        return {path: tree}
    return {at: leaf for key, part in parts.items() for at, leaf in leaves(part, (*path, key)).items()}


def arrays(tree: Any) -> dict[KeyPath, Any]:
    return {path: leaf for path, leaf in leaves(tree).items() if is_array(leaf)}


def as_numpy(array: Any) -> np.ndarray:
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    return (array.float() if array.is_floating_point() else array).detach().cpu().numpy()


def with_arrays(example: Any) -> Any:
    """`example`, in which lists of numbers become arrays. So do lone numbers, if there is no array at all."""
    lone_numbers = not arrays(example)

    def convert(tree: Any) -> Any:
        if _is_numbers(tree) and (isinstance(tree, list) or lone_numbers):
            with as_input_error(
                "A list in the example is no array", "Give parts of unequal length as a tuple."
            ):
                return np.asarray(tree)
        parts = children(tree)
        return tree if parts is None else _like(tree, {key: convert(part) for key, part in parts.items()})

    return convert(example)


def _is_numbers(tree: Any) -> bool:
    return (
        bool(tree) and all(map(_is_numbers, tree))
        if isinstance(tree, list)
        else isinstance(tree, (int, float))
    )


def space_of(tree: Any, batched: bool = False) -> Space:
    parts = children(tree)
    if parts is None and is_array(tree):
        array = as_numpy(tree)
        return spaces.box(array.shape[batched:], array.dtype)
    if parts is None:
        return spaces.Constant(_as_json(tree))
    nested = {key: space_of(part, batched) for key, part in parts.items()}
    return spaces.Tuple(tuple(nested.values())) if type(tree) in (tuple, list) else spaces.Dict(nested)


def _as_json(value: Any) -> Any:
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
