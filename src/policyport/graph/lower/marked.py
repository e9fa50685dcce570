"""The rules for policyport's own ops, which `graph/markers.py` describes."""

from collections.abc import Callable, Sequence
from typing import Any

from policyport.contract.branches import YES_OR_NO
from policyport.graph import control, ops
from policyport.graph.lower import masked_writes
from policyport.graph.primitives import BOOL
from policyport.graph.program import Value, apply, in_layer, record, spliced


def _decision(x: Value, *, name: str, sides: Sequence[int] = YES_OR_NO) -> Value:
    return apply("decision", x, name=name, sides=tuple(sides))


def _kept(op: str, x: Value) -> Value:
    """Pass `x` through a node that does not fold away, even on a constant."""
    return record(op, (x,), {}, x.shape, x.dtype)


def _choose(condition: Value, *sides: Value, name: str) -> tuple[Value, ...]:
    decided, count = _decision(ops.cast(condition, BOOL), name=name), len(sides) // 2
    with in_layer(name):
        return tuple(ops.choose(decided, *pair) for pair in zip(sides[:count], sides[count:], strict=True))


def _leave(first: Value, again: Value, *values: Value, name: str) -> tuple[Value, ...]:
    entered, results = values[: len(values) // 2], values[len(values) // 2 :]
    going, again = (_decision(ops.reshape(ops.cast(x, BOOL), ()), name=name) for x in (first, again))

    def body(iteration: Value, carried: Sequence[Value]) -> list[Value]:
        return spliced([again, *results], dict(zip(entered, carried[1:], strict=True)))

    with in_layer(name):
        initial = (ops.made_by(x, "entered") or x for x in entered)
        return tuple(control.loop(None, [going, *initial], body, stops_early=True)[1:])


def _repeat(counter: Value, *values: Value, count: int, name: str) -> tuple[Value, ...]:
    entered, results = values[: len(values) // 2], values[len(values) // 2 :]

    def body(iteration: Value, carried: Sequence[Value]) -> list[Value]:
        counted = ops.reshape(ops.cast(iteration, counter.dtype), counter.shape)
        return spliced(results, {counter: counted, **dict(zip(entered, carried, strict=True))})

    with in_layer(name):
        initial = [ops.made_by(x, "entered") or x for x in entered]
        return tuple(control.loop(count, initial, body, stops_early=False))


MARKER_RULES: dict[str, Callable[..., Any]] = {
    "Decision": _decision,
    "NoAction": lambda x: _kept("no_action", x),
    "Choose": _choose,
    "Enter": lambda *initial, loop: tuple(_kept("entered", x) for x in initial),
    "Leave": _leave,
    "Repeat": _repeat,
    "AllPositions": masked_writes.all_positions,
    "Masked": masked_writes.masked,
}
