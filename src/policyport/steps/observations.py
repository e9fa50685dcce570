"""The steps that prepare an observation, with no memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Stage
from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import Discrete, KeyPath, Leaf, MultiDiscrete, Space
from policyport.frontends import trees
from policyport.frontends.numpy.tracing import trace_numpy
from policyport.graph import stages
from policyport.graph.builder import op
from policyport.steps.base import Memory, State, Step, Tree

_MAGNIFIED = 1e-5  # in units of std


@dataclass(frozen=True)
class Normalize(Step):
    statistics: Mapping[KeyPath, InputStatistics]
    origin: str  # for messages and the manifest
    original: Callable[[Tree], Tree]  # the framework's own way to normalise, where it has one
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
    def stages_in(self) -> Sequence[Stage]:
        clips = {part.clip for part in self.statistics.values()} - {None}
        return [Stage("normalize", f"(obs - mean) / std{''.join(f', clipped to ±{c:g}' for c in clips)}")]

    @property
    def findings(self) -> Sequence[Finding]:
        return [note("normalizer-built-in", f"Built in the observation normaliser from {self.origin}.")]

    @property
    def usual_observations(self) -> Mapping[KeyPath, InputStatistics]:
        return {path: _finite(part) for path, part in self.statistics.items()}

    def observation_space(self, outer: Space) -> Space:
        leaves = spaces.leaves(outer)
        for path, part in self.statistics.items():
            if path not in leaves or not _fits(part.mean.shape, leaves[path].shape):
                where = f" for {'.'.join(map(str, path))}" if path else ""
                raise InputError(
                    f"The normaliser from {self.origin} has shape {part.mean.shape}{where}, but the "
                    f"observation is {spaces.describe(outer)}. Pass the one that this policy trained with."
                )
            if not (np.isfinite(part.mean).all() and (part.std > 0).all()):
                raise InputError(
                    f"The normaliser from {self.origin} holds NaN, an infinite mean or a std that is not "
                    "above zero. Pass sound statistics; with `var`, an `epsilon` keeps constant features "
                    "finite."
                )
        return spaces.map_leaves(outer, lambda path, x: spaces.box(x.shape) if path in self.statistics else x)

    def observe(self, observation: Tree, state: State) -> Tree:
        self.observation_space(trees.space_of(observation))  # among wrappers, nothing has checked that yet
        normalized = {}
        for path, part in self.statistics.items():
            x, finite = spaces.pick(observation, path), _finite(part)
            normalized[path] = stages.normalize(x, finite.mean, finite.std, part.clip)
            if (overflowed := np.isinf(part.std)).any():  # any reading over that std is zero
                normalized[path] = normalized[path] * (~overflowed).astype(np.float32)
            if path in self.exact_at_mean:
                is_mean = op("Equal", x, part.mean.astype(np.float32))
                normalized[path] = op("Where", is_mean, np.float32(0), normalized[path])
        return trees.filled(observation, normalized)

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        for path in self.exact_at_mean:
            values, mean = spaces.pick(observation, path), self.statistics[path].mean
            if values.dtype == np.float32:  # verification also asks with the unrounded ones
                exact = np.where(values == mean.astype(np.float32), mean, values)
                observation = trees.filled(observation, {path: exact})
        return self.original(observation)


def _finite(statistics: InputStatistics) -> InputStatistics:
    """Give a mean of 0 and a std of 1 to each feature whose variance has overflowed."""
    overflowed = np.isinf(statistics.std)
    mean, std = np.where(overflowed, 0, statistics.mean), np.where(overflowed, 1, statistics.std)
    return InputStatistics(mean, std, statistics.clip)


def _fits(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether statistics have one entry per feature, one per channel of an image, or one for all."""
    if len(shape) < 2 or len(given) > len(shape):
        return given in (shape, ())
    return all(ours in (1, theirs) for ours, theirs in zip(reversed(given), reversed(shape), strict=False))


@dataclass(frozen=True)
class ChannelsFirst(Step):
    """Turns images from (height, width, channels) to (channels, height, width)."""

    paths: tuple[KeyPath, ...]
    stages_in = (Stage("transpose", "images from channels-last to channels-first"),)

    def observation_space(self, outer: Space) -> Space:
        return move_channels(outer, self.paths, source=-1, destination=0)

    def observe(self, observation: Tree, state: State) -> Tree:
        return self._turned(observation, stages.channels_first)

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        from stable_baselines3.common.vec_env import VecTransposeImage

        return self._turned(observation, VecTransposeImage.transpose_image)

    def _turned(self, observation: Tree, turn: Callable[[Any], Any]) -> Tree:
        return trees.filled(observation, {path: turn(spaces.pick(observation, path)) for path in self.paths})


