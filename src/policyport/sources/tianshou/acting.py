"""Capturing a policy's forward pass, and what `map_action` does after it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from policyport.graph import stages
from policyport.graph.builder import Tensor
from policyport.sources.actions import from_zero_based
from policyport.sources.captured import Captured, SourceOptions, versions
from policyport.sources.learning import Offer
from policyport.sources.pipeline import Acted, Pipeline
from policyport.sources.pytorch.copies import traceable_copy
from policyport.sources.pytorch.stand_ins import traceable_pytorch
from policyport.sources.pytorch.tracing import traced
from policyport.sources.tianshou import readings
from policyport.sources.tianshou.agent import Agent
from policyport.sources.tianshou.forward import (
    Forward,
    Tensors,
    has_bcq_fault,
    settle_action_type,
    state_like,
    state_tensors,
)
from policyport.sources.tianshou.learning import offer
from policyport.sources.tianshou.observing import start_observing
from policyport.sources.tianshou.reference import collecting
from policyport.spec import spaces
from policyport.spec.errors import InputError, first_line
from policyport.spec.manifest import Source
from policyport.spec.reflection import kinds
from policyport.spec.spaces import Box, Discrete, Leaf, MultiDiscrete

_STARTED = ("started",)


def capture_agent(agent: Agent, options: SourceOptions) -> Captured:
    pipeline = start_observing(agent, options)
    parts = traceable_copy(agent.parts)
    policy = parts["policy"]
    acted = trace_policy(pipeline, parts)
    if getattr(agent.parts["policy"], "action_type", None) == "":
        agent.parts["policy"].action_type = policy.action_type
    space = _action_space(policy, acted, options)
    action = acted.action[()].reshape(space.shape)
    mask = pipeline.observation.get(("mask",)) if readings.honours_mask(policy) else None
    if mask is not None:
        pipeline.mark_mask(("mask",), [mask.shape[-1]] * math.prod(mask.shape[:-1]))
        pipeline.stage("mask", "actions that obs['mask'] forbids are never chosen")
    if options.sample and readings.is_q_learning(policy):
        action = pipeline.epsilon_greedy(action, acted.scores[()].shape[-1], _epsilon(policy), mask)
    acted.action[()] = for_the_environment(pipeline, policy, space, action)
    _remark(pipeline, policy)
    source = Source("tianshou", agent.algorithm, versions=versions("tianshou", "torch"))
    start = 0 if isinstance(space, Box) else space.low
    reference = collecting(agent.parts, options.outputs, start)

    def learning() -> Offer:
        return offer(pipeline, agent.parts, parts, _rehearse(pipeline, parts["policy"])[0], space)

    return pipeline.finish(source, space, acted, reference, learning=learning)


def trace_policy(pipeline: Pipeline, parts: torch.nn.ModuleDict) -> Acted:
    forward, template, starts_at_zero = _rehearse(pipeline, parts["policy"])
    state = {
        path: pipeline.state("_".join(map(str, path)) or "hidden", part.shape[1:])
        for path, part in state_tensors(template).items()
    }
    if not starts_at_zero:
        state[_STARTED] = pipeline.state("started", ())

    def step(observation: Tensors, state: Any) -> tuple[Acted, Tensors]:
        batch = forward.batch(observation)
        result = forward(batch, state)
        extras, scores = readings.read(parts, batch.obs, result, pipeline.options.outputs)
        return Acted({(): result.act}, extras, scores), state_tensors(result.get("state"))

    def any_step(observation: Tensors, state: Tensors) -> tuple[Acted, Tensors]:
        later = step(observation, state_like(template, state) if state else None)
        if starts_at_zero:
            return later
        started = state[_STARTED]
        acted, next_state = pytree.tree_map(
            lambda a, b: torch.where(started.reshape(-1, *(1,) * (a.ndim - 1)) > 0, a, b),
            later,
            step(observation, None),
        )
        return acted, next_state | {_STARTED: torch.ones_like(started)}

    acted, next_state = traced(pipeline, parts, any_step, pipeline.observation, state)
    for path, tensor in state.items():
        pipeline.carry(tensor, next_state[path])
    drawn = pipeline.options.sample and not readings.is_q_learning(forward.policy)
    pipeline.stage("network", type(forward.policy).__name__ + ", with its state" * bool(state))
    pipeline.stage(
        *(("sample", "from its distribution") if drawn else ("choose", "its deterministic action"))
    )
    return acted


def _rehearse(pipeline: Pipeline, policy: Any) -> tuple[Forward, Any, bool]:
    """How to call the policy, the form of its state, and whether zeros stand for having none."""
    ones = {
        path: torch.from_numpy(np.clip(np.ones((2, *leaf.shape)), leaf.low, leaf.high).astype(x.dtype))
        for (path, x), leaf in zip(
            pipeline.observation.items(), spaces.leaves(pipeline.space).values(), strict=True
        )
    }
    errors = []
    for forward in (Forward(policy, pipeline.space, all_floats) for all_floats in (False, True)):
        try:
            with torch.no_grad(), traceable_pytorch():
                settle_action_type(forward, forward.batch(ones))
                state = forward(forward.batch(ones), None).get("state")
                first = state_tensors(state)
                zeros = state_like(state, {path: torch.zeros_like(x) for path, x in first.items()})
                again = state_tensors(forward(forward.batch(ones), zeros).get("state")) if first else {}
        except Exception as error:
            errors.append(error)
        else:
            return (
                forward,
                state,
                all(torch.allclose(x, again[path], equal_nan=True) for path, x in first.items()),
            )
    raise InputError(
        f"The policy fails on observations of {spaces.describe(pipeline.space)} ({first_line(errors[0])}). "
        "Check --env or --obs-shape. Its network must run on the CPU, and also take torch tensors where it "
        "takes numpy arrays, as it does with torch.as_tensor."
    ) from errors[0]


def _action_space(policy: Any, acted: Acted, options: SourceOptions) -> Leaf:
    """The policy's own, where it has one that fits what it returns."""
    action, scores = acted.action[()], acted.scores.get(())
    known = [spaces.from_gymnasium(policy.action_space)] if policy.action_space is not None else []
    for space in known + ([options.env.action_space] if options.env else []):
        if isinstance(space, Leaf) and math.prod(space.shape) == math.prod(action.shape):
            if not isinstance(space, Box):
                return space
            if action.dtype.kind == "f":
                return replace(space, dtype="float32")
    if scores is None:
        return spaces.box(action.shape, action.dtype)
    choices = np.full(action.shape, scores.shape[-1])
    return MultiDiscrete(choices, np.zeros_like(choices)) if action.shape else Discrete(int(choices))


