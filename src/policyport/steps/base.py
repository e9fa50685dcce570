"""The one protocol for everything between an environment and a network.

A policy is a network inside a list of steps. An observation passes them on its way in, and the action passes
them in the opposite order on its way out. Each step is stated twice: `observe` and `act` build the graph, and
`original_observe` and `original_act` are the reference, which must share no code with those two.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

from policyport.contract.findings import Finding
from policyport.contract.manifest import Stage
from policyport.contract.reference import InputStatistics
from policyport.contract.signature import Role
from policyport.contract.spaces import KeyPath, Space
from policyport.graph.builder import Tensor, op

Tree = Any  # an array, or nested dicts and tuples of arrays, each with the batch axis first


class State(dict[str, Tensor]):
    """The tensors of one step, by name. What it leaves under a name of its `initial_state` is the next state.

    Under any other name, `observe` can leave a tensor for `act`.
    """

    started: Callable[[], Tensor]  # gives the policy's own flag, which is false as an episode starts
    scalars: Mapping[Role, Tensor]  # the reward and the target return, where the policy takes them
    one_row_only = False  # a step sets this if its graph is right only for a batch of one

    def raise_flag(self, name: str) -> Tensor:
        """Set the flag `name`, which starts at zero, and say whether an earlier call has set it."""
        flag, self[name] = self[name], op("Max", self[name], np.float32(1))
        return flag > 0


class Memory(dict[str, Any]):
    """What the original of one step keeps between calls. It is empty as an episode starts.

    Replace a value instead of changing it in place, since the same step may be asked about again.
    """

    library: Any = np  # whose arrays pass through: training's gradients are checked in the framework's own
    taken: Tree = None  # in closed loop, the action that the export gave last, which had the effect


class Step(Protocol):
    """By default a step changes nothing, so each one writes only the methods of its own direction."""

    @property
    def stages_in(self) -> Sequence[Stage]:
        """List for the manifest what `observe` does."""
        return ()

    @property
    def stages_out(self) -> Sequence[Stage]:
        """List for the manifest what `act` does."""
        return ()

    @property
    def findings(self) -> Sequence[Finding]:
        return ()

    @property
    def extra_outputs(self) -> Sequence[str]:
        """List the names under which `act` and its original leave an output beside the action."""
        return ()

    @property
    def usual_observations(self) -> Mapping[KeyPath, InputStatistics]:
        """Tell verification where the observations that reach this step lie."""
        return {}

    @property
    def episode_length(self) -> int:
        """Tell verification how long an episode must be to meet all of this step's behaviour."""
        return 0

    def observation_space(self, outer: Space) -> Space:
        """Say what the next step inward observes. Raises InputError if `outer` does not fit this step."""
        return outer

    def action_space(self, inner: Space) -> Space:
        """Say what the next step outward receives."""
        return inner

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        """Give the state as an episode starts, without a batch axis."""
        return {}

    def observe(self, observation: Tree, state: State) -> Tree:
        return observation

    def act(self, action: Tree, state: State) -> Tree:
        return action

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        return observation

    def original_act(self, action: Tree, memory: Memory) -> Tree:
        return action


def inner_space(steps: Sequence[Step], outer: Space) -> Space:
    """Give the space of an observation once it has passed all `steps`."""
    return reduce(lambda space, step: step.observation_space(space), steps, outer)


class Originals:
    """One call of the originals of `steps`, which continues from the `earlier` call of its episode."""

    def __init__(self, steps: Sequence[Step], earlier: "Originals | None" = None) -> None:
        self.steps = steps
        self.memories: list[Memory] = (
            [Memory(x) for x in earlier.memories] if earlier else [Memory() for _ in steps]
        )

    def observe(self, observation: Tree, taken: Tree = None) -> Tree:
        for step, memory in zip(self.steps, self.memories, strict=True):
            memory.taken = taken
            observation = step.original_observe(observation, memory)
            if step.stages_out:  # the steps further in gave another action than the one that was taken
                taken = None
        return observation

    def act(self, action: Tree, library: Any = np) -> Tree:
        for step, memory in zip(self.steps[::-1], self.memories[::-1], strict=True):
            memory.library = library
            action = step.original_act(action, memory)
        return action
