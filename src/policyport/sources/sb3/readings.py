"""The scores and extra outputs of a policy that has just acted, from its own distribution and networks."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution

from policyport.sources.pytorch.scores import binary_scores, padded_scores
from policyport.spec.reflection import kinds
from policyport.spec.spaces import KeyPath

Readings = dict[KeyPath, torch.Tensor]


def is_recurrent(policy: Any) -> bool:
    return "RecurrentActorCriticPolicy" in kinds(policy)


def is_maskable(policy: Any) -> bool:
    return "MaskableActorCriticPolicy" in kinds(policy)


def is_q_learning(policy: Any) -> bool:
    return hasattr(policy, "q_net") or hasattr(policy, "quantile_net")


def distribution_of(policy: Any) -> Any | None:
    """It keeps the parameters of the last call."""
    return getattr(getattr(policy, "actor", policy), "action_dist", None)


def read(
    policy: Any, obs: Any, action: torch.Tensor | None, wanted: Collection[str]
) -> tuple[Readings, Readings]:
    """The extras among `wanted`, and the scores. `action` is before clipping; None stands for the mode."""
    found, scores = _logits(policy, obs)
    distribution = distribution_of(policy)
    if "value" in wanted and hasattr(policy, "predict_values") and not is_recurrent(policy):
        found["value"] = policy.predict_values(obs).flatten()
    if "log_prob" in wanted and distribution is not None:
        action = distribution.mode() if action is None else action
        # Undoing a saturated tanh would lose what the distribution still has.
        unsquashed = (
            [distribution.gaussian_actions]
            if isinstance(distribution, SquashedDiagGaussianDistribution)
            else []
        )
        found["log_prob"] = distribution.log_prob(action, *unsquashed)
    return {(name,): value for name, value in found.items() if name in wanted}, {} if scores is None else {
        (): scores
    }


def _logits(policy: Any, obs: Any) -> tuple[dict[str, torch.Tensor], torch.Tensor | None]:
    if is_q_learning(policy):
        q_values = policy.q_net(obs) if hasattr(policy, "q_net") else policy.quantile_net(obs).mean(dim=1)
        return {"q_values": q_values}, q_values
    if "ARSPolicy" in kinds(policy) and "Discrete" in kinds(policy.action_space):
        logits = policy.action_net(policy.extract_features(obs, policy.features_extractor))
        return {"logits": logits}, logits
    wrapper = distribution_of(policy)
    inner = getattr(wrapper, "distributions", None) or getattr(wrapper, "distribution", None)
    if isinstance(inner, list):
        logits = [part.logits for part in inner]
        return {"logits": torch.cat(logits, dim=1)}, padded_scores(logits)
    if isinstance(inner, torch.distributions.Bernoulli):
        return {"logits": inner.logits}, binary_scores(inner.probs)
    if isinstance(inner, torch.distributions.Categorical):
        return {"logits": inner.logits}, inner.logits
    return {}, None
