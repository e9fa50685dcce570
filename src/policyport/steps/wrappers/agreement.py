"""Holding the wrappers of the user's environment against their twins, of the same classes, from training."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.environments.emulator import as_left, emulator_jobs
from policyport.environments.wrappers import is_vectorised, wrapped
from policyport.frontends.numpy.array import UntraceableError
from policyport.frontends.purity.values import contents
from policyport.steps.base import Step
from policyport.steps.wrappers.isolation import Isolated, Path, holder_of
from policyport.steps.wrappers.sharing import Trial
from policyport.steps.wrappers.stepping import TableStep, WrapperStep, declared_space
from policyport.steps.wrappers.traced import TracedStep
from policyport.steps.wrappers.tracing import Tracer, samples_of

_WAY_ON = (
    "Pass it wrapped as in training, or not at all. If the change is meant, make it in the model's own "
    "environment or config too."
)
_FOR_EVALUATION = "_test_mode"  # of TimeFeatureWrapper, whose manual says to turn it on


@dataclass(frozen=True)
class Twin:
    """What a wrapper of the user's environment was in training."""

    place_now: int  # among the wrappers, from the inside
    place: int
    wrapper: Any = None  # unless it is out of reach


@dataclass(frozen=True)
class Placed:
    name: str
    twin: Twin
    step: Step | None
    drives: bool  # the environment, as a frame skip does

    @property
    def has_memory(self) -> bool:
        return isinstance(self.step, WrapperStep) and self.step.has_memory

    @property
    def sides(self) -> set[str]:
        if isinstance(self.step, WrapperStep) and self.step.joins_sides:
            return {"observation", "action"}
        stages = {"observation": self.step.stages_in, "action": self.step.stages_out} if self.step else {}
        return {side for side, some in stages.items() if some}


def require_same_order(wrappers: Sequence[Placed]) -> None:
    """Refuse two wrappers that have changed places, unless neither can tell."""
    for inner, outer in itertools.permutations(wrappers, 2):
        is_swapped = inner.twin.place_now < outer.twin.place_now and inner.twin.place > outer.twin.place
        if is_swapped and (inner.sides & outer.sides or (inner.drives and outer.has_memory)):
            raise InputError(
                f"The environment has {inner.name} inside {outer.name}, but the policy was trained with them "
                f"the other way round. {_WAY_ON}"
            )


def require_same_skip(wrapper: Any, twin: Twin) -> None:
    """Compare one of the libraries' wrappers that drive the environment. No-ops and the like may differ."""
    if twin.wrapper is not None and emulator_jobs(wrapper) is not None:
        now, then = ((as_left(x), vars(x).get("frame_skip")) for x in (wrapper, twin.wrapper))
        if now != then:
            raise _differs(wrapper, ["its frame skip"])


def repeats_of(wrappers: Sequence[Any]) -> int | None:
    """Count the environment's steps within one step of all `wrappers`, if they run apart from it."""

    def repeats(wrapper: Any) -> int:
        if emulator_jobs(wrapper):
            return as_left(wrapper).repeats
        observations = samples_of(declared_space(wrapped(wrapper), "observation"))
        tracer = Tracer(wrapper, observations, samples_of(declared_space(wrapper, "action")))
        return len(tracer.rehearse(Isolated.of(wrapper, False), 1).taken[0])

    try:
        return None if None in wrappers else math.prod(map(repeats, wrappers))
    except (UntraceableError, InputError):
        return None


