"""Branches and loops, as C's own `if` and `for`. Their results lie in buffers that outlive the block."""

from collections.abc import Callable, Sequence

from policyport.graph.primitives import INT
from policyport.graph.program import Node, Program
from policyport.targets.c.body import Body
from policyport.targets.c.views import View

# Writes the statements of a program whose inputs have views, and says where its outputs lie.
Compute = Callable[[Program], Sequence[View]]


def cond(body: Body, node: Node, compute: Compute) -> Sequence[View]:
    inputs, results = list(map(body.view, node.inputs)), [body.new(x.shape, x.dtype) for x in node.outputs]
    remark, condition = node.layer[-80:] or "a branch", body.element(inputs[0])
    for side, (label, head) in zip(
        node.bodies, ((remark, f"if ({condition})"), ("otherwise", "else")), strict=True
    ):
        with body.block(label, head, [*inputs, *results]):
            _store(body, results, _call(body, side, inputs, compute))
    return results


def loop(body: Body, node: Node, compute: Compute) -> Sequence[View]:
    inputs, carried = list(map(body.view, node.inputs)), [body.new(x.shape, x.dtype) for x in node.outputs]
    _store(body, carried, inputs[: len(carried)])
    given = [*carried, *inputs[len(carried) :], iteration := body.new((), INT)]
    counter = body.element(iteration)
    goes_on = f"{counter} < {node.attrs['bound']}"
    if node.attrs["stops_early"]:
        goes_on += f" && {body.element(carried[0])}"
    with body.block(node.layer[-80:] or "a loop", f"for ({counter} = 0; {goes_on}; {counter}++)", given):
        results = _call(body, node.bodies[0], given, compute)
        # A result that is a view of a carried value must be read before any of them is written.
        old = {view.buffer for view in carried}
        _store(body, carried, [body.copied(view) if view.buffer in old else view for view in results])
    return carried


def _call(body: Body, program: Program, inputs: Sequence[View], compute: Compute) -> Sequence[View]:
    body.views.update(zip(program.inputs.values(), inputs, strict=True))
    return compute(program)


def _store(body: Body, places: Sequence[View], values: Sequence[View]) -> None:
    pairs = zip(places, values, strict=True)
    body.add("hand on", [line for place, value in pairs for line in body.copy(place, value)])
