"""Turning what a module keeps in its own attributes and buffers into state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from policyport.contract.spaces import contract_dtype
from policyport.frontends import trees
from policyport.frontends.purity.trials import memory_error
from policyport.frontends.purity.values import with_numbers


def initial_memory(untouched: torch.nn.Module, remembered: Mapping[str, Any]) -> dict[str, np.ndarray]:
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
        try:
            initial[name] = np.broadcast_to(start, then.shape).astype(
                contract_dtype(np.result_type(start, then))
            )
        except ValueError:
            raise memory_error([name], ", since its shape changes") from None
    return initial


@contextmanager
def holding(module: torch.nn.Module, memory: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Put copies of `memory` into the attributes of those names. Gives a dict that gets their last values."""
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


def _set(module: torch.nn.Module, name: str, value: Any) -> None:
    path, _, last = name.rpartition(".")
    owner = attrgetter(path)(module) if path else module
    holders = (getattr(owner, kind, {}) for kind in ("_buffers", "_parameters"))
    next((holder for holder in holders if last in holder), vars(owner))[last] = value
