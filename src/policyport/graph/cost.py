"""How much work one step of a graph is, which sets how many steps the checks can afford."""

import math

import onnx_ir as ir

_WORK_OF_A_WEIGHT = 8  # fetching one from memory takes about as long as this many multiplications
_WORK_OF_AN_OP = 100_000  # and calling an op as this many, which adds up in a loop that runs to its end


def estimate_work(model: ir.Model) -> int:
    """Count the multiplications of the costliest way through `model`, as far as its shapes are known."""
    weights = sum(x.const_value.size for x in model.graph.initializers.values() if x.const_value is not None)
    return _multiplications(model.graph) + _WORK_OF_A_WEIGHT * weights


def _multiplications(graph: ir.Graph) -> int:
    total = 0
    for node in graph:
        bodies = [x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH]
        if bodies:
            total += (
                _repeated(node, bodies[0]) if node.op_type == "Loop" else max(map(_multiplications, bodies))
            )
        elif node.op_type in ("MatMul", "Gemm", "Conv"):
            x, weights = map(_lengths, node.inputs[:2])
            depth = math.prod(weights[1:] if node.op_type == "Conv" else x[-1:])
            total += depth * math.prod(_lengths(node.outputs[0]))
    return total


def _repeated(loop: ir.Node, body: ir.Graph) -> int:
    count, goes_on = (x.const_value if x else None for x in loop.inputs[:2])
    calls = 0 if goes_on is None else _WORK_OF_AN_OP * len(body)
    return (1 if count is None else int(count.numpy().item())) * (_multiplications(body) + calls)


def _lengths(value: ir.Value | None) -> list[int]:
    """Give the shape for one row."""
    return [length if isinstance(length, int) else 1 for length in (value and value.shape) or ()]
