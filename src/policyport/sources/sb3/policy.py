"""Describing a model: its policy's own `_predict` is the step, and the model's `predict` the reference."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from policyport.contract import spaces
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.spaces import Box, Leaf
from policyport.environments.classes import kinds
from policyport.environments.spaces import read_space
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.sb3.agent import Agent
from policyport.sources.sb3.preprocessing import agent_preprocessing
from policyport.sources.sb3.reference import (
    distribution_of,
    is_q_learning,
    is_recurrent,
    other_outputs,
    predicting,
)
from policyport.steps.actions import Clip, Rescale
from policyport.steps.base import Step


def describe_agent(agent: Agent, options: Options) -> LoadedPolicy:
    policy, request = agent.policy, options.request
    space = spaces.leaves(read_space(policy.action_space))[()]
    space = replace(space, dtype="float32") if isinstance(space, Box) else space
    is_maskable = "MaskableActorCriticPolicy" in kinds(policy)
    installed = versions("stable-baselines3", "sb3-contrib", "torch")
    return LoadedPolicy(
        Provenance("stable-baselines3", agent.algorithm, versions=installed | agent.versions),
        agent_preprocessing(agent, options),
        TorchNetwork(policy, partial(_step, wanted=request.wanted)),
        predicting(agent, request.wanted),
        space,
        _action_steps(policy, space),
        counts_from_zero=True,
        stages=list(_stages(policy, space, is_maskable, request.sample)),
        initial_state=_initial_state(policy, request.wanted),
        action_mask=np.ravel(space.high - space.low + 1).tolist() if is_maskable else (),
        exploration_rate=getattr(agent.predictor, "exploration_rate", None)
        if is_q_learning(policy)
        else None,
        is_distributional=hasattr(policy, "quantile_net"),
    )


def _stages(policy: Any, space: Leaf, is_maskable: bool, sample: bool) -> Iterator[Stage]:
    name = type(policy).__name__
    yield Stage("network", f"{name}, with its LSTM's state" if is_recurrent(policy) else name)
    if is_maskable:
        yield Stage("mask", "forbidden actions are never chosen")
    if distribution := distribution_of(policy):
        yield Stage("sample" if sample else "mode", type(distribution).__name__)
    elif not isinstance(space, Box):
        yield Stage("argmax", "the action with the highest score")


def _action_steps(policy: Any, space: Leaf) -> list[Step]:
    """List what `predict` does after `_predict`."""
    if isinstance(space, Box):
        return [Rescale(space) if policy.squash_output else Clip(space)]
    return []


def _initial_state(policy: Any, wanted: Collection[str]) -> dict[str, np.ndarray]:
    if not is_recurrent(policy):
        return {}
    zeros = np.zeros((policy.lstm_actor.num_layers, policy.lstm_actor.hidden_size), np.float32)
    has_critic = "value" in wanted and policy.lstm_critic is not None
    return dict.fromkeys(("h", "c", "critic_h", "critic_c") if has_critic else ("h", "c"), zeros)


def _step(policy: Any, inputs: StepInput, wanted: Collection[str]) -> StepOutput:
    _prepare_sde(distribution_of(policy), inputs.sample)
    obs = dict(inputs.observation) if isinstance(inputs.observation, dict) else inputs.observation
    if inputs.state:
        output = _recurrent_step(policy, obs, inputs, "value" in wanted)
    else:
        mask = {} if inputs.action_mask is None else {"action_masks": inputs.action_mask}
        output = StepOutput(policy._predict(obs, deterministic=not inputs.sample, **mask))
    return replace(output, **other_outputs(policy, inputs.observation, output.action, wanted))


def _prepare_sde(distribution: Any, sample: bool) -> None:
    """gSDE holds its noise for many steps. Each step by itself is a draw from its Gaussian."""
    if hasattr(distribution, "get_noise"):
        distribution.learn_features = True  # it would hold back a gradient, which no exported graph can
        if sample:
            distribution.get_noise = lambda _: (
                distribution.distribution.rsample() - distribution.distribution.mean
            )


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


def _one_step(
    features: torch.Tensor, states: Any, episode_starts: None, lstm: torch.nn.LSTM
) -> tuple[torch.Tensor, Any]:
    output, states = lstm(features.unsqueeze(0), states)
    return output.squeeze(0), states
