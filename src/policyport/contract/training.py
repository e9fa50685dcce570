"""train/: what its files are called, what its two programs take, and how the manifest describes them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.manifest import MANIFEST_FILE, Manifest
from policyport.contract.records import Integer, Length, from_plain, to_plain
from policyport.contract.signature import DTYPES, Role, Signature, TensorSpec
from policyport.contract.spaces import KeyPath, Leaf, has_range
from policyport.contract.trace import Arrays

TRAIN_FOLDER = "train"
WEIGHTS_FILE, CHECKS_FILE = "train/weights.bin", "train/checks.npz"
# The policy's graph for one row, where freeing its batch size rearranged the parameters in policy.onnx.
TEMPLATE_FILE = "train/one_row.onnx"
ACT, STEP = "train_act", "train_step"

OBJECTIVES = ("dqn", "ppo", "imitation")
FORBIDDEN = -1e8  # the score of a choice that is masked or does not exist

# What a source's network gives for training is named by paths, its *heads*:
#   ("scores", *path)   for a discrete action: [rows, *shape, choices], at most FORBIDDEN where not allowed
#   ("action", *path)   for a continuous one: in the environment's units, but not yet clipped
#   ("mean",) ("std",)  for PPO: the Gaussian that is drawn from, before any squashing or scaling
#   ("value",)          for PPO
Head = KeyPath

# The framework's own loss and gradients: from weights and target weights by name, a batch and the settings.
Autodiff = Callable[[Arrays, Arrays, Arrays, Mapping[str, float]], tuple[float, Arrays]]


@dataclass(frozen=True)
class Weight:
    """One parameter's place in the flat vector. Its name is also that of its initializer in policy.onnx."""

    name: str
    shape: tuple[Length, ...]
    offset: Integer

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + math.prod(self.shape))


@dataclass(frozen=True)
class Port:
    """An input or output of a program, with its whole shape."""

    name: str
    dtype: str
    shape: tuple[Length, ...]


@dataclass(frozen=True)
class Ports:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@dataclass(frozen=True)
class Training:
    """The manifest's `training`."""

    objective: str
    batch: Length
    settings: dict[str, float]
    layout: tuple[Weight, ...]
    act: Ports
    step: Ports
    checked_against: str
    # Where a wrapper turns the policy's choice into another action: the action of each choice.
    choices: list[Any] | None = None

    @property
    def size(self) -> int:
        return self.layout[-1].span.stop

    @property
    def batch_ports(self) -> tuple[Port, ...]:
        """The step's inputs between the optimiser's state and the learning rate."""
        return self.step.inputs[2:-1]

    def split(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        return {weight.name: weights[weight.span].reshape(weight.shape) for weight in self.layout}

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([np.ravel(parts[weight.name]) for weight in self.layout]).astype(np.float32)

    def to_json(self) -> dict[str, Any]:
        return {
            **{key: value for key, value in to_plain(self).items() if value is not None},
            "weights": self.size,
            "optimizer": optimizer_size(self.objective, self.size),
        }


def optimizer_size(objective: str, weights: int) -> int:
    """Two moments, for DQN the target network's lag behind the weights, and each moment's bias correction."""
    return weights * (3 if objective == "dqn" else 2) + 2


def observed(signature: Signature) -> tuple[TensorSpec, ...]:
    """The policy's inputs that training takes as well."""
    return signature.having(Role.OBSERVATION, Role.ACTION_MASK)


def noise_of(training: Training) -> list[TensorSpec]:
    """List the noise that the act program draws from: uniform for discrete choices, and otherwise normal."""
    if training.objective != "ppo":
        return []
    port, sample = training.act.inputs[-1], next(x for x in training.act.outputs if x.name == "sample")
    kind = "uniform" if sample.dtype == "int32" else "normal"
    return [TensorSpec(port.name, Role.NOISE, port.dtype, port.shape[1:], noise=kind)]


def scores_name(objective: str, action: TensorSpec) -> str:
    """The output of the act program that decides a discrete action."""
    return "_".join(map(str, ("q_values" if objective == "dqn" else "logits", *action.path)))


def action_of(choice: np.ndarray, leaf: Leaf, choices: Any) -> np.ndarray:
    """Give the action for a `choice` that counts from zero."""
    return (choice + leaf.low if choices is None else np.asarray(choices)[choice]).astype(leaf.dtype)


def action_unit(leaf: Leaf) -> np.ndarray:
    """What imitation measures a continuous error in: half the action's range, where it has one."""
    bounded = has_range(leaf)
    return ((np.where(bounded, leaf.high, 1) - np.where(bounded, leaf.low, -1)) / 2).astype(np.float32)


def training_of(manifest: Manifest, origin: object = "This bundle") -> Training:
    if manifest.training is None:
        raise InputError(
            f"{origin} has no {TRAIN_FOLDER}/ folder, so it cannot learn. Export the original policy again "
            f"with --train {'|'.join(OBJECTIVES)}."
        )
    with as_input_error(f"`training` in {MANIFEST_FILE} is not valid", "Export the policy again."):
        training = from_plain(manifest.training, Training)
        _check_consistent(training, manifest.signature)
    return training


def _check_consistent(training: Training, signature: Signature) -> None:
    ports = (*training.act.inputs, *training.act.outputs, *training.step.inputs, *training.step.outputs)
    if training.objective not in OBJECTIVES or any(port.dtype not in DTYPES for port in ports):
        raise ValueError("it names an unknown objective or type")
    starts = [0, *(weight.span.stop for weight in training.layout[:-1])]
    if [weight.offset for weight in training.layout] != starts:
        raise ValueError("its weights overlap or leave gaps")
    sizes = {"weights": training.size, "optimizer": optimizer_size(training.objective, training.size)}
    expected = [Port(name, "float32", (size,)) for name, size in sizes.items()]
    expected += [Port(x.name, x.dtype, (training.batch, *x.shape)) for x in observed(signature)]
    if list(training.step.inputs[: len(expected)]) != expected:
        raise ValueError("the step's inputs fit neither its weights nor the policy")
