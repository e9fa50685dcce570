"""Gives fixed shapes to `x[mask] = f(y[mask])`.

PyTorch exports it with the mask's NonZero, whose length depends on the data. But where `f` treats each chosen
element or row by itself, it can be computed for all of them, and the mask picks afterwards. With a mask of
one element, as when a batch of one row is routed to an expert, `f` may be anything, and is a real branch.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass

from policyport.graph import ops
from policyport.graph.lower.registry import expect
from policyport.graph.markers import DOMAIN
from policyport.graph.primitives import BOOL, LONG
from policyport.graph.program import Value, constant

# These never mix the entries of their first axis, when their other operands are not chosen by the mask.
_BY_ROW = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sign", "Reciprocal", "Sqrt", "Exp", "Log", "Sin"),
    *("Cos", "Max", "Min", "Clip", "Floor", "Round", "Cast", "CastLike", "Identity", "Where", "Erf", "Not"),
    *("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal", "And", "Or"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "Softplus", "HardSigmoid", "HardSwish", "Mish"),
    *("Conv", "MaxPool", "AveragePool", "Reshape", "Expand", "Squeeze", "Unsqueeze", "Shape", "GatherND"),
    "NonZero",
}
# These do not either, unless they work along that axis.
_BY_ROW_ALONG = {
    "Softmax": -1,
    "LogSoftmax": -1,
    "LayerNormalization": -1,
    "ArgMax": 0,
    "Concat": 0,
    "Gather": 0,
}


def replace_masked_writes(model: ir.Model) -> None:
    """Replace each NonZero that leads only to writes under its own mask. Any other stays, and is refused."""
    CommonSubexpressionEliminationPass()(model)  # so that `~mask` written twice is one value
    graph = model.graph
    chosen: dict[ir.Value, set[ir.Node]] = {}  # the values whose length depends on masks, with their NonZeros
    mixing: dict[ir.Value, str] = {}  # of those, the ones that passed an op that may mix the chosen rows
    writes: dict[ir.Node, ir.Value] = {}
    for node in graph:
        sources = set().union(*(chosen[x] for x in node.inputs if x in chosen))
        if node.op_type == "ScatterND" and (mask := _mask_written(node, sources, chosen)):
            writes[node] = mask
            continue
        if node.op_type == "NonZero":
            sources.add(node)
        for value in node.outputs if sources else ():
            chosen[value] = sources
            earlier = next((mixing[x] for x in node.inputs if x in mixing), "")
            if reason := earlier or ("" if _is_by_row(node, chosen) else node.op_type):
                mixing[value] = reason
    kept = set().union(*(chosen.get(value, ()) for value in graph.outputs))
    for value, sources in chosen.items():
        if (source := value.producer()) and source in sources - kept:
            source.domain, source.op_type = DOMAIN, "AllPositions"
    for node, mask in writes.items():
        reason = next((mixing[x] for x in node.inputs if x in mixing), "")
        _count_all(node)
        *_, narrowest = _with_narrower(mask)
        masked = ir.node("Masked", [mask, None, node.inputs[0], narrowest], {"mixing": reason}, domain=DOMAIN)
        masked.metadata_props.update(node.metadata_props)
        masked.meta.update(node.meta)
        node.append(masked)
        (written,), (result,) = node.outputs, masked.outputs
        result.name = written.name
        written.replace_all_uses_with(result, replace_graph_outputs=True)
        masked.replace_input_with(1, written)


def all_positions(mask: Value) -> Value:
    return constant(np.nonzero(np.ones(mask.shape or 1)), LONG)


def masked(mask: Value, written: Value, data: Value, before_broadcast: Value, *, mixing: str) -> Value:
    mask = ops.cast(mask, BOOL)
    if before_broadcast.size == 1:
        return ops.choose(ops.cast(before_broadcast, BOOL), written, data)
    expect(not mixing, f"{mixing} may mix the rows that a mask has chosen")
    return ops.select(ops.reshape(mask, mask.shape + (1,) * (data.rank - mask.rank)), written, data)


def _count_all(scatter: ir.Node) -> None:
    """Where the values are spread to as many rows as the mask chooses, spread them to all."""
    spread = _source(scatter.inputs[2], "Reshape")
    if not (expand := spread and spread.producer()) or expand.op_type != "Expand":
        return
    lengths = expand.inputs[1] and expand.inputs[1].producer()
    reader, place = (lengths, 0) if lengths and lengths.op_type == "Concat" else (expand, 1)
    if flags := _source(reader.inputs[place], "ReduceSum", "Cast"):
        reader.prepend(count := ir.node("Shape", [flags]))
        reader.replace_input_with(place, count.outputs[0])


def _mask_written(
    scatter: ir.Node, sources: set[ir.Node], chosen: dict[ir.Value, set[ir.Node]]
) -> ir.Value | None:
    """Find the mask at whose positions `scatter` writes, if all that it writes was chosen by that one."""
    data, indices, _ = scatter.inputs
    mask = _source(indices, "Transpose", "NonZero")
    if mask is None or data in chosen:
        return None
    return mask if {node.inputs[0] for node in sources} <= set(_with_narrower(mask)) else None


def _with_narrower(mask: ir.Value | None) -> Iterator[ir.Value]:
    """Yield the mask, and what it was broadcast from."""
    while mask is not None:
        yield mask
        mask = _source(mask, "Expand") or _source(mask, "Unsqueeze")


def _source(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    """Go back along first inputs, through exactly these ops."""
    for op_type in op_types:
        node = value.producer() if value is not None else None
        value = node.inputs[0] if node is not None and node.op_type == op_type else None
    return value


def _is_by_row(node: ir.Node, chosen: dict[ir.Value, set[ir.Node]]) -> bool:
    if node.op_type in ("Gemm", "MatMul"):
        return not node.attributes.get_int("transA", 0) and node.inputs[1] not in chosen
    if node.op_type in _BY_ROW_ALONG:
        rank = len(node.inputs[0].shape or ()) if node.inputs[0] else 0
        is_of_lengths = node.outputs[0].dtype == ir.DataType.INT64 and node.op_type == "Concat"
        return is_of_lengths or node.attributes.get_int("axis", _BY_ROW_ALONG[node.op_type]) not in (0, -rank)
    if node.op_type == "Transpose":  # NonZero gives its positions by column
        return (
            node.attributes.get_ints("perm", (1,))[0] == 0 or _source(node.inputs[0], "NonZero") is not None
        )
    return node.op_type in _BY_ROW
