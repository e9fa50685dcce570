"""Parts a loop's dense layers from the share of their input that is the same in every iteration.

A denoiser joins the time's embedding and the conditioning, and gives both to a layer in each block. Apart,
the first becomes a table, and `simplify` moves the second in front of the loop.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from policyport.graph import ops
from policyport.graph.primitives import ELEMENTWISE
from policyport.graph.program import (
    Node,
    Program,
    Value,
    constant,
    in_every_body,
    needed_by,
    rebuild,
    rebuild_control,
    record_control,
    spliced,
)

_FEWEST_WEIGHTS = 4096  # below this, a further node costs more than it saves


@in_every_body
def split_steady_inputs(program: Program) -> Program:
    def control(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op != "loop":
            return rebuild_control(node, inputs)
        body = _with_tables(_with_parts(node.bodies[0], len(node.outputs)), node.attrs["bound"])
        return record_control(node.op, inputs, node.attrs, [body])

    return program.rewrite(control=control) if program.has_bodies else program


def _is_dense(body: Program, node: Node) -> bool:
    """Return whether this is a large layer whose weights nothing else in the body reads."""
    weights = node.inputs[-1]
    is_matrix = node.op == "matmul" and weights.const is not None and weights.rank == 2
    return is_matrix and weights.size >= _FEWEST_WEIGHTS and body.only_reader(weights) is node


def _sources(x: Value) -> set[Value]:
    read = [x, *(y for node in needed_by([x]) for y in node.inputs)]
    return {y for y in read if y.node is None and y.const is None}


def _with_parts(body: Program, carried: int) -> Program:
    inputs = list(body.inputs.values())
    changing = {*inputs[:carried], inputs[-1]}

    def rule(node: Node, operands: Sequence[Value]) -> Value:
        parts = _joined_parts(operands[0]) if _is_dense(body, node) else []
        if len({changing.isdisjoint(_sources(part)) for part in parts}) < 2:
            return rebuild(node, operands)
        weights = ops.split(operands[1], [part.shape[-1] for part in parts], 0)
        return functools.reduce(operator.add, map(operator.matmul, parts, weights))

    return body.rewrite(rule)


def _joined_parts(x: Value) -> list[Value]:
    """Give the parts of `x` along its last axis, if it is an activation of values that were joined there."""
    activation = needed_by([x], lambda node: node.op in ELEMENTWISE)
    read = {x, *(y for node in activation for y in node.inputs)}
    joined, *others = (y for y in read if y.node not in activation and (y.const is None or y.size > 1))
    concat = joined.node
    if others or not concat or concat.op != "concat" or concat.attrs["axis"] != joined.rank - 1:
        return []
    return [spliced([x], {joined: part})[0] for part in concat.inputs]


def _with_tables(body: Program, bound: int | None) -> Program:
    """Look up the result of each layer that reads only the iteration, where that takes no more room."""
    iteration = list(body.inputs.values())[-1]

    def rule(node: Node, operands: Sequence[Value]) -> Value:
        y = rebuild(node, operands)
        fits = bound and _is_dense(body, node) and bound * y.size <= operands[1].size
        if not (bound and fits and _sources(y) == {iteration}):
            return y
        layer = Program({"iteration": iteration}, {"y": y})
        table = np.stack([layer.run({"iteration": at})["y"] for at in range(bound)])
        return ops.gather(constant(table, name=operands[1].name), iteration)

    return body.rewrite(rule)
