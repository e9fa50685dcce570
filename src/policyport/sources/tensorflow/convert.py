"""From a flat TensorFlow graph into the policy's ONNX graph, by tf2onnx."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf

from policyport.graph import stages
from policyport.graph.builder import OPSET, Tensor, op
from policyport.sources.captured import versions
from policyport.sources.pipeline import Pipeline
from policyport.sources.tensorflow.flat import FlatGraph, flatten
from policyport.sources.tensorflow.saved_model import SavedModel
from policyport.sources.tensorflow.values import Value
from policyport.spec.errors import InputError, as_input_error
from policyport.spec.extras import require
from policyport.spec.manifest import Source

Key = TypeVar("Key")
_FIX = "Build the network without them, and save it again."


def embed(
    pipeline: Pipeline, inputs: Mapping[Value, Tensor], outputs: Mapping[Key, Value]
) -> dict[Key, Tensor]:
    """Add what computes `outputs` to the pipeline, with each input fed from its tensor."""
    flat = flatten(list(inputs), list(outputs.values()))
    feeds = [x.astype(_dtype(value)).reshape(value.sample.shape[1:]) for value, x in inputs.items()]
    copies = flat.rows or 1
    if flat.rows:
        pipeline.fixed_batch = 1
    if copies > 1:
        pipeline.notes.append(f"The graph works only for {copies} rows, so each row is computed that often.")
        feeds = [op("Tile", x, [copies] + [1] * len(x.shape)) for x in feeds]
    results = pipeline.builder.call(_to_onnx(flat), feeds)
    typed = [x.typed(v.sample.shape[1:], _dtype(v)) for x, v in zip(results, outputs.values(), strict=True)]
    if copies > 1:
        typed = [stages.window(x, 0, 0, 1).typed(x.shape) for x in typed]
    return dict(zip(outputs, typed, strict=True))


def source_of(framework: str, algorithm: str, saved: SavedModel | None = None) -> Source:
    found = versions("tensorflow", "tensorflow-cpu", "tf2onnx", *["keras"] * (framework == "keras"))
    if saved:
        found["saved with tensorflow"] = saved.meta.meta_info_def.tensorflow_version
    return Source(framework, algorithm, versions=found)


def _dtype(value: Value) -> np.dtype:
    return np.dtype(np.float32) if tf.as_dtype(value.sample.dtype).is_floating else value.sample.dtype


def _to_onnx(flat: FlatGraph) -> ir.Model:
    tfonnx = require("tf2onnx.tfonnx", "tf")
    with as_input_error("tf2onnx cannot convert some of the policy's ops", _FIX):
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(flat.graph_def, name="")
        converted = tfonnx.process_tf_graph(
            graph,
            opset=OPSET,
            input_names=list(flat.inputs),
            output_names=list(flat.outputs),
            custom_rewriter=[_select_exactly],
        )
        model = ir.from_proto(converted.make_model("policy"))
    # tf2onnx leaves an op that it does not know as it is, and reports success.
    if unknown := [node for node in model.graph if node.domain or not onnx.defs.has(node.op_type, OPSET)]:
        layers = sorted({f"{node.op_type} in {node.name}" for node in unknown})
        raise InputError(f"These TensorFlow ops have no form in ONNX: {', '.join(layers)}. {_FIX}")
    _restore_names(model, flat)
    return model


def _select_exactly(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx would select by multiplying with 0 and 1, which turns a mask's -inf into NaN."""
    for node in nodes:
        if node.type == "SelectV2" and graph.get_dtype(node.output[0]) != onnx.TensorProto.BOOL:
            node.type, node.skip_conversion = "Where", True
    return nodes


def _restore_names(model: ir.Model, flat: FlatGraph) -> None:
    """Put back the inputs that tf2onnx dropped as unused, and name the weights as TensorFlow does."""
    found = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    model.graph.inputs.extend(found.get(name) or ir.Value(name=name) for name in flat.inputs)
    for name in flat.weights:
        if name in model.graph.initializers:
            model.graph.initializers[name].name = name.removesuffix(":0")
    for node in model.graph:
        for value in node.outputs:
            value.shape = None  # tf2onnx names each unknown length differently; inference links them
