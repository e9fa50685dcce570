"""Simplifying a traced graph's shape arithmetic, from the shapes that its tracer recorded."""

import numpy as np
import onnx_ir as ir

from policyport.graph.builder import BATCH


def settle_shapes(graph: ir.Graph) -> None:
    """Call the batch by our name, and give each Reshape a constant shape where only one length is free."""
    batch = {value.shape[0] for value in graph.inputs if value.shape and not isinstance(value.shape[0], int)}
    for node in graph:
        for value in node.outputs:
            if value.shape is not None:
                sizes = [n if isinstance(n, int) else BATCH if n in batch else None for n in value.shape]
                value.shape = ir.Shape(sizes)
        if node.op_type == "Reshape" and (shape := node.outputs[0].shape) is not None:
            lengths = [n if isinstance(n, int) else -1 for n in shape]
            if lengths.count(-1) == 1 and 0 not in lengths:
                constant = ir.node("Constant", [], {"value": ir.tensor(np.array(lengths, np.int64))})
                node.prepend(constant)
                node.replace_input_with(1, constant.outputs[0])
