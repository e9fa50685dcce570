"""Turn what a module keeps in its own attributes and buffers into state."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.spaces import contract_dtype
from policyport.frontends import trees
from policyport.frontends.initial_memory import keep_as_saved
from policyport.frontends.patches import own_randomness
from policyport.frontends.purity.examining import memory_error
from policyport.frontends.purity.values import contents, with_numbers
from policyport.frontends.pytorch.copies import private_copy, traceable_copy
from policyport.frontends.pytorch.purity import examine
from policyport.frontends.pytorch.resets import find_resets, left_to_zero, reset, resets_of_memory
from policyport.frontends.pytorch.substitutes import traceable_pytorch
from policyport.frontends.pytorch.ways import Ways

_Call = Callable[[Module], Any]  # makes one forward pass with a copy of the module


def start_episode(module: Module, call: _Call, facts: Facts) -> dict[str, np.ndarray]:
    """Find the memory of `module`, and set it as an episode starts. Return its values then, by name.

    Raises:
        InputError: The module keeps memory that cannot be state, or acts on a clock or on Python's draws.
    """
    resets = find_resets(module, partial(private_copy, module))
    probe = _reset_copy(module, resets, seed=0)
    remembered = examine(probe, partial(call, probe)).remembered
    if not (remembered := _on_other_ways(module, resets, call) | remembered):
        own = ["reset"]
        if "reset" in resets and not _act_alike(module, _reset_copy(module, own, seed=0), call):
            keep_as_saved(facts, own)
        return {}
    initial_memory(probe, remembered)  # which refuses what is no attribute, before any is set

    def after_reset(memory: Mapping[str, Any], methods: Sequence[str]) -> dict[str, Any]:
        with holding(probe, memory) as kept:
            reset(probe, methods)
        return kept

    if resets := resets_of_memory(module, resets, remembered, after_reset):
        _reset(module, resets, remembered, call, facts)
    start = initial_memory(_with_zeros_for_none(module, remembered, call), remembered)
    for name in left_to_zero(remembered, after_reset, start, resets, facts):
        _set(module, name, with_numbers(attrgetter(name)(module), 0))
        start[name] = np.zeros_like(start[name])
    return start


def _on_other_ways(module: Module, resets: Sequence[str], call: _Call) -> dict[str, Any]:
    """Find the memory that shows only on sides of branches that the example does not take."""
    explored, probe = (_reset_copy(module, resets, seed=0) for _ in range(2))
    with traceable_pytorch(), suppress(InputError):  # tracing meets that again, and explains it
        ways = Ways.through(explored, partial(call, explored), lambda _: 2)
        if any(way.taken for way in ways.all):
            return examine(probe, partial(call, probe), ways).remembered
    return {}


def _reset(module: Module, resets: list[str], memory: Iterable[str], call: _Call, facts: Facts) -> None:
    """Call `resets`. If they draw something that is no memory, such as a goal, that stays as it is."""
    one, other = (_reset_copy(module, resets, seed) for seed in (0, 1))
    start = {}
    for name in memory:
        with suppress(AttributeError):  # `initial_memory` refuses one that only a step creates
            start[name] = attrgetter(name)(one)
            _set(other, name, start[name])
    if _act_alike(one, other, call):
        with own_randomness(0):
            reset(module, resets)
        return
    keep_as_saved(facts, resets)
    for name, value in start.items():
        _set(module, name, value)


def _reset_copy(module: Module, resets: Sequence[str], seed: int) -> Module:
    copy = traceable_copy(module)
    with own_randomness(seed):
        reset(copy, resets)
    return copy


def _act_alike(one: Module, other: Module, call: _Call) -> bool:
    def first_steps(copy: Module) -> list[Any]:
        with own_randomness(0):
            return [contents(list(trees.leaves(call(copy)).values())) for _ in range(2)]

    return first_steps(traceable_copy(one)) == first_steps(traceable_copy(other))


def _with_zeros_for_none(module: Module, remembered: Mapping[str, Any], call: _Call) -> Module:
    """Copy `module` with zeros where its memory starts as None, if it then acts alike.

    The reference keeps the None, so verification checks that on other inputs too.
    """
    filled = traceable_copy(module)
    for name, later in remembered.items():
        with suppress(AttributeError):
            if attrgetter(name)(filled) is None and torch.is_tensor(later):
                _set(filled, name, torch.zeros_like(later))
    return filled if _act_alike(filled, module, call) else module


def initial_memory(untouched: Module, remembered: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Give what each of the attributes `remembered` holds in `untouched`, in the shape that it has later.

    Raises:
        InputError: One is no tensor or number of a fixed shape, or no attribute of the module.
    """
    initial = {}
    for name, later in remembered.items():
        first = None
        with suppress(AttributeError):
            first = attrgetter(name)(untouched)
        if not all(isinstance(value, (torch.Tensor, int, float)) for value in (first, later)):
            raise memory_error([name], ", since it is not always a tensor or a number of the module's own")
        start, then = trees.as_numpy(first), trees.as_numpy(later)
        dtype = np.result_type(start, then)
        dtype = dtype if dtype == np.int64 else np.dtype(contract_dtype(dtype))
        try:
            initial[name] = np.broadcast_to(start, then.shape).astype(dtype)
        except ValueError:
            raise memory_error([name], ", since its shape changes") from None
    return initial


def plain_tensors(module: Module, names: Collection[str]) -> dict[str, torch.Tensor]:
    """Pick, of the attributes `names`, the tensors that are neither buffers nor parameters."""
    held = {
        f"{path}.{key}".removeprefix("."): value
        for path, part in module.named_modules()
        for key, value in vars(part).items()
    }
    return {name: held[name] for name in names if torch.is_tensor(held.get(name))}


@contextmanager
def holding(module: Module, memory: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Put copies of `memory` into the attributes of those names. Give a dict that gets their last values."""
    earlier, latest = {name: attrgetter(name)(module) for name in memory}, dict[str, Any]()
    for name, value in memory.items():
        is_tensor = isinstance(earlier[name], torch.Tensor) and isinstance(value, torch.Tensor)
        keeps_type = is_tensor and earlier[name].is_floating_point() == value.is_floating_point()
        _set(module, name, with_numbers(value.to(earlier[name].dtype) if keeps_type else value))
    try:
        yield latest
        for name, held in memory.items():
            value = attrgetter(name)(module)
            latest[name] = torch.tensor(value) if torch.is_tensor(held) and np.isscalar(value) else value
    finally:
        for name, value in earlier.items():
            _set(module, name, value)


def _set(module: Module, name: str, value: Any) -> None:
    path, _, last = name.rpartition(".")
    owner = attrgetter(path)(module) if path else module
    holders = (getattr(owner, kind, {}) for kind in ("_buffers", "_parameters"))
    next((holder for holder in holders if last in holder), vars(owner))[last] = value
