"""Rewrites for engines whose kernels promise less than the primitives do."""

import itertools
import math
from collections.abc import Callable, Sequence

from policyport.graph import ops
from policyport.graph.primitives import ELEMENTWISE, INTEGERS
from policyport.graph.program import PRODUCTS, Node, Program, Rule, Value, in_every_body, rebuild

MAX_RANK = 4
_SAFE_FOR_SIGMOID = 1e20  # on some processors XNNPACK's gives NaN beyond ±4e26


def _broadcast(x: Value, shape: Sequence[int]) -> Value:
    x = ops.expand_rank(x, len(shape))
    for axis, size in enumerate(shape):
        y = ops.around_axis(x, axis)
        y = ops.broadcast_to(y, (y.shape[0], size, y.shape[2]))
        x = ops.reshape(y, (*shape[: axis + 1], *x.shape[axis + 1 :]))
    return x


def _elementwise(node: Node, inputs: Sequence[Value]) -> Value:
    """Merge neighbouring axes on which the same operands broadcast."""
    shape = node.output.shape
    inputs = [ops.expand_rank(x, len(shape)) for x in inputs]
    wide = [axis for axis, size in enumerate(shape) if size > 1]
    runs = [list(run) for _, run in itertools.groupby(wide, lambda axis: [x.shape[axis] > 1 for x in inputs])]
    if len(runs) > MAX_RANK:
        return rebuild(node, [ops.reshape(_broadcast(x, shape), [-1]) for x in inputs])
    merged = [ops.reshape(x, [math.prod(x.shape[axis] for axis in run) for run in runs]) for x in inputs]
    return rebuild(node, merged)


def _transpose(node: Node, inputs: Sequence[Value]) -> Value:
    """Bring one run of axes to its place at a time."""
    x, sizes = inputs[0], inputs[0].shape
    waiting = [axis for axis, size in enumerate(sizes) if size > 1]
    wanted = [axis for axis in node.attrs["perm"] if axis in waiting]
    while wanted != waiting:
        start = end = waiting.index(wanted[0])
        while waiting[end : end + 1] == wanted[:1] and wanted:
            end, wanted = end + 1, wanted[1:]
        passed, moved, rest = waiting[:start], waiting[start:end], waiting[end:]
        if passed:
            blocks = [math.prod(sizes[axis] for axis in axes) for axes in (passed, moved, rest)]
            x = ops.transpose(ops.reshape(x, (-1, *blocks)), (0, 2, 1, 3))
        waiting = passed + rest
    return x


def _axis_by_axis(step: Callable[[Value, int, Node], Value]) -> Rule:
    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        x = inputs[0]
        for axis, size in enumerate(node.output.shape):
            if size != x.shape[axis]:
                y = step(ops.around_axis(x, axis), axis, node)
                x = ops.reshape(y, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
        return x

    return rule


def _slice(x: Value, axis: int, node: Node) -> Value:
    start, step, count = (node.attrs[name][axis] for name in ("starts", "steps", "shape"))
    return ops.slice_axis(x, 1, start, start + step * count, step)


def _pad(x: Value, axis: int, node: Node) -> Value:
    return ops.pad(x, [(0, 0), node.attrs["pads"][axis], (0, 0)], node.attrs["value"])


def _gather(node: Node, inputs: Sequence[Value]) -> Value:
    x, indices = inputs
    return ops.gather(ops.around_axis(x, node.attrs["axis"]), ops.reshape(indices, [-1]), 1)


def _matmul(node: Node, inputs: Sequence[Value]) -> Value:
    a, b = inputs
    if b.rank == 2:
        return ops.reshape(a, (-1, a.shape[-1])) @ b
    return ops.reshape(a, (-1, *a.shape[-2:])) @ ops.reshape(b, (-1, *b.shape[-2:]))


_RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "transpose": _transpose,
    "broadcast_to": lambda node, xs: _broadcast(xs[0], node.output.shape),
    "concat": lambda node, xs: ops.concat([ops.around_axis(x, node.attrs["axis"]) for x in xs], 1),
    "slice": _axis_by_axis(_slice),
    "pad": _axis_by_axis(_pad),
    "gather": _gather,
    "reduce_sum": _axis_by_axis(lambda x, axis, node: ops.reduce_sum(x, [1])),
    "reduce_max": _axis_by_axis(lambda x, axis, node: ops.reduce_max(x, [1])),
    "argmax": lambda node, xs: ops.argmax(ops.around_axis(xs[0], node.attrs["axis"]), 1),
    "softmax": lambda node, xs: ops.softmax(ops.reshape(xs[0], (-1, xs[0].shape[-1]))),
    "matmul": _matmul,
}


@in_every_body
def guard_operands(program: Program) -> Program:
    """Rewrite `program` so that no index is outside its axis, and no integer is divided by zero.

    An engine fails on those, even on a side of a branch whose result is not taken.
    """

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        if node.op == "gather":
            inputs = [inputs[0], ops.clip(inputs[1], 0, inputs[0].shape[node.attrs["axis"]] - 1)]
        elif node.op in ("div", "mod") and node.output.dtype in INTEGERS:
            inputs = [inputs[0], inputs[1] + ops.cast(ops.equal(inputs[1], 0), inputs[1].dtype)]
        return rebuild(node, inputs)

    return program.rewrite(rule)


@in_every_body
def clip_sigmoids(program: Program) -> Program:
    """Rewrite `program` so that no sigmoid is given a huge number, such as a mask's fill."""

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        if node.op == "sigmoid" and not _is_from_layers(inputs[0]):
            inputs = [ops.clip(inputs[0], -_SAFE_FOR_SIGMOID, _SAFE_FOR_SIGMOID)]
        return rebuild(node, inputs)

    return program.rewrite(rule)


def _is_from_layers(x: Value) -> bool:
    """Return whether `x` only adds up layers' outputs and biases, as the input of a recurrent gate does."""
    if x.node is None:
        return x.const is not None and bool(abs(x.const).max() < _SAFE_FOR_SIGMOID)
    if x.node.op in ("add", "slice", "reshape"):
        return all(map(_is_from_layers, x.node.inputs))
    return x.node.op in PRODUCTS


@in_every_body
def limit_rank(program: Program) -> Program:
    """Rewrite `program` so that no op but reshape sees more than four axes."""

    def is_too_deep(node: Node) -> bool:
        return (
            node.op != "reshape"
            and not node.bodies
            and any(x.rank > MAX_RANK for x in (*node.inputs, node.output))
        )

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        if is_too_deep(node):
            return ops.reshape(_RULES[node.op](node, inputs), node.output.shape)
        return ops.reshape(inputs[0], node.output.shape) if node.op == "reshape" else rebuild(node, inputs)

    return program.rewrite(rule) if any(map(is_too_deep, program.nodes)) else program
