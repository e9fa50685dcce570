"""Compare and copy whatever a policy may keep: numbers, containers, and any library's arrays."""

import copy
import datetime
import enum
import random
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
SEQUENCES = (list, tuple, deque)
NUMBERS = (int, float, np.number)
PLAIN = (*NUMBERS, str, bytes, np.bool_, enum.Enum, datetime.date, datetime.time, datetime.timedelta)
MOST_ELEMENTS = 2**16  # of an array or a container whose contents are compared
_DEEPEST = 4


def is_torch(value: Any, kind: str) -> bool:
    """Tell whether `value` is a Tensor, Parameter, Module or ScriptModule, without importing PyTorch."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    return isinstance(value, getattr({"Tensor": torch, "ScriptModule": torch.jit}.get(kind, torch.nn), kind))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value, "Tensor") or _is_immutable_array(value)


def _is_immutable_array(value: Any) -> bool:
    """Tell whether `value` is a tensor of JAX or TensorFlow."""
    jax, tensorflow = sys.modules.get("jax"), sys.modules.get("tensorflow")
    return isinstance(value, (getattr(jax, "Array", ()), getattr(tensorflow, "Tensor", ())))


def array_contents(array: Any) -> Any:
    """Give the shape and the values of an array. Of a large one, a sample and the sum stand for them."""
    with suppress(Exception):  # lazy, sparse and traced tensors have no values to read
        if is_torch(array, "Tensor"):
            array = array.detach().cpu()
            array = array.double() if array.is_floating_point() and array.element_size() < 4 else array
        values = np.asarray(array)
        if values.size <= MOST_ELEMENTS:
            return values.shape, values.tobytes()
        return values.shape, values.flat[:: values.size // 256].tobytes(), values.sum().tobytes()
    return None


def contents(value: Any, of_array: Callable[[Any], Any] = array_contents, depth: int = 0) -> Any:
    """Give something that is equal for equal values. An object's attributes are slots of their own."""
    if is_array(value):
        return of_array(value)
    if isinstance(value, PLAIN):
        return str(value)
    if isinstance(value, (dict, set, *SEQUENCES)) and depth < _DEEPEST:
        items = list(value.items() if isinstance(value, dict) else value)
        return len(items), tuple(contents(item, of_array, depth + 1) for item in items[-MOST_ELEMENTS:])
    return getattr(value, "__qualname__", None) if callable(value) else type(value).__name__


def mark_of(value: Any, depth: int = 0) -> Any:
    """Give something that differs once `value` has been written to or replaced, even by an equal one."""
    if is_torch(value, "Tensor"):  # a write through `.data` shows only in the values
        with suppress(Exception):  # a lazy tensor has no size, and one from inference mode no version
            return id(value), value.numel() <= MOST_ELEMENTS and array_contents(value), value._version
    elif isinstance(value, np.ndarray):
        return id(value), value.size <= MOST_ELEMENTS and value.tobytes()
    elif isinstance(value, (dict, *SEQUENCES)) and depth < _DEEPEST:
        items = list(value.values() if isinstance(value, dict) else value)
        return len(items), [mark_of(item, depth + 1) for item in items[-MOST_ELEMENTS:]]
    elif isinstance(value, set):
        return id(value), len(value)
    return str(value) if isinstance(value, PLAIN) else id(value)


def mapped(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copy the containers in `value`, with `change` applied to all else."""
    if depth < _DEEPEST and isinstance(value, (dict, list, deque)):
        duplicate = copy.copy(value)
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            duplicate[key] = mapped(item, change, depth + 1)
        return duplicate
    if depth < _DEEPEST and type(value) is tuple:
        return tuple(mapped(item, change, depth + 1) for item in value)
    if depth < _DEEPEST and isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(item, change, depth + 1) for item in value)
    return change(value)


def with_numbers(value: Any, number: float | None = None) -> Any:
    """Copy `value` with `number` in the place of all of its own, or without one just as it is."""
    return mapped(value, _copied if number is None else lambda leaf: _filled(leaf, number))


def _copied(leaf: Any) -> Any:
    if is_torch(leaf, "Parameter"):
        return sys.modules["torch"].nn.Parameter(leaf.data.clone(), requires_grad=False)
    if is_torch(leaf, "Tensor"):
        return leaf.clone()
    return copy.copy(leaf) if isinstance(leaf, (np.ndarray, set)) else leaf


def _filled(leaf: Any, number: float) -> Any:
    if is_torch(leaf, "Tensor"):
        return _copied(leaf).detach().copy_(sys.modules["torch"].tensor(number))
    if isinstance(leaf, (np.ndarray, np.number)):
        return np.full(leaf.shape, number).astype(leaf.dtype)[() if isinstance(leaf, np.number) else ...]
    if _is_immutable_array(leaf):
        with suppress(Exception):  # a key, or a tensor that a finished trace has left behind
            return leaf * 0 + np.asarray(number).astype(np.asarray(leaf).dtype)
    return type(leaf)(number) if type(leaf) in (int, float, bool) else _copied(leaf)
