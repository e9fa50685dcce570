"""Bounding every loop, and making a step that reaches such a limit give no action.

A step with no action gives NaN for each float of the action, and the lowest int32 for each integer.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

import numpy as np

from policyport.contract.branches import LoopLimit
from policyport.contract.errors import InputError
from policyport.contract.values import NO_INTEGER_ACTION
from policyport.graph import control, ops
from policyport.graph.primitives import BOOL, FLOAT, INT
from policyport.graph.program import (
    Node,
    Program,
    Value,
    constant,
    in_every_body,
    in_layer,
    needed_by,
    rebuild,
    rebuild_control,
    record_control,
)
from policyport.graph.ranges import ALWAYS, NEVER, Ranges

_MOST_COUNTED = 20_000  # iterations that are followed in search of a loop's own bound
_LAYER = "no action"  # names the nodes that mark the action, so that C can tell the cause
_FALSE = constant(False)


@in_every_body
def find_bounds(program: Program) -> Program:
    """Give a loop the bound that its own counter sets, as in `while i < 10 and error > tolerance`."""

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op != "loop" or node.attrs["bound"] is not None or not (found := _own_bound(node, inputs)):
            return rebuild_control(node, inputs)
        return record_control("loop", inputs, dict(zip(node.attrs, found, strict=True)), node.bodies)

    return program.rewrite(control=rule) if program.has_bodies else program


def _own_bound(node: Node, inputs: Sequence[Value]) -> tuple[int, bool] | None:
    """Follow the ranges of a loop's integers until it must stop. Also say whether it may stop sooner."""
    (body,) = node.bodies
    *parameters, iteration = body.inputs.values()
    results = list(body.outputs.values())
    nodes = needed_by(results, lambda node: node.output.dtype != FLOAT)
    outside = Ranges(needed_by(inputs), {})
    known, stops_early = [outside[x] for x in inputs], False
    for count in range(_MOST_COUNTED):
        if known[0] == NEVER:
            return count, stops_early
        stops_early |= known[0] != ALWAYS
        inside = Ranges(nodes, dict(zip(parameters, known, strict=True)) | {iteration: (count, count)})
        following = [inside[x] for x in results] + known[len(results) :]
        if following == known and not body.is_used(iteration):
            break
        known = following
    return None


def limit_loops(program: Program, actions: Sequence[str], limit: LoopLimit) -> tuple[Program, bool]:
    """Limit the loops that have no bound. Also says whether a step can now be left with no action."""
    outputs, gave_up = _with_flag(program, [], limit)
    named = dict(zip(program.outputs, outputs, strict=True))
    if gave_up is _FALSE:
        return program, False
    markable = [name for name in actions if named[name].dtype in (FLOAT, INT)]
    if not markable:
        raise InputError(
            "This policy may reach a limit and give no action, which an action of booleans or bytes cannot "
            "show. Return it as integers, or give its loop a bound of its own."
        )
    with in_layer(_LAYER):
        for name in markable:
            marker = np.nan if named[name].dtype == FLOAT else NO_INTEGER_ACTION
            named[name] = ops.select(gave_up, marker, named[name])
    return Program(program.inputs, named), True


def no_action_flag(program: Program) -> tuple[Value, bool] | None:
    """Find the condition that `limit_loops` left in a program, and the value on which there is no action."""
    for node in program.nodes:
        if node.op == "select" and node.layer == _LAYER:
            return node.inputs[0], node.inputs[1].const is not None
    return None


def _with_flag(program: Program, inputs: Sequence[Value], limit: LoopLimit) -> tuple[list[Value], Value]:
    """Build `program` anew, with a flag that is true if its outputs rest on a limit that was reached."""
    flags: dict[Value, Value] = {}

    def flag_of(values: Iterable[Value]) -> Value:
        raised = list(dict.fromkeys(flags[x] for x in values if x in flags))
        return reduce(or_, raised) if raised else _FALSE

    def note(node: Node, *raised: Value) -> None:
        if left := [flag for flag in raised if flag is not _FALSE]:
            flags.update(dict.fromkeys(node.outputs, reduce(or_, left)))

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        if node.op == "no_action":
            note(node, constant(True))
            return inputs[0]
        if node.op == "choose":
            sides = (flag_of([x]) for x in node.inputs[1:])
            note(node, flag_of(node.inputs[:1]), ops.choose(inputs[0], *sides))
        else:
            note(node, flag_of(node.inputs))
        return rebuild(node, inputs)

    def loop(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        count, bound = len(node.outputs), node.attrs["bound"]
        inner = _FALSE

        def body(iteration: Value, carried: Sequence[Value]) -> list[Value]:
            nonlocal inner
            results, inner = _with_flag(node.bodies[0], [*carried[:-1], *inputs[count:], iteration], limit)
            return [*results, carried[-1] | inner]

        most = limit(node.layer) if bound is None else bound
        *results, raised = control.loop(most, [*inputs[:count], _FALSE], body, node.attrs["stops_early"])
        still_going = ops.reshape(ops.cast(results[0], BOOL), ()) if bound is None else _FALSE
        note(node, flag_of(node.inputs), still_going, _FALSE if inner is _FALSE else raised)
        return results

    outputs = program.inline(inputs or list(program.inputs.values()), rule, loop)
    return outputs, flag_of(program.outputs.values())
