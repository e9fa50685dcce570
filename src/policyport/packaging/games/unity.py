"""The convention of Unity's ML-Agents, as its model loader, tensor generators and appliers have it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass, RemoveUnusedNodesPass

from policyport.bundle.reading import Bundle
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, left_to_user, note
from policyport.contract.names import identifiers
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.contract.spaces import Leaf
from policyport.contract.trace import Arrays
from policyport.graph.builder import Builder, Tensor, op
from policyport.graph.older_opsets import downgrade
from policyport.graph.tidy import tidy
from policyport.packaging.base import Package, PackageOptions, spelled_out
from policyport.packaging.games import sentis
from policyport.packaging.games.conversions import SHIFT_CHOICES, agreed_jobs, shifts
from policyport.packaging.games.heads import ActionHead, heads_of
from policyport.packaging.games.wrapping import call_policy, filled, from_floats, join, spans, split
from policyport.packaging.games.writing import as_floats, check_with_noise, read_for_an_engine, write_checked
from policyport.runtime.runners import Runner
from policyport.targets.base import PolicyGraph
from policyport.templating import render

_MODEL_VERSION = 3
_TWIN = "deterministic_"
_RANDOM_OPS = {"normal": "RandomNormalLike", "uniform": "RandomUniformLike"}
_SMALLEST_CAMERA = 20  # pixels on a side. A smaller matrix of bytes is taken for a board.


@dataclass(frozen=True)
class Sensor:
    spec: TensorSpec
    shape: tuple[int, ...]  # of its ObservationSpec, which has one to three axes
    is_pixels: bool = False  # the policy takes bytes, and the sensor gives them divided by 255
    is_transposed: bool = False  # the policy takes the channels last

    def to_input(self, reading: Tensor) -> Tensor:
        """Turn the sensor's reading into the policy's input."""
        if self.is_transposed:
            reading = op("Transpose", reading, perm=[0, 2, 3, 1])
        return from_floats(reading * 255 if self.is_pixels else reading, self.spec)

    def reading_of(self, recorded: np.ndarray) -> np.ndarray:
        """Give what the sensor would read where the trace holds `recorded`."""
        reading = recorded.astype(np.float32) / np.float32(255 if self.is_pixels else 1)
        return (np.moveaxis(reading, -1, 1) if self.is_transposed else reading).reshape(-1, *self.shape)


def _sensor_for(spec: TensorSpec, leaf: Leaf | None) -> Sensor:
    shape = spec.shape
    is_bytes = spec.dtype == "uint8" and leaf is not None and bool(np.all(leaf.high == 255))
    if len(shape) == 3:
        height, width, channels = shape
        if channels < min(height, width):
            return Sensor(spec, (channels, height, width), is_bytes, is_transposed=True)
        return Sensor(spec, shape, is_bytes)
    if len(shape) == 2:
        is_grey_image = is_bytes and min(shape) >= _SMALLEST_CAMERA
        return Sensor(spec, (1, *shape), is_pixels=True) if is_grey_image else Sensor(spec, shape)
    return Sensor(spec, (math.prod(shape),))


@dataclass(frozen=True)
class Layout:
    """Which of the policy's tensors stands behind each of the file's."""

    signature: Signature
    sensors: dict[str, Sensor]  # by input name
    mask: TensorSpec | None
    continuous: list[ActionHead]
    discrete: list[ActionHead]

    @property
    def continuous_size(self) -> int:
        return sum(head.size for head in self.continuous)

    @property
    def branches(self) -> list[int]:
        return [count for head in self.discrete for count in head.branches]

    @property
    def memory_size(self) -> int:
        return sum(stop - start for start, stop in spans(self.signature.having(Role.STATE)))

    def declare_inputs(self, builder: Builder) -> dict[str, Tensor]:
        shapes = {name: sensor.shape for name, sensor in self.sensors.items()}
        if self.discrete:  # the loader asks for it even where the policy has no use for it
            shapes["action_masks"] = (sum(self.branches),)
        if self.memory_size:
            shapes["recurrent_in"] = (1, self.memory_size)
        return {name: builder.input(name, np.float32, shape) for name, shape in shapes.items()}


def write(bundle: Bundle, out: Path, options: PackageOptions) -> Package:
    policy = read_for_an_engine(bundle)
    layout = _layout(policy)
    jobs = agreed_jobs(shifts(layout.discrete), options.settings, [SHIFT_CHOICES], "Unity")
    step = sentis.for_sentis(_wrap(policy, layout))
    model, findings = _finish(step, layout), jobs + _notes(layout)
    labels = identifiers(sensor.spec.name for sensor in layout.sensors.values())
    readme = render(__package__, "unity.md", layout=layout, labels=labels, notes=spelled_out(findings))
    engines = {"Unity's deterministic inference": partial(_model_runner, layout, _TWIN)}
    if layout.signature.having(Role.NOISE):
        check_with_noise(bundle, step, "Unity", partial(_model_runner, layout, "", takes_noise=True))
    else:
        engines["Unity"] = partial(_model_runner, layout, "")
    write_checked(bundle, out, options.name, model, readme, engines)
    usage = f"Set {options.name}.onnx as the Model in Behavior Parameters. README.md there has the settings."
    return Package(options.name, out, [note("usage", usage), *findings])


def _layout(policy: PolicyGraph) -> Layout:
    signature, heads, spaces = policy.manifest.signature, heads_of(policy), policy.manifest.spaces_by_name()
    branches = tuple(count for head in heads for count in head.branches)
    given = [spec for spec in signature.step_inputs if spec.role is not Role.NOISE]
    mask = next((spec for spec in given if branches and spec.mask_groups == branches), None)
    sensors = [_sensor_for(spec, spaces.get(spec.name)) for spec in given if spec is not mask]
    return Layout(
        signature,
        {f"obs_{index}": sensor for index, sensor in enumerate(sensors)},
        mask,
        [head for head in heads if head.is_continuous],
        [head for head in heads if not head.is_continuous],
    )


def _wrap(policy: PolicyGraph, layout: Layout) -> ir.Model:
    """Build one step under ML-Agents' names. Any noise is still an input, after the others."""
    builder, signature = Builder(), layout.signature
    inputs = layout.declare_inputs(builder)
    given = {sensor.spec.name: sensor.to_input(inputs[name]) for name, sensor in layout.sensors.items()}
    if layout.mask:
        given[layout.mask.name] = from_floats(inputs["action_masks"], layout.mask)
    if layout.memory_size:
        given |= split(join([inputs["recurrent_in"]]), signature.having(Role.STATE))
    for index, spec in enumerate(signature.having(Role.NOISE)):
        given[spec.name] = inputs[f"noise_{index}"] = builder.input(f"noise_{index}", np.float32, spec.shape)
    results, outputs = call_policy(policy, given), {}
    if layout.continuous:
        outputs["continuous_actions"] = join([results[head.spec.name] for head in layout.continuous])
    if layout.discrete:
        outputs["discrete_actions"] = join([x.choices(results[x.spec.name]) for x in layout.discrete])
    if layout.memory_size:
        memory = join([results[spec.name].astype(np.float32) for spec in signature.having(Role.NEXT_STATE)])
        outputs["recurrent_out"] = memory.reshape((1, layout.memory_size))
    return builder.build(inputs, outputs)


