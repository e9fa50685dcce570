"""The body of one C function while it is being written: its statements, and where each value lies."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from policyport.contract.errors import InputError
from policyport.graph.primitives import FLOAT, Shape
from policyport.graph.program import Value
from policyport.graph.weights import Float16Weights
from policyport.targets.c import tasks, text
from policyport.targets.c.unit import Unit
from policyport.targets.c.views import Buffer, View, merge_axes

MOST_LANES = 16  # of any instruction set's vector
_MAX_ELEMENTS = 2**30  # the kernels count in int
_ALIGNMENT = 64


class Body:
    """A function's statements, in steps. A buffer lives from the first step that names it to the last."""

    def __init__(self, unit: Unit, has_threads: bool = False) -> None:
        self.views: dict[Value, View] = {}
        self.kernels, self.function = unit.kernels, unit.function
        self.streams_weights = False  # whether they are too large to stay in the first cache
        self.most_tasks, self.thread_bytes = 1, 0  # of any step; and the scratch space of a further task
        self._unit, self._has_threads = unit, has_threads
        self._weights: set[Buffer] = set()
        self._temporaries: dict[Buffer, str | None] = {}  # with its place, if that is not the workspace
        self._lives: dict[Buffer, range] = {}
        self._steps: list[list[str]] = []
        self._depths: list[int] = []  # of each step, in blocks
        self._depth = 0

    @property
    def weight_bytes(self) -> int:
        return sum(buffer.size * buffer.dtype.itemsize for buffer in self._weights)

    def new(self, shape: Shape, dtype: np.dtype = FLOAT) -> View:
        if math.prod(shape) > _MAX_ELEMENTS:
            raise InputError(f"A tensor of shape {shape} is too large for C. Leave c out of --to.")
        buffer = Buffer(f"t{len(self._temporaries)}", dtype, math.prod(shape))
        self._temporaries[buffer] = None
        return View.whole(buffer, shape)

    def constant(self, array: np.ndarray, remark: str) -> View:
        buffer = self._unit.constants.add(array, remark)
        self._weights.add(buffer)
        return View.whole(buffer, array.shape)

    def weights(self, value: Value, array: np.ndarray, remark: str) -> View:
        """Store `array`, some arrangement of the constant `value`, in that value's precision."""
        if not isinstance(value, Float16Weights):
            return self.constant(array, remark)
        halves = np.pad(array.astype(np.float16).ravel().view(text.HALF_BITS), (0, MOST_LANES))
        return View.whole(self.constant(halves, f"{remark}, float16").buffer, array.shape)

    def view(self, value: Value) -> View:
        """View `value` with any strides. A constant that repeats along an axis is stored once."""
        if value.const is None:
            return self.views[value]
        return self.constant(without_repeats(value.const), describe(value)).broadcast(value.shape)

    def dense(self, value: Value) -> View:
        """View `value` in row-major order, after a copy if it did not lie so."""
        if value.const is not None:
            return self.constant(value.const, describe(value))
        self.views[value] = self.contiguous(self.views[value])
        return self.views[value]

    def contiguous(self, view: View) -> View:
        if view.is_contiguous:
            return view.reshape(view.shape) or view  # with row-major strides on axes of size 1 too
        return self.copied(view)

    def copied(self, view: View) -> View:
        copy, parts = self.new(view.shape, view.dtype), self.tasks_for(elements=view.size)
        self.add(f"rearrange {list(view.shape)}", self.copy(copy, view, parts), parts)
        return copy

    def copy(self, to: View, source: View, parts: int = 1) -> list[str]:
        """Return the statements that copy one view into another, or one of several `parts` of that."""
        (to, source), is_shared = merge_axes(to, source), parts > 1
        at, (*outer, count) = text.counters(to.shape), to.shape
        if to.strides[-1] == source.strides[-1] == 1 and count > 1 and (outer or not is_shared):
            pointers = f"{self.pointer(to, at[:-1])}, {self.pointer(source, at[:-1])}"
            line = f"memcpy({pointers}, {count} * sizeof({text.C_TYPES[to.dtype]}));"
            return text.loops(outer, [line], is_shared=is_shared)
        if to.dtype == FLOAT and count >= 8 and to.strides[-1] == 1 and 1 in source.strides[:-1]:
            return self._transpose(to, source, source.strides.index(1), parts)
        line = f"{self.element(to, at)} = {self.element(source, at)};"
        return text.loops(to.shape, [line], is_shared=is_shared)

    def _transpose(self, to: View, source: View, axis: int, parts: int) -> list[str]:
        self.kernels.add("transpose.h")
        others = [other for other in range(len(to.shape) - 1) if other != axis]
        outer = to.axes(others).shape
        y, x = (self.pointer(side.axes(others), text.counters(outer)) for side in (to, source))
        arguments = f"{y}, {to.strides[axis]}, {x}, {source.strides[-1]}, {to.shape[axis]}, {to.shape[-1]}"
        return text.loops(outer, [f"pp_transpose({arguments}, {text.part(parts)});"])

    def pointer(self, view: View | None, counters: Sequence[str] = ()) -> str:
        if view is None:
            return "NULL"
        return f"{self._use(view.buffer)} + {view.index(counters)}".removesuffix(" + 0")

    def element(self, view: View, counters: Sequence[str] = ()) -> str:
        return f"{self._use(view.buffer)}[{view.index(counters)}]"

    def _use(self, buffer: Buffer) -> str:
        now = len(self._steps)
        self._lives[buffer] = range(self._lives[buffer].start if buffer in self._lives else now, now + 1)
        return buffer.name

    def tasks_for(self, multiplications: int = 0, elements: int = 0) -> int:
        """Say how many threads a step of this size can keep busy."""
        worth = multiplications // tasks.MULTIPLICATIONS_PER_TASK + elements // tasks.ELEMENTS_PER_TASK
        return min(max(worth, 1), tasks.MOST_TASKS) if self._has_threads else 1

    def add(self, remark: str, lines: Sequence[str], parts: int = 1, scratch: View | None = None) -> None:
        """End the step whose pointers and elements were just asked for.

        With several `parts`, the lines do only the one that C's `part` names, and each has its own `scratch`.
        """
        if parts > 1:
            used = [buffer for buffer, life in self._lives.items() if len(self._steps) in life]
            lines = tasks.outlined(self._unit, lines, used, scratch.buffer if scratch else None, parts)
            self.most_tasks = max(self.most_tasks, parts)
            self.thread_bytes = max(self.thread_bytes, _bytes(scratch.buffer) if scratch else 0)
        self._steps.append([text.comment(remark), *lines])
        self._depths.append(self._depth)

    def add_vector_loops(self, remark: str, shape: Shape, lines: Sequence[str], reads: int = 1) -> None:
        """End a step that does `lines` for each vector of `shape`, and `reads` that many numbers for each."""
        parts = self.tasks_for(elements=math.prod(shape) * reads)
        self.add(remark, text.vector_loops(shape, lines, parts > 1), parts)

    @contextmanager
    def block(self, remark: str, head: str, kept: Iterable[View]) -> Iterator[None]:
        """Put the steps that are added inside into a block. Nothing overwrites `kept` before its end."""
        buffers = [view.buffer for view in kept]
        for buffer in buffers:
            self._use(buffer)
        self.add(remark, [f"{head} {{"])
        self._depth += 1
        yield
        self._depth -= 1
        for buffer in buffers:
            self._use(buffer)
        self._steps.append(["}"])
        self._depths.append(self._depth)

    def move(self, view: View, place: Buffer) -> bool:
        """Compute `view` directly in `place`, if it is a whole temporary and `place` is free by then."""
        buffer = view.buffer
        movable = buffer in self._temporaries and self._temporaries[buffer] is None
        if not (movable and view.is_contiguous and view.size == buffer.size):
            return False
        if place in self._lives and self._lives[place].stop > self._lives[buffer].start:
            return False
        self._temporaries[buffer] = place.name
        return True

    def finish(self) -> tuple[list[str], int]:
        """Return the statements, and the bytes that they need at `workspace`."""
        lives = {buffer: self._lives[buffer] for buffer, place in self._temporaries.items() if place is None}
        offsets, workspace_bytes = _lay_out(lives)
        steps = [list(step) for step in self._steps]
        for buffer, place in reversed(self._temporaries.items()):
            kind = text.C_TYPES[buffer.dtype]
            place = place or f"({kind} *)(void *)(memory + {offsets[buffer]})"
            steps[self._lives[buffer].start].insert(1, f"{kind} *const {buffer.name} = {place};")
        start = "char *const memory = pp_aligned(workspace);" if lives else "(void)workspace;"
        lines = [start]
        for step, depth in zip(steps, self._depths, strict=True):
            if step != ["}"] and not lines[-1].endswith("{"):
                lines.append("")
            lines += ["    " * depth + line for line in step]
        return lines, workspace_bytes


