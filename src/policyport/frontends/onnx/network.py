"""Build an ONNX file into the graph, and run it as it was given for the reference."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from policyport.contract.branches import Forcing, LoopLimit, Steering
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import note
from policyport.contract.noise import GivenNoise
from policyport.contract.trace import Arrays
from policyport.frontends.onnx import draws
from policyport.frontends.onnx.converting import convert
from policyport.frontends.onnx.engine import Engine, open_engine
from policyport.frontends.onnx.ports import Layout, Port, Roles, find_layout
from policyport.frontends.step import Noise, StepInput, StepOutput, TracedStep
from policyport.graph import markers, stages
from policyport.graph.builder import Tensor, op
from policyport.graph.quantised import QUANTISED, is_quantised_op
from policyport.graph.tidy import check_exportable

_ROUNDING_TRIALS = 1024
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
        mark: Callable[[ir.Model], dict[str, ir.Node]] = markers.mark_decisions,
    ) -> None:
        if not (sample or draws_are_exploration):
            check_exportable(model)
        self._model, self._step, self.draws = model, step, bool(draws.draws_in(model))
        self._steering, self._forced_engine = Steering(), cache(self._with_sides)
        self._mark = mark
        with as_input_error(f"{origin} is not a valid ONNX model", "Export it again."):
            self._greedy = open_engine(draws.without_randomness(model) if self.draws else model)
            self._drawing = open_engine(model) if self.draws else self._greedy
        self.layout = find_layout(model.graph, roles, self._greedy, observation_shape)
        if not self.draws and any(is_quantised_op(node.op_type) for node in model.graph.all_nodes()):
            _require_one_rounding(model, self.layout, self._greedy, origin)

    def run(self, inputs: StepInput) -> StepOutput:
        """Take one step on one row of numpy arrays, in onnxruntime."""
        engine = self._drawing if inputs.sample else self._greedy
        if self._steering.forced:
            engine = self._forced_engine(self._steering.forced)
        elif self._steering.noise and inputs.sample:
            engine = partial(self._on_given_noise, self._steering.noise)
        return self._step(partial(self.layout.run_one, engine), inputs)

    def trace(
        self, inputs: StepInput, example: StepInput, noise: Noise | None, limit: LoopLimit
    ) -> TracedStep:
        model, layout, noise_feeds = self._model.clone(), self.layout, dict[str, Tensor]()
        if self.draws and noise:
            layout, noise_feeds = draws.with_noise_inputs(noise, model, layout)
        elif self.draws:
            draws.with_neutral_noise(model)
        model, layout = convert(model, layout, self._greedy, self._mark)
        slow = note(
            "batch-built-in",
            f"The file's batch of {layout.rows} is built in, so each row costs as much as {layout.rows}.",
            "For speed, export it with a batch of 1 or a dynamic one.",
        )
        output = self._step(lambda feeds: _build_in(model, layout, feeds | noise_feeds), inputs)
        forcing = Forcing(self._mark(self._model.clone()).keys(), self._steering.taking)
        return TracedStep(
            output,
            not layout.takes_any_rows,
            [slow] if layout.rows > 1 else [],
            forcing=forcing,
            drawing=self._steering.drawing,
        )

    def _with_sides(self, forced: tuple[tuple[str, int], ...]) -> Engine:
        """Open a copy of the file in which some conditions are constants."""
        model = draws.without_randomness(self._model)
        marked = self._mark(model)
        for name, side in forced:
            marked[name].prepend(
                constant := ir.node("Constant", [], {"value": ir.tensor(np.array(bool(side)))})
            )
            marked[name].replace_input_with(0, constant.outputs[0])
            marked[name].outputs[0].shape = None
        markers.remove_markers(model)
        return open_engine(model)

    @cached_property
    def _on_given_noise(self) -> Callable[[GivenNoise, Mapping[str, np.ndarray]], Arrays]:
        return draws.on_given_noise(self._model, self.layout)


def _require_one_rounding(model: ir.Model, layout: Layout, engine: Engine, origin: str) -> None:
    """Refuse quantised ops that give other results once they are fused, as they are when the export runs."""
    fused, rows = open_engine(model, fuses=True), layout.random_rows(_ROUNDING_TRIALS)
    for at in range(_ROUNDING_TRIALS):
        row = {name: x[[at]] for name, x in rows.items()}
        plain, other = layout.run_one(engine, row), layout.run_one(fused, row)
        if not all(np.allclose(x, other[name], 1e-4, 1e-5, equal_nan=True) for name, x in plain.items()):
            raise InputError(
                f"{origin} gives other results when onnxruntime fuses its integer ops, so no export can be "
                f"held to it. {QUANTISED}"
            )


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
