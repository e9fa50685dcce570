"""A policy as a source rebuilds it from its files, or takes it from a live object."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from policyport.contract import spaces
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import Space
from policyport.frontends import trees
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.rebuilding.actions import Actions
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.heads import choose_action
from policyport.sources.rebuilding.recurrent import Recurrent


@dataclass(frozen=True)
class Live:
    """These functions run a framework's own modules, for tracing and as the reference."""

    step: Callable[[Any, StepInput], StepOutput]  # is given those modules, or a copy
    # The framework's own call: from an observation, its own state or None, and whether to draw, to the
    # action that the environment takes and the next state. None where `step` is that call.
    inference: Callable[[Any, Any, bool], tuple[Any, Any]] | None = None
    normalizers: Sequence[Any] = ()  # the modules in which it may keep statistics
    memory: Mapping[str, np.ndarray] = field(default_factory=dict)  # as an episode starts


@dataclass(frozen=True)
class Actor:
    algorithm: str
    layers: torch.nn.Module  # takes a StepInput, unless it is `live`
    observation_space: Space
    actions: Actions
    live: Live | None = None
    observation_clip: Config | None = None  # where the config may have one, which comes before the normaliser
    action_mask: Sequence[int] = ()
    scales_bytes: bool = False  # the framework divides an observation of bytes by 255
    normalized_by: str = ""  # for a question: where a normaliser would be, if a live one does not hold it

    @property
    def initial_state(self) -> dict[str, np.ndarray]:
        if self.live:
            return dict(self.live.memory)
        rnns = (layer for layer in self.layers.modules() if isinstance(layer, Recurrent))
        return {name: x for rnn in rnns for name, x in rnn.start.items()}

    def step(self, layers: Any, inputs: StepInput) -> StepOutput:
        inputs = replace(inputs, observation=as_floats(inputs.observation))
        return self.live.step(layers, inputs) if self.live else layers(inputs)

    def act(self, query: ReferenceInput) -> StepOutput:
        """Run the step eagerly on one row, up to the action steps."""
        state = query.state or {name: torch.tensor(x[np.newaxis]) for name, x in self.initial_state.items()}
        mask = None if query.action_mask is None else torch.tensor(query.action_mask)
        with torch.no_grad():
            inputs = StepInput(query.observation, state, action_mask=mask, sample=query.sample)
            return choose_action(self.step(self.layers, inputs), query.sample)


def as_floats(observation: Any) -> Any:
    return trees.map_arrays(lambda x: torch.as_tensor(x).float(), observation)


def zero_row(space: Space) -> Any:
    return spaces.nest(space, {path: torch.zeros(1, *x.shape) for path, x in spaces.leaves(space).items()})
