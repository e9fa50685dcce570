"""Run the file as it was given, which is the reference."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx.reference import ReferenceEvaluator

from policyport.contract.trace import Arrays

Engine = Callable[[Mapping[str, np.ndarray]], Arrays]

_FATAL_ONLY = 4
# What onnxruntime says of a sound model that is too new for it, or needs a kernel that it lacks.
_BEYOND_ONNXRUNTIME = ("NOT_IMPLEMENTED", "Unsupported model IR version", "official support")


def open_engine(model: ir.Model, fuses: bool = False) -> Engine:
    """Open `model` to run op by op, or with `fuses` as onnxruntime does by default."""
    proto, names = ir.to_proto(model), [str(value.name) for value in model.graph.outputs]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = 1
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session: Any
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        if not any(reason in str(error) for reason in _BEYOND_ONNXRUNTIME):
            raise
        session = ReferenceEvaluator(proto)
    return lambda inputs: dict(zip(names, session.run(names, dict(inputs)), strict=True))
