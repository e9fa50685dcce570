"""The one step that remembers earlier observations, and Stable-Baselines3's frame stack, which is one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Stage
from policyport.contract.spaces import Box, KeyPath, Leaf, Space
from policyport.environments.spaces import read_space
from policyport.frontends import trees
from policyport.graph import stages
from policyport.graph.builder import Tensor, op
from policyport.steps.base import Memory, State, Step, Tree


@dataclass(frozen=True, kw_only=True)
class History(Step):
    """Puts the last `length` readings of each part of the observation in the place of the newest.

    It has no original of its own: that is the code of whichever framework or program keeps such a history.
    """

    name: str  # of the state, which the path of each part follows
    length: int
    axes: Mapping[KeyPath, int] | None = None  # along which each part is joined; by default a new first one
    # An episode's history starts as zeros. With a flag that says whether the episode has `started`, it starts
    # as `fill` instead, which is nested like the observation, or without that as the first reading.
    started: Callable[[State], Tensor] | None = None
    fill: Tree = None
    newest_first: bool = False
    # These two only shape the state, which is part of the signature.
    holds_oldest: bool = False
    own_types: tuple[str, ...] = ()  # the readings that are held as they come, and not as float32

    @property
    def episode_length(self) -> int:
        return self.length + 2

    def observation_space(self, outer: Space) -> Space:
        return spaces.map_leaves(outer, lambda at, x: spaces.box(self._zeros(at, x, self.length).shape))

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        held = self.length if self.holds_oldest else self.length - 1
        leaves = spaces.leaves(observed) if held else {}
        return {self._name(path): self._zeros(path, leaf, held) for path, leaf in leaves.items()}

    def observe(self, observation: Tree, state: State) -> Tree:
        started = self.started(state) if self.started else None
        parts = trees.arrays(observation).items()
        return trees.filled(observation, {path: self._push(path, x, state, started) for path, x in parts})

    def _push(self, path: KeyPath, reading: Tensor, state: State, started: Tensor | None) -> Tensor:
        """Add `reading` to the state of its part, and give all that the history then holds."""
        name = self._name(path)
        joined = reading = reading if self.axes else reading.reshape((1, *reading.shape))
        if name not in state:
            return joined
        axis = self.axes[path] % len(reading.shape) if self.axes else 0
        depth, earlier = reading.shape[axis], state[name]
        joined = reading = reading.astype(earlier.dtype)

        def without_oldest(readings: Tensor) -> Tensor:
            start = 0 if self.newest_first else depth
            return stages.window(readings, axis + 1, start, start + depth * (self.length - 1))

        if self.length > 1:
            earlier = without_oldest(earlier) if self.holds_oldest else earlier
            if started is not None:
                blank = self._blank(path, reading, axis)
                earlier = op("Where", started.reshape((1,) * len(reading.shape)), earlier, blank)
            joined = op(
                "Concat", *((reading, earlier) if self.newest_first else (earlier, reading)), axis=axis + 1
            )
        state[name] = joined if self.holds_oldest else without_oldest(joined)
        return joined

    def _blank(self, path: KeyPath, reading: Tensor, axis: int) -> Tensor | np.ndarray:
        if self.fill is not None:
            return np.asarray(spaces.pick(self.fill, path), reading.dtype)
        if self.axes:
            return op("Concat", *[reading] * (self.length - 1), axis=axis + 1)
        # Spelled out, since MNN's Where gives wrong numbers if it has to broadcast this.
        return op("Expand", reading, [1, self.length - 1, *reading.shape[1:]])

    def _zeros(self, path: KeyPath, leaf: Leaf, count: int) -> np.ndarray:
        reading = np.zeros(leaf.shape, leaf.dtype if leaf.dtype in self.own_types else np.float32)
        return reading.repeat(count, self.axes[path]) if self.axes else np.stack([reading] * count)

    def _name(self, path: KeyPath) -> str:
        return "_".join((self.name, *map(str, path)))


@dataclass(frozen=True, kw_only=True)
class FrameStack(History):
    """Joins the latest frames as Stable-Baselines3's VecFrameStack does."""

    stack: Any  # its StackedObservations

    @classmethod
    def like(cls, stack: Any) -> FrameStack:
        axes = {path: 0 if part.channels_first else -1 for path, part in _parts(stack).items()}
        return cls(name="frames", length=stack.n_stack, axes=axes, stack=stack)

    @classmethod
    def of(cls, frame: Box, count: int) -> FrameStack:
        import gymnasium
        from stable_baselines3.common.vec_env import StackedObservations

        return cls.like(
            StackedObservations(1, count, gymnasium.spaces.Box(frame.low, frame.high, dtype=frame.dtype))
        )

    @property
    def stages_in(self) -> Sequence[Stage]:
        return [Stage("stack frames", f"the last {self.length} observations")]

    @property
    def findings(self) -> Sequence[Finding]:
        text = "Built in VecFrameStack: pass one frame at a time, and the state holds the rest."
        return [note("frame-stack-built-in", text)]

    def observation_space(self, outer: Space) -> Space:
        return read_space(self.stack.stacked_observation_space)

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        if memory:
            memory["stack"] = copy.deepcopy(memory["stack"])
            return copy.deepcopy(memory["stack"].update(observation, np.array([False]), [{}])[0])
        orders = {at: "first" if part.channels_first else "last" for at, part in _parts(self.stack).items()}
        order = orders.get(()) or {key: order for (key,), order in orders.items()}
        memory["stack"] = type(self.stack)(1, self.length, self.stack.observation_space, order)
        return copy.deepcopy(memory["stack"].reset(observation))


def _parts(stack: Any) -> dict[KeyPath, Any]:
    by_key = getattr(stack, "sub_stacked_observations", None)
    return {(key,): part for key, part in by_key.items()} if by_key else {(): stack}
