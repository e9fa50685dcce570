"""Acting as a Collector does, by `forward` and `map_action`, and reading what else `forward` shows."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from tianshou.data import Batch, to_numpy

from policyport.contract.reference import ReferenceInput
from policyport.environments.classes import kinds
from policyport.frontends.pytorch.distributions import describe_distribution
from policyport.frontends.step import Categorical, StepOutput
from policyport.sources.tianshou.agent import set_deterministic


def collect(parts: Any, wanted: Collection[str], mask_key: str | None, query: ReferenceInput) -> StepOutput:
    policy, info = parts["policy"], {mask_key: query.action_mask} if mask_key else {}
    batch = Batch(obs=_as_collected(query.observation), info=info)
    set_deterministic(policy, not query.sample)
    with torch.no_grad():
        result = policy(batch, copy.deepcopy(query.state))
        others = other_outputs(parts, batch.obs, result, wanted)
    action = to_numpy(result.act)
    if query.sample and is_q_learning(policy):
        explore = getattr(policy, "add_exploration_noise", None) or policy.exploration_noise
        action = explore(action, batch)
    return StepOutput(policy.map_action(action), result.get("state"), **others)


def _as_collected(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _as_collected(part) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return np.stack(observation, axis=1)
    is_index = isinstance(observation, np.ndarray) and observation.dtype == np.int32
    return observation.astype(np.int64) if is_index else observation


def is_q_learning(policy: Any) -> bool:
    return hasattr(policy, "compute_q_value")


def honours_mask(policy: Any) -> bool:
    return is_q_learning(policy) and not kinds(policy) & {"DiscreteBCQPolicy", "BranchingDQNPolicy"}


def other_outputs(parts: Any, obs: Any, result: Any, wanted: Collection[str]) -> dict[str, Any]:
    """Give the further fields of a StepOutput, from the `result` of the forward pass on `obs`."""
    policy = parts["policy"]
    if is_q_learning(policy):
        return _q_values(policy, obs, result)
    found: dict[str, Any] = {"distribution": describe_distribution(result.get("dist"))}
    if "ImitationPolicy" in kinds(policy) and policy.action_type == "discrete":
        found["distribution"] = Categorical(result.logits)
    if "critic" in parts:
        found["value"] = parts["critic"](obs).flatten()
    if "log_prob" in wanted and "dist" in result:
        each = result.log_prob if "log_prob" in result else result.dist.log_prob(result.act)
        found["log_prob"] = each.unsqueeze(-1).flatten(1).sum(dim=1)
    return found


def _q_values(policy: Any, obs: Any, result: Any) -> dict[str, Any]:
    if "DiscreteBCQPolicy" in kinds(policy):
        return {"q_values": result.q_value, "allowed": bcq_allowed(policy, result)}
    if "FQFPolicy" in kinds(policy):
        q_values = (result.fractions.taus.diff(dim=1).unsqueeze(1) * result.logits).sum(dim=2)
    else:
        q_values = policy.compute_q_value(result.logits, None)
    mask = getattr(obs, "mask", None) if honours_mask(policy) else None
    return {"q_values": q_values, "allowed": None if mask is None else torch.as_tensor(mask) != 0}


def bcq_allowed(policy: Any, result: Any) -> torch.Tensor:
    """Mark the actions that the imitator finds likely enough."""
    logits = result.imitation_logits
    return logits - logits.amax(dim=-1, keepdim=True) >= policy._log_tau
