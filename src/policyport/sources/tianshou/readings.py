"""The scores and extra outputs in what a policy's forward pass returns."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from policyport.sources.pytorch.scores import binary_scores
from policyport.spec.reflection import kinds
from policyport.spec.spaces import KeyPath

Readings = dict[KeyPath, torch.Tensor]
_FORBIDDEN = torch.finfo(torch.float32).min


def is_q_learning(policy: Any) -> bool:
    return hasattr(policy, "compute_q_value")


def honours_mask(policy: Any) -> bool:
    return is_q_learning(policy) and not kinds(policy) & {"DiscreteBCQPolicy", "BranchingDQNPolicy"}


def read(parts: Any, obs: Any, result: Any, wanted: Collection[str]) -> tuple[Readings, Readings]:
    """The extras among `wanted`, and the scores."""
    policy = parts["policy"]
    found, scores = _q_values(policy, obs, result) if is_q_learning(policy) else _logits(policy, result)
    if "critic" in parts:
        found["value"] = parts["critic"](obs).flatten()
    if "log_prob" in wanted and "dist" in result:
        each = result.log_prob if "log_prob" in result else result.dist.log_prob(result.act)
        found["log_prob"] = each.unsqueeze(-1).flatten(1).sum(dim=1)
    return {(name,): value for name, value in found.items() if name in wanted}, {} if scores is None else {
        (): scores
    }


def bcq_allowed(policy: Any, result: Any) -> torch.Tensor:
    """The actions that the imitator finds likely enough."""
    logits = result.imitation_logits
    return logits - logits.amax(dim=-1, keepdim=True) >= policy._log_tau


def _q_values(policy: Any, obs: Any, result: Any) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    if "DiscreteBCQPolicy" in kinds(policy):
        return {"q_values": result.q_value}, torch.where(
            bcq_allowed(policy, result), result.q_value, _FORBIDDEN
        )
    if "FQFPolicy" in kinds(policy):
        q_values = (result.fractions.taus.diff(dim=1).unsqueeze(1) * result.logits).sum(dim=2)
    else:
        q_values = policy.compute_q_value(result.logits, None)
    mask = getattr(obs, "mask", None) if honours_mask(policy) else None
    return {"q_values": q_values}, q_values if mask is None else masked(q_values, mask)


def masked(scores: torch.Tensor, mask: Any) -> torch.Tensor:
    return torch.where(torch.as_tensor(mask) != 0, scores, _FORBIDDEN)


def _logits(policy: Any, result: Any) -> tuple[dict[str, torch.Tensor], torch.Tensor | None]:
    distribution = result.dist if "dist" in result else None
    distribution = getattr(distribution, "base_dist", distribution)
    if isinstance(distribution, torch.distributions.Categorical):
        return {"logits": distribution.logits}, distribution.logits
    if isinstance(distribution, torch.distributions.Bernoulli):
        return {"logits": distribution.logits}, binary_scores(distribution.probs)
    if "ImitationPolicy" in kinds(policy) and policy.action_type == "discrete":
        return {"logits": result.logits}, result.logits
    return {}, None