def without_repeats(array: np.ndarray) -> np.ndarray:
    """Return the smallest array that broadcasts to `array`, bit for bit."""
    bits = array.view(f"u{array.itemsize}")
    for axis in range(array.ndim):
        if (bits == bits.take([0], axis)).all():
            bits = bits.take([0], axis)
    return bits.view(array.dtype)


def describe(value: Value) -> str:
    return f"{value.name or 'constant'} {list(value.shape)}"


def _lay_out(lives: Mapping[Buffer, range]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset in the workspace, and the workspace's size, in bytes."""
    offsets: dict[Buffer, int] = {}
    end = 0
    # Each C type gets a region of its own, since compilers assume that different types never overlap.
    for kind in dict.fromkeys(text.C_TYPES.values()):
        region = {buffer: life for buffer, life in lives.items() if text.C_TYPES[buffer.dtype] == kind}
        offsets |= _place(region, end)
        end = max((offsets[buffer] + _bytes(buffer) for buffer in region), default=end)
    return offsets, end + _ALIGNMENT  # with room to align whatever memory the caller gives


def _place(lives: Mapping[Buffer, range], start: int) -> dict[Buffer, int]:
    """Place the largest buffer first, each in the first gap between those that live at the same time."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=_bytes, reverse=True):
        life = lives[buffer]
        rivals = [x for x in offsets if lives[x].start < life.stop and life.start < lives[x].stop]
        offset = start
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + _bytes(buffer) <= offsets[rival]:
                break
            offset = max(offset, offsets[rival] + _bytes(rival))
        offsets[buffer] = offset
    return offsets


def _bytes(buffer: Buffer) -> int:
    return -(-buffer.size * buffer.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
