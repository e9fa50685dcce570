"""Drops nodes that change nothing or repeat another. Every rewrite here is exact."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from policyport.graph import control, ops
from policyport.graph.primitives import BOOL, ELEMENTWISE, FLOAT, LONG
from policyport.graph.program import Node, Program, Value, apply, constant, needed_by, rebuild_control

_LARGEST_COMPARED_CONSTANT = 1024
_EXACT_IN_FLOAT = 2**24


def simplify(program: Program) -> Program:
    seen: dict[Hashable, Value] = {}

    def shared(x: Value) -> Value:
        """Return the first value that was found to equal `x`."""
        if x.node is not None and not x.node.bodies:
            return seen.setdefault((x.node.op, x.node.inputs, *sorted(x.node.attrs.items())), x)
        if x.const is not None and x.size <= _LARGEST_COMPARED_CONSTANT:
            return seen.setdefault((x.shape, x.dtype, x.const.tobytes()), x)
        return x

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        if node.op in ELEMENTWISE:
            inputs = _unexpanded(inputs, node.output)
        inputs = [shared(x) for x in inputs]
        shortcut = _SHORTCUTS.get(node.op)
        y = (shortcut and shortcut(*inputs, **node.attrs)) or apply(node.op, *inputs, **node.attrs)
        return shared(ops.broadcast_to(y, node.output.shape))

    def without_idle_values(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op == "cond":  # which was formed from nodes that were simple already
            return rebuild_control(node, inputs)
        return _simpler_loop(node, inputs, [program.is_used(x) for x in node.outputs])

    return program.rewrite(rule, without_idle_values).with_bodies(simplify)


def _simpler_loop(node: Node, inputs: Sequence[Value], is_used: Sequence[bool]) -> list[Value]:
    """Carry only the values that change and are needed. The body takes in any constant that it captures."""
    (body,), stops_early = node.bodies, node.attrs["stops_early"]
    before, after = list(body.inputs.values()), list(body.outputs.values())
    changing = {at for at, y in enumerate(after) if y is not before[at] and not _are_equal(y, inputs[at])}
    if stops_early and 0 not in changing and _is_all(inputs[0], True):
        stops_early = False
    kept = {at for at in changing if is_used[at]} | ({0} if stops_early else set())
    while True:
        results = [after[at] for at in kept]
        read = {*results, *(x for needed in needed_by(results) for x in needed.inputs)}
        if not (more := {at for at in changing - kept if before[at] in read}):
            break
        kept |= more
    places, initial = sorted(kept), inputs[: len(after)]

    def among_the_rest(carried: Sequence[Value]) -> list[Value]:
        known = dict(zip(places, carried, strict=True))
        return [known.get(at, x) for at, x in enumerate(initial)]

    def smaller_body(iteration: Value, carried: Sequence[Value]) -> list[Value]:
        results = control.loop_body(node, inputs)(iteration, among_the_rest(carried))
        return [results[at] for at in places]

    return among_the_rest(
        control.loop(node.attrs["bound"], [initial[at] for at in places], smaller_body, stops_early)
    )


def _are_equal(a: Value, b: Value) -> bool:
    return a.const is not None and b.const is not None and a.const.tobytes() == b.const.tobytes()


def _unexpanded(inputs: Sequence[Value], result: Value) -> list[Value]:
    """Return the operands without the repetition that broadcasting would supply anyway."""
    operands = list(inputs)
    for at, x in enumerate(inputs):
        small = [*operands[:at], ops.made_by(x, "broadcast_to") or _without_repeats(x), *operands[at + 1 :]]
        if np.broadcast_shapes(*(y.shape for y in small)) == result.shape:
            operands = small
    return operands


def _without_repeats(x: Value) -> Value:
    if x.const is None or x.size == 0:
        return x
    array = x.const
    for axis in range(x.rank):
        if (array == array.take([0], axis)).all():
            array = array.take([0], axis)
    while array.shape[:1] == (1,):
        array = array[0]
    return x if array.shape == x.shape else constant(array, x.dtype, x.name)


def _is_all(x: Value, number: float) -> bool:
    return x.const is not None and bool((x.const == number).all())


def _neutral(number: float, commutes: bool = True) -> Callable[[Value, Value], Value | None]:
    return lambda a, b: a if _is_all(b, number) else b if commutes and _is_all(a, number) else None


def _logic(neutral: bool) -> Callable[[Value, Value], Value | None]:
    def shortcut(a: Value, b: Value) -> Value | None:
        return next((x for x in (a, b) if _is_all(x, not neutral)), None) or _neutral(neutral)(a, b)

    return shortcut


def _select(condition: Value, then: Value, otherwise: Value) -> Value | None:
    if negated := ops.made_by(condition, "logical_not"):
        return ops.select(negated, otherwise, then)
    plain, holds = ops.plain_condition(condition)
    sides = (ops.made_by(x, "reshape") or x for x in (then, otherwise))
    if all(ops.made_by(x, "choose") is plain for x in sides) and then.shape == otherwise.shape:
        # As a branch is written for a batch, whose rows may take either side.
        a, b = (
            ops.reshape(ops.on_side(ops.made_by(x, "reshape") or x, plain, side), x.shape)
            for x, side in ((then, holds), (otherwise, not holds))
        )
        return ops.choose(condition, a, b)
    return then if _is_all(condition, True) else otherwise if _is_all(condition, False) else None


def _cast(x: Value, dtype: np.dtype) -> Value:
    source = ops.made_by(x, "cast")
    lossless = source and (source.dtype == BOOL or np.can_cast(source.dtype, x.dtype))
    return ops.cast(source if source and lossless else x, dtype)


def _bound(op: str, neutral: float) -> Callable[[Value, Value], Value | None]:
    def shortcut(a: Value, b: Value) -> Value | None:
        # Bounding a float before it is cast, rather than after, shows that the result fits 32 bits.
        source = ops.made_by(a, "cast")
        is_from_float = source is not None and source.dtype == FLOAT and a.dtype == LONG
        if source and is_from_float and b.const is not None and abs(b.const).max() < _EXACT_IN_FLOAT:
            return ops.cast(apply(op, source, ops.cast(b, FLOAT)), LONG)
        return _neutral(neutral)(a, b)

    return shortcut


def _gather(x: Value, indices: Value, axis: int) -> Value | None:
    """Turn a gather of evenly spaced indices into a slice."""
    if indices.const is None:
        return None
    picked = np.clip(indices.const, 0, x.shape[axis] - 1).ravel().tolist()
    step = picked[1] - picked[0] if len(picked) > 1 else 1
    if step < 1 or picked != list(range(picked[0], picked[-1] + 1, step)):
        return None
    part = ops.slice_axis(x, axis, picked[0], picked[-1] + 1, step)
    return ops.reshape(part, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _conv(x: Value, filters: Value, pads: Any, **geometry: Any) -> Value | None:
    """Take over the work of a zero-padding layer in front."""
    if x.node is None or x.node.op != "pad" or x.node.attrs["value"] != 0:
        return None
    rows, *image, channels = x.node.attrs["pads"]
    if any(rows + channels):
        return None
    return ops.conv2d(x.node.inputs[0], filters, pads=np.add(pads, image), **geometry)


_SHORTCUTS: dict[str, Callable[..., Value | None]] = {
    "add": _neutral(0),
    "sub": _neutral(0, commutes=False),
    "mul": _neutral(1),
    "div": _neutral(1, commutes=False),
    "maximum": _bound("maximum", -np.inf),
    "minimum": _bound("minimum", np.inf),
    "logical_and": _logic(neutral=True),
    "logical_or": _logic(neutral=False),
    "neg": lambda x: ops.made_by(x, "neg"),
    "logical_not": lambda x: ops.made_by(x, "logical_not"),
    "select": _select,
    "choose": ops.choose,
    "cast": _cast,
    "reshape": ops.reshape,
    "transpose": ops.transpose,
    "gather": _gather,
    "conv2d": _conv,
}
