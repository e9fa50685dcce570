"""Acting through the model's own `predict`, and reading what its policy shows besides the action."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution

from policyport.contract.reference import ReferenceInput
from policyport.environments.classes import kinds
from policyport.frontends.pytorch.distributions import describe_distribution
from policyport.frontends.step import Categorical, StepOutput
from policyport.sources.sb3.agent import Agent


def predicting(agent: Agent, wanted: Collection[str]) -> Callable[[ReferenceInput], StepOutput]:
    policy = agent.policy
    actor = getattr(policy, "actor", policy)

    def act(query: ReferenceInput) -> StepOutput:
        state, critic_state = query.state or (None, None)
        mask = {} if query.action_mask is None else {"action_masks": query.action_mask}
        if query.sample and getattr(actor, "use_sde", False):
            actor.reset_noise()
        action, next_state = agent.predictor.predict(
            query.observation, state, np.array([query.state is None]), deterministic=not query.sample, **mask
        )
        if query.sample:
            return StepOutput(action)
        obs = policy.obs_to_tensor(query.observation)[0]
        with torch.no_grad():
            others = other_outputs(policy, obs, None, wanted)
            if "value" in wanted and is_recurrent(policy):
                others["value"], critic_state = _recurrent_value(policy, obs, critic_state)
        return StepOutput(action, (next_state, critic_state), **others)

    return act


def _recurrent_value(policy: Any, obs: Any, states: Any) -> tuple[torch.Tensor, Any]:
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    zeros = (torch.zeros(policy.lstm_hidden_state_shape),) * 2
    _, value, _, states = policy(obs, states or RNNStates(zeros, zeros), torch.zeros(1), deterministic=True)
    return value, states


def is_recurrent(policy: Any) -> bool:
    return "RecurrentActorCriticPolicy" in kinds(policy)


def is_q_learning(policy: Any) -> bool:
    return hasattr(policy, "q_net") or hasattr(policy, "quantile_net")


def distribution_of(policy: Any) -> Any | None:
    """Find the policy's distribution, which keeps the parameters of its last call."""
    return getattr(getattr(policy, "actor", policy), "action_dist", None)


def other_outputs(
    policy: Any, obs: Any, action: torch.Tensor | None, wanted: Collection[str]
) -> dict[str, Any]:
    """Give the further fields of a StepOutput. `action` is before clipping; None stands for the mode."""
    if is_q_learning(policy):
        is_plain = hasattr(policy, "q_net")
        return {"q_values": policy.q_net(obs) if is_plain else policy.quantile_net(obs).mean(dim=1)}
    if "ARSPolicy" in kinds(policy) and "Discrete" in kinds(policy.action_space):
        features = policy.extract_features(obs, policy.features_extractor)
        return {"distribution": Categorical(policy.action_net(features))}
    distribution = distribution_of(policy)
    inner = getattr(distribution, "distributions", None) or getattr(distribution, "distribution", None)
    found: dict[str, Any] = {"distribution": describe_distribution(inner)}
    if "value" in wanted and hasattr(policy, "predict_values") and not is_recurrent(policy):
        found["value"] = policy.predict_values(obs).flatten()
    if "log_prob" in wanted and distribution is not None:
        action = distribution.mode() if action is None else action
        # Undoing a saturated tanh would lose what the distribution still has.
        is_squashed = isinstance(distribution, SquashedDiagGaussianDistribution)
        unsquashed = [distribution.gaussian_actions] if is_squashed else []
        found["log_prob"] = distribution.log_prob(action, *unsquashed)
    return found
