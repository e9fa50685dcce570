"""Capturing a policy's own `_predict`, and the clipping or rescaling that `predict` does after it."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from policyport.graph import stages
from policyport.graph.builder import Tensor
from policyport.sources.actions import from_zero_based
from policyport.sources.captured import Captured, SourceOptions, versions
from policyport.sources.pipeline import Acted, Pipeline
from policyport.sources.pytorch.copies import traceable_copy
from policyport.sources.pytorch.tracing import traced
from policyport.sources.sb3 import readings
from policyport.sources.sb3.agent import Agent
from policyport.sources.sb3.learning import offer
from policyport.sources.sb3.observing import start_observing
from policyport.sources.sb3.reference import predicting
from policyport.spec import spaces
from policyport.spec.manifest import Source
from policyport.spec.spaces import Box, Leaf

State = dict[str, Any]


def capture_agent(agent: Agent, options: SourceOptions) -> Captured:
    pipeline = start_observing(agent, options)
    policy = traceable_copy(agent.policy)
    space = spaces.leaves(spaces.from_gymnasium(policy.action_space))[()]
    space = replace(space, dtype="float32") if isinstance(space, Box) else space
    acted = trace_policy(pipeline, policy, space)
    action = acted.action[()].reshape(space.shape)
    if options.sample and readings.is_q_learning(policy) and hasattr(agent.predictor, "exploration_rate"):
        action = pipeline.epsilon_greedy(
            action, int(policy.action_space.n), agent.predictor.exploration_rate, None
        )
    acted.action[()] = for_the_environment(pipeline, policy, space, action)
    installed = versions("stable-baselines3", "sb3-contrib", "torch")
    source = Source("stable-baselines3", agent.algorithm, versions=installed | agent.versions)
    learning = partial(offer, pipeline, agent.policy, policy, space)
    return pipeline.finish(source, space, acted, predicting(agent, options.outputs), learning=learning)


def trace_policy(pipeline: Pipeline, policy: Any, space: Leaf) -> Acted:
    options = pipeline.options
    masks = {"action_masks": pipeline.action_mask(_choices(space))} if readings.is_maskable(policy) else {}
    state = _declare_state(pipeline, policy) if readings.is_recurrent(policy) else {}
    if options.sample:
        _draw_fresh_noise(readings.distribution_of(policy))

    def forward(obs: Any, masks: dict[str, torch.Tensor], state: State) -> tuple[Acted, State]:
        given = dict(obs) if isinstance(obs, dict) else obs
        if state:
            action, value, state = _recurrent_step(policy, given, state, options)
        else:
            action, value = policy._predict(given, deterministic=not options.sample, **masks), {}
        extras, scores = readings.read(policy, obs, action, options.outputs)
        return Acted({(): action}, extras | value, scores), state

    acted, next_state = traced(
        pipeline, policy, forward, spaces.nest(pipeline.space, pipeline.observation), masks, state
    )
    for name, tensor in state.items():
        pipeline.carry(tensor, next_state[name])
    pipeline.stage("network", type(policy).__name__ + ", with its LSTM's state" * bool(state))
    if masks:
        pipeline.stage("mask", "forbidden actions are never chosen")
    if distribution := readings.distribution_of(policy):
        pipeline.stage("sample" if options.sample else "mode", type(distribution).__name__)
    elif not isinstance(space, Box):
        pipeline.stage("argmax", "the action with the highest score")
    return acted


def for_the_environment(pipeline: Pipeline, policy: Any, space: Leaf, action: Tensor) -> Tensor:
    if not isinstance(space, Box):
        return from_zero_based(pipeline, action, space, "Stable-Baselines3")
    if policy.squash_output:
        pipeline.stage("rescale", f"from [-1, 1] to {spaces.describe(space)}")
        return stages.rescale(action, space.low, space.high)
    pipeline.stage("clip", f"to {spaces.describe(space)}")
    return stages.clip(action, space.low, space.high)


def _choices(space: Leaf) -> list[int]:
    return np.broadcast_to(space.high - space.low + 1, space.shape).reshape(math.prod(space.shape)).tolist()


def _draw_fresh_noise(distribution: Any) -> None:
    """gSDE holds its noise for many steps. Each step by itself is a draw from this Gaussian."""
    if hasattr(distribution, "get_noise"):
        distribution.get_noise = lambda _: (
            distribution.distribution.rsample() - distribution.distribution.mean
        )


def _declare_state(pipeline: Pipeline, policy: Any) -> State:
    shape = (policy.lstm_actor.num_layers, policy.lstm_actor.hidden_size)
    has_critic = "value" in pipeline.options.outputs and policy.lstm_critic is not None
    # Its own version branches on episode starts. Ours are rows of zeros, which need no handling.
    policy._process_sequence = _one_step
    return {
        name: pipeline.state(name, shape)
        for name in ("h", "c", "critic_h", "critic_c")[: 4 if has_critic else 2]
    }


def _one_step(
    features: torch.Tensor, states: Any, episode_starts: None, lstm: torch.nn.LSTM
) -> tuple[torch.Tensor, Any]:
    output, states = lstm(features.unsqueeze(0), states)
    return output.squeeze(0), states


def _recurrent_step(
    policy: Any, obs: Any, state: State, options: SourceOptions
) -> tuple[torch.Tensor, Any, State]:
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    parts = tuple(part.transpose(0, 1).contiguous() for part in state.values())
    if "value" in options.outputs:
        action, value, _, after = policy(obs, RNNStates(parts[:2], parts[-2:]), None, not options.sample)
        extras, parts = {("value",): value.flatten()}, (*after.pi, *after.vf)
    else:
        extras, (action, parts) = {}, policy._predict(obs, parts, None, not options.sample)
    return action, extras, {name: part.transpose(0, 1) for name, part in zip(state, parts, strict=False)}