def require_same_work(trial: Trial, twin: Twin) -> None:
    """Refuse a wrapper that does something else to observations or actions than its twin."""
    if twin.wrapper is None or twin.wrapper is trial.step.wrapper:
        return
    now, tracer = trial.step.isolated, Tracer(trial.step.wrapper, trial.observations, trial.actions)
    try:
        then = Isolated.of(twin.wrapper, now.methods_only)
    except InputError:  # as when training holds a log file open in it
        return
    with (
        suppress(UntraceableError),
        np.errstate(all="ignore"),
    ):  # if it does not run apart from its environment
        _Memory.of(tracer.rehearse(now).snapshots, is_vectorised(now.wrapper)).copy(now, then)
        if _act_alike(trial.step, then, tracer):
            return
        settings = now.attributes()
        if tracer.draws(then):  # noise of training, which the user may have turned off
            then.change_attributes(lambda at, x: settings[at] if _is_off(settings.get(at, True)) else x)
            if tracer.draws(then) or _act_alike(trial.step, then, tracer):
                return
        differing = (at for at, x in then.attributes().items() if contents(x) != contents(settings.get(at)))
        raise _differs(trial.step.wrapper, sorted({str(at[0]) for at in differing} - {"num_envs"}))


def _is_off(setting: Any) -> bool:
    return setting is None or (
        isinstance(setting, (int, float, np.number, np.ndarray)) and not np.any(setting)
    )


def _act_alike(step: WrapperStep, then: Isolated, tracer: Tracer) -> bool:
    now = step.isolated
    if isinstance(step, TableStep):
        return bool(contents(step.table()) == contents(replace(step, isolated=then).table()))
    first, second = (tracer.rehearse(x) for x in (now, then))
    if contents((first.observed, first.taken)) != contents((second.observed, second.taken)):
        return False
    if not isinstance(step, TracedStep) or now.feed.num_envs != then.feed.num_envs:
        return True
    ops = tracer.ops(then, second)  # None if only its records of training cannot be traced
    return ops is None or ops == tracer.ops(now, first)


@dataclass(frozen=True)
class _Memory:
    """Where in a wrapper's attributes its calls write. All else is a setting, also the size of a buffer."""

    written: set[Path]  # with each container on the way there
    resized: set[Path]  # the containers that grow or shrink
    has_rows: bool  # one for each environment

    @classmethod
    def of(cls, snapshots: Sequence[dict[Path, Any]], has_rows: bool) -> "_Memory":
        paths = {path for snapshot in snapshots for path in snapshot}
        changing = [at for at in paths if len({contents(x.get(at)) for x in snapshots}) > 1]
        written = {at[:depth] for at in changing for depth in range(len(at) + 1)}
        passing = [at for at in paths if any(at not in x for x in snapshots)]
        resized = {at[:depth] for at in passing for depth, key in enumerate(at) if isinstance(key, int)}
        return cls(written | {(), (_FOR_EVALUATION,)}, resized, has_rows)

    def copy(self, source: Isolated, target: Isolated) -> None:
        self._merged(source.copy().wrapper, target.wrapper, ())

    def _merged(self, source: Any, target: Any, path: Path) -> Any:
        """Give `target`, with its settings and the memory of `source`."""
        if path not in self.written:
            return target
        given, parts = (holder_of(x) if path else vars(x) for x in (source, target))
        if isinstance(given, dict) and isinstance(parts, dict):
            for key in [key for key in parts if (*path, key) in self.written]:
                old = parts.pop(key)
                if key in given:
                    parts[key] = self._merged(given[key], old, (*path, key))
        elif isinstance(given, (list, deque)) and isinstance(parts, (list, deque)) and path in self.resized:
            parts.clear()
            parts.extend(given)
        elif isinstance(given, (list, deque)) and isinstance(parts, (list, deque)):
            for at in range(len(parts) if given else 0):
                parts[at] = self._merged(given[at % len(given)], parts[at], (*path, at % len(given)))
        elif (
            isinstance(source, np.ndarray) and isinstance(target, np.ndarray) and source.shape != target.shape
        ):
            is_by_row = self.has_rows and source.shape[1:] == target.shape[1:]
            return np.repeat(source[:1], len(target), 0) if is_by_row else target
        else:
            return source
        return target


def _differs(wrapper: Any, settings: Sequence[str]) -> InputError:
    where = f", as in {', '.join(settings)}" if settings else ""
    return InputError(
        f"The environment's {type(wrapper).__name__} has other settings than the one that the policy was "
        f"trained under{where}. {_WAY_ON}"
    )
