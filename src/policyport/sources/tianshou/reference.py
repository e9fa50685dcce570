"""Acting as a Collector does: `forward` on numpy observations, then `map_action`."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from tianshou.data import Batch, to_numpy

from policyport.sources.tianshou import readings
from policyport.sources.tianshou.agent import set_deterministic
from policyport.spec.reference import Answer, Query, Reference


def collecting(parts: torch.nn.ModuleDict, wanted: Collection[str], start: np.ndarray | int) -> Reference:
    policy = parts["policy"]
    explore = getattr(policy, "add_exploration_noise", None) or policy.exploration_noise

    def act(query: Query) -> Answer:
        batch = Batch(obs=_as_collected(query.observation), info={})
        set_deterministic(policy, not query.sample)
        with torch.no_grad():
            result = policy(batch, copy.deepcopy(query.state))
            extras, scores = readings.read(parts, batch.obs, result, wanted)
        action = to_numpy(result.act)
        if query.sample and readings.is_q_learning(policy):
            action = explore(action, batch)
        return Answer(policy.map_action(action) + start, result.get("state"), extras, scores)

    return act


def _as_collected(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _as_collected(part) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return np.stack(observation, axis=1)
    is_index = isinstance(observation, np.ndarray) and observation.dtype == np.int32
    return observation.astype(np.int64) if is_index else observation
