"""The shapes in which frameworks put their layers together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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


class Joined(nn.Module):
    """An observation as one vector: its own vectors in order, and then what encoders make of the rest."""

    def __init__(self, encoders: Mapping[KeyPath, nn.Module] | None = None) -> None:
        super().__init__()
        self.paths, self.encoders = list(encoders or {}), nn.ModuleList((encoders or {}).values())

    def forward(self, observation: Any) -> torch.Tensor:
        parts, encoders = trees.arrays(observation), dict(zip(self.paths, self.encoders, strict=True))
        vectors = [x for path, x in parts.items() if path not in encoders]
        return torch.cat([*vectors, *(encoders[at](x) for at, x in parts.items() if at in encoders)], -1)


class Trunk(nn.Module):
    """Layers, any memory with its norm, and more layers. The observation may skip to either side of it."""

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
    """Named stacks of layers, each on an expression of the observation and of the earlier ones.

    An expression of a last layer ends them. Expressions call the observation by any of `given`, and that
    layer's output by any of `returned`.
    """

    def __init__(self, given: Sequence[str], returned: Sequence[str], origin: str) -> None:
        super().__init__()
        self.given, self.returned, self.origin = given, returned, origin
        self.stacks, self.inputs = nn.ModuleList(), dict[str, Expression]()

    def add(self, name: str, expression: str, stack: nn.Module) -> None:
        self.inputs[name] = Expression(expression, (*self.given, *self.inputs), self.origin)
        self.stacks.append(stack)

    def end(self, last: SavedTensors, expression: str) -> Containers:
        self.output = Expression(expression, (*self.returned, *self.inputs), self.origin)
        self.last = linear(last) if self.output.names & set(self.returned) else nn.Identity()
        return self

    @property
    def reads(self) -> set[str]:
        """The names by which the observation is read."""
        return {name for expression in self.inputs.values() for name in expression.names} & set(self.given)

    @property
    def width(self) -> int | None:
        """Of the observation, where a linear layer takes it whole."""
        first = next(iter(self.stacks[0]), self.last)
        is_whole = next(iter(self.inputs.values())).is_name and isinstance(first, nn.Linear)
        return first.in_features if is_whole else None

    def forward(self, observation: Any) -> torch.Tensor:
        values = dict.fromkeys(self.given, observation)
        for (name, expression), stack in zip(self.inputs.items(), self.stacks, strict=True):
            x = values[name] = stack(expression(values))
        return self.output(values | dict.fromkeys(self.returned, self.last(x)))


class ActorCritic(nn.Module):
    """A whole step. `value` reads the `critic`'s trunk, or without one the actor's."""

    def __init__(
        self, trunk: Trunk, head: nn.Module, critic: Trunk | None = None, value: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.trunk, self.head, self.critic = trunk, head, critic
        self.value = Denormalize(None) if critic and value is None else value

    def forward(self, inputs: StepInput) -> StepOutput:
        x, state = self.trunk(inputs.observation, inputs.state)
        judged, its_state = self.critic(inputs.observation, inputs.state) if self.critic else (x, {})
        value = self.value(judged) if self.value else None
        return replace(self.head(x, inputs), next_state=state | its_state, value=value)
