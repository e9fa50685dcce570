"""Acting through the model's own `predict`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from policyport.sources.sb3 import readings
from policyport.sources.sb3.agent import Agent
from policyport.spec.reference import Answer, Query, Reference


def predicting(agent: Agent, wanted: Collection[str]) -> Reference:
    policy = agent.policy
    policy.action_space.seed(0)
    actor = getattr(policy, "actor", policy)
    start = getattr(policy.action_space, "start", 0)

    def act(query: Query) -> Answer:
        state, critic_state = query.state or (None, None)
        mask = {} if query.action_mask is None else {"action_masks": query.action_mask}
        if query.sample and getattr(actor, "use_sde", False):
            actor.reset_noise()
        action, next_state = agent.predictor.predict(
            query.observation, state, np.array([query.state is None]), deterministic=not query.sample, **mask
        )
        if query.sample:
            return Answer(action + start)
        obs = policy.obs_to_tensor(query.observation)[0]
        with torch.no_grad():
            extras, scores = readings.read(policy, obs, None, wanted)
            if "value" in wanted and readings.is_recurrent(policy):
                extras["value",], critic_state = _recurrent_value(policy, obs, critic_state)
        return Answer(action + start, (next_state, critic_state), extras, scores)

    return act


def _recurrent_value(policy: Any, obs: Any, states: Any) -> tuple[torch.Tensor, Any]:
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    zeros = (torch.zeros(policy.lstm_hidden_state_shape),) * 2
    _, value, _, states = policy(obs, states or RNNStates(zeros, zeros), torch.zeros(1), deterministic=True)
    return value, states