def _finish(step: ir.Model, layout: Layout) -> ir.Model:
    """Add the draws, the deterministic twins and the constants."""
    builder, noise = Builder(), layout.signature.having(Role.NOISE)
    inputs = layout.declare_inputs(builder)
    given, names = list(inputs.values()), [str(value.name) for value in step.graph.outputs]
    neutral = [filled(given[0], spec.shape, spec.neutral) for spec in noise]
    outputs = deterministic = dict(zip(names, builder.inline(step, given + neutral), strict=True))
    if noise:
        _refuse_remembered_draws(step, len(noise))
        draws = [op(_RANDOM_OPS[spec.noise], like) for spec, like in zip(noise, neutral, strict=True)]
        outputs = dict(zip(names, builder.inline(step, given + draws), strict=True))
    twins = {_TWIN + name: tensor for name, tensor in deterministic.items() if name != "recurrent_out"}
    constants: dict[str, list] = {"version_number": [_MODEL_VERSION], "memory_size": [layout.memory_size]}
    if layout.continuous:
        constants["continuous_action_output_shape"] = [layout.continuous_size]
    if layout.discrete:
        constants["discrete_action_output_shape"] = [layout.branches]
    model = builder.build(inputs, outputs | twins)
    DeduplicateHashedInitializersPass()(model)  # so that the twins share all that precedes the noise
    tidy(model)
    for name, value in constants.items():
        _add_constant(model, name, np.array(value, np.float32))
    downgrade(model, sentis.OPSET)
    return RemoveUnusedNodesPass()(model).model


