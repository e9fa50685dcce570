"""Functions that build programs. Arithmetic, comparisons, `&`, `|`, `~` and `@` are operators of `Value`.

They accept negative axes and plain numbers, and add no node where nothing would change.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from policyport.graph.primitives import BOOL, FLOAT, INT, NO_PADS, NUMBERS, Pads, Shape
from policyport.graph.program import Value, alike, apply, constant, held_as

Operand = Value | ArrayLike


def _elementwise(op: str) -> Callable[..., Value]:
    return lambda *operands: apply(op, *alike(*operands))


exp, log, sqrt, tanh, sigmoid = map(_elementwise, ("exp", "log", "sqrt", "tanh", "sigmoid"))
sin, cos, floor, rint, absolute = map(_elementwise, ("sin", "cos", "floor", "round", "abs"))
relu, elu, power, equal = map(_elementwise, ("relu", "elu", "pow", "equal"))
maximum, minimum, mod = map(_elementwise, ("maximum", "minimum", "mod"))


def _ints(numbers: Iterable[int]) -> Shape:
    return tuple(int(number) for number in numbers)


def _pairs(pads: Iterable[Sequence[int]]) -> Pads:
    return tuple((int(before), int(after)) for before, after in pads)


def axis_of(axis: int, rank: int) -> int:
    """Count `axis` from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return int(axis) % rank


def made_by(x: Value, op: str) -> Value | None:
    """Return the first input of the node that made `x`, if that node is an `op`."""
    return x.node.inputs[0] if x.node is not None and x.node.op == op else None


def full(shape: Sequence[int], value: float, dtype: DTypeLike = FLOAT) -> Value:
    return constant(np.full(_ints(shape), value), dtype)


def cast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == held_as(dtype) else apply("cast", x, dtype=held_as(dtype))


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    a, b = alike(then, otherwise)
    if a.dtype == BOOL:
        return (condition & a) | (~condition & b)
    if a.dtype not in NUMBERS:
        return cast(select(condition, cast(a, INT), cast(b, INT)), a.dtype)
    return apply("select", condition, a, b)


def choose(condition: Value, then: Value, otherwise: Value) -> Value:
    """Select on one condition. Only the chosen side is computed, once the program's branches are formed."""
    condition, holds = plain_condition(condition)
    then, otherwise = (then, otherwise) if holds else (otherwise, then)
    if condition.const is not None:
        return then if condition.const else otherwise
    then, otherwise = on_side(then, condition, True), on_side(otherwise, condition, False)
    return then if then is otherwise else apply("choose", condition, then, otherwise)


def plain_condition(condition: Value) -> tuple[Value, bool]:
    """Look through reshapes and negations. Also give the value that the result has if `condition` holds."""
    holds = True
    while condition.node is not None and condition.node.op in ("reshape", "logical_not"):
        holds ^= condition.node.op == "logical_not"
        condition = condition.node.inputs[0]
    return condition, holds


