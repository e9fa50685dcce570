"""Describing an agent, with what CleanRL's scripts put around it in their environments."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.reference import ReferenceInput, Witness
from policyport.contract.settings import ACTION_BOUNDS, CLIP_OBSERVATIONS, NORMALIZER
from policyport.frontends.pytorch.copies import check_finite
from policyport.frontends.step import StepOutput
from policyport.sources.base import LoadedPolicy, Options
from policyport.sources.cleanrl import EPSILON, checkpoint, live
from policyport.sources.rebuilding.actor import Actor, zero_row
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.describing import described
from policyport.sources.rebuilding.run import Run
from policyport.steps.normalizer_choice import ask_for_statistics
from policyport.steps.observations import ClipObservation, Normalize
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing


def describe_agent(thing: Any, options: Options) -> LoadedPolicy:
    is_file = isinstance(thing, Path)
    run = Run("cleanrl", thing if is_file else Path(type(thing).__name__), Config(), options)
    actor = checkpoint.rebuild(run) if is_file else live.take(thing, run)
    check_finite(actor.layers.eval())
    with run.checking_sizes(actor.observation_space):
        actor.actions.apply(actor.act(ReferenceInput(zero_row(actor.observation_space))).action)
    planned, limit = plan_preprocessing(options, actor.observation_space), run.known(CLIP_OBSERVATIONS)
    if actor.algorithm == "PPO" and isinstance(actor.actions.space, spaces.Box):
        actor, limit = _within_ppo_wrappers(run, actor, planned)
    elif run.is_set(ACTION_BOUNDS):
        raise InputError("--set action_bounds applies only to CleanRL's continuous PPO. Leave it out.")
    if limit and math.isfinite(limit):
        planned = replace(planned, steps=[*planned.steps, ClipObservation(limit)])
    explores = options.request.sample and actor.algorithm in ("DQN", "C51")
    where = "It is `epsilon` in the script's evaluation, and `end_e` at the end of its training."
    if (epsilon := run.fact(EPSILON, None, where, 0.05) if explores else 0) > 1:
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


def _within_ppo_wrappers(run: Run, actor: Actor, planned: Preprocessing) -> tuple[Actor, float | None]:
    """Continuous PPO normalises observations, clips them, and clips actions, all in its environment."""
    options, found = run.options, [step for step in planned.steps if isinstance(step, Normalize)]
    if options.normalizer is None and not (
        found or options.wrappers.normalizers or (actor.live and options.env)
    ):
        why = (
            "CleanRL's continuous PPO trains on normalised observations, but saves no statistics: they stay "
            "in the environment's NormalizeObservation, as its obs_rms."
        )
        ask_for_statistics(options, why)
    limit = run.known(CLIP_OBSERVATIONS)
    has_clip = any(x.clip for step in found for x in step.statistics.values())
    if not has_clip and (options.normalizer or NORMALIZER.name in run.facts.open):
        where = "The script clips them after normalising, in the TransformObservation of its `make_env`."
        limit = run.fact(CLIP_OBSERVATIONS, None, where, 10)
    bounds = run.bounds(
        actor.actions.space.shape[0], "CleanRL clips actions to them, but does not save them.", "-1,1"
    )
    return replace(actor, actions=actor.actions.clipped(bounds)), limit
