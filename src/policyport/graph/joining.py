"""Joining the ways through a policy where they meet again.

A trace of each way repeats all that follows an `if`, once for each of its sides. Here the choice moves up
through what both sides do alike: `choose(c, f(a), f(b))` becomes `f(choose(c, a, b))`.
"""

from collections.abc import Sequence

from policyport.graph import ops
from policyport.graph.program import Node, Program, Value, in_layer, needed_by, rebuild
from policyport.graph.simplify import simplify

Pair = tuple[Value, Value]


def join_ways(program: Program) -> Program:
    joined: dict[Value, dict[Pair, Value]] = {}  # by the condition

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        if node.op != "choose":
            return rebuild(node, inputs)
        condition, then, otherwise = inputs
        return _joined(condition, (then, otherwise), joined.setdefault(condition, {}))

    return simplify(program.rewrite(rule)) if any(node.op == "choose" for node in program.nodes) else program


def _joined(condition: Value, sides: Pair, known: dict[Pair, Value]) -> Value:
    # What the condition or both sides need is computed anyway, so joining it would do that work again.
    common = {*needed_by([condition]), *set(needed_by(sides[:1])).intersection(needed_by(sides[1:]))}
    pending = [sides]
    while pending:
        a, b = pair = pending[-1]
        if pair in known:
            pending.pop()
        elif not (a.node and b.node and {a.node, b.node}.isdisjoint(common) and _are_alike(a.node, b.node)):
            known[pair] = ops.choose(condition, a, b)
        elif missing := [x for x in zip(a.node.inputs, b.node.inputs, strict=True) if x not in known]:
            pending += missing
        else:
            with in_layer(a.node.layer):
                known[pair] = rebuild(
                    a.node, [known[x] for x in zip(a.node.inputs, b.node.inputs, strict=True)]
                )
    return known[sides]


def _are_alike(a: Node, b: Node) -> bool:
    """Say whether two nodes apply one op, with the same weights, to operands of the same types."""
    if a.bodies or (a.op, a.attrs, len(a.inputs)) != (b.op, b.attrs, len(b.inputs)):
        return False
    if a.op == "choose" and a.layer != b.layer:
        return False
    pairs = [(x, y) for x, y in zip(a.inputs, b.inputs, strict=True) if x is not y]
    return all(
        x.const is None and y.const is None and (x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs
    )
