"""Describing a model: its policy's own `_predict` is the step, and the model's `predict` the reference."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution

from policyport.contract import spaces
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import Box, Leaf
from policyport.environments.classes import kinds
from policyport.environments.spaces import read_space
from policyport.frontends.pytorch.distributions import describe_distribution
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import Categorical, StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.sb3.agent import Agent
from policyport.sources.sb3.preprocessing import agent_preprocessing
from policyport.steps.actions import Clip, Rescale


def describe_agent(agent: Agent, options: Options) -> LoadedPolicy:
    policy, request = agent.policy, options.request
    space = spaces.leaves(read_space(policy.action_space))[()]
    space = replace(space, dtype="float32") if isinstance(space, Box) else space
    is_maskable = "MaskableActorCriticPolicy" in kinds(policy)
    epsilon = getattr(agent.predictor, "exploration_rate", None) if _is_q_learning(policy) else None
    fit_to_bounds = Rescale if policy.squash_output else Clip  # as `predict` does after `_predict`
    installed = versions("stable-baselines3", "sb3-contrib", "torch")
    return LoadedPolicy(
        Provenance("stable-baselines3", agent.algorithm, versions=installed | agent.versions),
        agent_preprocessing(agent, options),
        TorchNetwork(policy, partial(_step, wanted=request.wanted)),
        partial(_predict, agent, request.wanted),
        space,
        [fit_to_bounds(space)] if isinstance(space, Box) else [],
        counts_from_zero=True,
        stages=list(_stages(policy, space, is_maskable, request.sample)),
        initial_state=_initial_state(policy, request.wanted),
        action_mask=np.ravel(space.high - space.low + 1).tolist() if is_maskable else (),
        exploration_rate=epsilon,
        is_distributional=hasattr(policy, "quantile_net"),
    )


def _stages(policy: Any, space: Leaf, is_maskable: bool, sample: bool) -> Iterator[Stage]:
    name = type(policy).__name__
    yield Stage("network", f"{name}, with its LSTM's state" if _is_recurrent(policy) else name)
    if is_maskable:
        yield Stage("mask", "forbidden actions are never chosen")
    if distribution := _distribution_of(policy):
        yield Stage("sample" if sample else "mode", type(distribution).__name__)
    elif not isinstance(space, Box):
        yield Stage("argmax", "the action with the highest score")


def _initial_state(policy: Any, wanted: Collection[str]) -> dict[str, np.ndarray]:
    if not _is_recurrent(policy):
        return {}
    zeros = np.zeros((policy.lstm_actor.num_layers, policy.lstm_actor.hidden_size), np.float32)
    has_critic = "value" in wanted and policy.lstm_critic is not None
    return dict.fromkeys(("h", "c", "critic_h", "critic_c") if has_critic else ("h", "c"), zeros)


def _step(policy: Any, inputs: StepInput, wanted: Collection[str]) -> StepOutput:
    _prepare_sde(_distribution_of(policy), inputs.sample)
    obs = dict(inputs.observation) if isinstance(inputs.observation, dict) else inputs.observation
    if inputs.state:
        output = _recurrent_step(policy, obs, inputs, "value" in wanted)
    else:
        mask = {} if inputs.action_mask is None else {"action_masks": inputs.action_mask}
        output = StepOutput(policy._predict(obs, deterministic=not inputs.sample, **mask))
    return replace(output, **_other_outputs(policy, inputs.observation, output.action, wanted))


def _prepare_sde(sde: Any, sample: bool) -> None:
    """Make gSDE, which holds its noise for many steps, draw from its Gaussian at each one."""
    if hasattr(sde, "get_noise"):
        sde.learn_features = True  # it would hold back a gradient, which no exported graph can
        if sample:
            sde.get_noise = lambda _: sde.distribution.rsample() - sde.distribution.mean


def _recurrent_step(policy: Any, obs: Any, inputs: StepInput, with_value: bool) -> StepOutput:
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    # Its own version branches on episode starts. Ours are rows of zeros, which need no handling.
    policy._process_sequence = _one_step
    parts, value = tuple(part.transpose(0, 1).contiguous() for part in inputs.state.values()), None
    if with_value:
        action, value, _, after = policy(obs, RNNStates(parts[:2], parts[-2:]), None, not inputs.sample)
        value, parts = value.flatten(), (*after.pi, *after.vf)
    else:
        action, parts = policy._predict(obs, parts, None, not inputs.sample)
    next_state = {name: part.transpose(0, 1) for name, part in zip(inputs.state, parts, strict=False)}
    return StepOutput(action, next_state, value=value)


def _one_step(features: Any, states: Any, episode_starts: None, lstm: torch.nn.LSTM) -> tuple[Any, Any]:
    output, states = lstm(features.unsqueeze(0), states)
    return output.squeeze(0), states


def _predict(agent: Agent, wanted: Collection[str], query: ReferenceInput) -> StepOutput:
    """Act through the model's own `predict`, which is the reference."""
    policy, actor = agent.policy, getattr(agent.policy, "actor", agent.policy)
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
        others = _other_outputs(policy, obs, None, wanted)
        if "value" in wanted and _is_recurrent(policy):
            others["value"], critic_state = _recurrent_value(policy, obs, critic_state)
    return StepOutput(action, (next_state, critic_state), **others)


def _recurrent_value(policy: Any, obs: Any, states: Any) -> tuple[torch.Tensor, Any]:
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    zeros = (torch.zeros(policy.lstm_hidden_state_shape),) * 2
    _, value, _, states = policy(obs, states or RNNStates(zeros, zeros), torch.zeros(1), deterministic=True)
    return value, states


def _is_recurrent(policy: Any) -> bool:
    return "RecurrentActorCriticPolicy" in kinds(policy)


def _is_q_learning(policy: Any) -> bool:
    return hasattr(policy, "q_net") or hasattr(policy, "quantile_net")


def _distribution_of(policy: Any) -> Any | None:
    """Find the policy's distribution, which keeps the parameters of its last call."""
    return getattr(getattr(policy, "actor", policy), "action_dist", None)


def _other_outputs(policy: Any, obs: Any, action: Any, wanted: Collection[str]) -> dict[str, Any]:
    """Give the further fields of a StepOutput. `action` is before clipping; None stands for the mode."""
    if _is_q_learning(policy):
        is_plain = hasattr(policy, "q_net")
        return {"q_values": policy.q_net(obs) if is_plain else policy.quantile_net(obs).mean(dim=1)}
    if "ARSPolicy" in kinds(policy) and "Discrete" in kinds(policy.action_space):
        features = policy.extract_features(obs, policy.features_extractor)
        return {"distribution": Categorical(policy.action_net(features))}
    distribution = _distribution_of(policy)
    inner = getattr(distribution, "distributions", None) or getattr(distribution, "distribution", None)
    found: dict[str, Any] = {"distribution": describe_distribution(inner)}
    if "value" in wanted and hasattr(policy, "predict_values") and not _is_recurrent(policy):
        found["value"] = policy.predict_values(obs).flatten()
    if "log_prob" in wanted and distribution is not None:
        action = distribution.mode() if action is None else action
        # Undoing a saturated tanh would lose what the distribution still has.
        is_squashed = isinstance(distribution, SquashedDiagGaussianDistribution)
        unsquashed = [distribution.gaussian_actions] if is_squashed else []
        found["log_prob"] = distribution.log_prob(action, *unsquashed)
    return found
