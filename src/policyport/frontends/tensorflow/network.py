"""Convert a traced TensorFlow graph into the policy's graph, with tf2onnx."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir
import tensorflow as tf

from policyport.contract.branches import Forcing, LoopLimit, Steering
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import note
from policyport.extras import require
from policyport.frontends import trees
from policyport.frontends.step import HeadsOf, Noise, StepInput, StepOutput, TracedStep, TrainableNetwork
from policyport.frontends.tensorflow import branches
from policyport.frontends.tensorflow.draws import Draws
from policyport.frontends.tensorflow.flat import FlatGraph, flatten
from policyport.frontends.tensorflow.gradients import trainable_network
from policyport.frontends.tensorflow.values import Value
from policyport.graph import stages
from policyport.graph.builder import OPSET, Builder, Tensor, op
from policyport.runtime.silence import native_silence

_FIX = "Build the network without them, and save it again."


@dataclass(frozen=True)
class TensorFlowNetwork:
    inputs: StepInput  # the placeholders that the graph was traced on
    output: StepOutput  # the values that it computes from them, with any random ops still in place
    batches: tuple[int, ...]
    has_named_parameters: bool = False  # as Keras names them, which tells them from other variables
    steering: Steering = field(default_factory=Steering)  # which the reference follows

    def trace(
        self, inputs: StepInput, example: StepInput, noise: Noise | None, limit: LoopLimit
    ) -> TracedStep:
        draws, given = Draws(trees.arrays(self.output), self.batches, noise), trees.arrays(inputs)
        feeds = {value: given[path] for path, value in trees.arrays(self.inputs).items()}
        with native_silence():
            traced = _embed(feeds | draws.noise_inputs, trees.filled(self.output, draws.outputs))
        forcing = Forcing(branches.forceable(draws.outputs.values()), self.steering.taking)
        return replace(
            traced, trainable=self._trainable if self.has_named_parameters else None, forcing=forcing
        )

    def _trainable(self, builder: Builder, objective: str, heads_of: HeadsOf) -> TrainableNetwork:
        greedy = trees.filled(self.output, Draws(trees.arrays(self.output), self.batches, None).outputs)
        return trainable_network(self.inputs, greedy, builder, objective, heads_of)


def _embed(inputs: Mapping[Value, Tensor], output: StepOutput) -> TracedStep:
    """Add what computes the values in `output` to the graph, with each input fed from its tensor."""
    values = trees.arrays(output)
    flat = flatten(list(inputs), list(values.values()))
    feeds = [x.astype(value.graph_dtype).reshape(value.sample.shape[1:]) for value, x in inputs.items()]
    copies, notes = flat.rows or 1, []
    if copies > 1:
        text = f"The graph works only for {copies} rows, so each row is computed that often."
        notes.append(note("batch-built-in", text))
        feeds = [op("Tile", x, [copies] + [1] * len(x.shape)) for x in feeds]
    results = zip(values.items(), feeds[0].builder.call(_to_onnx(flat), feeds), strict=True)
    typed = {path: x.typed(value.sample.shape[1:], value.graph_dtype) for (path, value), x in results}
    if copies > 1:
        typed = {path: stages.window(x, 0, 0, 1).typed(x.shape) for path, x in typed.items()}
    return TracedStep(trees.filled(output, typed), bool(flat.rows), findings=notes)


def _to_onnx(flat: FlatGraph) -> ir.Model:
    tfonnx = require("tf2onnx.tfonnx", "tf")
    with as_input_error("tf2onnx cannot convert some of the policy's ops", _FIX):
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(flat.graph_def, name="")
        names = {"input_names": list(flat.inputs), "output_names": list(flat.outputs)}
        converted = tfonnx.process_tf_graph(graph, opset=OPSET, custom_rewriter=[_select_exactly], **names)
        model = ir.from_proto(converted.make_model("policy"))
    # tf2onnx leaves an op that it does not know as it is, and reports success.
    if unknown := [node for node in model.graph if node.domain or not onnx.defs.has(node.op_type, OPSET)]:
        layers = sorted({f"{node.op_type} in {node.name}" for node in unknown})
        raise InputError(f"These TensorFlow ops have no form in ONNX: {', '.join(layers)}. {_FIX}")
    _restore_names(model, flat)
    branches.mark(model)
    return model


def _select_exactly(graph: Any, nodes: list[Any]) -> list[Any]:
    """Select with Where. tf2onnx would multiply by 0 and 1, which turns a mask's -inf into NaN."""
    for node in nodes:
        if node.type != "SelectV2":
            continue
        if branches.is_branch(node.name) or graph.get_dtype(node.output[0]) != onnx.TensorProto.BOOL:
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
