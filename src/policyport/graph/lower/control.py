"""Branches and loops. A subgraph arrives as a function from its inputs to its outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from policyport.graph import control, ops
from policyport.graph.lower.registry import Unsupported, expect, rule, scalar
from policyport.graph.lower.shapes import stack
from policyport.graph.primitives import BOOL, INT, LONG
from policyport.graph.program import Program, Value, constant, needed_by
from policyport.graph.ranges import Ranges

Subgraph = Callable[..., list[Value]]
_MOST_UNROLLED = 4096
_TRUE = constant(True)


@rule("If", "If the condition depends on the input's values, the branches must agree in shape.")
def _if(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    if condition.const is not None:
        return tuple(then_branch() if scalar(condition) else else_branch())
    pairs = list(zip(then_branch(), else_branch(), strict=True))
    agree = all(isinstance(a, Value) and isinstance(b, Value) and a.shape == b.shape for a, b in pairs)
    expect(agree, "its branches differ in shape, or give sequences")
    return tuple(ops.choose(condition, a, b) for a, b in pairs)


@rule(
    "Loop",
    "One that may stop early gives only its carried values. One over sequences, or whose shapes change, is "
    f"unrolled: at most {_MOST_UNROLLED} iterations, whose count must not depend on the input.",
)
def _loop(
    count: Value | None = None, condition: Value | None = None, *initial: Value, body: Subgraph
) -> tuple[Value, ...]:
    can_unroll = all(x is None or x.const is not None for x in (count, condition))
    try:
        expect(all(isinstance(x, Value) for x in initial), "it carries a sequence")
        return _real_loop(count, condition, initial, body)
    except (Unsupported, ValueError):
        if not can_unroll:
            raise
    return _unrolled(count, condition, initial, body)


def _real_loop(
    count: Value | None, condition: Value | None, initial: Sequence[Value], body: Subgraph
) -> tuple[Value, ...]:
    again, *examples = body(Value((), LONG), _TRUE, *(Value(x.shape, x.dtype) for x in initial))
    # Without a first condition, ONNX ignores the later ones.
    conditions = [] if condition is None else [condition, again]
    stops_early = any(x.const is None or not scalar(x) for x in conditions)
    bound, going = None, ops.reshape(condition or _TRUE, ())
    if count is not None:
        most = max(Ranges(needed_by([count]), {})[count][1], 0)
        bound = most if most < np.iinfo(INT).max else None  # exporters write a huge count for a `while`
    varying = ops.cast(ops.reshape(count, ()), LONG) if count is not None and count.const is None else None
    stops_early |= bound is None or varying is not None
    # How many values a loop that stops early collects is not known.
    collected = (
        []
        if stops_early
        else [ops.full((bound or 0, *x.shape), 0, x.dtype) for x in examples[len(initial) :]]
    )

    def iterate(iteration: Value, carried: Sequence[Value]) -> list[Value]:
        values, index = carried[stops_early:], ops.cast(iteration, LONG)
        again, *results = body(index, _TRUE, *values[: len(initial)])
        if stops_early:
            again = _TRUE if condition is None else ops.reshape(again, ())
            return [again & (index + 1 < varying) if varying else again, *results[: len(initial)]]
        rows = zip(values[len(initial) :], results[len(initial) :], strict=True)
        return [*results[: len(initial)], *(_with_row(table, iteration, row) for table, row in rows)]

    first = [going & (varying > 0) if varying else going] if stops_early else []
    results = control.loop(bound, [*first, *initial, *collected], iterate, stops_early)[stops_early:]
    node = results[0].node if results else None
    if node is None or bound is None or any(x.const is None for x in node.inputs):
        return tuple(results)
    arrays = Program.of([], results).run({}).values()
    return tuple(constant(array, x.dtype) for x, array in zip(results, arrays, strict=True))


def _with_row(table: Value, at: Value, row: Value) -> Value:
    places = np.arange(table.shape[0]).reshape(-1, *(1,) * row.rank)
    return ops.select(ops.equal(at, places), ops.broadcast_to(row, table.shape), table)


def _unrolled(
    count: Value | None, condition: Value | None, initial: Sequence[Value], body: Subgraph
) -> tuple[Value, ...]:
    carried, scanned = list(initial), list[list[Value]]()
    while count is None or len(scanned) < scalar(count):
        expect(condition is None or condition.const is not None, "when it ends depends on the input's values")
        if condition is not None and not scalar(condition):
            break
        expect(len(scanned) < _MOST_UNROLLED, f"it has more than {_MOST_UNROLLED} iterations")
        again, *results = body(constant(len(scanned), LONG), constant(True, BOOL), *carried)
        condition = condition and again
        carried = results[: len(carried)]
        scanned.append(results[len(carried) :])
    return *carried, *(stack(list(column), 0) for column in zip(*scanned, strict=True))


@rule("Scan", "From opset 9.")
def _scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> tuple[Value, ...]:
    expect(opset >= 9, "before opset 9 it has a batch axis of its own")

    def setting(values: Sequence[int], at: int) -> int:
        return values[at] if values else 0

    def in_direction(x: Value, is_reversed: int) -> Value:
        return ops.slice_axis(x, 0, None, None, -1 if is_reversed else 1)

    initial = inputs[:-num_scan_inputs]
    tables = [
        in_direction(ops.move_axis(x, setting(scan_input_axes, at), 0), setting(scan_input_directions, at))
        for at, x in enumerate(inputs[-num_scan_inputs:])
    ]

    def iterate(iteration: Value, going: Value, *carried: Value) -> list[Value]:
        return [going, *body(*carried, *(ops.gather(x, ops.cast(iteration, INT)) for x in tables))]

    results = _loop(constant(tables[0].shape[0], LONG), None, *initial, body=iterate)
    collected = (
        ops.move_axis(in_direction(x, setting(scan_output_directions, at)), 0, setting(scan_output_axes, at))
        for at, x in enumerate(results[len(initial) :])
    )
    return *results[: len(initial)], *collected
