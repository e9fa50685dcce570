"""The context window of any Decision Transformer, as a step policy's state. It needs only PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from policyport.contract.findings import Finding, not_checked
from policyport.contract.reference import InputStatistics
from policyport.contract.signature import Role
from policyport.contract.spaces import KeyPath
from policyport.frontends import trees
from policyport.frontends.step import StepInput, StepOutput

SCALARS = (Role.REWARD, Role.TARGET_RETURN)
LONGEST_CHECKED_EPISODE = 1024

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Steps:
    """What a window holds, unscaled. It is padded with zeros on the left, so the newest step is its last."""

    observations: list[torch.Tensor]  # one for each part of the observation
    actions: torch.Tensor  # zeros at the newest step
    returns_to_go: torch.Tensor  # [rows, context, 1]
    times: torch.Tensor  # counted from 0, and negative in the padding


@dataclass(frozen=True)
class Window:
    context: int
    timesteps: int  # how many the model tells apart

    def initial_state(self, observations: Sequence[Shape], action: Shape) -> dict[str, np.ndarray]:
        shapes = dict(zip(_observation_names(len(observations)), observations, strict=True))
        shapes |= {"actions": action, "returns_to_go": ()}
        state = {name: np.zeros((self.context, *shape), np.float32) for name, shape in shapes.items()}
        return state | {"timestep": np.zeros((), np.float32)}

    @property
    def episode_length(self) -> int:
        """Long enough to fill the window and, within reason, to pass the last timestep."""
        reach = self.timesteps if self.timesteps <= LONGEST_CHECKED_EPISODE else self.context
        return reach + self.context + 8

    @property
    def findings(self) -> list[Finding]:
        if self.timesteps <= LONGEST_CHECKED_EPISODE:
            return []
        return [
            not_checked(
                "last-timestep", f"A made-up episode as long as the model's {self.timesteps} timesteps."
            )
        ]

    def step(self, inputs: StepInput, act: Callable[[Steps], StepOutput]) -> StepOutput:
        """Move the window on by one step, and add the next state to what `act` makes of it."""
        past, parts = inputs.state, list(trees.arrays(inputs.observation).values())
        now = past["timestep"]
        to_go = torch.where(now > 0, past["returns_to_go"][:, -1] - inputs.reward, inputs.target_return)
        observations = {
            name: _shifted(past[name], part.float())
            for name, part in zip(_observation_names(len(parts)), parts, strict=True)
        }
        returns_to_go = _shifted(past["returns_to_go"], to_go)
        one_more = (0, 0) * (past["actions"].ndim - 2) + (0, 1)
        actions = torch.nn.functional.pad(past["actions"], one_more)[:, 1:]
        times = now[:, None] + torch.arange(1.0 - self.context, 1.0)
        output = act(Steps(list(observations.values()), actions, returns_to_go[:, :, None], times))
        next_state = {
            **observations,
            "actions": _shifted(past["actions"], output.action.float()),
            "returns_to_go": returns_to_go,
            "timestep": (now + 1).clamp(max=self.timesteps - 1 + self.context),  # past this, nothing changes
        }
        return replace(output, next_state=next_state)


def return_statistics(scale: float) -> dict[KeyPath | Role, InputStatistics]:
    """Where rewards and target returns lie, for a model that sees returns divided by `scale`."""
    return {
        Role.REWARD: InputStatistics.of(0.001 * scale, 0.02 * scale),
        Role.TARGET_RETURN: InputStatistics.of(1.5 * scale, scale),
    }


def _observation_names(parts: int) -> list[str]:
    return ["observations"] if parts == 1 else [f"observations_{index}" for index in range(parts)]


def _shifted(window: torch.Tensor, newest: torch.Tensor) -> torch.Tensor:
    return newest[:, None] if window.shape[1] == 1 else torch.cat([window[:, 1:], newest[:, None]], dim=1)
