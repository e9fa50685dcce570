"""The steps that prepare an observation. Each is written twice: as graph ops, and for the reference."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Stage
from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import Box, KeyPath, Leaf, Space
from policyport.environments.spaces import read_space
from policyport.frontends import trees
from policyport.graph import stages
from policyport.graph.builder import Tensor, op

Tensors = dict[Any, Tensor]
_MAGNIFIED = 1e-5  # in units of std


class ObservationStep(Protocol):
    @property
    def stage(self) -> Stage:
        """How the manifest lists this step."""

    @property
    def findings(self) -> list[Finding]:
        return []

    def output_space(self, space: Space) -> Space:
        """Say what the step makes of observations from `space`. Raises InputError if it does not fit."""

    def initial_state(self, space: Space) -> dict[str, np.ndarray]:
        """Name what the step remembers about observations from `space`, as an episode starts."""
        return {}

    def build(self, observation: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """Add the step to the graph. Returns the observation by path, and the next state by name."""

    def apply(self, observation: Any, memory: Any) -> tuple[Any, Any]:
        """Apply the step to a nested numpy observation, by the framework's own means where it has them.

        `memory` is None as an episode starts, and afterwards what the previous call returned.
        """


@dataclass(frozen=True)
class Normalize(ObservationStep):
    statistics: Mapping[KeyPath, InputStatistics]
    origin: str  # for messages and the manifest
    original: Callable[[Any], Any]  # normalises a nested observation, for the reference
    is_blank: bool = False  # running statistics that have seen no observation
    wrapper: str = ""  # the class that gathered them, where that is known
    # The parts in which a reading that equals the rounded mean stands for the mean itself.
    exact_at_mean: tuple[KeyPath, ...] = ()

    def given(self, space: Space) -> Normalize:
        """Keep constant features of a float64 `space` exact, such as the masses of MuJoCo's Humanoid.

        Their std is only an epsilon, which would magnify what float32 rounds off them.
        """
        wide = [at for at, x in spaces.leaves(space).items() if getattr(x, "source_dtype", "") == "float64"]
        magnified = [
            path
            for path, part in self.statistics.items()
            if np.any(np.abs(part.mean - part.mean.astype(np.float32)) > _MAGNIFIED * part.std)
        ]
        return replace(self, exact_at_mean=tuple(path for path in magnified if path in wide))

    @property
    def stage(self) -> Stage:
        clips = {part.clip for part in self.statistics.values()} - {None}
        return Stage("normalize", f"(obs - mean) / std{''.join(f', clipped to ±{c:g}' for c in clips)}")

    @property
    def findings(self) -> list[Finding]:
        return [note("normalizer-built-in", f"Built in the observation normaliser from {self.origin}.")]

    def output_space(self, space: Space) -> Space:
        leaves = spaces.leaves(space)
        for path, part in self.statistics.items():
            if path not in leaves or not _fits(part.mean.shape, leaves[path].shape):
                where = f" for {'.'.join(map(str, path))}" if path else ""
                raise InputError(
                    f"The normaliser from {self.origin} has shape {part.mean.shape}{where}, but the "
                    f"observation is {spaces.describe(space)}. Pass the one that this policy trained with."
                )
            if not (np.isfinite([part.mean, part.std]).all() and (part.std > 0).all()):
                raise InputError(
                    f"The normaliser from {self.origin} holds NaN, infinity or a std that is not above zero. "
                    "Pass sound statistics; with `var`, an `epsilon` keeps constant features finite."
                )
        return spaces.map_leaves(space, lambda path, x: spaces.box(x.shape) if path in self.statistics else x)

    def build(self, observation: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        normalized = {
            path: stages.normalize(observation[path], part.mean, part.std, part.clip)
            for path, part in self.statistics.items()
        }
        for path in self.exact_at_mean:
            is_mean = op("Equal", observation[path], self.statistics[path].mean.astype(np.float32))
            normalized[path] = op("Where", is_mean, np.float32(0), normalized[path])
        return observation | normalized, {}

    def apply(self, observation: Any, memory: None) -> tuple[Any, None]:
        for path in self.exact_at_mean:
            values, mean = spaces.pick(observation, path), self.statistics[path].mean
            if values.dtype == np.float32:  # verification also asks with the unrounded ones
                exact = np.where(values == mean.astype(np.float32), mean, values)
                observation = trees.filled(observation, {path: exact})
        return self.original(observation), None


def _fits(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether statistics have one entry per feature, one per channel of an image, or one for all."""
    if len(shape) < 2 or len(given) > len(shape):
        return given in (shape, ())
    return all(ours in (1, theirs) for ours, theirs in zip(reversed(given), reversed(shape), strict=False))


