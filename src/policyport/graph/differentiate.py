"""Reverse-mode differentiation. A gradient is more primitives, so every target can already run it.

A rule takes `g`, the gradient of a node's result, then that result `y`, the node's inputs and its attributes.
It gives the gradient of one input. At a kink or a tie, the rules choose as PyTorch does.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from policyport.graph import ops
from policyport.graph.primitives import FLOAT, Pads, Shape, nhwc_pads, padded_shape
from policyport.graph.program import Node, Program, Value, in_layer

Rule = Callable[..., Value]


def gradients(loss: Value, variables: Sequence[Value]) -> list[Value | None]:
    """Return the gradient of the sum of `loss` for each variable, or None if that does not affect it."""
    nodes, varying = Program({}, {"loss": loss}).nodes, set(variables)
    for node in nodes:
        if node.output.dtype == FLOAT and node.op not in STEPWISE and varying.intersection(node.inputs):
            varying.add(node.output)
    found = {loss: ops.full(loss.shape, 1)} if loss in varying else {}
    for node in reversed(nodes):
        if node.output not in found or node.output in variables:
            continue
        with in_layer(f"gradient of {node.layer or node.op}"):
            for index, x in enumerate(node.inputs):
                if x in varying:
                    part = _summed_to(_pull_back(node, index, found[node.output]), x.shape)
                    found[x] = found[x] + part if x in found else part
    return [found.get(x) for x in variables]


def _pull_back(node: Node, index: int, g: Value) -> Value:
    if node.op == "concat":  # the only primitive with any number of inputs
        axis = node.attrs["axis"]
        return ops.split(g, [x.shape[axis] for x in node.inputs], axis)[index]
    rule = RULES[node.op][index]
    assert rule is not None  # conditions and indices are not floats
    return rule(g, node.output, *node.inputs, **node.attrs)


def _summed_to(g: Value, shape: Shape) -> Value:
    """Undo broadcasting."""
    padded = (1,) * (g.rank - len(shape)) + shape
    return ops.reshape(ops.reduce_sum(g, [axis for axis, size in enumerate(padded) if size == 1]), shape)


def _if_larger(g: Value, ours: Value, theirs: Value, against_bound: bool) -> Value:
    """Pass `g` on where `ours` is larger. At a tie, a clip passes all of it, and two variables share it."""
    if against_bound:
        return ops.select(ours >= theirs, g, 0)
    return ops.select(ours > theirs, g, ops.select(ours < theirs, 0, g * 0.5))


def _reduce_max(g: Value, y: Value, x: Value, axes: Shape) -> Value:
    winners = ops.equal(x, y)
    return ops.select(winners, g / ops.reduce_sum(ops.cast(winners, FLOAT), axes), 0)


def _spread(g: Value, steps: Sequence[int]) -> Value:
    """Put `step - 1` zeros between the elements of `g`, along each axis."""
    for axis, step in enumerate(steps):
        before, size, after = g.shape[:axis], g.shape[axis], g.shape[axis + 1 :]
        if step > 1 and size > 1:
            rows = ops.reshape(g, (-1, math.prod(after)))
            wide = ops.pad(rows, [(0, 0), (0, (step - 1) * rows.shape[1])])
            g = ops.slice_axis(ops.reshape(wide, (*before, -1, *after)), axis, 0, (size - 1) * step + 1)
    return g


def _placed(g: Value, whole: Shape, starts: Sequence[int], steps: Sequence[int]) -> Value:
    """Return zeros of the shape `whole`, with `g` where a slice would have taken it from."""
    g = _spread(g, steps)
    return ops.pad(g, [(at, size - at - n) for size, at, n in zip(whole, starts, g.shape, strict=True)])


def _gather(g: Value, y: Value, x: Value, indices: Value, axis: int) -> Value:
    """Multiply by one-hot rows, which adds up the gradients of an index that repeats."""
    size, before = x.shape[axis], math.prod(x.shape[:axis])
    picks = ops.one_hot(ops.clip(ops.reshape(indices, [-1]), 0, size - 1), size)
    by_index = ops.move_axis(ops.reshape(g, (before, indices.size, -1)), 1, 2)
    return ops.reshape(ops.move_axis(by_index @ picks, 2, 1), x.shape)


def _swapped(x: Value) -> Value:
    return ops.move_axis(x, -1, -2)


def _matmul_right(g: Value, y: Value, a: Value, b: Value) -> Value:
    if b.rank == 2:
        a, g = (ops.reshape(x, (-1, x.shape[-1])) for x in (a, g))
    # Weights that are stored transposed get their gradient that way round, and the two transposes cancel.
    return _swapped(_swapped(g) @ a) if ops.made_by(b, "transpose") else _swapped(a) @ g


def _conv_image(
    g: Value, y: Value, x: Value, filters: Value, strides: Shape, dilations: Shape, pads: Pads, groups: int
) -> Value:
    """Convolve the spread-out gradient in full, by the flipped filters."""
    count, height, width, depth = filters.shape
    taps = ops.reshape(filters, (groups, count // groups, height * width, depth))
    flipped = ops.transpose(ops.slice_axis(taps, 2, None, None, -1), (0, 3, 2, 1))
    reach = [((size - 1) * step,) * 2 for size, step in zip((height, width), dilations, strict=True)]
    flipped = ops.reshape(flipped, (groups * depth, height, width, -1))
    full = ops.conv2d(_spread(g, (1, *strides, 1)), flipped, (1, 1), dilations, reach, groups)
    padded = _placed(full, padded_shape(x.shape, nhwc_pads(pads)), (0,) * 4, (1,) * 4)
    return ops.unpad(padded, nhwc_pads(pads))


def _conv_filters(
    g: Value, y: Value, x: Value, filters: Value, strides: Shape, dilations: Shape, pads: Pads, groups: int
) -> Value:
    """Convolve by the gradient, with rows and channels trading places, as do strides and dilations."""
    rows, *image, _ = x.shape
    by_channel = ops.transpose(ops.reshape(x, (rows, math.prod(image), groups, -1)), (3, 1, 2, 0))
    images = ops.reshape(by_channel, (-1, *image, groups * rows))
    taps = ops.conv2d(images, ops.transpose(g, (3, 1, 2, 0)), dilations, strides, pads, groups)
    return ops.crop(ops.transpose(taps, (3, 1, 2, 0)), [range(size) for size in filters.shape])


def _corners(window: Shape) -> list[Shape]:
    return [(0, row, column, 0) for row, column in itertools.product(*map(range, window))]


def _max_pool(g: Value, y: Value, x: Value, window: Shape, strides: Shape, pads: Pads) -> Value:
    """Give each window's gradient to its first largest element."""
    padded, steps, parts = ops.pad(x, nhwc_pads(pads), -np.inf), (1, *strides, 1), []
    for corner in _corners(window):
        cells = [range(at, at + n * step, step) for at, n, step in zip(corner, y.shape, steps, strict=True)]
        wins = ops.equal(ops.crop(padded, cells), y)
        parts.append(_placed(ops.select(wins, g, 0), padded.shape, corner, steps))
        g = ops.select(wins, 0, g)
    return ops.unpad(reduce(operator.add, parts), nhwc_pads(pads))


