"""From opset 18 down to 13, which ONNX's own converter cannot do for most ops.

Between those opsets most ops only gained types. A few changed how they take their settings, and those are
rewritten here. Whatever else differs is left for the checker to refuse.
"""

import onnx_ir as ir

OLDEST_OPSET = 13
# By op: the opset that added an attribute, the attribute, and the value that means the earlier behaviour.
_ADDED = {
    "Reshape": (14, "allowzero", None),  # no shape holds a zero, so any value will do
    "BatchNormalization": (14, "training_mode", 0),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (14, "layout", 0)),
    "Shape": (15, "start", 0),
    "Split": (18, "num_outputs", None),
}


def downgrade(model: ir.Model, opset: int) -> None:
    for node in model.graph.all_nodes():
        since, name, plain = _ADDED.get(node.op_type, (0, "", None))
        if opset < since and name in node.attributes and plain in (None, node.attributes[name].value):
            del node.attributes[name]
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            _axes_as_attribute(node)
    model.opset_imports[""] = opset


def _axes_as_attribute(node: ir.Node) -> None:
    node.attributes.pop("noop_with_empty_axes", None)
    axes = node.inputs[1] if len(node.inputs) > 1 else None
    if axes is not None and axes.const_value is not None:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes.const_value.numpy().ravel().tolist())
        node.resize_inputs(1)