def move_channels(space: Space, paths: Sequence[KeyPath], source: int, destination: int) -> Space:
    def moved(path: KeyPath, leaf: Leaf) -> Leaf:
        if path not in paths:
            return leaf
        low, high = (np.moveaxis(bound, source, destination) for bound in (leaf.low, leaf.high))
        return spaces.box(low.shape, leaf.dtype, low, high)

    return spaces.map_leaves(space, moved)


@dataclass(frozen=True)
class ClipObservation(Step):
    limit: float

    @property
    def stages_in(self) -> Sequence[Stage]:
        return [Stage("clip observation", f"to ±{self.limit:g}")]

    def observation_space(self, outer: Space) -> Space:
        return spaces.map_leaves(outer, lambda path, leaf: spaces.box(leaf.shape))

    def observe(self, observation: Tree, state: State) -> Tree:
        return trees.map_arrays(lambda x: stages.clip(x.astype("f4"), -self.limit, self.limit), observation)

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        return trees.map_arrays(lambda x: np.clip(x, -self.limit, self.limit), observation)


class ScaleBytes(Step):
    """Takes an observation of bytes to [0, 1]."""

    stages_in = (Stage("scale", "bytes divided by 255"),)

    def observation_space(self, outer: Space) -> Space:
        return spaces.map_leaves(outer, lambda path, leaf: spaces.box(leaf.shape, low=0, high=1))

    def observe(self, observation: Tree, state: State) -> Tree:
        return observation.astype(np.float32) / np.float32(255)

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        return np.divide(observation, 255, dtype=np.float32)


@dataclass(frozen=True)
class Join(Step):
    """Makes one vector of the parts of `space` at `paths`, in that order, with choices as one-hot."""

    space: Space
    paths: Sequence[KeyPath]
    original: Callable[[Tree], Tree]  # the framework's own way to join them
    stages_in = (Stage("flatten", "the parts of the observation joined, with choices as one-hot"),)

    def spans(self) -> dict[KeyPath, slice]:
        found, end, leaves = {}, 0, spaces.leaves(self.space)
        for path in self.paths:
            leaf = leaves[path]
            is_choice = isinstance(leaf, (Discrete, MultiDiscrete))
            size = int(np.sum(leaf.high - leaf.low + 1)) if is_choice else math.prod(leaf.shape)
            found[path], end = slice(end, end + size), end + size
        return found

    def observation_space(self, outer: Space) -> Space:
        return spaces.box((self.spans()[self.paths[-1]].stop,))

    def observe(self, observation: Tree, state: State) -> Tree:
        leaves = spaces.leaves(self.space)

        def joined(row: Any) -> Any:
            parts = (flattened(leaves[path], spaces.pick(row, path)) for path in self.paths)
            return np.concatenate([part.astype(np.float32) for part in parts])

        return trace_numpy(joined, observation)

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        return self.original(observation)


def flattened(leaf: Leaf, value: Any) -> Any:
    """Make a vector of the numpy or traced `value`, with choices as one-hot."""
    if not isinstance(leaf, (Discrete, MultiDiscrete)):
        return np.ravel(value)
    choices = [np.arange(low, high + 1) for low, high in zip(leaf.low.flat, leaf.high.flat, strict=True)]
    return np.repeat(np.ravel(value), list(map(len, choices))) == np.concatenate(choices)


@dataclass(frozen=True)
class Conform(Step):
    """Gives what the wrappers return the shapes and types of `space`, and drops any other part."""

    space: Space

    def observation_space(self, outer: Space) -> Space:
        return self.space

    def observe(self, observation: Tree, state: State) -> Tree:
        return conformed(observation, self.space, "the policy takes")

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        def conform(path: KeyPath, leaf: Leaf) -> Any:
            return np.reshape(spaces.pick(observation, path), (-1, *leaf.shape)).astype(leaf.dtype)

        return spaces.nest(self.space, {at: conform(at, x) for at, x in spaces.leaves(self.space).items()})


def conformed(tensors: Tree, space: Space, taker: str) -> Tree:
    """Give `tensors` the shapes and types of `space`. Raises InputError where their sizes differ."""
    given, wanted = trees.arrays(tensors), spaces.leaves(space)
    if any(at not in given or math.prod(given[at].shape) != x.low.size for at, x in wanted.items()):
        raise InputError(
            f"The wrappers give {spaces.describe(trees.space_of(tensors))}, but {taker} "
            f"{spaces.describe(space)}. Check that each wrapper declares the space that it returns."
        )
    return spaces.nest(space, {at: given[at].reshape(x.shape).astype(x.dtype) for at, x in wanted.items()})