def _avg_pool(g: Value, y: Value, x: Value, window: Shape, strides: Shape) -> Value:
    """Run the same pooling backwards: an element's share is the mean over the windows that hold it."""
    reach = [size - 1 for size in window]
    whole = padded_shape(x.shape, nhwc_pads(tuple((size, 0) for size in reach)))
    return ops.avg_pool(_placed(g, whole, (0, *reach, 0), (1, *strides, 1)), window, (1, 1))


def _unchanged(g: Value, *_: Any, **__: Any) -> Value:
    return g


# Constant between their jumps, so nothing flows back through them.
STEPWISE = ("floor", "round")

# A rule for each input. What broadcasting repeated is summed afterwards.
RULES: dict[str, tuple[Rule | None, ...]] = {
    "exp": (lambda g, y, x: g * y,),
    "log": (lambda g, y, x: g / x,),
    "sqrt": (lambda g, y, x: ops.select(ops.equal(y, 0), 0, g * 0.5 / y),),  # as for the norm of zeros
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    "sin": (lambda g, y, x: g * ops.cos(x),),
    "cos": (lambda g, y, x: -g * ops.sin(x),),
    "relu": (lambda g, y, x: ops.select(y > 0, g, 0),),
    "elu": (lambda g, y, x: g * ops.exp(ops.minimum(x, 0)),),
    "leaky_relu": (lambda g, y, x, alpha: ops.select(x > 0, g, g * alpha),),
    "pow": (
        lambda g, y, a, b: g * b * ops.power(a, b - 1),
        lambda g, y, a, b: ops.select(a > 0, g * y * ops.log(a), 0),
    ),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: ops.select(x > 0, g, ops.select(x < 0, -g, 0)),),
    "add": (_unchanged, _unchanged),
    "sub": (_unchanged, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "maximum": (
        lambda g, y, a, b: _if_larger(g, a, b, b.const is not None),
        lambda g, y, a, b: _if_larger(g, b, a, a.const is not None),
    ),
    "minimum": (
        lambda g, y, a, b: _if_larger(g, b, a, b.const is not None),
        lambda g, y, a, b: _if_larger(g, a, b, a.const is not None),
    ),
    "select": (
        None,
        lambda g, y, condition, *_: ops.select(condition, g, 0),
        lambda g, y, condition, *_: ops.select(condition, 0, g),
    ),
    "reshape": (lambda g, y, x, shape: ops.reshape(g, x.shape),),
    "transpose": (lambda g, y, x, perm: ops.transpose(g, np.argsort(perm).tolist()),),
    "broadcast_to": (_unchanged,),
    "slice": (lambda g, y, x, starts, steps, shape: _placed(g, x.shape, starts, steps),),
    "pad": (lambda g, y, x, pads, value: ops.unpad(g, pads),),
    "gather": (_gather, None),
    "reduce_sum": (lambda g, y, x, axes: ops.broadcast_to(g, x.shape),),
    "reduce_max": (_reduce_max,),
    "softmax": (lambda g, y, x: y * (g - ops.reduce_sum(g * y, [-1])),),
    "matmul": (lambda g, y, a, b: g @ _swapped(b), _matmul_right),
    "conv2d": (_conv_image, _conv_filters),
    "max_pool": (_max_pool,),
    "avg_pool": (_avg_pool,),
}