@dataclass(frozen=True)
class ChannelsFirst(ObservationStep):
    """Turns images from (height, width, channels) to (channels, height, width)."""

    paths: tuple[KeyPath, ...]
    stage = Stage("transpose", "images from channels-last to channels-first")

    def output_space(self, space: Space) -> Space:
        return move_channels(space, self.paths, source=-1, destination=0)

    def build(self, observation: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        return observation | {path: stages.channels_first(observation[path]) for path in self.paths}, {}

    def apply(self, observation: Any, memory: None) -> tuple[Any, None]:
        from stable_baselines3.common.vec_env import VecTransposeImage

        if not isinstance(observation, dict):
            return VecTransposeImage.transpose_image(observation), None
        images = {key: VecTransposeImage.transpose_image(observation[key]) for (key,) in self.paths}
        return observation | images, None


def move_channels(space: Space, paths: Sequence[KeyPath], source: int, destination: int) -> Space:
    def moved(path: KeyPath, leaf: Leaf) -> Leaf:
        if path not in paths:
            return leaf
        low, high = (np.moveaxis(bound, source, destination) for bound in (leaf.low, leaf.high))
        return spaces.box(low.shape, leaf.dtype, low, high)

    return spaces.map_leaves(space, moved)


@dataclass(frozen=True)
class FrameStack(ObservationStep):
    """Joins the latest frames as Stable-Baselines3's VecFrameStack does, with the earlier ones as state."""

    stack: Any  # its StackedObservations

    @classmethod
    def of(cls, frame: Box, count: int) -> FrameStack:
        from gymnasium import spaces as gymnasium_spaces
        from stable_baselines3.common.vec_env import StackedObservations

        return cls(
            StackedObservations(1, count, gymnasium_spaces.Box(frame.low, frame.high, dtype=frame.dtype))
        )

    @property
    def stage(self) -> Stage:
        return Stage("stack frames", f"the last {self.stack.n_stack} observations")

    @property
    def findings(self) -> list[Finding]:
        text = "Built in VecFrameStack: pass one frame at a time, and the state holds the rest."
        return [note("frame-stack-built-in", text)]

    def output_space(self, space: Space) -> Space:
        return read_space(self.stack.stacked_observation_space)

    def initial_state(self, space: Space) -> dict[str, np.ndarray]:
        leaves = spaces.leaves(space)
        return {
            name: np.zeros(leaves[path].shape, np.float32).repeat(self.stack.n_stack - 1, axis)
            for name, path, axis in self._parts()
        }

    def build(self, observation: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        stacked, next_state = dict(observation), {}
        for name, path, axis in self._parts():
            frame = observation[path]
            depth, along = frame.shape[axis], 1 + axis % len(frame.shape)
            stacked[path] = op("Concat", state[name], frame.astype(np.float32), axis=along)
            next_state[name] = stages.window(stacked[path], along, depth, depth * self.stack.n_stack)
        return stacked, next_state

    def apply(self, observation: Any, memory: Any) -> tuple[Any, Any]:
        if memory is None:
            by_key = getattr(self.stack, "sub_stacked_observations", None)
            order = {key: _order(part) for key, part in by_key.items()} if by_key else _order(self.stack)
            stack = type(self.stack)(1, self.stack.n_stack, self.stack.observation_space, order)
            return copy.deepcopy(stack.reset(observation)), stack
        stack = copy.deepcopy(memory)
        return copy.deepcopy(stack.update(observation, np.array([False]), [{}])[0]), stack

    def _parts(self) -> Iterator[tuple[str, KeyPath, int]]:
        """Give the state's name, the path and the stacking axis of each part of the observation."""
        by_key = getattr(self.stack, "sub_stacked_observations", None)
        parts = {(key,): part for key, part in by_key.items()} if by_key else {(): self.stack}
        for path, part in parts.items():
            yield "_".join(("frames", *map(str, path))), path, 0 if part.channels_first else -1


def _order(stack: Any) -> str:
    return "first" if stack.channels_first else "last"


@dataclass(frozen=True)
class ClipObservation(ObservationStep):
    limit: float

    @property
    def stage(self) -> Stage:
        return Stage("clip observation", f"to ±{self.limit:g}")

    def output_space(self, space: Space) -> Space:
        return spaces.map_leaves(space, lambda path, leaf: spaces.box(leaf.shape))

    def build(self, observation: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        floats = {path: x.astype(np.float32) for path, x in observation.items()}
        return {path: stages.clip(x, -self.limit, self.limit) for path, x in floats.items()}, {}

    def apply(self, observation: Any, memory: None) -> tuple[Any, None]:
        return trees.map_arrays(lambda x: np.clip(x, -self.limit, self.limit), observation), None
