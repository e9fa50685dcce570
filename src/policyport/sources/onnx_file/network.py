"""Capturing an ONNX file from another exporter."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from policyport.graph import stages
from policyport.graph.builder import Tensor, op
from policyport.graph.tidy import check_exportable
from policyport.sources.bare_network import finish_network
from policyport.sources.captured import Captured, SourceOptions, versions
from policyport.sources.onnx_file.converting import convert
from policyport.sources.onnx_file.draws import draws_in, with_noise_inputs, without_randomness
from policyport.sources.onnx_file.engine import Engine, open_engine
from policyport.sources.onnx_file.ports import Layout, Port, find_layout
from policyport.sources.onnx_file.roles import Roles, find_roles
from policyport.sources.pipeline import Pipeline
from policyport.sources.preprocessing import start_pipeline
from policyport.spec import spaces
from policyport.spec.errors import as_input_error
from policyport.spec.manifest import Source
from policyport.spec.reference import Answer, Query, Reference
from policyport.spec.spaces import KeyPath, Space


def capture_network(model: ir.Model, origin: str, options: SourceOptions) -> Captured:
    roles = find_roles(model.graph, options.outputs, origin, options.sample)
    _drop_outputs(model, roles.left_out)
    steady = without_randomness(model) if options.sample else model
    if not options.sample:
        check_exportable(model)
    with as_input_error(f"{origin} is not a valid ONNX model", "Export it again."):
        engine = open_engine(steady)
        drawing = open_engine(model) if options.sample else engine
    layout = find_layout(model.graph, roles, engine, _wanted_shape(options))
    observed = _observation_paths(roles.observations)
    pipeline = start_pipeline(options, _space(observed, layout.inputs))
    feeds = {name: pipeline.observation[path] for path, name in observed.items()}
    if roles.mask:
        feeds[roles.mask] = pipeline.action_mask([int(np.prod(layout.inputs[roles.mask].row))])
    for pair in roles.pairs:
        port = layout.inputs[pair.input]
        feeds[pair.input] = pipeline.state(pair.name, port.row, spaces.contract_dtype(port.dtype))
    fed, noise = with_noise_inputs(pipeline, model, layout) if draws_in(model) else (layout, {})
    results = _build_in(pipeline, *convert(model, fed, engine), feeds | noise)
    for pair in roles.pairs:
        pipeline.carry(feeds[pair.input], results[pair.output])
    pipeline.stage("network", f"{model.producer_name or 'ONNX'}, opset {model.opset_imports['']}")
    _explain(pipeline, roles, layout)
    returned: dict[KeyPath, str] = {("action",): roles.action}
    returned |= {(key,): name for key, name in roles.extras.items()}
    return finish_network(
        pipeline,
        Source("onnx", "network", versions=versions("onnx", "onnxruntime")),
        _space(returned, layout.outputs),
        {path: results[name] for path, name in returned.items()},
        _reference(engine, drawing, layout, roles, observed, returned),
    )


def _drop_outputs(model: ir.Model, names: list[str]) -> None:
    for value in [value for value in model.graph.outputs if value.name in names]:
        model.graph.outputs.remove(value)
    RemoveUnusedNodesPass()(model)


def _wanted_shape(options: SourceOptions) -> tuple[int, ...] | None:
    space = options.env.observation_space if options.env else None
    return options.obs_shape or (space.shape if isinstance(space, spaces.Box) else None)


def _observation_paths(names: list[str]) -> dict[KeyPath, str]:
    if len(names) == 1:
        return {(): names[0]}
    prefix = "obs_" if all(name.startswith("obs_") for name in names) else ""
    return {(name.removeprefix(prefix),): name for name in names}


def _space(names: Mapping[KeyPath, str], ports: Mapping[str, Port]) -> Space:
    boxes = {path: spaces.box(ports[name].row, ports[name].dtype) for path, name in names.items()}
    return boxes[()] if () in boxes else spaces.Dict({path[0]: box for path, box in boxes.items()})


def _build_in(
    pipeline: Pipeline, model: ir.Model, layout: Layout, feeds: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    if not layout.takes_any_rows:
        pipeline.fixed_batch = 1
    if layout.rows > 1:
        pipeline.warnings.append(
            f"The file's batch of {layout.rows} is built in, so each row costs as much as {layout.rows}. "
            "For speed, export it with a batch of 1 or a dynamic one."
        )
    inputs = []
    for value, (name, port) in zip(model.graph.inputs, layout.inputs.items(), strict=True):
        assert value.dtype is not None
        inputs.append(_to_file(feeds[name].astype(value.dtype.numpy()), port, layout.rows))
    results = pipeline.builder.call(model, inputs)
    return {
        name: _from_file(x, port, layout.rows)
        for x, (name, port) in zip(results, layout.outputs.items(), strict=True)
    }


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


def _reference(
    engine: Engine,
    drawing: Engine,
    layout: Layout,
    roles: Roles,
    observed: Mapping[KeyPath, str],
    returned: Mapping[KeyPath, str],
) -> Reference:
    start = {pair.input: np.zeros((1, *layout.inputs[pair.input].row)) for pair in roles.pairs}

    def act(query: Query) -> Answer:
        row = {name: spaces.pick(query.observation, path) for path, name in observed.items()}
        if roles.mask:
            row[roles.mask] = query.action_mask
        results = layout.run_one(drawing if query.sample else engine, row | (query.state or start))
        state = {pair.input: results[pair.output] for pair in roles.pairs}
        return Answer({path: results[name] for path, name in returned.items()}, state)

    return act


def _explain(pipeline: Pipeline, roles: Roles, layout: Layout) -> None:
    if roles.pairs:
        pairs = ", ".join(f"{pair.input} from {pair.output}" for pair in roles.pairs)
        pipeline.notes.append(f"Taken as state, which starts as zeros: {pairs}.")
    if roles.extras or roles.left_out:
        left_out = f" Left out: {', '.join(roles.left_out)}." * bool(roles.left_out)
        pipeline.notes.append(f"The output {roles.action} is taken as the action.{left_out}")
    for name in roles.observations[1:]:
        alike = [x for x in roles.extras.values() if layout.outputs[x].shape == layout.inputs[name].shape]
        if alike:
            pipeline.warnings.append(
                f"The input {name} is taken as part of the observation. If it is state that comes back as "
                f"{alike[0]}, name the two like h_in and h_out."
            )
    if layout.mixes_rows:
        pipeline.warnings.append(
            "In the file, the rows of a batch affect each other, or more than one fails. The export acts as "
            f"the file does on one observation of {spaces.describe(pipeline.space)}, for each row by itself."
        )
