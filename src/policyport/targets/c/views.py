"""Where a tensor's elements lie. Slicing, transposing and broadcasting change a view and move nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyport.graph.primitives import Shape


@dataclass(eq=False)
class Buffer:
    """A C array. `name` is an expression for it."""

    name: str
    dtype: np.dtype
    size: int


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape  # in elements
    offset: int = 0

    @classmethod
    def whole(cls, buffer: Buffer, shape: Shape) -> View:
        return cls(buffer, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def is_contiguous(self) -> bool:
        return merge_axes(self)[0].strides == (1,)

    def axes(self, chosen: Sequence[int]) -> View:
        """View the chosen axes in that order, at position zero of all others."""
        shape, strides = (tuple(side[axis] for axis in chosen) for side in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def split(self, chosen: Sequence[int]) -> tuple[View, View]:
        """View the other axes, and the chosen ones."""
        return self.axes([axis for axis in range(len(self.shape)) if axis not in chosen]), self.axes(chosen)

    def broadcast(self, shape: Shape) -> View:
        strides = tuple(0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides)

    def slice(self, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None = None) -> View:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = tuple(a * b for a, b in zip(self.strides, steps or [1] * len(shape), strict=True))
        return View(self.buffer, shape, strides, offset)

    def along(self, axis: int, start: int, length: int) -> View:
        """Slice one axis."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def reshape(self, shape: Shape) -> View | None:
        """View the elements in `shape`, or return None if they would have to move."""
        (merged,) = merge_axes(self)
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def flat(self) -> View:
        """View contiguous elements as one row."""
        return replace(self, shape=(self.size,), strides=(1,))

    def index(self, counters: Sequence[str] = ()) -> str:
        """Return the position in the buffer, given a counter for each of the first axes."""
        pairs = zip(counters, self.strides, strict=False)
        terms = [name if step == 1 else f"{name} * {step}" for name, step in pairs if step and name != "0"]
        return " + ".join([str(self.offset), *terms] if self.offset else terms) or "0"


def merge_axes(*views: View) -> list[View]:
    """Give views of one shape as few axes as all of them allow, and at least one."""
    shape: list[int] = []
    strides: list[Shape] = []
    for axis, size in enumerate(views[0].shape):
        if size == 1:
            continue
        steps = tuple(view.strides[axis] for view in views)
        if strides and strides[-1] == tuple(step * size for step in steps):
            size *= shape.pop()
            strides.pop()
        shape.append(size)
        strides.append(steps)
    by_view = zip(*strides or [(1,) * len(views)], strict=True)
    return [
        replace(view, shape=tuple(shape or [1]), strides=steps)
        for view, steps in zip(views, by_view, strict=True)
    ]
