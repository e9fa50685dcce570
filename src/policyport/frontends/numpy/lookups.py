"""Indexing an array by a traced integer, as a ring buffer or a table of poses does."""

from typing import Any

import numpy as np

from policyport.frontends.numpy.array import PastTheEnd, Traced, UntraceableError
from policyport.frontends.numpy.functions import take
from policyport.frontends.patches import Patch
from policyport.graph.builder import Tensor

_GET, _SET = Traced.__getitem__, Traced.__setitem__


class Table(np.ndarray):
    """A constant array that a traced integer may index."""

    def __getitem__(self, key: Any) -> Any:
        index, rest = _split(key)
        if index is None:
            return super().__getitem__(key)
        rows = take(np.asarray(self), _within(index, len(self)), 0)
        return rows[(*[slice(None)] * index.ndim, *rest)] if rest else rows


class _Row(Traced):
    """A view of the row of `array` at a traced `index`."""

    def __init__(self, array: Traced, index: Traced) -> None:
        self._array = array
        is_chosen = np.arange(len(array)) == _within(index, len(array))
        self._is_chosen = is_chosen.reshape(-1, *[1] * (array.ndim - 1))
        super().__init__(self.tensor, array.dtype)

    @property
    def tensor(self) -> Tensor:
        row = np.where(self._is_chosen, self._array, 0).sum(0)
        return row.astype(self._array.dtype).tensor

    def overwrite(self, value: Traced) -> None:
        updated: Any = np.where(self._is_chosen, value.astype(self.dtype), self._array)
        self._array.overwrite(updated)


def patches() -> list[Patch]:
    return [Patch(Traced, "__getitem__", _get), Patch(Traced, "__setitem__", _set)]


def _get(array: Traced, key: Any) -> Any:
    index, rest = _split(key)
    if index is None:
        return _GET(array, key)
    if index.ndim:
        return np.stack([array[(one, *rest)] for one in index])
    found = _Row(array, index)[rest]
    return found if found.ndim else found.copy()  # a single number is no view


def _set(array: Traced, key: Any, value: Any) -> None:
    index, rest = _split(key)
    if index is None or index.ndim:
        _SET(array, key, value)
    else:
        _Row(array, index)[rest] = value


def _split(key: Any) -> tuple[Traced | None, tuple[Any, ...]]:
    """Give the traced integers that `key` starts with, if any, and the rest of it."""
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    if not (isinstance(first, Traced) and first.dtype.kind in "iu"):
        return None, ()
    if any(np.ndim(part) for part in rest):
        raise UntraceableError("it indexes by a value and by another array at once")
    return first, tuple(rest)


def _within(index: Traced, length: int) -> Any:
    """Branch on whether `index` fits. Each way is computed for every row, so it is kept in bounds anyway."""
    if not ((index.astype(int) >= -length) & (index.astype(int) < length)).all():
        raise PastTheEnd(f"an index is out of bounds for an axis of size {length}")
    return np.clip(index.astype(int), -length, length - 1) % length
