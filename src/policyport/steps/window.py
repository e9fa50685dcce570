"""The context window of any Decision Transformer. Its original is the loop that each source has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from policyport.contract import spaces
from policyport.contract.findings import Finding, not_checked
from policyport.contract.manifest import Stage
from policyport.contract.reference import InputStatistics
from policyport.contract.signature import Role
from policyport.contract.spaces import KeyPath, Space
from policyport.graph import stages
from policyport.graph.builder import Tensor, op
from policyport.steps.base import State, Step, Tree
from policyport.steps.history import History

SCALARS = (Role.REWARD, Role.TARGET_RETURN)
LONGEST_CHECKED_EPISODE = 1024


@dataclass(frozen=True)
class ContextWindow(Step):
    """Gives the network a dict of the last steps, unscaled, and padded with zeros before the first.

    It holds their `observations`, their `actions` with zeros for the newest, their `returns_to_go`, and their
    `times`, which count from 0 and are negative in the padding.
    """

    context: int
    timesteps: int  # how many the model tells apart
    action_shape: tuple[int, ...]
    # For the manifest: how the model scales the returns, and how it counts the timesteps.
    scaling: str
    counting: str

    @property
    def stages_in(self) -> Sequence[Stage]:
        return [
            Stage("return to go", f"target_return less the rewards so far{self.scaling}"),
            Stage("context", f"the last {self.context} steps, with timesteps {self.counting}"),
        ]

    @property
    def episode_length(self) -> int:
        """Fill the window and, within reason, pass the last timestep."""
        reach = self.timesteps if self.timesteps <= LONGEST_CHECKED_EPISODE else self.context
        return reach + self.context + 8

    @property
    def findings(self) -> Sequence[Finding]:
        text = f"A made-up episode as long as the model's {self.timesteps} timesteps."
        return [not_checked("last-timestep", text)] if self.timesteps > LONGEST_CHECKED_EPISODE else []

    def observation_space(self, outer: Space) -> Space:
        shapes = {"actions": self.action_shape, "returns_to_go": (1,), "times": ()}
        others: dict[str | int, Space] = {
            name: spaces.box((self.context, *shape)) for name, shape in shapes.items()
        }
        return spaces.Dict({"observations": self._history("observations").observation_space(outer), **others})

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        parts = {
            "observations": observed,
            "actions": spaces.box(self.action_shape),
            "returns_to_go": spaces.box(()),
        }
        state: dict[str, np.ndarray] = {}
        for name, space in parts.items():
            state |= self._history(name).initial_state(space)
        return state | {"timestep": np.zeros((), np.float32)}

    def observe(self, observation: Tree, state: State) -> Tree:
        now, last = (
            state["timestep"],
            stages.window(state["returns_to_go"], 1, self.context - 1, self.context),
        )
        reward, target = (state.scalars[role] for role in SCALARS)
        to_go = op("Where", now > 0, last.reshape(()) - reward, target)
        # Past this timestep nothing changes, so the count stays exact.
        state["timestep"] = op("Min", now + 1, np.float32(self.timesteps - 1 + self.context))
        one_more = op("Pad", state["actions"], [0, 1], None, [1])
        return {
            "observations": self._history("observations").observe(observation, state),
            "actions": stages.window(one_more, 1, 1, self.context + 1).typed(state["actions"].shape),
            "returns_to_go": self._history("returns_to_go").observe(to_go, state).reshape((self.context, 1)),
            "times": now.reshape((1,)) + np.arange(1 - self.context, 1),
        }

    def act(self, action: Tensor, state: State) -> Tensor:
        self._history("actions").observe(action, state)
        return action

    def _history(self, name: str) -> History:
        return History(name=name, length=self.context, holds_oldest=True)


def return_statistics(scale: float) -> dict[KeyPath | Role, InputStatistics]:
    """Say where rewards and target returns lie, for a model that sees returns divided by `scale`."""
    return {
        Role.REWARD: InputStatistics.of(0.001 * scale, 0.02 * scale),
        Role.TARGET_RETURN: InputStatistics.of(1.5 * scale, scale),
    }
