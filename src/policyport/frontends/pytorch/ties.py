"""Run PyTorch with a chosen order of equal values, where it leaves that order open.

This works beneath Python, so it also reaches TorchScript, and shares nothing with how such ops are traced.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_OPS = ("topk", "sort", "kthvalue", "median")  # argsort and msort reach here as sort
_ALWAYS_STABLE = 16  # PyTorch sorts up to this many values by insertion


class TieOrder(TorchDispatchMode):
    """In this mode the first of equals comes first, as in every export, but last in the op `reversed_in`."""

    def __init__(self, reversed_in: str | None = None) -> None:
        super().__init__()
        self._reversed_in = reversed_in
        self.used: dict[str, bool] = {}  # each such op that ran, and whether another order gave other indices

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        if name not in _OPS or not isinstance(result, tuple):
            return result
        formal = func._schema.arguments
        given = {x.name: x.default_value for x in formal}
        given |= dict(zip(given, args, strict=False)) | (kwargs or {})
        x, axis = given["self"], given["dim"]
        if not x.ndim or (name == "sort" and (given.get("stable") or x.shape[axis] <= _ALWAYS_STABLE)):
            return result
        first, last = _indices(name, given, is_reversed=False), _indices(name, given, is_reversed=True)
        self.used[name] = self.used.get(name, False) or not torch.equal(first, last)
        indices = last if name == self._reversed_in else first
        values, places = result
        values.copy_(x.gather(axis, indices).reshape(values.shape))
        places.copy_(indices.reshape(places.shape))
        return result


def _indices(name: str, given: dict[str, Any], is_reversed: bool) -> torch.Tensor:
    x, axis = given["self"], given["dim"]
    length, descending = x.shape[axis], bool(given.get("largest") or given.get("descending"))
    order = (x.flip(axis) if is_reversed else x).sort(dim=axis, descending=descending, stable=True).indices
    order = length - 1 - order if is_reversed else order
    if name == "topk":
        best = order.narrow(axis, 0, given["k"])
        return best.flip(axis) if is_reversed and not given["sorted"] else best  # even unequal ones may swap
    if name == "median":  # which is NaN if any value is, and those sort last
        middle, end = order.narrow(axis, (length - 1) // 2, 1), order.narrow(axis, length - 1, 1)
        return torch.where(x.gather(axis, end).isnan(), end, middle)
    return order if name == "sort" else order.narrow(axis, given["k"] - 1, 1)
