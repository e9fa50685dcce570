"""Ops that make, measure or rearrange tensors, and sequences of them."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.graph import ops
from policyport.graph.lower.registry import Static, expect, ints, rule, rules, scalar, static
from policyport.graph.primitives import INT, LONG
from policyport.graph.program import Value, constant

_SHAPE = "The shape must not depend on the input's values."


@rule("Constant")
def _constant(**attributes: Any) -> Value:
    (value,) = attributes.values()
    return value if isinstance(value, Value) else constant(value, np.asarray(value).dtype)


@rule("ConstantOfShape", _SHAPE)
def _constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    return ops.full(ints(shape), 0) if value is None else ops.full(ints(shape), scalar(value), value.dtype)


@rule("Range", "The length must not depend on the input's values.")
def _range(start: Value, limit: Value, delta: Value, **_: Any) -> Value:
    return constant(np.arange(scalar(start), scalar(limit), scalar(delta)), start.dtype)


@rule("EyeLike")
def _eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    return constant(np.eye(x.shape[0], x.shape[1], k), ir.DataType(dtype).numpy() if dtype else x.dtype)


@rule("Dropout", "Not in training mode.")
def _dropout(x: Value, ratio: Static = 0.5, training: Static = 0, **_: Any) -> tuple[Value, Value]:
    expect(not scalar(training) or scalar(ratio) == 0, "in training mode it is random")
    return x, ops.full(x.shape, True, bool)


@rule("Reshape", _SHAPE)
def _reshape(x: Value, shape: Static, *, allowzero: int = 0) -> Value:
    return ops.reshape(x, [n if n or allowzero else x.shape[axis] for axis, n in enumerate(ints(shape))])


@rule("Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Value:
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze", _SHAPE)
def _squeeze(x: Value, axes: Static | None = None) -> Value:
    shape = [n for n in x.shape if n != 1] if axes is None else np.delete(x.shape, ints(axes)).tolist()
    return ops.reshape(x, shape)


@rule("Unsqueeze", _SHAPE)
def unsqueeze(x: Value, axes: Static) -> Value:
    shape, new = list(x.shape), ints(axes)
    for axis in sorted(ops.axis_of(axis, x.rank + len(new)) for axis in new):
        shape.insert(axis, 1)
    return ops.reshape(x, shape)


@rule("Expand", _SHAPE)
def _expand(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(ints(shape))))


@rule("Tile", _SHAPE)
def _tile(x: Value, repeats: Value) -> Value:
    pairs = list(zip(ints(repeats), x.shape, strict=True))
    spread = ops.broadcast_to(unsqueeze(x, list(range(0, 2 * x.rank, 2))), [n for p in pairs for n in p])
    return ops.reshape(spread, [count * size for count, size in pairs])


@rule("Slice", "The bounds must not depend on the input's values.")
def _slice(
    x: Value, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None
) -> Value:
    count = len(ints(starts))
    chosen = range(count) if axes is None else ints(axes)
    strides = [1] * count if steps is None else ints(steps)
    ranges = [range(size) for size in x.shape]
    for axis, start, end, step in zip(chosen, ints(starts), ints(ends), strides, strict=True):
        if step > 0:
            ranges[axis] = ranges[axis][start:end:step]
        else:  # where Python gives nothing for a start before the front, ONNX starts at the front
            x = ops.slice_axis(x, axis, max(start, -x.shape[axis]), end, step)
            ranges[axis] = range(x.shape[axis])
    return ops.crop(x, ranges)


@rule("Split", _SHAPE)
def _split(
    x: Value, split: Static | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Value, ...]:
    sizes = [math.ceil(x.shape[axis] / outputs)] * outputs if split is None else ints(split)
    return tuple(ops.split(x, sizes, axis))


@rule("Pad", "The amounts must not depend on the input's values.")
def _pad(
    x: Value, pads: Static, value: Static = 0, axes: Static | None = None, *, mode: Any = "constant"
) -> Value:
    amounts = np.zeros((x.rank, 2), int)
    amounts[list(range(x.rank)) if axes is None else ints(axes)] = static(pads).reshape(2, -1).T
    cuts, amounts = np.maximum(-amounts, 0).tolist(), np.maximum(amounts, 0)
    if mode != "constant":
        x = ops.unpad(x, cuts)
        for axis in np.flatnonzero(amounts.any(axis=1)).tolist():
            x = ops.gather(x, np.pad(np.arange(x.shape[axis]), amounts[axis], mode), axis)
        return x
    if isinstance(value, Value) and value.const is None:
        is_inside = ops.pad(ops.full(x.shape, True, bool), amounts)
        return ops.unpad(ops.select(is_inside, ops.pad(x, amounts), value), cuts)
    return ops.unpad(ops.pad(x, amounts, scalar(value) if static(value).size else 0), cuts)


@rule("Trilu")
def _trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = x.shape[-2:]
    diagonal = constant(np.arange(columns) - np.arange(rows)[:, None])
    offset = 0 if k is None else ops.cast(k, INT)
    return ops.select(diagonal >= offset if upper else diagonal <= offset, x, 0)


@rule("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    rows, _, height, width = x.shape
    if mode == "DCR":
        x = ops.transpose(ops.reshape(x, (rows, blocksize, blocksize, -1, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(ops.reshape(x, (rows, -1, blocksize, blocksize, height, width)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, (rows, -1, height * blocksize, width * blocksize))


@rule("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    rows, channels, height, width = x.shape
    x = ops.reshape(x, (rows, channels, height // blocksize, blocksize, width // blocksize, blocksize))
    x = ops.transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(x, (rows, -1, height // blocksize, width // blocksize))


def stack(parts: list[Value], axis: int) -> Value:
    return ops.concat([unsqueeze(x, [axis]) for x in parts], axis)


@rule("SplitToSequence", _SHAPE)
def _split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> list:
    if split is None:
        parts = ops.split(x, [1] * x.shape[axis], axis)
        return parts if keepdims else [_squeeze(part, [axis]) for part in parts]
    if split.rank:
        return ops.split(x, ints(split), axis)
    size, chunk = x.shape[axis], scalar(split)
    return ops.split(x, [min(chunk, size - start) for start in range(0, size, chunk)], axis)


@rule("SequenceInsert", "The position must not depend on the input's values.")
def _sequence_insert(parts: list[Value], x: Value, position: Value | None = None) -> list[Value]:
    at = len(parts) if position is None else scalar(position)
    return [*parts[:at], x, *parts[at:]]


rule("SequenceAt", "The position must not depend on the input's values.")(lambda xs, at: xs[scalar(at)])
rules(
    Identity=lambda x: x,
    Shape=lambda x, *, start=0, end=None: constant(x.shape[start:end], LONG),
    Size=lambda x: constant(x.size, LONG),
    Transpose=lambda x, *, perm=None: ops.transpose(x, range(x.rank)[::-1] if perm is None else perm),
    Concat=lambda *parts, axis: ops.concat(parts, axis),
    SequenceEmpty=lambda *, dtype=0: [],
    SequenceConstruct=lambda *parts: list(parts),
    SequenceLength=lambda parts: constant(len(parts), LONG),
    ConcatFromSequence=lambda parts, *, axis, new_axis=0: (stack if new_axis else ops.concat)(parts, axis),
)
