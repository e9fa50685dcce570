"""Reductions, scans and rankings."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from policyport.graph import ops
from policyport.graph.lower.arithmetic import as_number
from policyport.graph.lower.registry import Static, ints, rule, rules, scalar
from policyport.graph.lower.shapes import unsqueeze
from policyport.graph.primitives import FLOAT, INT, LONG
from policyport.graph.program import Value, constant

Reduce = Callable[[Value, Sequence[int]], Value]
_LONGEST_ORDERED_SUM = 512


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """Do numpy's take_along_axis, for indices inside the axis. They broadcast where their size is 1."""
    axis = ops.axis_of(axis, x.rank)
    positions = np.arange(x.size).reshape(x.shape).take([0], axis)
    return ops.gather(ops.reshape(x, [-1]), indices * math.prod(x.shape[axis + 1 :]) + positions)


def reduce_min(x: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
    return -ops.reduce_max(-x, axes, keepdims)


def reduce_prod(x: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
    return ops.reduce_sum(ops.reduce_by_halves(x, axes, operator.mul), axes, keepdims)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    largest = np.finfo(FLOAT).max
    shift = ops.clip(ops.reduce_max(x, axes), -largest, largest)  # an infinite shift would give NaN
    return ops.log(ops.reduce_sum(ops.exp(x - shift), axes)) + shift


def _in_floats(reduce: Reduce) -> Reduce:
    return lambda x, axes: reduce(ops.cast(x, FLOAT), axes)


def _reduction(reduce: Reduce, of_nothing: float = 0) -> Callable[..., Value]:
    def lower(
        x: Value, axes: Static | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = [] if axes is None else [ops.axis_of(axis, x.rank) for axis in ints(axes)]
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        shape = [1 if at in chosen else n for at, n in enumerate(x.shape) if keepdims or at not in chosen]
        if x.size == 0:
            return ops.full(shape, of_nothing if x.dtype == FLOAT else of_nothing > 0, x.dtype)
        return ops.reshape(ops.cast(reduce(as_number(x), chosen), x.dtype), shape)

    return lower


def _arg_extreme(sign: Callable[[Value], Value]) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis, x = ops.axis_of(axis, x.rank), sign(as_number(x))
        if x.dtype != FLOAT:  # floats cannot tell large integers apart
            x = ops.cast(ops.equal(x, ops.reduce_max(x, [axis])), FLOAT)
        if select_last_index:
            index = x.shape[axis] - 1 - ops.argmax(ops.slice_axis(x, axis, None, None, -1), axis)
        else:
            index = ops.argmax(x, axis)
        return ops.cast(unsqueeze(index, [axis]) if keepdims else index, LONG)

    return lower


_arg_max, _arg_min = _arg_extreme(lambda x: x), _arg_extreme(operator.neg)


def _hardmax(x: Value, axis: int) -> Value:
    return ops.move_axis(ops.one_hot(ops.argmax(x, axis), x.shape[axis]), -1, axis)


def _over_classes(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int | None = None, opset: int) -> Value:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        flat = ops.reshape(x, (*x.shape[: 1 if axis is None else axis], -1))
        return ops.reshape(function(flat, -1), x.shape)

    return lower


rules(
    ReduceSum=_reduction(ops.reduce_sum),
    ReduceMean=_reduction(ops.reduce_mean),
    ReduceMax=_reduction(ops.reduce_max, -np.inf),
    ReduceMin=_reduction(reduce_min, np.inf),
    ReduceProd=_reduction(reduce_prod, 1),
    ReduceSumSquare=_reduction(lambda x, axes: ops.reduce_sum(x * x, axes)),
    ReduceL1=_reduction(lambda x, axes: ops.reduce_sum(ops.absolute(x), axes)),
    ReduceL2=_reduction(_in_floats(lambda x, axes: ops.sqrt(ops.reduce_sum(x * x, axes)))),
    ReduceLogSum=_reduction(_in_floats(lambda x, axes: ops.log(ops.reduce_sum(x, axes))), -np.inf),
    ReduceLogSumExp=_reduction(_in_floats(_log_sum_exp), -np.inf),
    GlobalAveragePool=lambda x: ops.reduce_mean(x, range(2, x.rank)),
    GlobalMaxPool=lambda x: ops.reduce_max(x, range(2, x.rank)),
    ArgMax=_arg_max,
    ArgMin=_arg_min,
    Softmax=_over_classes(ops.softmax),
    LogSoftmax=_over_classes(ops.log_softmax),
    Hardmax=_over_classes(_hardmax),
)


@rule("CumSum", "The axis must not depend on the input's values.")
def _cumsum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    row = ops.slice_axis(ops.move_axis(as_number(x), scalar(axis), -1), -1, None, None, -1 if reverse else 1)
    size = row.shape[-1]

    def delayed(row: Value, steps: int) -> Value:
        return ops.pad(ops.slice_axis(row, -1, 0, size - steps), [(0, 0)] * (x.rank - 1) + [(steps, 0)])

    if size <= _LONGEST_ORDERED_SUM:
        # Each total adds in the same order, so a term of zero leaves it unchanged, as sampling relies on.
        counted = constant(np.triu(np.ones((size, size), bool), k=exclusive))
        row = ops.reduce_sum(ops.select(counted, unsqueeze(row, [-1]), 0), [-2], keepdims=False)
    else:
        row = delayed(row, exclusive)
        for level in range(math.ceil(math.log2(size))):
            row = row + delayed(row, 2**level)
    row = ops.slice_axis(row, -1, None, None, -1 if reverse else 1)
    return ops.cast(ops.move_axis(row, -1, scalar(axis)), x.dtype)


@rule("TopK", "k must not depend on the input's values. For k > 1 the cost is quadratic in the axis.")
def _top_k(x: Value, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    row = ops.move_axis(as_number(x), axis, -1)
    score = row if largest else -row
    if scalar(k) == 1:
        indices = ops.cast(_arg_max(score, axis=-1), INT)
    else:  # an element's place is the number of those that beat it; of equals, the earlier wins
        mine, theirs = unsqueeze(score, [-1]), unsqueeze(score, [-2])
        earlier = constant(np.tri(row.shape[-1], k=-1, dtype=bool))
        beaten = ops.cast(ops.select(earlier, theirs >= mine, theirs > mine), FLOAT)
        places = unsqueeze(ops.reduce_sum(beaten, [-1], keepdims=False), [-2])
        indices = ops.argmax(ops.cast(ops.equal(places, np.arange(scalar(k))[:, None]), FLOAT))
    values = ops.cast(take_along(row, indices, -1), x.dtype)
    return ops.move_axis(values, -1, axis), ops.cast(ops.move_axis(indices, -1, axis), LONG)
