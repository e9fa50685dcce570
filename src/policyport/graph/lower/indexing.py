"""Gathers, scatters and one-hot. No index, however wild, reaches outside its tensor."""

import math

import numpy as np

from policyport.graph import ops
from policyport.graph.lower.arithmetic import as_number
from policyport.graph.lower.reductions import reduce_min, reduce_prod, take_along
from policyport.graph.lower.registry import rule, scalar
from policyport.graph.lower.shapes import unsqueeze
from policyport.graph.primitives import FLOAT, INT, Shape
from policyport.graph.program import Value, constant


def _from_front(indices: Value, size: int | Shape) -> Value:
    """Count indices from the front, since in ONNX a negative one counts from the end."""
    indices = ops.cast(indices, INT)
    return ops.select(indices < 0, indices + size, indices)


def _flat_positions(indices: Value, sizes: Shape) -> Value:
    """Turn coordinates along the last axis into positions in a flattened block of `sizes`."""
    inside = ops.clip(_from_front(indices, sizes), 0, np.subtract(sizes, 1))
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return ops.reduce_sum(inside * strides, [-1], keepdims=False)


def _corner(x: Value, indices: Value, axis: int) -> Value:
    """Crop `x` to what element-wise indices cover, which may be less than all on the other axes."""
    ranges = [range(size) for size in indices.shape]
    ranges[axis] = range(x.shape[axis])
    return ops.crop(x, ranges)


@rule("Gather")
def _gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, _from_front(indices, x.shape[axis]), axis)


@rule("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    inside = ops.clip(_from_front(indices, x.shape[axis]), 0, x.shape[axis] - 1)
    return take_along(_corner(x, indices, axis), inside, axis)


@rule("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    end = batch_dims + indices.shape[-1]
    leading, indexed = x.shape[:batch_dims], x.shape[batch_dims:end]
    positions = _flat_positions(indices, indexed)
    blocks = np.arange(math.prod(leading)).reshape(leading + (1,) * (positions.rank - batch_dims))
    return ops.gather(ops.reshape(x, (-1, *x.shape[end:])), positions + blocks * math.prod(indexed))


@rule("OneHot", "The depth must not depend on the input's values.")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = int(scalar(depth))
    hot = ops.equal(unsqueeze(_from_front(indices, count), [-1]), np.arange(count))
    if values.const is not None and values.const.tolist() == [0, 1]:
        return ops.move_axis(ops.cast(hot, values.dtype), -1, axis)
    return ops.move_axis(ops.select(hot, ops.gather(values, 1), ops.gather(values, 0)), -1, axis)


# How updates combine: over the updates that hit one element, and what stands for those that miss.
_COMBINE = {
    "add": (ops.reduce_sum, 0),
    "mul": (reduce_prod, 1),
    "max": (ops.reduce_max, -np.inf),
    "min": (reduce_min, np.inf),
}


def _hits(positions: Value, size: int) -> Value:
    """Return whether each update is aimed at each element, as [P, U, N, R]."""
    return ops.equal(unsqueeze(positions, [2]), np.arange(size)[:, None])


def _scatter(x: Value, positions: Value, updates: Value, reduction: str) -> Value:
    """Write `updates` [P, U, R] into `x` [P, N, R], at `positions` [P, U, R or 1] along the middle axis."""
    if updates.size == 0:
        return x
    if reduction == "none":
        return _overwrite(x, positions, updates)
    combine, neutral = _COMBINE[reduction]
    most = np.inf if x.dtype == FLOAT else np.iinfo(as_number(x).dtype).max
    fill = max(-most, min(neutral, most))
    offered = ops.select(_hits(positions, x.shape[1]), unsqueeze(as_number(updates), [2]), fill)
    return ops.cast(combine(ops.concat([unsqueeze(as_number(x), [1]), offered], 1), [1], False), x.dtype)


def _overwrite(x: Value, positions: Value, updates: Value) -> Value:
    """Gather each element from the data followed by the updates. The last update to hit it wins."""
    size = x.shape[1]
    kept, written = np.arange(size)[:, None], size + np.arange(updates.shape[1])[:, None]
    if positions.const is None:
        offers = ops.select(_hits(positions, size), constant(written[:, None], FLOAT), kept)
        sources = ops.cast(ops.reduce_max(offers, [1], keepdims=False), INT)
    else:
        table = np.tile(kept, (positions.shape[0], 1, positions.shape[2]))
        np.put_along_axis(table, positions.const, written, axis=1)
        sources = constant(table)
    both = ops.concat([x, updates], 1)
    if sources.size == size:
        return ops.gather(both, ops.reshape(sources, [size]), 1)
    return take_along(both, sources, 1)


@rule("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    indexed, rest = x.shape[: indices.shape[-1]], math.prod(x.shape[indices.shape[-1] :])
    positions = ops.reshape(_flat_positions(indices, indexed), (1, -1, 1))
    y = _scatter(ops.reshape(x, (1, -1, rest)), positions, ops.reshape(updates, (1, -1, rest)), reduction)
    return ops.reshape(y, x.shape)


@rule("ScatterElements")
def _scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = ops.axis_of(axis, x.rank)
    corner = _corner(x, indices, axis)
    blocks = ops.around_axis(corner, axis)
    positions = ops.around_axis(_from_front(indices, x.shape[axis]), axis)
    y = ops.reshape(_scatter(blocks, positions, ops.around_axis(updates, axis), reduction), corner.shape)
    if corner is x:
        return y
    pads = [(0, whole - part) for whole, part in zip(x.shape, corner.shape, strict=True)]
    return ops.select(ops.pad(ops.full(corner.shape, True, bool), pads), ops.pad(y, pads), x)
