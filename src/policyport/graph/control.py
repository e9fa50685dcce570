"""Branches and loops: the two primitives whose bodies are programs of their own.

    cond: condition, *captured
        Runs its first body if the condition, of one element, is true, and else its second.
    loop(bound, stops_early): *carried, *captured
        Runs its body `bound` times, and gives the last carried values. If it stops early, the first carried
        value says before each iteration whether to go on. A bound of None is yet to be found.

A body is closed. Its inputs are those of its node, and in a loop then the iteration, an int32 from zero. The
functions here take a body as Python, which may use any value from outside, and close it.
"""

from collections.abc import Callable, Collection, Sequence

from policyport.contract.errors import InputError
from policyport.graph import ops
from policyport.graph.primitives import INT
from policyport.graph.program import (
    Node,
    Program,
    Value,
    constant,
    copy,
    in_every_body,
    needed_by,
    next_serial,
    rebuild_control,
    record_control,
    replay,
    work,
)

Side = Callable[[], Sequence[Value]]
LoopBody = Callable[[Value, Sequence[Value]], Sequence[Value]]  # from the iteration and the carried values

_CHEAP_WORK = 4096  # up to this, computing both sides costs less than an engine's branch
_FEW_NODES = 48  # up to this many in all, an unrolled loop is no larger than a real one
_MOST_UNROLLED_NODES = 200_000


def cond(condition: Value, then: Side, otherwise: Side) -> Sequence[Value]:
    """Run one of two sides. What each computes when it is called becomes its body."""
    if condition.const is not None:
        return then() if condition.const else otherwise()
    start = next_serial()
    sides = then(), otherwise()
    return close_cond(condition, sides, lambda node: node.serial > start)


def close_cond(
    condition: Value, sides: Sequence[Sequence[Value]], is_inside: Callable[[Node], bool]
) -> Sequence[Value]:
    """Make a `cond` of the results of two sides. Each body gets the nodes inside that it needs."""
    parts = [(needed_by(results, is_inside), results) for results in sides]
    inputs = list(dict.fromkeys([condition, *(x for part in parts for x in _read_from_outside(*part))]))
    return record_control("cond", inputs, {}, [_closed(inputs, *part) for part in parts])


def loop(bound: int | None, initial: Sequence[Value], body: LoopBody, stops_early: bool) -> Sequence[Value]:
    """Repeat `body`. What it computes from neither the iteration nor the carried values is done once."""
    start, iteration = next_serial(), Value((), INT)
    carried = [Value(x.shape, x.dtype) for x in initial]
    results = body(iteration, carried)
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in carried]:
        raise ValueError("a value changes its shape or type from one iteration to the next")
    varying, inside = {iteration, *carried}, []
    for node in needed_by(results, lambda node: node.serial > start):
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
            inside.append(node)
    captured = [x for x in _read_from_outside(inside, results) if x not in varying]
    closed = _closed([*carried, *captured, iteration], inside, results)
    attrs = {"bound": bound, "stops_early": stops_early}
    return record_control("loop", [*initial, *captured], attrs, [closed])


def loop_body(node: Node, inputs: Sequence[Value]) -> LoopBody:
    """Open the body of a loop, with what it captures taken from `inputs`."""
    captured = inputs[len(node.outputs) :]
    return lambda iteration, carried: node.bodies[0].inline([*carried, *captured, iteration])


def _read_from_outside(nodes: Collection[Node], results: Sequence[Value]) -> list[Value]:
    read, inside = [*(x for node in nodes for x in node.inputs), *results], set(nodes)
    return [x for x in dict.fromkeys(read) if x.const is None and x.node not in inside]


def _closed(inputs: Sequence[Value], nodes: Sequence[Node], results: Sequence[Value]) -> Program:
    new = {x: Value(x.shape, x.dtype, name=x.name) for x in inputs}
    parameters = list(new.values())
    replay(nodes, new, copy)
    return Program.of(parameters, (new.get(x, x) for x in results))


def unrolled(bound: int, initial: Sequence[Value], body: LoopBody, stops_early: bool) -> Sequence[Value]:
    """Compute what `loop` does, with a copy of the body for each iteration."""
    carried = initial
    for iteration in range(bound):
        results = body(constant(iteration), carried)
        if stops_early:
            results = [select_whole(carried[0], new, old) for new, old in zip(results, carried, strict=True)]
        carried = results
    return carried


def select_whole(condition: Value, then: Value, otherwise: Value) -> Value:
    return ops.select(ops.reshape(condition, ()), then, otherwise)


def _flattened(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    if node.op == "cond":
        sides = zip(*(body.inline(inputs) for body in node.bodies), strict=True)
        return [select_whole(inputs[0], then, otherwise) for then, otherwise in sides]
    if _unrolled_nodes(node) > _MOST_UNROLLED_NODES:
        raise InputError(
            f"A loop of {node.attrs['bound']:,} iterations would unroll to more than the limit of "
            f"{_MOST_UNROLLED_NODES:,} ops. Give it fewer, or choose a target that keeps loops."
        )
    initial, body = inputs[: len(node.outputs)], loop_body(node, inputs)
    return unrolled(node.attrs["bound"], initial, body, node.attrs["stops_early"])


def _unrolled_nodes(node: Node) -> int:
    return int(node.attrs["bound"] * len(node.bodies[0].nodes))


@in_every_body
def flatten(program: Program) -> Program:
    """Unroll every loop, and compute both sides of every branch: for gradients, and for small engines."""
    return program.rewrite(control=_flattened) if program.has_bodies else program


@in_every_body
def flatten_tiny(program: Program) -> Program:
    """Flatten the branches and loops that are cheaper so."""

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        is_tiny = work(node) <= _CHEAP_WORK if node.op == "cond" else _unrolled_nodes(node) <= _FEW_NODES
        is_plain = not any(body.has_bodies for body in node.bodies)
        return (_flattened if is_tiny and is_plain else rebuild_control)(node, inputs)

    return program.rewrite(control=rule) if program.has_bodies else program
