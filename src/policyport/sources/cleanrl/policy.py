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
from policyport.frontends.pytorch.copies import check_finite, private_copy
from policyport.frontends.pytorch.distributions import describe_distribution, noting_draws
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options
from policyport.sources.cleanrl import EPSILON
from policyport.sources.cleanrl.checkpoint import observed, read, rebuild
from policyport.sources.rebuilding.actions import Actions
from policyport.sources.rebuilding.actor import Actor, Live, zero_row
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.describing import described
from policyport.sources.rebuilding.run import Run
from policyport.steps.normalizer_choice import ask_for_statistics
from policyport.steps.observations import ClipObservation, Normalize
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing


def describe_agent(thing: Any, options: Options) -> LoadedPolicy:
    is_file = isinstance(thing, Path)
    run = Run("cleanrl", thing if is_file else Path(type(thing).__name__), Config(), options)
    actor = rebuild(run) if is_file else _live_actor(thing, run)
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
    """Add what continuous PPO does in its environment: normalise and clip observations, clip actions."""
    options, found = run.options, [step for step in planned.steps if isinstance(step, Normalize)]
    is_settled = found or options.wrappers.normalizers or (actor.live and options.env)
    if options.normalizer is None and not is_settled:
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
    size = actor.actions.space.shape[0]
    bounds = run.bounds(size, "CleanRL clips actions to them, but does not save them.", "-1,1")
    return replace(actor, actions=actor.actions.clipped(bounds)), limit


def _live_actor(thing: Any, run: Run) -> Actor:
    """Take a live agent of PPO or C51, which is traced through its own method."""
    agent, is_c51 = private_copy(thing), hasattr(thing, "atoms")
    if run.options.weights:
        read(run.options.weights, run.options.trust).load_into(agent)
    space, step = observed(run, agent), _c51 if is_c51 else _ppo
    with run.checking_sizes(space), torch.no_grad():
        output = step(agent, StepInput(zero_row(space)))
    if choice := output.choices().get(()):
        actions = Actions(spaces.Discrete(choice.logits.shape[-1]))
    else:
        actions = Actions.within(output.action.numel())
    return Actor("C51" if is_c51 else "PPO", agent, space, actions, Live(step))


def _ppo(agent: Any, inputs: StepInput) -> StepOutput:
    with noting_draws(inputs.sample) as drawn:
        action, log_prob, _, value = agent.get_action_and_value(inputs.observation)
    (given,) = drawn
    return StepOutput(action, distribution=describe_distribution(given), log_prob=log_prob, value=value[:, 0])


def _c51(agent: Any, inputs: StepInput) -> StepOutput:
    action = agent.get_action(inputs.observation)[0]
    returns = [agent.get_action(inputs.observation, action * 0 + index)[1] for index in range(agent.n)]
    return StepOutput(action, q_values=(torch.stack(returns, 1) * agent.atoms).sum(2))
