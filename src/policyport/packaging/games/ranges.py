"""The range of an action whose space states none, where the graph's last ops prove one."""

import numpy as np
import onnx_ir as ir

Range = tuple[float, float]
_UNKNOWN = (-np.inf, np.inf)
_FIXED = {"Tanh": (-1, 1), "Sigmoid": (0, 1)}
_KEEP_VALUES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_ARITHMETIC = {"Add": np.add, "Mul": np.multiply}


def proven_range(value: ir.Value | None) -> Range:
    """Bound every element of `value`, whatever the inputs are."""
    if value is None:
        return _UNKNOWN
    if value.const_value is not None:
        return float(value.const_value.numpy().min()), float(value.const_value.numpy().max())
    if value.dtype == ir.DataType.BOOL:
        return 0, 1
    node = value.producer()
    return _range_of_output(node) if node is not None and node.inputs else _UNKNOWN


def _range_of_output(node: ir.Node) -> Range:
    first, dtype = node.inputs[0], node.outputs[0].dtype
    if node.op_type in _KEEP_VALUES or (node.op_type == "Cast" and dtype == ir.DataType.FLOAT):
        return proven_range(first)
    if node.op_type == "Cast" and dtype in (ir.DataType.INT32, ir.DataType.INT64):
        low, high = np.trunc(proven_range(first))
        return low, high
    if node.op_type == "Clip" and len(node.inputs) == 3:
        return proven_range(node.inputs[1])[0], proven_range(node.inputs[2])[1]
    if node.op_type == "ArgMax" and first is not None and first.shape is not None:
        count = first.shape[node.attributes.get_int("axis", 0)]
        return (0, count - 1) if isinstance(count, int) else _UNKNOWN
    if node.op_type in _ARITHMETIC:
        ranges = []
        for operand in node.inputs:
            if not np.isfinite(found := proven_range(operand)).all():
                return _UNKNOWN
            ranges.append(found)
        corners = _ARITHMETIC[node.op_type].outer(*ranges)
        return corners.min(), corners.max()
    return _FIXED.get(node.op_type, _UNKNOWN)
