"""Describing an ONNX file from another exporter."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import ReferenceInput
from policyport.contract.settings import ACTION, ACTION_BRANCHES
from policyport.contract.spaces import KeyPath, Space
from policyport.frontends import trees
from policyport.frontends.onnx.network import OnnxNetwork, Run, drop_outputs
from policyport.frontends.onnx.ports import Layout, Port
from policyport.frontends.onnx.reading import Model
from policyport.frontends.onnx.wiring import Wiring
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.onnx_file.ml_agents import MlAgents, read_ml_agents
from policyport.sources.onnx_file.roles import Roles, find_roles, state_name
from policyport.steps.preprocessing import plan_preprocessing


def describe_file(model: Model, origin: str, options: Options) -> LoadedPolicy:
    request = options.request
    unity = None if ACTION.name in options.settings else read_ml_agents(model, options, origin)
    roles = find_roles(Wiring(model), options, origin, unity.action if unity else None)
    drop_outputs(model, roles.left_out)
    observed = _observation_paths(roles.observations)
    returned = {"action": roles.action, **roles.extras}
    states = {ours: theirs for theirs, ours in trees.state_names(roles.states, state_name).items()}

    def step(run: Run, inputs: StepInput) -> StepOutput:
        feeds = {name: spaces.pick(inputs.observation, path) for path, name in observed.items()}
        feeds |= {theirs: inputs.state[ours] for ours, theirs in states.items()}
        results = run(feeds | ({roles.mask: inputs.action_mask} if roles.mask else {}))
        next_state = {ours: results[roles.states[theirs]] for ours, theirs in states.items()}
        outputs = {path: results[name] for path, name in trees.leaves(returned).items()}
        return StepOutput(trees.filled(returned, outputs), next_state)

    network = OnnxNetwork(
        model,
        step,
        roles,
        origin=origin,
        observation_shape=_wanted_shape(options),
        sample=request.sample,
        draws_are_exploration=unity is not None,
    )
    layout = network.layout
    initial = {ours: np.zeros(layout.inputs[x].row, layout.inputs[x].dtype) for ours, x in states.items()}

    def reference(query: ReferenceInput) -> StepOutput:
        state = query.state or {name: x[np.newaxis] for name, x in initial.items()}
        inputs = StepInput(query.observation, state, action_mask=query.action_mask, sample=query.sample)
        return network.run(inputs)

    preprocessing = plan_preprocessing(options, _space(observed, layout.inputs))
    stages = [Stage("network", f"{model.producer_name or 'ONNX'}, opset {model.opset_imports['']}")]
    if network.draws and request.sample:
        stages.insert(0, Stage("sample", "the file's own draws, from noise inputs"))
    return LoadedPolicy(
        Provenance("onnx", "network", versions=versions("onnx", "onnxruntime")),
        preprocessing,
        network,
        reference,
        _output_space(returned, layout, unity),
        is_bare=True,
        action_at=("action",),
        stages=stages,
        initial_state=initial,
        action_mask=_mask_groups(layout.inputs[roles.mask], unity, options) if roles.mask else (),
        metadata=dict(model.metadata_props),
        findings=list(_findings(roles, layout, preprocessing.network_space)),
    )


def _wanted_shape(options: Options) -> tuple[int, ...] | None:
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


def _output_space(names: Any, layout: Layout, unity: MlAgents | None) -> Space:
    if isinstance(names, dict):
        return spaces.Dict({key: _output_space(part, layout, unity) for key, part in names.items()})
    port = layout.outputs[names]
    if unity and names == unity.discrete and port.row == (len(unity.branches),) and port.dtype.kind != "f":
        return spaces.choices(unity.branches)
    return spaces.box(port.row, port.dtype)


def _mask_groups(mask: Port, unity: MlAgents | None, options: Options) -> Sequence[int]:
    """Split the mask by the branches of the action, each of which needs a legal choice."""
    size, branches = math.prod(mask.row), unity.branches if unity else ACTION_BRANCHES.read(options.settings)
    return branches if branches and sum(branches) == size else [size]


def _findings(roles: Roles, layout: Layout, space: Space) -> Iterator[Finding]:
    if roles.states:
        pairs = ", ".join(f"{name} from {output}" for name, output in roles.states.items())
        yield note("state-pairs", f"These are state, which starts as zeros: {pairs}.")
    if roles.extras or roles.left_out:
        left_out = f" Left out: {', '.join(roles.left_out)}." if roles.left_out else ""
        action = " with ".join(trees.leaves(roles.action).values())
        yield note("action-output", f"The output {action} is the action.{left_out}")
    if layout.mixes_rows:
        text = (
            "In the file, the rows of a batch affect each other, or more than one fails. The export acts as "
            f"the file does on one observation of {spaces.describe(space)}, for each row by itself."
        )
        yield note("rows-kept-apart", text)
