"""The parts of Trainer.java that depend on the bundle's training programs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from policyport.deploy.packaging.android.policy_class import acting_parts
from policyport.deploy.packaging.android.tensors import fields, lines, new_struct, parameter_docs
from policyport.deploy.spaces import spaces_by_name
from policyport.spec.manifest import Manifest
from policyport.spec.signature import Role, TensorSpec
from policyport.spec.spaces import Leaf
from policyport.spec.training import Port, Training, noise_of, observed


def trainer_parts(manifest: Manifest, training: Training) -> dict[str, str]:
    spaces = spaces_by_name(manifest)
    weights, *given = training.act.inputs
    known = {spec.name: spec for spec in (*observed(manifest.signature), *noise_of(training))}
    act_inputs = [*_specs([weights]), *(known[port.name] for port in given)]
    act_outputs = [replace(spec, shape=spec.shape[1:]) for spec in _specs(training.act.outputs)]
    *arrays, rate = _specs(training.step.inputs)
    step_inputs = [*arrays, replace(rate, shape=())]
    parameters = fields(step_inputs)[2:]  # after the weights and the optimiser's state
    return {
        **acting_parts(fields(act_inputs)[1:], fields(act_outputs)),
        "objective": training.objective,
        "batch": str(training.batch),
        "inputs": new_struct(act_inputs, spaces),
        "outputs": new_struct(act_outputs),
        "step_inputs": new_struct(step_inputs, _batch_spaces(spaces, manifest)),
        "step_outputs": new_struct(_specs(training.step.outputs)),
        "parameters": ", ".join(field.declaration for field in parameters),
        "parameter_docs": parameter_docs(parameters),
        "fill_batch": lines(field.put("this.stepInputs") for field in parameters),
    }


def _specs(ports: Iterable[Port]) -> list[TensorSpec]:
    return [TensorSpec(port.name, Role.EXTRA, port.dtype, port.shape) for port in ports]


def _batch_spaces(spaces: dict[str, Leaf], manifest: Manifest) -> dict[str, Leaf]:
    following = {
        f"next_{spec.name}": spaces[spec.name] for spec in manifest.signature.having(Role.OBSERVATION)
    }
    return following | spaces
