"""The places in which a module's code can keep something between calls, and telling when one has changed."""

import inspect
import itertools
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_SEQUENCES = (list, tuple, deque)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_DEEPEST, _MOST_ITEMS, _MOST_ELEMENTS = 4, 256, 2**16  # past plain objects; in a container; in an array


@dataclass(frozen=True)
class Slot:
    value: Any  # as it was found
    mark: Any  # which differs once anything has been written to it
    set: Callable[[Any], None]


def slots_of(module: torch.nn.Module, ran: Mapping[CodeType, dict[str, Any]]) -> dict[str, Slot]:
    """Find, by name, the attributes and buffers of `module`, and the globals of the code that `ran`."""
    search = _Search()
    search.enter("", module, 0)
    for code, names in ran.items():
        for name in filter(names.__contains__, code.co_names):
            search.add(f"the global {name}", names[name], partial(names.__setitem__, name), _DEEPEST - 2)
    return search.found


class _Search:
    def __init__(self) -> None:
        self.found: dict[str, Slot] = {}
        self._seen: set[int] = set()

    def add(self, name: str, value: Any, setter: Callable[[Any], None], depth: int) -> None:
        if not (inspect.ismodule(value) or inspect.isclass(value)):
            self.found[name] = Slot(value, _mark(value), setter)
            self.enter(name, value, depth)

    def enter(self, name: str, owner: Any, depth: int) -> None:
        if id(owner) in self._seen or depth > _DEEPEST or isinstance(owner, (torch.Tensor, *GENERATORS)):
            return
        self._seen.add(id(owner))
        for key, value, setter in _held_by(owner):
            is_layer = isinstance(value, torch.nn.Module)
            self.add(f"{name}.{key}".removeprefix("."), value, setter, depth if is_layer else depth + 1)
        if isinstance(owner, _SEQUENCES) and len(owner) <= _MOST_ITEMS:
            for index, item in enumerate(owner):
                self.enter(f"{name}[{index}]", item, depth + 1)
        if isinstance(owner, torch.nn.Module) and not type(owner).__module__.startswith("torch."):
            self.enter(type(owner).__name__, type(owner), _DEEPEST - 1)


def _held_by(owner: Any) -> Iterator[tuple[Any, Any, Callable[[Any], None]]]:
    if inspect.isfunction(owner):
        for key, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                yield key, cell.cell_contents, partial(setattr, cell, "cell_contents")
    elif inspect.isclass(owner):
        own = {key: value for key, value in vars(owner).items() if not key.startswith("__")}
        yield from ((key, value, partial(setattr, owner, key)) for key, value in own.items())
    elif not isinstance(owner, torch.jit.ScriptModule):
        holders, is_module = (
            [owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})],
            isinstance(owner, torch.nn.Module),
        )
        holders += [owner._buffers, owner._parameters, owner._modules] if is_module else []
        for holder in holders:
            if isinstance(holder, dict) and (is_module or len(holder) <= _MOST_ITEMS):
                keys = (key for key in list(holder) if not (is_module and key in _OF_EVERY_MODULE))
                yield from ((key, holder[key], partial(holder.__setitem__, key)) for key in keys)


def _mark(value: Any, depth: int = 0) -> Any:
    if isinstance(value, torch.Tensor):  # a write through `.data` shows only in the values
        is_plain = not (torch.nn.parameter.is_lazy(value) or value.is_inference() or value.is_sparse)
        is_small = is_plain and value.numel() <= _MOST_ELEMENTS
        return (
            id(value),
            is_plain and value._version,
            is_small and not value.is_meta and value.detach().cpu().double().numpy().tobytes(),
        )
    if isinstance(value, np.ndarray):
        return id(value), value.size <= _MOST_ELEMENTS and value.tobytes()
    if isinstance(value, _SEQUENCES) and depth < _DEEPEST:
        return len(value), [_mark(item, depth + 1) for item in list(value)[-_MOST_ITEMS:]]
    if isinstance(value, GENERATORS):
        return generator_state(value)
    if isinstance(value, (dict, set)):
        return id(value), len(value)
    return repr(value) if isinstance(value, (int, float, str, np.generic, itertools.count)) else id(value)


def generator_state(generator: Any) -> bytes:
    """`generator` may also be the module `random` or `numpy.random`."""
    read = getattr(generator, "getstate", None) or getattr(generator, "get_state", None)
    with suppress(NotImplementedError):  # SystemRandom has none
        return pickle.dumps(read() if read else generator.bit_generator.state)
    return b""


def with_numbers(value: Any, number: float | None = None) -> Any:
    """Copy `value` with `number` in the place of all of its own, or without one just as it is."""
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(with_numbers(value.data, number), requires_grad=False)
    if isinstance(value, torch.Tensor):
        return value.clone() if number is None else torch.full(value.shape, number).to(value.dtype)
    if isinstance(value, np.ndarray):
        return value.copy() if number is None else np.full(value.shape, number).astype(value.dtype)
    if type(value) in _SEQUENCES:
        items = [with_numbers(item, number) for item in value]
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
    if isinstance(value, itertools.count):
        return itertools.count(int(number or 0))
    kind: Any = type(value)
    return kind(number) if number is not None and isinstance(value, (int, float, np.number)) else value