def on_side(x: Value, condition: Value, side: bool) -> Value:
    """Return what `x` is where the plain `condition` is known to be `side`."""
    if x.node is not None and made_by(x, "choose") is condition:
        return x.node.inputs[1 if side else 2]
    return x


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """Give `x` a new shape, in which one size may be -1."""
    known = math.prod(size for size in _ints(shape) if size != -1)
    shape = tuple(x.size // max(known, 1) if size == -1 else size for size in _ints(shape))
    x = made_by(x, "reshape") or x
    return x if x.shape == shape else apply("reshape", x, shape=shape)


def expand_rank(x: Value, rank: int) -> Value:
    """Give `x` leading axes of size 1, as broadcasting does."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def around_axis(x: Value, axis: int) -> Value:
    """Reshape `x` to [before, axis, after]."""
    return reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1))


def transpose(x: Value, perm: Sequence[int]) -> Value:
    perm = tuple(axis_of(axis, x.rank) for axis in perm)
    if x.node is not None and x.node.op == "transpose":
        earlier = x.node.attrs["perm"]
        x, perm = x.node.inputs[0], tuple(earlier[axis] for axis in perm)
    return x if perm == tuple(range(x.rank)) else apply("transpose", x, perm=perm)


def move_axis(x: Value, source: int, destination: int) -> Value:
    perm = list(range(x.rank))
    perm.insert(axis_of(destination, x.rank), perm.pop(source))
    return transpose(x, perm)


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    shape = _ints(shape)
    if np.broadcast_shapes(x.shape, shape) == shape and math.prod(shape) == x.size:
        return reshape(x, shape)
    return apply("broadcast_to", x, shape=shape)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [x for x in parts if x.size] or parts
    return parts[0] if len(parts) == 1 else apply("concat", *parts, axis=axis_of(axis, parts[0].rank))


def crop(x: Value, ranges: Sequence[range]) -> Value:
    """Return the elements at one ascending range per axis."""
    shape = tuple(map(len, ranges))
    if shape == x.shape:
        return x
    steps = tuple(r.step if len(r) > 1 else 1 for r in ranges)
    return apply("slice", x, starts=tuple(r.start for r in ranges), steps=steps, shape=shape)


def slice_axis(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    """Take `x[start:stop:step]` along one axis, as in Python."""
    ranges = [range(size) for size in x.shape]
    ranges[axis] = ranges[axis][start:stop:step]
    return crop(x, ranges) if step > 0 else gather(x, np.array(ranges[axis], INT), axis)


def split(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    ends = np.cumsum(sizes).tolist()
    return [slice_axis(x, axis, end - int(size), end) for size, end in zip(sizes, ends, strict=True)]


def pad(x: Value, pads: Iterable[Sequence[int]], value: float = 0) -> Value:
    pads = _pairs(pads)
    if x.dtype not in NUMBERS:
        return cast(pad(cast(x, INT), pads, int(value)), x.dtype)
    return apply("pad", x, pads=pads, value=value) if any(map(any, pads)) else x


def unpad(x: Value, pads: Pads) -> Value:
    return crop(x, [range(front, size - back) for size, (front, back) in zip(x.shape, pads, strict=True)])


def gather(x: Value, indices: Operand, axis: int = 0) -> Value:
    """Take `indices` along an axis. They are clamped into it: a negative one does not count from the end."""
    indices = indices if isinstance(indices, Value) else constant(indices, INT)
    return apply("gather", x, indices, axis=axis_of(axis, x.rank))


def _reduction(op: str) -> Callable[..., Value]:
    def reduce(x: Value, axes: Iterable[int] | None = None, keepdims: bool = True) -> Value:
        chosen = range(x.rank) if axes is None else {axis_of(axis, x.rank) for axis in axes}
        wide = tuple(sorted(axis for axis in chosen if x.shape[axis] != 1))
        y = apply(op, x, axes=wide) if wide else x
        return y if keepdims else reshape(y, [n for axis, n in enumerate(x.shape) if axis not in chosen])

    return reduce


reduce_sum, reduce_max = _reduction("reduce_sum"), _reduction("reduce_max")


def any_true(x: Value) -> Value:
    return reshape(cast(reduce_max(cast(x, FLOAT)), BOOL) if x.size > 1 else x, ())


def reduce_by_halves(x: Value, axes: Iterable[int], combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce with an element-wise op, in logarithmically many steps. The axes stay."""
    for axis in axes:
        while (size := x.shape[axis]) > 1:
            a, b, odd = split(x, [size // 2, size // 2, size % 2], axis)
            x = concat([combine(a, b), odd], axis)
    return x


def reduce_mean(x: Value, axes: Iterable[int] | None = None, keepdims: bool = True) -> Value:
    total = reduce_sum(x, axes, keepdims)
    return total if total.size == x.size else total / (x.size // total.size)


def argmax(x: Value, axis: int = -1) -> Value:
    return apply("argmax", x, axis=axis_of(axis, x.rank))


def softmax(x: Value, axis: int = -1) -> Value:
    return move_axis(apply("softmax", move_axis(x, axis, -1)), -1, axis)


def log_softmax(x: Value, axis: int = -1) -> Value:
    shifted = x - reduce_max(x, [axis])
    return shifted - log(reduce_sum(exp(shifted), [axis]))


def one_hot(indices: Value, depth: int) -> Value:
    """Encode `indices` in float32, on a new last axis. An index out of range gives zeros."""
    return cast(equal(reshape(indices, (*indices.shape, 1)), np.arange(depth)), FLOAT)


def conv2d(
    x: Value,
    filters: Value,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    pads: Iterable[Sequence[int]] = NO_PADS,
    groups: int = 1,
) -> Value:
    geometry = {"strides": _ints(strides), "dilations": _ints(dilations), "pads": _pairs(pads)}
    return apply("conv2d", x, filters, groups=int(groups), **geometry)


def max_pool(
    x: Value, window: Sequence[int], strides: Sequence[int], pads: Iterable[Sequence[int]] = NO_PADS
) -> Value:
    return apply("max_pool", x, window=_ints(window), strides=_ints(strides), pads=_pairs(pads))


def avg_pool(x: Value, window: Sequence[int], strides: Sequence[int]) -> Value:
    return apply("avg_pool", x, window=_ints(window), strides=_ints(strides))
