"""Branches and loops. A subgraph arrives as a function from its inputs to its outputs."""

from collections.abc import Callable

from policyport.graph import ops
from policyport.graph.lower.registry import expect, rule, scalar
from policyport.graph.lower.shapes import stack
from policyport.graph.program import Value, constant

Subgraph = Callable[..., list[Value]]
_MAX_ITERATIONS = 4096


@rule("If", "If the condition depends on the input's values, both branches run and must agree in shape.")
def _if(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    if condition.const is not None:
        return tuple(then_branch() if scalar(condition) else else_branch())
    pairs = list(zip(then_branch(), else_branch(), strict=True))
    agree = all(isinstance(a, Value) and isinstance(b, Value) and a.shape == b.shape for a, b in pairs)
    expect(agree, "its branches differ in shape, or give sequences")
    return tuple(ops.select(ops.reshape(condition, ()), a, b) for a, b in pairs)


@rule("Loop", f"Unrolled: at most {_MAX_ITERATIONS} iterations, whose count must not depend on the input.")
def _loop(
    count: Value | None = None, condition: Value | None = None, *initial: Value, body: Subgraph
) -> tuple[Value, ...]:
    carried, scanned = list(initial), list[list[Value]]()
    while count is None or len(scanned) < scalar(count):
        expect(condition is None or condition.const is not None, "when it ends depends on the input's values")
        if condition is not None and not scalar(condition):
            break
        expect(len(scanned) < _MAX_ITERATIONS, f"it has more than {_MAX_ITERATIONS} iterations")
        again, *results = body(constant(len(scanned)), constant(True), *carried)
        condition = condition and again  # without a first one, ONNX ignores the later ones
        carried = results[: len(carried)]
        scanned.append(results[len(carried) :])
    return *carried, *(stack(list(column), 0) for column in zip(*scanned, strict=True))
