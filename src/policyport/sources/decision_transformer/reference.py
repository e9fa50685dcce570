"""The plain loop that one writes around the model: keep the episode, and show it the latest steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from transformers import DecisionTransformerModel

from policyport.sources.decision_transformer.forward import own_forward
from policyport.spec.reference import Answer, Query, Reference
from policyport.spec.spaces import Box


class _Step(NamedTuple):
    state: np.ndarray
    action: np.ndarray
    return_to_go: float
    time: int


def plain_loop(model: DecisionTransformerModel, context: int, return_scale: float, space: Box) -> Reference:
    forward, config = own_forward(model), model.config

    def act(query: Query) -> Answer:
        assert query.reward is not None and query.target_return is not None
        past: list[_Step] = query.state or []
        left = past[-1].return_to_go - query.reward.item() if past else query.target_return.item()
        now = _Step(query.observation[0], np.zeros(config.act_dim), left, past[-1].time + 1 if past else 0)
        window = [*past, now][-context:]
        with torch.no_grad():
            outputs = forward(
                states=_floats([step.state for step in window]),
                actions=_floats([step.action for step in window]),
                returns_to_go=_floats([[step.return_to_go / return_scale] for step in window]),
                timesteps=torch.tensor([[min(step.time, config.max_ep_len - 1) for step in window]]),
                attention_mask=torch.ones(1, len(window)),
            )
        action = outputs["action_preds"][0, -1].numpy()
        return Answer(np.clip(action, space.low, space.high), [*window[:-1], now._replace(action=action)])

    return act


def _floats(steps: list[object]) -> torch.Tensor:
    return torch.tensor(np.array([steps]), dtype=torch.float32)
