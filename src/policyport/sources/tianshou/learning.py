"""The heads of a Tianshou policy, for --train."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from policyport.sources.learning import DISTRIBUTIONAL, Offer, check_actor_critic, check_q_learning
from policyport.sources.pipeline import Pipeline
from policyport.sources.pytorch import learning
from policyport.sources.pytorch.copies import traceable_copy
from policyport.sources.tianshou import readings
from policyport.sources.tianshou.agent import set_deterministic
from policyport.sources.tianshou.forward import Forward
from policyport.spec.errors import InputError
from policyport.spec.reflection import kinds
from policyport.spec.spaces import Box, Leaf

_DISTRIBUTIONAL = {"C51Policy", "QRDQNPolicy"}


def offer(pipeline: Pipeline, original: Any, traceable: Any, call: Forward, space: Leaf) -> Offer:
    """`original` and `traceable` hold the "policy", and for PPO its "critic"."""
    objective, kind = str(pipeline.options.train), kinds(original["policy"])
    _check_fits(objective, original, space)

    def forward(parts: Any, observation: Any, mask: None) -> learning.Heads:
        policy = parts["policy"]
        set_deterministic(policy, True)
        batch = call.batch(observation)
        result = replace(call, policy=policy)(batch, None)
        extras, scores = readings.read(parts, batch.obs, result, ["value"] * (objective == "ppo"))
        heads = {("scores", *path): x for path, x in scores.items()}
        if isinstance(space, Box):
            heads = {("action",): _mapped(policy, result.act.reshape(-1, *space.shape), space)}
        if objective == "ppo" or not isinstance(space, Box):
            heads |= learning.distribution_heads(result.get("dist"), space.shape)
        learning.check_distribution(objective, heads, result.get("dist"))
        return heads | extras

    heads = learning.trace_heads(pipeline, traceable, forward)
    parameters = learning.parameters_in(pipeline, traceable, traceable, original)
    notes = (DISTRIBUTIONAL,) * bool(kind & _DISTRIBUTIONAL)
    return learning.offer(pipeline, heads, parameters, traceable_copy(original), forward, notes)


def _check_fits(objective: str, parts: Any, space: Leaf) -> None:
    policy = parts["policy"]
    check_q_learning(objective, space, readings.is_q_learning(policy))
    on_policy = "critic" in parts and not kinds(policy) & {"SACPolicy", "DiscreteSACPolicy"}
    hint = "Since Tianshou 2 the Algorithm holds it, so pass that. " * hasattr(policy, "dist_fn")
    check_actor_critic(objective, on_policy, hint)
    if "FQFPolicy" in kinds(policy):
        raise InputError(
            "--train cannot train FQF soundly: its fraction network learns by a loss of its own. "
            "Train a DQN, QRDQN or IQN instead."
        )
    if "DiscreteBCQPolicy" in kinds(policy) and objective == "dqn":
        raise InputError(
            "--train dqn cannot train discrete BCQ soundly: its imitator, not its Q-values, decides which "
            "actions it may take. Use --train imitation."
        )


def _mapped(policy: Any, action: torch.Tensor, space: Box) -> torch.Tensor:
    """As `map_action`, but without a clip that only enforces the space's bounds."""
    if "Box" not in kinds(policy.action_space):
        return action
    is_unit = (space.low == -1).all() and (space.high == 1).all()
    if policy.action_bound_method == "tanh":
        action = action.tanh()
    elif policy.action_bound_method == "clip" and not (policy.action_scaling or is_unit):
        action = action.clamp(-1, 1)
    return learning.rescaled(action, space) if policy.action_scaling else action
