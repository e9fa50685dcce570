"""The steps from a network's action to the environment's. Each is written as graph ops, and for arrays."""

import itertools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from policyport.contract import spaces
from policyport.contract.manifest import Stage
from policyport.contract.spaces import Box, Discrete, KeyPath, Leaf, MultiDiscrete, Space
from policyport.graph import stages
from policyport.graph.builder import Tensor, op


class ActionStep(Protocol):
    @property
    def stage(self) -> Stage:
        """How the manifest lists this step."""

    def build(self, action: Tensor, path: KeyPath) -> Tensor:
        """Add the step to the graph, for the part of the action at `path`."""

    def apply(self, action: Any, path: KeyPath, library: Any) -> Any:
        """Apply the step to an array of `library`, which is numpy or a module like it, such as torch."""


@dataclass(frozen=True)
class Clip(ActionStep):
    """Keeps each continuous part of the action within the bounds of `space`."""

    space: Space
    label: str = ""  # for the manifest, in the place of the space

    @property
    def stage(self) -> Stage:
        return Stage("clip", f"to {self.label or spaces.describe(self.space)}")

    def build(self, action: Tensor, path: KeyPath) -> Tensor:
        leaf = spaces.leaves(self.space)[path]
        return stages.clip(action, leaf.low, leaf.high) if leaf.dtype == "float32" else action

    def apply(self, action: Any, path: KeyPath, library: Any) -> Any:
        leaf = spaces.leaves(self.space)[path]
        return library.clip(action, *_bounds(leaf, library)) if leaf.dtype == "float32" else action


@dataclass(frozen=True)
class Squash(ActionStep):
    stage = Stage("squash", "tanh")

    def build(self, action: Tensor, path: KeyPath) -> Tensor:
        return stages.squash(action.astype(np.float32))

    def apply(self, action: Any, path: KeyPath, library: Any) -> Any:
        return library.tanh(action)


@dataclass(frozen=True)
class Rescale(ActionStep):
    """Maps [-1, 1] onto the bounds of `space`."""

    space: Box

    @property
    def stage(self) -> Stage:
        return Stage("rescale", f"from [-1, 1] to {spaces.describe(self.space)}")

    def build(self, action: Tensor, path: KeyPath) -> Tensor:
        return stages.rescale(action, self.space.low, self.space.high)

    def apply(self, action: Any, path: KeyPath, library: Any) -> Any:
        low, high = _bounds(self.space, library)
        return low + (action + 1) * (high - low) / 2


@dataclass(frozen=True)
class Argmax(ActionStep):
    """Takes the best of the scores along the last axis, and counts from the start of `space`."""

    space: Discrete | MultiDiscrete
    branches: tuple[int, ...] = ()  # where the scores of all parts are joined: how many each one has

    @property
    def stage(self) -> Stage:
        return Stage("argmax", f"the best of {int(np.max(self.space.high - self.space.low)) + 1} actions")

    def build(self, action: Tensor, path: KeyPath) -> Tensor:
        if self.branches:
            parts = (stages.argmax(stages.window(action, 1, *span)).reshape((1,)) for span in self._spans())
            best = op("Concat", *parts, axis=1).reshape(self.space.shape)
        else:
            best = stages.argmax(action)
        return best + self.space.low if self.space.low.any() else best

    def apply(self, action: Any, path: KeyPath, library: Any) -> Any:
        parts = [library.argmax(action[:, start:stop], -1) for start, stop in self._spans()]
        best = (
            library.stack(parts, -1).reshape(-1, *self.space.shape) if parts else library.argmax(action, -1)
        )
        return best + library.asarray(self.space.low)

    def _spans(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(self.branches, initial=0)))


@dataclass(frozen=True)
class Offset(ActionStep):
    """Adds the start of each discrete part of `space`, to choices that count from zero."""

    space: Space

    @property
    def stage(self) -> Stage:
        return Stage("offset", f"the start of {spaces.describe(self.space)}")

    def build(self, action: Tensor, path: KeyPath) -> Tensor:
        leaf = spaces.leaves(self.space)[path]
        return action if isinstance(leaf, Box) else action.astype(np.int32) + leaf.low

    def apply(self, action: Any, path: KeyPath, library: Any) -> Any:
        leaf = spaces.leaves(self.space)[path]
        return (
            action if isinstance(leaf, Box) else action.reshape(-1, *leaf.shape) + library.asarray(leaf.low)
        )


def _bounds(leaf: Leaf, library: Any) -> tuple[Any, Any]:
    return library.asarray(leaf.low.astype(np.float32)), library.asarray(leaf.high.astype(np.float32))
