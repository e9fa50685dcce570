"""Turns `x[mask] = value` into Where.

PyTorch exports it as a scatter to the mask's NonZero, whose length depends on the data. But where the value
is the same for all chosen elements, or is computed element by element from `y[mask]`, it can be computed for
every element, and the mask picks afterwards.
"""

import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sign", "Reciprocal", "Sqrt", "Exp", "Log", "Sin"),
    *("Cos", "Max", "Min", "Clip", "Relu", "Tanh", "Sigmoid", "Softplus", "Floor", "Round", "Cast"),
    "Identity",
}


def replace_masked_writes(model: ir.Model) -> None:
    CommonSubexpressionEliminationPass()(model)  # so that `~mask` written twice is one value
    graph = model.graph
    ragged: set[ir.Value | None] = set()  # values whose length depends on a mask
    for node in list(graph):
        if node.op_type == "ScatterND" and _replace(node, ragged):
            continue
        if node.op_type == "NonZero" or ragged.intersection(node.inputs):
            ragged.update(node.outputs)


def _source(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    """Go back along first inputs, through exactly these ops."""
    for op_type in op_types:
        node = value.producer() if value is not None else None
        value = node.inputs[0] if node is not None and node.op_type == op_type else None
    return value


def _replace(scatter: ir.Node, ragged: set[ir.Value | None]) -> bool:
    data, indices, updates = scatter.inputs
    mask, value = _source(indices, "Transpose", "NonZero"), _source(updates, "Reshape", "Expand")
    if mask is None or value is None or scatter.attributes.get_string("reduction", "none") != "none":
        return False
    masks = [mask]  # the mask, and what it was broadcast from
    while (narrower := _source(masks[-1], "Expand") or _source(masks[-1], "Unsqueeze")) is not None:
        masks.append(narrower)
    added: list[ir.Node] = []

    def everywhere(value: ir.Value | None) -> ir.Value | None:
        node = value.producer() if value is not None and value in ragged else None
        if node is None:
            return value
        if node.op_type == "GatherND" and _source(node.inputs[1], "Transpose", "NonZero") in masks:
            return node.inputs[0]
        if node.op_type not in _ELEMENTWISE:
            raise LookupError
        inputs = [everywhere(operand) for operand in node.inputs]
        added.append(ir.Node("", node.op_type, inputs, node.attributes.values(), name=node.name))
        return added[-1].outputs[0]

    try:
        where = ir.node("Where", [mask, everywhere(value), data], metadata_props=dict(scatter.metadata_props))
    except LookupError:
        return False
    scatter.prepend([*added, where])
    where.outputs[0].name = scatter.outputs[0].name
    scatter.outputs[0].replace_all_uses_with(where.outputs[0], replace_graph_outputs=True)
    return True
