"""The heads of a Stable-Baselines3 policy, for --train."""

from __future__ import annotations

from typing import Any

import torch

from policyport.sources.learning import DISTRIBUTIONAL, Offer, check_actor_critic, check_q_learning
from policyport.sources.pipeline import Pipeline
from policyport.sources.pytorch import learning
from policyport.sources.pytorch.copies import traceable_copy
from policyport.sources.sb3 import readings
from policyport.spec import spaces
from policyport.spec.spaces import Box, Leaf


def offer(pipeline: Pipeline, original: Any, traceable: Any, space: Leaf) -> Offer:
    objective = str(pipeline.options.train)
    check_q_learning(objective, space, readings.is_q_learning(original))
    check_actor_critic(objective, hasattr(original, "predict_values"))

    def forward(policy: Any, observation: Any, mask: torch.Tensor | None) -> learning.Heads:
        obs = spaces.nest(pipeline.space, observation)
        action = policy._predict(obs, deterministic=True, **({} if mask is None else {"action_masks": mask}))
        heads: learning.Heads
        if isinstance(space, Box):
            action = action.reshape(-1, *space.shape)
            heads = {("action",): learning.rescaled(action, space) if policy.squash_output else action}
        else:
            heads = {("scores",): readings.read(policy, obs, None, ())[1][()]}
        distribution = getattr(readings.distribution_of(policy), "distribution", None)
        if objective == "ppo" or not isinstance(space, Box):
            heads |= learning.distribution_heads(distribution, space.shape)
        if objective == "ppo":
            learning.check_distribution(objective, heads, distribution)
            heads["value",] = policy.predict_values(obs).flatten()
        return heads

    heads = learning.trace_heads(pipeline, traceable, forward)
    twin = traceable_copy(original)
    if (distribution := readings.distribution_of(twin)) and hasattr(distribution, "learn_features"):
        distribution.learn_features = True  # gSDE would hold back a gradient, which no exported graph can
    parameters = learning.parameters_in(pipeline, traceable, traceable, original)
    notes = (DISTRIBUTIONAL,) * hasattr(original, "quantile_net")
    return learning.offer(pipeline, heads, parameters, twin, forward, notes)
