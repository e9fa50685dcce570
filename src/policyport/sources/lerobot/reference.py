"""LeRobot's own way of acting: its preprocessor, `select_action` and its postprocessor."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from lerobot.envs.utils import prepare_canonical_observation
from lerobot.processor import bind_relative_anchor
from torch.utils._python_dispatch import _disable_current_modes

from policyport.contract import spaces
from policyport.contract.noise import GivenNoise
from policyport.contract.reference import ReferenceInput
from policyport.contract.signature import CHUNK
from policyport.contract.spaces import KeyPath
from policyport.frontends.pytorch.greedy import WithNoise, neutral_draws
from policyport.frontends.step import StepOutput
from policyport.sources.lerobot.denoising import STEPS
from policyport.sources.lerobot.processors import Processors
from policyport.steps.chunks import PLANNED

_MEMORY = ("_queues", "_action_queue", "temporal_ensembler")


class Reference:
    """Acts with a copy of `policy` that shares its weights, and keeps each episode's memory apart."""

    def __init__(
        self, policy: Any, processors: Processors, places: Mapping[str, KeyPath], gives_chunk: bool
    ) -> None:
        self._policy = copy.deepcopy(policy, {id(x): x for x in (*policy.parameters(), *policy.buffers())})
        self._processors, self._places, self._gives_chunk = copy.deepcopy(processors), places, gives_chunk
        self._anchor = bind_relative_anchor(self._policy, self._processors.pre)
        self._plans: list[torch.Tensor] = []
        if model := getattr(self._policy, "diffusion", None):
            model.unet.forward = _without_modes(model.unet.forward)
            model.conditional_sample = self._noting(model.conditional_sample, model.config.n_obs_steps - 1)
        else:
            self._policy.predict_action_chunk = self._noting(self._policy.predict_action_chunk, 0)

    def __call__(self, query: ReferenceInput) -> StepOutput:
        policy, pre, post = self._policy, self._processors.pre, self._processors.post
        memory, anchor, chunk = query.state or ({}, None, None)
        vars(policy).update(_copied(memory))
        if not memory:
            for part in (policy, pre, post):
                part.reset()
        if self._anchor:
            self._anchor._last_state = anchor
        self._plans.clear()
        observation = {
            key: np.asarray(spaces.pick(query.observation, at)) for key, at in self._places.items()
        }
        with torch.no_grad():
            batch = pre(prepare_canonical_observation(observation))
            with self._drawing(query):
                action = policy.select_action(batch)
            if self._plans and self._gives_chunk:
                chunk = post(self._whole_chunk(action))
            action = post(action)
        memory = _copied({name: vars(policy)[name] for name in _MEMORY if name in vars(policy)})
        extras = {CHUNK: chunk, PLANNED: np.array([bool(self._plans)])} if self._gives_chunk else {}
        return StepOutput(
            action, (memory, self._anchor and self._anchor.get_cached_state(), chunk), extras=extras
        )

    def _drawing(self, query: ReferenceInput) -> AbstractContextManager[object]:
        if not query.noise:
            return neutral_draws(self._policy.config.type != "act")
        draws = [
            (spec, x) for spec, given in query.noise for x in (given[0] if spec.path == (STEPS,) else [given])
        ]
        return WithNoise(GivenNoise(draws))

    def _noting(self, plan: Callable[..., torch.Tensor], now: int) -> Callable[..., torch.Tensor]:
        """Keep what `plan` returns from the index `now` on, of which `select_action` queues only some."""

        def noted(*args: Any, **kwargs: Any) -> torch.Tensor:
            chunk = plan(*args, **kwargs)
            self._plans.append(chunk[:, now:].clone())
            return chunk

        return noted

    def _whole_chunk(self, action: torch.Tensor) -> torch.Tensor:
        if getattr(self._policy.config, "temporal_ensemble_coeff", None) is None:
            return self._plans[-1]
        return torch.cat([action[:, None], self._policy.temporal_ensembler.ensembled_actions], dim=1)


def _copied(memory: Any) -> Any:
    """Copy the queues, but not the tensors in them. Only the ensembler writes to its own."""
    if isinstance(memory, dict):
        return {name: _copied(part) for name, part in memory.items()}
    return memory.copy() if isinstance(memory, deque) else copy.deepcopy(memory)


def _without_modes(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Spare a network that draws nothing the watch for draws, which takes longer than a small one's ops."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return forward(*args, **kwargs)

    return plain
