"""Describing an agent, with what CleanRL's scripts put around it in their environments."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.reference import ReferenceInput, Witness
from policyport.contract.settings import ACTION_BOUNDS, CLIP_OBSERVATIONS
from policyport.frontends.pytorch.copies import check_finite
from policyport.frontends.step import StepOutput
from policyport.processing.observations import ClipObservation, Normalize
from policyport.processing.preprocessing import Preprocessing, plan_preprocessing
from policyport.sources.base import LoadedPolicy, WeightsOptions
from policyport.sources.cleanrl import EPSILON, checkpoint, live
from policyport.sources.rebuilding.actor import Actor, zero_row
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.describing import described
from policyport.sources.rebuilding.run import Run, RunOptions


def describe_agent(thing: Any, options: WeightsOptions) -> LoadedPolicy:
    is_file = isinstance(thing, Path)
    run = Run(
        "cleanrl", thing if is_file else Path(type(thing).__name__), Config(), RunOptions(**vars(options))
    )
    actor = checkpoint.rebuild(run) if is_file else live.take(thing, run)
    check_finite(actor.layers.eval())
    with run.checking_sizes(actor.observation_space):
        actor.actions.apply(actor.act(ReferenceInput(zero_row(actor.observation_space))).action)
    planned = plan_preprocessing(options, actor.observation_space)
    if actor.algorithm == "PPO" and isinstance(actor.actions.space, spaces.Box):
        actor, planned = _within_ppo_wrappers(run, actor, planned)
    elif run.is_set(ACTION_BOUNDS):
        raise InputError("--set action_bounds applies only to CleanRL's continuous PPO. Leave it out.")
    if math.isfinite(limit := run.known(CLIP_OBSERVATIONS) or math.inf):
        planned = replace(planned, steps=[*planned.steps, ClipObservation(limit)])
    explores = options.request.sample and actor.algorithm in ("DQN", "C51")
    if (epsilon := run.fact(EPSILON, default="0.05") if explores else 0) > 1:
        raise InputError(f"epsilon is a probability. Give it like {EPSILON}.")

    def reference(query: ReferenceInput) -> StepOutput:
        output = actor.act(query)
        is_random = explores and query.sample and torch.rand(()) < epsilon
        action = torch.randint(actor.actions.space.n, (1,)) if is_random else output.action
        return replace(output, action=actor.actions.apply(action))

    return replace(
        described(actor, run, planned, reference),
        exploration_rate=epsilon or None,
        is_distributional=actor.algorithm == "C51",
        witness=Witness.READING if is_file else Witness.OWN,
    )


def _within_ppo_wrappers(run: Run, actor: Actor, planned: Preprocessing) -> tuple[Actor, Preprocessing]:
    """Continuous PPO normalises observations, clips them to ±10, and clips actions."""
    options, found = run.options, [step for step in planned.steps if isinstance(step, Normalize)]
    deeper = options.wrappers.normalizers.values() if options.wrappers else ()
    if options.normalizer is None and all(step.is_blank for step in (*found, *deeper)):
        raise InputError(
            "CleanRL's continuous PPO trains on normalised observations, but saves no statistics: they stay "
            "in the environment's NormalizeObservation, and the policy acts wrongly without them. Pass its "
            "obs_rms with --normalizer FILE, or --no-normalizer if you normalise observations yourself."
        )
    has_clip = any(part.clip for step in found for part in step.statistics.values())
    if options.normalizer and not has_clip and not run.is_set(CLIP_OBSERVATIONS):
        planned = replace(planned, steps=[*planned.steps, ClipObservation(10)])
    if options.env or run.is_set(ACTION_BOUNDS):
        bounds = run.bounds(actor.actions.space.shape[0], default="-inf,inf")
        return replace(actor, actions=actor.actions.clipped(bounds)), planned
    run.warnings["bounds"] = (
        f"CleanRL clips actions to bounds that it does not save. Pass --env or {ACTION_BOUNDS}."
    )
    return actor, replace(planned, left_to_user=[*planned.left_to_user, "clipping actions"])