def for_the_environment(pipeline: Pipeline, policy: Any, space: Leaf, action: Tensor) -> Tensor:
    if not isinstance(space, Box):
        return from_zero_based(pipeline, action, space, "Tianshou")
    if "Box" not in kinds(policy.action_space):
        return action
    if policy.action_bound_method == "clip":
        pipeline.stage("clip", "to [-1, 1]")
        action = stages.clip(action, -1, 1)
    elif policy.action_bound_method == "tanh":
        pipeline.stage("squash", "tanh")
        action = stages.squash(action)
    if policy.action_scaling:
        pipeline.stage("rescale", f"from [-1, 1] to {spaces.describe(space)}")
        action = stages.rescale(action, space.low, space.high)
    return action


def _epsilon(policy: Any) -> float:
    name = "eps_inference" if hasattr(policy, "eps_inference") else "eps"
    if not getattr(policy, name):
        raise InputError(
            f"This policy is deterministic, because its {name} is 0. Set it, or leave out --sample."
        )
    return float(getattr(policy, name))


def _remark(pipeline: Pipeline, policy: Any) -> None:
    if "IQNPolicy" in kinds(policy):
        pipeline.notes.append(
            "IQN draws its quantile fractions at random. The export uses fixed quantiles, evenly spaced, "
            "and was checked against the original with the same ones."
        )
    if has_bcq_fault(policy):
        pipeline.warnings.append(
            "In this release of Tianshou, discrete BCQ takes the first action that its imitator allows, "
            "whatever the Q-values. The export does the same. Tianshou 1 and later take the best one."
        )
