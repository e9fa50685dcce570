"""One step of a policy, as a source states it and a frontend traces it.

The same records hold a library's tensors inside a step function, graph tensors once it is traced, and numpy
arrays in the reference. Each has the batch axis first.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from policyport.contract.branches import Forcing, LoopLimit
from policyport.contract.findings import Finding
from policyport.contract.noise import Drawing
from policyport.contract.spaces import KeyPath, Leaf
from policyport.contract.trace import Arrays
from policyport.contract.training import Head
from policyport.graph.builder import Builder, Tensor


@dataclass(frozen=True)
class Gaussian:
    mean: Any
    std: Any


@dataclass(frozen=True)
class Categorical:
    logits: Any  # with the choices along the last axis
    groups: tuple[int, ...] = ()  # for an action of several parts whose logits are joined: each one's length

    def layout(self) -> tuple[np.ndarray, np.ndarray]:
        """For joined logits, tabulate by part and choice: its place among them, and whether it exists."""
        counts, choice = np.array(self.groups)[:, np.newaxis], np.arange(max(self.groups))
        return counts.cumsum(axis=0) - counts + np.minimum(choice, counts - 1), choice < counts


@dataclass(frozen=True)
class Bernoulli:
    logits: Any
    probs: Any


Distribution = Gaussian | Categorical | Bernoulli


@dataclass(frozen=True)
class StepInput:
    observation: Any  # nested like its space, after the observation steps
    state: Mapping[str, Any] = field(default_factory=dict)
    started: Any = None  # false at the first step of an episode
    action_mask: Any = None
    reward: Any = None
    sample: bool = False  # whether a step that chooses its own action should draw it


@dataclass(frozen=True)
class StepOutput:
    action: Any = None  # before the action steps; None leaves the choice to `assemble`
    next_state: Any = None  # by name; in the reference, anything that its next call understands
    distribution: Distribution | Mapping[KeyPath, Distribution] | None = None  # by path for a nested action
    q_values: Any = None
    allowed: Any = None  # which choices may be taken, where the logits or Q-values do not show it
    value: Any = None
    log_prob: Any = None
    extras: Mapping[Any, Any] = field(default_factory=dict)  # exported without being asked for

    def choices(self, prefer_q_values: bool = False) -> dict[KeyPath, Categorical | Bernoulli]:
        """Find what each discrete part of the action is chosen by. Q-values count as logits."""
        if self.q_values is not None and (prefer_q_values or self.distribution is None):
            return {(): Categorical(self.q_values)}
        parts = self.distribution if isinstance(self.distribution, Mapping) else {(): self.distribution}
        return {path: part for path, part in parts.items() if isinstance(part, (Categorical, Bernoulli))}

    def standard_outputs(self) -> dict[str, Any]:
        """Collect what `--outputs` can ask for, as far as this step has it."""
        chosen_by = [] if self.distribution is None else list(self.choices().values())
        logits = chosen_by[0].logits if len(chosen_by) == 1 else None
        found = {"q_values": self.q_values, "logits": logits, "value": self.value, "log_prob": self.log_prob}
        return {name: x for name, x in found.items() if x is not None}


class Noise(Protocol):
    """Makes the inputs that stand in for a policy's random draws. Each shape is that of one row."""

    def normal(self, name: str, shape: Sequence[int]) -> Tensor: ...

    def uniform(self, name: str, shape: Sequence[int], neutral: float = 0.5) -> Tensor: ...

    def gumbel(self, name: str, shape: Sequence[int]) -> Tensor: ...


# From a step's output, and the numpy-like module of its library, to the heads that the losses read.
HeadsOf = Callable[[StepOutput, Any], dict[Head, Any]]


@dataclass(frozen=True)
class TrainingBatch:
    """One batch of a training step, as the network meets it."""

    weights: Arrays
    target_weights: Arrays
    inputs: StepInput
    next_inputs: StepInput | None  # for DQN
    action: dict[KeyPath, np.ndarray]  # choices count from zero
    spaces: dict[KeyPath, Leaf]
    settings: Mapping[str, float]  # of the objective
    arrays: Arrays  # for the rest: reward, discount, sample, log_prob, advantage and returns


@dataclass(frozen=True)
class TrainableNetwork:
    parameters: Sequence[str]  # initializers of the graph; one that does not affect the loss is dropped later
    library: str
    loss_and_gradients: Callable[[TrainingBatch], tuple[float, Arrays]]


@dataclass(frozen=True)
class TracedStep:
    output: StepOutput
    one_row_only: bool = False  # whether the graph is right only for a batch of one
    findings: Sequence[Finding] = ()
    # Where the library can name the parameters in the graph, and differentiate an objective of the heads.
    trainable: Callable[[Builder, str, HeadsOf], TrainableNetwork] | None = None
    # Where the library lets the checks steer the original's branches, and its draws.
    forcing: Forcing | None = None
    drawing: Drawing | None = None


class Network(Protocol):
    """A step function, together with the frontend that can trace it."""

    def trace(
        self, inputs: StepInput, example: StepInput, noise: Noise | None, limit: LoopLimit
    ) -> TracedStep:
        """Add the step to the graph that holds `inputs`.

        Args:
            inputs: The graph's tensors.
            example: One valid row of each of them, in numpy.
            noise: What to replace random draws with, or None for the deterministic action.
            limit: Bounds a loop that has no bound of its own.

        Raises:
            InputError: The step fails, or cannot be written as a graph.
        """
