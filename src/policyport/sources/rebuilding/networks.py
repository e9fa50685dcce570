"""The architectures that frameworks build from their layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from policyport.contract.spaces import KeyPath
from policyport.frontends import trees
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.rebuilding.expressions import Expression
from policyport.sources.rebuilding.layers import Denormalize, linear
from policyport.sources.rebuilding.recurrent import Recurrent, State
from policyport.sources.rebuilding.tensors import SavedTensors

_OBSERVATION_NAMES = ("OBSERVATIONS", "STATES")
_OUTPUT_NAMES = ("ACTIONS", "ONE")  # of the last layer


class Joined(nn.Module):
    """This layer concatenates an observation's vectors, and then what encoders make of its other parts."""

    def __init__(self, encoders: Mapping[KeyPath, nn.Module] | None = None) -> None:
        super().__init__()
        self.paths, self.encoders = list(encoders or {}), nn.ModuleList((encoders or {}).values())

    def forward(self, observation: Any) -> torch.Tensor:
        parts, encoders = trees.arrays(observation), dict(zip(self.paths, self.encoders, strict=True))
        vectors = [x for path, x in parts.items() if path not in encoders]
        return torch.cat([*vectors, *(encoders[at](x) for at, x in parts.items() if at in encoders)], -1)


class Trunk(nn.Module):
    """A trunk is layers, any RNN with its norm, and more layers. Its input may skip to or past the RNN."""

    def __init__(
        self,
        before: nn.Module,
        memory: Recurrent | None = None,
        after: nn.Module | None = None,
        *,
        norm: nn.Module | None = None,
        skips_to_memory: bool = False,
        skips_past_memory: bool = False,
    ) -> None:
        super().__init__()
        self.before, self.memory = before, memory
        self.norm, self.after = (nn.Identity() if part is None else part for part in (norm, after))
        self.skips_to_memory, self.skips_past_memory = skips_to_memory, skips_past_memory

    def forward(self, observation: Any, state: State) -> tuple[torch.Tensor, State]:
        x = self.before(observation)
        if self.memory is None or self.memory.rnn is None:
            return self.after(x), {}
        x, state = self.memory(torch.cat([x, observation], 1) if self.skips_to_memory else x, state)
        x = torch.cat([self.norm(x), observation], 1) if self.skips_past_memory else self.norm(x)
        return self.after(x), state


class Containers(nn.Module):
    """Each named stack of layers takes an expression of the observation and of the earlier stacks."""

    def __init__(self, origin: str) -> None:
        super().__init__()
        self.origin = origin
        self.stacks, self.inputs = nn.ModuleList(), dict[str, Expression]()

    def add(self, name: str, expression: str, stack: nn.Module) -> None:
        self.inputs[name] = Expression(expression, (*_OBSERVATION_NAMES, *self.inputs), self.origin)
        self.stacks.append(stack)

    def set_output(self, last: SavedTensors, expression: str) -> None:
        self.output = Expression(expression, (*_OUTPUT_NAMES, *self.inputs), self.origin)
        self.last = linear(last) if self.output.names & set(_OUTPUT_NAMES) else nn.Identity()

    @property
    def reads(self) -> set[str]:
        """Return the names by which the observation is read."""
        return {name for name in _OBSERVATION_NAMES if any(name in x.names for x in self.inputs.values())}

    @property
    def width(self) -> int | None:
        """Return the observation's width, if a linear layer takes it whole."""
        first = next(iter(self.stacks[0]), self.last)
        is_whole = next(iter(self.inputs.values())).is_name and isinstance(first, nn.Linear)
        return first.in_features if is_whole else None

    def forward(self, observation: Any) -> torch.Tensor:
        values = dict.fromkeys(_OBSERVATION_NAMES, observation)
        for (name, expression), stack in zip(self.inputs.items(), self.stacks, strict=True):
            x = values[name] = stack(expression(values))
        return self.output(values | dict.fromkeys(_OUTPUT_NAMES, self.last(x)))


class ActorCritic(nn.Module):
    """This module takes a whole step. `value` reads the `critic`'s trunk, or without one the actor's."""

    def __init__(
        self, trunk: Trunk, head: nn.Module, critic: Trunk | None = None, value: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.trunk, self.head, self.critic = trunk, head, critic
        self.value = Denormalize(None) if critic and value is None else value

    def forward(self, inputs: StepInput) -> StepOutput:
        x, state = self.trunk(inputs.observation, inputs.state)
        features, critic_state = self.critic(inputs.observation, inputs.state) if self.critic else (x, {})
        value = self.value(features) if self.value else None
        return replace(self.head(x, inputs), next_state=state | critic_state, value=value)
