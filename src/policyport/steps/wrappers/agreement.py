"""Holding the wrappers of the user's environment against those of training, which have the same classes."""

import copy
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.environments.emulator import as_left, emulator_jobs
from policyport.environments.wrappers import wrapped
from policyport.frontends.numpy.array import UntraceableError
from policyport.frontends.purity.values import contents
from policyport.steps.base import Step
from policyport.steps.wrappers.isolation import Isolated
from policyport.steps.wrappers.sharing import Trial
from policyport.steps.wrappers.stepping import WrapperStep, declared_space
from policyport.steps.wrappers.traced import TracedStep
from policyport.steps.wrappers.tracing import Tracer, samples_of

_WAY_ON = (
    "Pass it wrapped as in training, or not at all. If the change is meant, make it in the model's own "
    "environment or config too."
)


@dataclass(frozen=True)
class InTraining:
    """The twin that a wrapper of the user's environment had in training."""

    place_now: int  # among the wrappers, from the inside
    place: int
    wrapper: Any = None  # unless it is out of reach


def require_same_order(steps: Sequence[tuple[str, Step, InTraining]]) -> None:
    """Refuse two wrappers that have changed places, unless one is of observations and one of actions."""
    for (inner, first, was), (outer, second, then) in itertools.permutations(steps, 2):
        if was.place_now < then.place_now and was.place > then.place and _sides(first) & _sides(second):
            raise InputError(
                f"The environment has {inner} inside {outer}, but the policy was trained with them the other "
                f"way round. {_WAY_ON}"
            )


def _sides(step: Step) -> set[str]:
    if isinstance(step, WrapperStep) and step.joins_sides:
        return {"observation", "action"}
    return {side for side, stages in (("observation", step.stages_in), ("action", step.stages_out)) if stages}


def require_same_jobs(wrapper: Any, trained: InTraining) -> None:
    if trained.wrapper is not None and emulator_jobs(wrapper) != emulator_jobs(trained.wrapper):
        raise _differs(wrapper)


def repeats_of(wrappers: Sequence[Any]) -> int | None:
    """Count the steps of the environment in one of these wrappers, if they run apart from it."""

    def repeats(wrapper: Any) -> int:
        if emulator_jobs(wrapper):
            return as_left(wrapper).repeats
        samples = (
            samples_of(declared_space(wrapped(wrapper), "observation")),
            samples_of(declared_space(wrapper, "action")),
        )
        return len(Tracer(wrapper, *samples).rehearse(Isolated.of(wrapper, False), 1).taken[0])

    try:
        return None if None in wrappers else math.prod(map(repeats, wrappers))
    except (UntraceableError, InputError):
        return None


def require_same_work(trial: Trial, trained: InTraining) -> None:
    """Refuse a wrapper that does something else to observations or actions than the one of training."""
    if trained.wrapper is None or trained.wrapper is trial.step.wrapper:
        return
    ours = trial.step.isolated
    tracer = Tracer(trial.step.wrapper, trial.observations, trial.actions)
    try:
        with np.errstate(all="ignore"):
            theirs = _with_memory_of(ours, Isolated.of(trained.wrapper, ours.methods_only), tracer)
            if tracer.played(theirs) != tracer.played(theirs):
                return  # it drew at random in training, and the user has turned that off
            work = tracer.behaviour if isinstance(trial.step, TracedStep) else tracer.played
            differs = work(theirs) != work(ours)
    except (UntraceableError, InputError):  # it does not run apart from its environment
        return
    if differs:
        raise _differs(trial.step.wrapper)


def _with_memory_of(ours: Isolated, theirs: Isolated, tracer: Tracer) -> Isolated:
    """Leave `theirs` only its settings, a memory's size among them, since training has filled that."""
    snapshots = tracer.rehearse(ours).snapshots
    paths = {path for snapshot in snapshots for path in snapshot}
    changing = {at[0] for at in paths if len({contents(x.get(at)) for x in snapshots}) > 1}
    given, held = vars(ours.copy().wrapper), vars(theirs.wrapper)
    for name in changing:
        value, old = given.get(name), held.pop(name, None)
        if isinstance(value, deque) and isinstance(old, deque):
            held[name] = deque(value, old.maxlen)
        elif isinstance(value, np.ndarray) and isinstance(old, np.ndarray) and value.shape != old.shape:
            held[name] = old
        elif name in given:
            held[name] = copy.copy(value)
    return theirs


def _differs(wrapper: Any) -> InputError:
    return InputError(
        f"The environment's {type(wrapper).__name__} has other settings than the one that the policy was "
        f"trained under. {_WAY_ON}"
    )
