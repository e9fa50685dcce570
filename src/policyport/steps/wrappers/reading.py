"""Sorting the wrappers of an environment: built in, left to whoever drives it, harmless, or refused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding, left_to_user, note
from policyport.contract.settings import PLAIN_STEPPING
from policyport.contract.spaces import Space
from policyport.environments import Environment
from policyport.environments.classes import kinds
from policyport.environments.emulator import POOLING, emulator_jobs
from policyport.environments.torchrl import BaseEnv, is_torchrl
from policyport.environments.watching import (
    WATCHED_STEPS,
    has_own_stepping,
    plainly_hands_on,
    what_stepping_changes,
)
from policyport.environments.wrappers import (
    all_wrappers,
    is_from_library,
    is_neutral,
    is_vectorised,
    remote_wrappers,
    wrapped,
)
from policyport.steps.base import Step
from policyport.steps.observations import Normalize
from policyport.steps.wrappers.formulas import FORMULAS
from policyport.steps.wrappers.purity import require_pure
from policyport.steps.wrappers.stepping import LEAVE, FrameStackStep, PickKey, WrapperStep, cannot_build_in
from policyport.steps.wrappers.table import is_in_table, preprocessing_wrappers, step_from_table

_METHODS = {
    **dict.fromkeys(("ObservationWrapper", "VectorObservationWrapper"), "observation"),
    **dict.fromkeys(("ActionWrapper", "VectorActionWrapper"), "action"),
}


@dataclass(frozen=True)
class FoundWrapper:
    name: str  # of its class
    wrapper: Any = None  # unless it is out of reach, as in another process
    is_preprocessing: bool = False  # see `preprocessing_wrappers`
    may_play: bool = False  # a model's own environment may be in the middle of a training


@dataclass
class Wrappers:
    """What an export does about the wrappers. Each list is in the order that an observation meets."""

    are_left: bool = False  # as the user asked
    steps: list[Step] = field(default_factory=list)
    built_in: list[str] = field(default_factory=list)  # the classes behind those steps
    observation_space: Space | None = None  # beneath them, if they change observations
    preprocessing: dict[str, Step | None] = field(default_factory=dict)  # after those, by class
    left: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def normalizers(self) -> list[Normalize]:
        return [step for step in self.steps if isinstance(step, Normalize)]

    def with_last_normalizer(self, chosen: Normalize | None) -> "Wrappers":
        steps = (chosen if step is self.normalizers[-1] else step for step in self.steps)
        return replace(self, steps=[step for step in steps if step])


def find_wrappers(env: Any, may_play: bool = True) -> list[FoundWrapper]:
    """List the wrappers that may change observations or actions, from the inside."""
    if is_torchrl(env):
        return [FoundWrapper(x.name) for x in find_wrappers(BaseEnv(env).gymnasium_env)]
    preprocessing = {id(wrapper) for wrapper in preprocessing_wrappers(env)}
    reached = [x for x in all_wrappers(env) if not is_neutral(x)]
    found = [FoundWrapper(type(x).__name__, x, id(x) in preprocessing, may_play) for x in reached]
    return [*found, *map(FoundWrapper, remote_wrappers(env))][::-1]


def lacking(wanted: Sequence[FoundWrapper], found: Sequence[FoundWrapper]) -> list[str]:
    """Name those of the `wanted` wrappers that are not among the ones `found`."""
    missing = Counter(x.name for x in wanted) - Counter(x.name for x in found)
    return [name for name in missing if name != "VecTransposeImage"]  # which a model puts on by itself


def read_wrappers(found: Sequence[FoundWrapper], leave: bool, facts: Facts) -> Wrappers:
    """Turn wrappers into steps, or with `leave` only those that a source plans with.

    Raises:
        InputError: One changes observations or actions, and cannot be built in.
    """
    wrappers = Wrappers(
        leave, preprocessing={x.name: step_from_table(x.wrapper) for x in found if x.is_preprocessing}
    )
    others = [x for x in found if not x.is_preprocessing]
    if leave and others:
        wrappers.left = list(dict.fromkeys(x.name for x in others))
        wrappers.findings.append(
            left_to_user("wrappers-left-out", f"the wrappers {', '.join(wrappers.left)}")
        )
    if leave or not others:
        return wrappers
    if hidden := ", ".join(x.name for x in others if x.wrapper is None):
        raise InputError(
            f"{hidden} cannot be reached in other processes, or inside a TorchRL environment. Pass as env "
            f"one Gymnasium environment with the same wrappers, or a DummyVecEnv of it. {LEAVE}"
        )
    for entry in others:
        _add(entry, wrappers, facts)
        if wrappers.observation_space is None and any(step.stages_in for step in wrappers.steps):
            beneath = Environment(wrapped(entry.wrapper), "", [x.wrapper for x in others])
            wrappers.observation_space = beneath.spec.observation_space
    require_pure(wrappers.steps, wrappers.observation_space, Environment(others[-1].wrapper, "").action_space)
    return wrappers


def _add(entry: FoundWrapper, wrappers: Wrappers, facts: Facts) -> None:
    if (jobs := emulator_jobs(entry.wrapper)) is not None:
        _check_order(entry.name, wrappers)
        wrappers.findings += [left_to_user("emulator", job) for job in jobs]
        if entry.name not in FORMULAS:
            return
    if step := _step_of(entry, wrappers, facts):
        wrappers.steps.append(step)
        wrappers.built_in.append(entry.name)


def _check_order(name: str, wrappers: Wrappers) -> None:
    if any(x.stages_out or name in POOLING or getattr(x, "has_memory", False) for x in wrappers.steps):
        raise InputError(
            f"{name} drives the environment from above {wrappers.built_in[-1]}, which so acts on steps that "
            f"the policy never sees. {LEAVE}"
        )


def _step_of(entry: FoundWrapper, wrappers: Wrappers, facts: Facts) -> Step | None:
    wrapper, name = entry.wrapper, entry.name if is_from_library(entry.wrapper) else ""
    if is_in_table(wrapper):
        return step_from_table(wrapper)
    if name == "VecExtractDictObs":
        return PickKey(wrapper.key)
    if name == "FrameStackObservation":
        return FrameStackStep(wrapper, "observation")
    if name in FORMULAS:
        return WrapperStep(wrapper, "observation")
    if kinds(wrapper) & {"VectorizeTransformObservation", "VectorizeTransformAction"}:
        wrapper = wrapper.wrapper  # which it applies to each member
    if has_own_stepping(wrapper):
        _require_plain_stepping(wrapper, entry.may_play, facts)
        text = f"The step and reset of {entry.name} change nothing that passes, so they are not built in."
        wrappers.findings.append(note("stepping-left-out", text))
    return next((WrapperStep(wrapper, x) for kind, x in _METHODS.items() if kind in kinds(wrapper)), None)


def _require_plain_stepping(wrapper: Any, may_play: bool, facts: Facts) -> None:
    name = type(wrapper).__name__
    if is_vectorised(wrapper) or is_from_library(wrapper):
        raise cannot_build_in(wrapper, "its step and reset cannot be traced.")
    if not may_play:
        raise InputError(
            f"Only playing shows what {name} changes, and the model's own environment is not played. "
            "Pass an environment with the same wrappers as env=."
        )
    code = type(wrapper).step.__code__
    place = f"{code.co_filename}:{code.co_firstlineno}"
    if changed := what_stepping_changes(wrapper):
        raise cannot_build_in(wrapper, f"its step or reset changes {changed}, at {place}")
    where = (
        f"Those of {name} changed no observation and no action in {WATCHED_STEPS} steps at random, but "
        "their code does not rule out a rare change."
    )
    if not (plainly_hands_on(wrapper) or facts.settle(PLAIN_STEPPING, where, "true")):
        raise cannot_build_in(wrapper, f"its step or reset changes what passes through, at {place}")
