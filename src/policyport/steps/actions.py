"""The steps that take a network's numbers into the action's space."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.manifest import Stage
from policyport.contract.spaces import Box, Discrete, KeyPath, Leaf, MultiDiscrete, Space
from policyport.frontends import trees
from policyport.graph import stages
from policyport.graph.builder import Tensor, op
from policyport.steps.base import Memory, State, Step, Tree


@dataclass(frozen=True)
class Clip(Step):
    """Keeps each continuous part of the action within the bounds of `space`."""

    space: Space
    label: str = ""  # for the manifest, in the place of the space

    @property
    def stages_out(self) -> Sequence[Stage]:
        return [Stage("clip", f"to {self.label or spaces.describe(self.space, widest=True)}")]

    def act(self, action: Tree, state: State) -> Tree:
        return _changed(action, self.space, "float32", lambda x, leaf: stages.clip(x, leaf.low, leaf.high))

    def original_act(self, action: Tree, memory: Memory) -> Tree:
        library = memory.library
        return _changed(action, self.space, "float32", lambda x, at: library.clip(x, *_bounds(at, library)))


class Squash(Step):
    stages_out = (Stage("squash", "tanh"),)

    def act(self, action: Tensor, state: State) -> Tensor:
        return stages.squash(action.astype(np.float32))

    def original_act(self, action: Any, memory: Memory) -> Any:
        return memory.library.tanh(action)


@dataclass(frozen=True)
class Rescale(Step):
    """Maps [-1, 1] onto the bounds of `space`."""

    space: Box

    @property
    def stages_out(self) -> Sequence[Stage]:
        return [Stage("rescale", f"from [-1, 1] to {spaces.describe(self.space, widest=True)}")]

    def act(self, action: Tensor, state: State) -> Tensor:
        return stages.rescale(action, self.space.low, self.space.high)

    def original_act(self, action: Any, memory: Memory) -> Any:
        low, high = _bounds(self.space, memory.library)
        return low + (action + 1) * (high - low) / 2


@dataclass(frozen=True)
class Argmax(Step):
    """Takes the best of the scores along the last axis, and counts from the start of `space`."""

    space: Discrete | MultiDiscrete
    branches: tuple[int, ...] = ()  # where the scores of all parts are joined: how many each one has

    @property
    def stages_out(self) -> Sequence[Stage]:
        return [Stage("argmax", f"the best of {int(np.max(self.space.high - self.space.low)) + 1} actions")]

    def act(self, action: Tensor, state: State) -> Tensor:
        if self.branches:
            leading, last = action.shape[:-1], len(action.shape)
            parts = (stages.argmax(stages.window(action, last, *span)) for span in self._spans())
            best = op("Concat", *(part.reshape((*leading, 1)) for part in parts), axis=last)
            best = best.reshape((*leading, *self.space.shape))
        else:
            best = stages.argmax(action)
        return best + self.space.low if self.space.low.any() else best

    def original_act(self, action: Any, memory: Memory) -> Any:
        if not self.branches:
            return np.argmax(action, -1) + self.space.low
        parts = [np.argmax(action[..., start:stop], -1) for start, stop in self._spans()]
        return np.stack(parts, -1).reshape(*action.shape[:-1], *self.space.shape) + self.space.low

    def _spans(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(self.branches, initial=0)))


@dataclass(frozen=True)
class Offset(Step):
    """Adds the start of each discrete part of `space`, to choices that count from zero."""

    space: Space

    @property
    def stages_out(self) -> Sequence[Stage]:
        return [Stage("offset", f"the start of {spaces.describe(self.space)}")]

    def act(self, action: Tree, state: State) -> Tree:
        return _changed(action, self.space, "int32", lambda x, leaf: x.astype(np.int32) + leaf.low)

    def original_act(self, action: Tree, memory: Memory) -> Tree:
        def offset(x: Any, leaf: Leaf) -> Any:
            return x.reshape(-1, *leaf.shape) + memory.library.asarray(leaf.low)

        return _changed(action, self.space, "int32", offset)


@dataclass(frozen=True)
class ForPart(Step):
    """Applies a step to one part of a nested action."""

    path: KeyPath
    step: Step

    @property
    def stages_out(self) -> Sequence[Stage]:
        return [
            replace(x, detail=f"{'.'.join(map(str, self.path))}: {x.detail}") for x in self.step.stages_out
        ]

    def act(self, action: Tree, state: State) -> Tree:
        return trees.filled(action, {self.path: self.step.act(spaces.pick(action, self.path), state)})

    def original_act(self, action: Tree, memory: Memory) -> Tree:
        part = self.step.original_act(spaces.pick(action, self.path), memory)
        return trees.filled(action, {self.path: part})


def _changed(action: Tree, space: Space, dtype: str, change: Callable[[Any, Leaf], Any]) -> Tree:
    """Apply `change` to the parts of `action` that have `dtype` in `space`."""
    leaves = {path: leaf for path, leaf in spaces.leaves(space).items() if leaf.dtype == dtype}
    return trees.filled(action, {at: change(spaces.pick(action, at), leaf) for at, leaf in leaves.items()})


def _bounds(leaf: Leaf, library: Any) -> tuple[Any, Any]:
    return library.asarray(leaf.low.astype(np.float32)), library.asarray(leaf.high.astype(np.float32))
