"""Build an ONNX file into the graph, and run it as it was given for the reference."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from policyport.contract.errors import as_input_error
from policyport.contract.findings import note
from policyport.frontends.onnx import draws
from policyport.frontends.onnx.converting import convert
from policyport.frontends.onnx.engine import open_engine
from policyport.frontends.onnx.ports import Layout, Port, Roles, find_layout
from policyport.frontends.step import Noise, StepInput, StepOutput, TracedStep
from policyport.graph import stages
from policyport.graph.builder import Tensor, op
from policyport.graph.tidy import check_exportable

Run = Callable[[dict[str, Any]], dict[str, Any]]  # from the file's inputs to its outputs, by name


class OnnxNetwork:
    """`step` acts by calling the `Run` that it is given, whose arrays have the batch axis first."""

    def __init__(
        self,
        model: ir.Model,
        step: Callable[[Run, StepInput], StepOutput],
        roles: Roles,
        *,
        origin: str,
        observation_shape: tuple[int, ...] | None,
        sample: bool,
        draws_are_exploration: bool = False,  # so that leaving them out gives the deterministic action
    ) -> None:
        if not (sample or draws_are_exploration):
            check_exportable(model)
        self._model, self._step, self.draws = model, step, bool(draws.draws_in(model))
        with as_input_error(f"{origin} is not a valid ONNX model", "Export it again."):
            self._greedy = open_engine(draws.without_randomness(model) if self.draws else model)
            self._drawing = open_engine(model) if self.draws else self._greedy
        self.layout = find_layout(model.graph, roles, self._greedy, observation_shape)

    def run(self, inputs: StepInput) -> StepOutput:
        """Take one step on one row of numpy arrays, in onnxruntime."""
        engine = self._drawing if inputs.sample else self._greedy
        return self._step(partial(self.layout.run_one, engine), inputs)

    def trace(self, inputs: StepInput, example: StepInput, noise: Noise | None) -> TracedStep:
        model, layout, noise_feeds = self._model.clone(), self.layout, dict[str, Tensor]()
        if self.draws and noise:
            layout, noise_feeds = draws.with_noise_inputs(noise, model, layout)
        elif self.draws:
            draws.with_neutral_noise(model)
        model, layout = convert(model, layout, self._greedy)
        slow = note(
            "batch-built-in",
            f"The file's batch of {layout.rows} is built in, so each row costs as much as {layout.rows}.",
            "For speed, export it with a batch of 1 or a dynamic one.",
        )
        output = self._step(lambda feeds: _build_in(model, layout, feeds | noise_feeds), inputs)
        return TracedStep(output, not layout.takes_any_rows, [slow] if layout.rows > 1 else [])


def drop_outputs(model: ir.Model, names: Collection[str]) -> None:
    for value in [value for value in model.graph.outputs if value.name in names]:
        model.graph.outputs.remove(value)
    RemoveUnusedNodesPass()(model)


def _build_in(model: ir.Model, layout: Layout, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
    inputs = []
    for value, (name, port) in zip(model.graph.inputs, layout.inputs.items(), strict=True):
        assert value.dtype is not None
        inputs.append(_to_file(feeds[name].astype(value.dtype.numpy()), port, layout.rows))
    results = zip(inputs[0].builder.call(model, inputs), layout.outputs.items(), strict=True)
    return {name: _from_file(x, port, layout.rows) for x, (name, port) in results}


def _to_file(x: Tensor, port: Port, rows: int) -> Tensor:
    if port.axis is None:
        return op("Reshape", x, np.array(port.shape, np.int64))
    x = x.reshape(port.others)
    if rows > 1:
        x = op("Expand", x, [rows, *port.others])
    return _swap_first_axes(x, port)


def _from_file(x: Tensor, port: Port, rows: int) -> Tensor:
    x = op("Reshape", _swap_first_axes(x, port), [-1, *port.row])
    return (stages.window(x, 0, 0, 1) if rows > 1 else x).typed(port.row)


def _swap_first_axes(x: Tensor, port: Port) -> Tensor:
    return op("Transpose", x, perm=[1, 0, *range(2, len(port.shape))]) if port.axis else x
