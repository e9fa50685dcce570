"""Makes a program for one row serve any number of them. That is sound because rows never affect each other.

In a *stacked* program, every value that is not a constant stands for the values of all rows, joined along
its first axis, and the shapes in it are those for one row. Most nodes are already right as they are. One
that works along the first axis gets a new first axis of size 1, to keep the rows apart.

To run it, a target leaves the first size of every such value free, and feeds ROW with 0, 1, 2, ...
Its gathers need no clamping. A `cond` takes its first side, and a `loop` goes on, if any row says so.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from policyport.graph import control, ops
from policyport.graph.legalize import guard_operands
from policyport.graph.primitives import ELEMENTWISE, INT, nhwc_pads
from policyport.graph.program import (
    Node,
    Program,
    Rule,
    Value,
    apply,
    constant,
    in_every_body,
    rebuild,
    rebuild_control,
)

ROW = Value((1,), INT, name="row")


class Shared(Value):
    """An input that all rows share, as they do a constant: a weight that is being trained."""


def _is_shared(x: Value) -> bool:
    return x.const is not None or isinstance(x, Shared)


def _apart(x: Value, original: Value, rank: int = 0) -> Value:
    """Reshape `x` to [rows, *its shape for one row], padded to `rank`. A constant repeats for each row."""
    shaped = ops.reshape(x, (1,) * max(1, rank + 1 - original.rank) + original.shape)
    return ops.gather(shaped, ROW * 0) if _is_shared(x) else shaped


def _for_each_row(x: Value) -> Value:
    return ops.reshape(_apart(x, x), x.shape)


def _all_apart(node: Node, inputs: Sequence[Value]) -> list[Value]:
    return [_apart(*pair) for pair in zip(inputs, node.inputs, strict=True)]


def _elementwise(node: Node, inputs: Sequence[Value]) -> Value:
    shape = node.output.shape

    def is_ready(x: Value) -> bool:
        if not _is_shared(x):
            return x.rank == len(shape) and x.shape[0] == shape[0]
        return x.rank < len(shape) or x.shape[:1] in ((), (1,))

    if all(map(is_ready, inputs)):
        return rebuild(node, inputs)
    pairs = zip(inputs, node.inputs, strict=True)
    return rebuild(node, [x if _is_shared(x) else _apart(x, old, len(shape)) for x, old in pairs])


# Each attribute, as it reads once there is a new first axis.
_SHIFT: dict[str, Callable[[Any], Any]] = {
    "axis": lambda axis: axis + 1,
    "axes": lambda axes: tuple(axis + 1 for axis in axes),
    "perm": lambda perm: (0, *(axis + 1 for axis in perm)),
    "pads": lambda pads: ((0, 0), *pads),
    "shape": lambda shape: (1, *shape),
    "starts": lambda starts: (0, *starts),
    "steps": lambda steps: (1, *steps),
    "value": lambda value: value,
}


def _along_axes(node: Node, inputs: Sequence[Value]) -> Value:
    attrs = node.attrs
    moved = 0 in (attrs.get("axis"), *attrs.get("axes", ())) or attrs.get("perm", (0,))[0] != 0
    if moved or node.output.shape[0] != inputs[0].shape[0]:
        return apply(node.op, *_all_apart(node, inputs), **{key: _SHIFT[key](x) for key, x in attrs.items()})
    return rebuild(node, [_for_each_row(x) for x in inputs])


def _gather(node: Node, inputs: Sequence[Value]) -> Value:
    (x, indices), (table, picks), axis = inputs, node.inputs, node.attrs["axis"]
    if _is_shared(indices):
        return rebuild(node, inputs) if axis else ops.gather(_apart(x, table), indices, 1)
    indices = _apart(indices, picks)
    if _is_shared(x):
        return _restore(ops.gather(ops.move_axis(x, axis, 0), indices), picks.rank, axis)
    size = table.shape[axis]
    tables = ops.move_axis(_apart(x, table), axis + 1, 1)
    own = indices + ops.reshape(ROW, (1,) * indices.rank) * size
    return _restore(ops.gather(ops.reshape(tables, tables.shape[1:]), own), picks.rank, axis)


def _restore(picked: Value, index_rank: int, axis: int) -> Value:
    """Transpose [rows, *indices, *before, *after] to [rows, *before, *indices, *after]."""
    indices, others = list(range(1, index_rank + 1)), list(range(index_rank + 1, picked.rank))
    return ops.transpose(picked, [0, *others[:axis], *indices, *others[axis:]])


def _matmul(node: Node, inputs: Sequence[Value]) -> Value:
    if _is_shared(inputs[1]) and inputs[1].rank == 2:
        return rebuild(node, inputs)
    a, b = _all_apart(node, inputs)
    return (ops.reshape(a, (1, -1, a.shape[-1])) if b.rank == 3 else a) @ b


def _conv(node: Node, inputs: Sequence[Value]) -> Value:
    x, filters = inputs
    if _is_shared(filters):
        return rebuild(node, inputs)
    # Each row has filters of its own, so multiply them with its patches.
    count, height, width, depth = filters.shape
    images, *sizes, _ = node.output.shape
    groups, strides, dilations = (node.attrs[name] for name in ("groups", "strides", "dilations"))
    x = ops.pad(_for_each_row(x), nhwc_pads(node.attrs["pads"]))
    for axis, window in ((2, width), (1, height)):
        starts = np.arange(sizes[axis - 1])[:, None] * strides[axis - 1]
        x = ops.gather(x, starts + np.arange(window) * dilations[axis - 1], axis)
    x = ops.reshape(x, (1, images * sizes[0], height, sizes[1], width, groups, depth))
    length = height * width * depth
    patches = ops.reshape(ops.transpose(x, (0, 5, 1, 3, 2, 4, 6)), (1, groups, -1, length))
    matrices = ops.transpose(ops.reshape(filters, (1, groups, count // groups, length)), (0, 1, 3, 2))
    return ops.transpose(patches @ matrices, (0, 2, 1, 3))


_ALONG_AXES = ("transpose", "concat", "slice", "pad", "reduce_sum", "reduce_max", "argmax")
_RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_ALONG_AXES, _along_axes),
    "reshape": lambda node, inputs: inputs[0],
    "broadcast_to": lambda node, inputs: ops.broadcast_to(
        _apart(inputs[0], node.inputs[0], node.output.rank), (1, *node.output.shape)
    ),
    "softmax": lambda node, inputs: rebuild(node, inputs if inputs[0].rank > 1 else _all_apart(node, inputs)),
    "gather": _gather,
    "matmul": _matmul,
    "conv2d": _conv,
    "max_pool": rebuild,
    "avg_pool": rebuild,
}


def _stacked(node: Node, inputs: Sequence[Value]) -> Value:
    return ops.reshape(_RULES[node.op](node, inputs), node.output.shape or (1,))


def _all_for_each_row(values: Iterable[Value]) -> list[Value]:
    return [ops.reshape(_apart(x, x), x.shape or (1,)) for x in values]


def _stacked_control(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    def stacked(body: Program, given: Sequence[Value]) -> list[Value]:
        return _all_for_each_row(body.inline(given, _stacked, _stacked_control))

    if node.op == "cond":
        then, otherwise = node.bodies
        return control.cond(inputs[0], lambda: stacked(then, inputs), lambda: stacked(otherwise, inputs))
    initial, captured = _all_for_each_row(inputs[: len(node.outputs)]), inputs[len(node.outputs) :]
    return control.loop(
        node.attrs["bound"],
        initial,
        lambda iteration, carried: stacked(node.bodies[0], [*carried, *captured, ROW * 0 + iteration]),
        node.attrs["stops_early"],
    )


@in_every_body
def _with_masks(program: Program) -> Program:
    """Rewrite branches and loops so that a row keeps its result when a body runs for the sake of others."""

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op == "cond":
            zeros = [ops.full(x.shape, 0, x.dtype) for x in node.outputs]
            then, otherwise = (
                control.cond(taken, partial(body.inline, inputs), lambda: zeros)
                for taken, body in zip((inputs[0], ~inputs[0]), node.bodies, strict=True)
            )
            return [control.select_whole(inputs[0], *pair) for pair in zip(then, otherwise, strict=True)]
        if not node.attrs["stops_early"]:
            return rebuild_control(node, inputs)

        def while_going(iteration: Value, carried: Sequence[Value]) -> list[Value]:
            pairs = zip(control.loop_body(node, inputs)(iteration, carried), carried, strict=True)
            return [control.select_whole(carried[0], *pair) for pair in pairs]

        return control.loop(node.attrs["bound"], inputs[: len(node.outputs)], while_going, stops_early=True)

    return program.rewrite(control=rule) if program.has_bodies else program


def stack_rows(program: Program) -> Program:
    """Stack the rows of `program`, whose inputs and outputs all have the batch axis first."""
    outputs = _with_masks(guard_operands(program)).call({}, _stacked, _stacked_control)
    return Program(program.inputs, {name: _for_each_row(x) for name, x in outputs.items()})


def repeat_rows(program: Program, times: int) -> Program:
    """Return the static program for `times` as many rows."""

    def scaled(shape: Sequence[int]) -> tuple[int, ...]:
        return (shape[0] * times, *shape[1:])

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        grows = "shape" in node.attrs and not _is_shared(node.inputs[0])
        shape = {"shape": scaled(node.attrs["shape"])} if grows else {}
        return apply(node.op, *inputs, **{**node.attrs, **shape})

    def for_any_row(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op == "cond":
            then, otherwise = (partial(body.inline, inputs, rule, for_any_row) for body in node.bodies)
            return control.cond(ops.any_true(inputs[0]), then, otherwise)
        initial, captured = inputs[: len(node.outputs)], inputs[len(node.outputs) :]
        stops_early = node.attrs["stops_early"]

        def with_flag(carried: Sequence[Value]) -> Sequence[Value]:
            return [ops.any_true(carried[0]), *carried] if stops_early else carried

        def body(iteration: Value, carried: Sequence[Value]) -> Sequence[Value]:
            given = [*carried[stops_early:], *captured, iteration]
            return with_flag(node.bodies[0].inline(given, rule, for_any_row))

        return control.loop(node.attrs["bound"], with_flag(initial), body, stops_early)[stops_early:]

    inputs = {name: Value(scaled(x.shape), x.dtype, name=x.name) for name, x in program.inputs.items()}
    replaced = {x: inputs[name] for name, x in program.inputs.items()} | {ROW: constant(np.arange(times))}
    return Program(inputs, stack_rows(program).call(replaced, rule, for_any_row))


def from_copies_of_one_row(program: Program) -> Program:
    """Return the program for one row, where `program` works only for several."""
    rows = {name: Value((1, *x.shape[1:]), x.dtype, name=name) for name, x in program.inputs.items()}
    outputs = program.call({x: ops.broadcast_to(rows[name], x.shape) for name, x in program.inputs.items()})
    return Program(rows, {name: ops.slice_axis(y, 0, 0, 1) for name, y in outputs.items()})