def _add_constant(model: ir.Model, name: str, array: np.ndarray) -> None:
    output = ir.val(name, ir.DataType.FLOAT, array.shape)
    model.graph.append(ir.node("Constant", [], {"value": ir.tensor(array)}, outputs=[output], name=name))
    model.graph.outputs.append(output)


def _refuse_remembered_draws(step: ir.Model, noise_inputs: int) -> None:
    drawn = set(step.graph.inputs[-noise_inputs:])
    for node in step.graph:
        if drawn.intersection(node.inputs):
            drawn.update(node.outputs)
    if any(value.name == "recurrent_out" and value in drawn for value in step.graph.outputs):
        raise InputError(
            "This policy remembers what it drew, and ML-Agents has one memory for both the drawn and the "
            "deterministic action. Export it without --sample."
        )


def _model_runner(layout: Layout, prefix: str, file: Runner, takes_noise: bool = False) -> Runner:
    """Model ML-Agents' ModelRunner, reading the actions whose names start with `prefix`."""
    state = layout.signature.having(Role.STATE)

    def step(inputs: Mapping[str, np.ndarray]) -> Arrays:
        rows = len(next(iter(inputs.values())))
        feed = {name: sensor.reading_of(inputs[sensor.spec.name]) for name, sensor in layout.sensors.items()}
        if layout.discrete:
            allowed = inputs[layout.mask.name] != 0 if layout.mask else np.ones((rows, sum(layout.branches)))
            feed["action_masks"] = allowed.reshape(rows, -1).astype(np.float32)
        if state:
            feed["recurrent_in"] = as_floats(inputs, state)[:, np.newaxis]
        if takes_noise:
            feed |= {f"noise_{i}": inputs[x.name] for i, x in enumerate(layout.signature.having(Role.NOISE))}
        outputs = file(feed)
        results: Arrays = {}
        if layout.continuous:
            specs = tuple(head.spec for head in layout.continuous)
            results |= _unpacked(outputs[f"{prefix}continuous_actions"], specs)
        if layout.discrete:
            splits = np.cumsum([head.size for head in layout.discrete])[:-1]
            choices = np.split(outputs[f"{prefix}discrete_actions"], splits, axis=1)
            results |= {x.spec.name: x.action_of(y) for x, y in zip(layout.discrete, choices, strict=True)}
        if state:
            results |= _unpacked(outputs["recurrent_out"][:, 0], layout.signature.having(Role.NEXT_STATE))
        return results

    return step


def _unpacked(floats: np.ndarray, specs: tuple[TensorSpec, ...]) -> Arrays:
    return {
        spec.name: floats[:, start:stop].reshape(-1, *spec.shape).astype(spec.dtype)
        for spec, (start, stop) in zip(specs, spans(specs), strict=True)
    }


def _notes(layout: Layout) -> list[Finding]:
    findings = []
    if layout.memory_size:
        job = "call RequestDecision() in OnEpisodeBegin(), so that each episode's memory starts as zeros"
        findings.append(left_to_user("request-first-decision", job))
    if layout.discrete and not layout.mask:
        text = "The policy takes no mask of its branches, so WriteDiscreteActionMask has no effect."
        findings.append(note("no-mask", text))
    if layout.signature.having(Role.NOISE):
        findings.append(note("engine-draws", "Actions are drawn unless Deterministic Inference is on."))
    return findings
