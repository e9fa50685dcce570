"""A live runner or policy, a fork's too: its own modules are traced, and its own call is the reference."""

import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from policyport.contract import settings, spaces
from policyport.environments.classes import comes_from
from policyport.frontends.pytorch.copies import private_copy
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.rebuilding import layers, live
from policyport.sources.rebuilding.actions import Actions
from policyport.sources.rebuilding.actor import Actor, zero_row
from policyport.sources.rebuilding.run import Run
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.rsl_rl import runner_of

_NORMALIZER = re.compile(r"(^|\.obs_|actor_obs_|student_obs_)normalizer$")
_IN_THE_RUNNER = (
    "In rsl_rl 2 the runner holds the normaliser, if the config has `empirical_normalization`. Export the "
    "runner, or name its checkpoint as the file."
)


def take(thing: Any, run: Run, saved: SavedPolicy | None) -> Actor:
    runner = live.cpu_copy(runner_of(thing), "alg") if runner_of(thing) else None
    policy = _policy_of(runner.alg) if runner else private_copy(getattr(thing, "__self__", thing))
    infer = runner.get_inference_policy() if runner else getattr(policy, "act_inference", policy)
    normalizer = getattr(runner, "obs_normalizer", nn.Identity())
    modules = nn.ModuleDict({"policy": policy, "normalizer": normalizer})
    if saved:
        saved.load_into(policy, normalizer)
    (space, pack), memory = _observation(run, policy, runner), live.AttributeMemory(modules)
    size = memory.dry_run(lambda: infer(pack(zero_row(space)))).shape[-1]
    limit = getattr(runner.env, "clip_actions", None) if runner else None  # of Isaac Lab's wrapper
    actions = Actions.within(size).clipped(run.known(settings.ACTION_BOUNDS) or limit)

    def act(modules: Any, inputs: StepInput) -> StepOutput:
        policy, given = modules["policy"], modules["normalizer"](pack(inputs.observation))
        is_model = not hasattr(policy, "act_inference")  # from 4.0
        if not (inputs.sample or run.wants("log_prob")):
            return StepOutput(policy(given) if is_model else policy.act_inference(given))
        drawn = policy(given, stochastic_output=True) if is_model else policy.act(given)
        action = drawn if inputs.sample else policy.output_mean if is_model else policy.action_mean
        measure = policy.get_output_log_prob if is_model else policy.get_actions_log_prob
        return StepOutput(action, log_prob=measure(action) if run.wants("log_prob") else None)

    def inference(given: Any, sample: bool) -> Any:
        action = act(modules, StepInput(given, sample=True)).action if sample else infer(pack(given))
        return actions.apply(action)

    normalizers = [x for name, x in modules.named_modules() if _NORMALIZER.search(name)]
    acting = memory.as_live(act, inference, normalizers)
    outside = _IN_THE_RUNNER if runner is None and _runner_normalizes(policy) else ""
    return Actor(type(policy).__name__, modules, space, actions, acting, normalized_by=outside)


def _runner_normalizes(policy: Any) -> bool:
    """Return whether `policy` is of release 2: 1.0 has no normaliser, and from 3.0 it holds its own."""
    has_own = any(name.endswith("obs_normalizer") for name, _ in policy.named_children())
    has_any = hasattr(sys.modules.get("rsl_rl.modules"), "EmpiricalNormalization")
    return comes_from(policy, "rsl_rl") and has_any and not has_own


def _policy_of(alg: Any) -> Any:
    if hasattr(alg, "get_policy"):
        return alg.get_policy()
    return getattr(alg, "policy", None) or alg.actor_critic


def _observation(run: Run, policy: Any, runner: Any) -> tuple[spaces.Space, Callable[[Any], Any]]:
    """Find what the policy observes, and how to hand that over: from 3.0 by group, and before as it is."""
    groups = getattr(policy, "obs_groups", [])
    names = groups["policy"] if isinstance(groups, dict) else [*groups, *getattr(policy, "obs_groups_2d", [])]
    if runner and run.given_observation() is None:
        seen = runner.env.get_observations()
        whole = seen[0] if isinstance(seen, tuple) else seen
        parts = {name: seen[name] for name in names} or {"policy": whole}
        shapes = {name: tuple(x.shape[1:]) for name, x in parts.items()}
        run = run.assuming(run.facts.assuming({settings.OBSERVATION_GROUPS.name: shapes}))
    first = (getattr(policy, x, None) for x in ("memory_a", "memory_s", "rnn", "actor", "student", "mlp"))
    width = None if run.given_observation() else layers.input_width(*filter(None, first))
    space = run.observation_groups(names, width)
    return space, lambda x: {names[0]: x} if names and not isinstance(x, dict) else x
