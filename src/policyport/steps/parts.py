"""Steps for the parts of a nested observation or action."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.manifest import Stage
from policyport.contract.spaces import Discrete, KeyPath, Leaf, MultiDiscrete, Space
from policyport.frontends.numpy.tracing import trace_numpy
from policyport.graph.builder import Tensor
from policyport.steps.actions import ActionStep
from policyport.steps.observations import ObservationStep, Tensors


def flattened(leaf: Leaf, value: Any) -> Any:
    """Make a vector of `value`, with choices as one-hot."""
    if not isinstance(leaf, (Discrete, MultiDiscrete)):
        return np.ravel(value)
    choices = [np.arange(low, high + 1) for low, high in zip(leaf.low.flat, leaf.high.flat, strict=True)]
    return np.repeat(np.ravel(value), list(map(len, choices))) == np.concatenate(choices)


@dataclass(frozen=True)
class Join(ObservationStep):
    """Makes one vector of the parts of `space` at `paths`, in that order, with choices as one-hot."""

    space: Space
    paths: Sequence[KeyPath]
    original: Callable[[Any], Any]  # joins a nested observation, for the reference
    stage = Stage("flatten", "the parts of the observation joined, with choices as one-hot")

    def spans(self) -> dict[KeyPath, slice]:
        found, end, leaves = {}, 0, spaces.leaves(self.space)
        for path in self.paths:
            leaf = leaves[path]
            is_choice = isinstance(leaf, (Discrete, MultiDiscrete))
            size = int(np.sum(leaf.high - leaf.low + 1)) if is_choice else math.prod(leaf.shape)
            found[path], end = slice(end, end + size), end + size
        return found

    def output_space(self, space: Space) -> Space:
        return spaces.box((self.spans()[self.paths[-1]].stop,))

    def build(self, observation: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        leaves = spaces.leaves(self.space)

        def joined(parts: list[Any]) -> Any:
            flat = (flattened(leaves[path], part) for path, part in zip(self.paths, parts, strict=True))
            return np.concatenate([part.astype(np.float32) for part in flat])

        return {(): trace_numpy(joined, [observation[path] for path in self.paths])}, {}

    def apply(self, observation: Any, memory: None) -> tuple[Any, None]:
        return self.original(observation), None


@dataclass(frozen=True)
class ForPart(ActionStep):
    """A step for one part of a nested action."""

    path: KeyPath
    step: ActionStep

    @property
    def stage(self) -> Stage:
        return Stage(self.step.stage.name, f"{'.'.join(map(str, self.path))}: {self.step.stage.detail}")

    def build(self, action: Tensor, path: KeyPath) -> Tensor:
        return self.step.build(action, ()) if path == self.path else action

    def apply(self, action: Any, path: KeyPath, library: Any) -> Any:
        return self.step.apply(action, (), library) if path == self.path else action
