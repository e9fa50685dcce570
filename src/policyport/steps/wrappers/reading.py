"""Sorting the wrappers of an environment: built in, left to whoever drives it, harmless, or refused."""

import copy
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding, left_to_user, note
from policyport.contract.manifest import LeftWrapper
from policyport.contract.spaces import Space
from policyport.environments import Environment
from policyport.environments.classes import kinds
from policyport.environments.emulator import AT_RESET, POOLING, as_left, emulator_jobs, repeating
from policyport.environments.torchrl import BaseEnv, driving_transforms, is_torchrl
from policyport.environments.wrappers import (
    all_wrappers,
    is_from_library,
    is_neutral,
    remote_wrappers,
    wrapped,
)
from policyport.frontends import trees
from policyport.steps.base import Originals, Step
from policyport.steps.observations import Normalize
from policyport.steps.wrappers.agreement import (
    Placed,
    Twin,
    require_same_order,
    require_same_skip,
    require_same_work,
)
from policyport.steps.wrappers.formulas import FORMULAS
from policyport.steps.wrappers.isolation import Isolated
from policyport.steps.wrappers.sharing import (
    Trial,
    keepers,
    require_no_shared_writes,
    require_own_arrays,
)
from policyport.steps.wrappers.stepping import (
    LEAVE,
    FormulaStep,
    FrameStackStep,
    PickKey,
    WrapperStep,
    cannot_build_in,
    declared_space,
)
from policyport.steps.wrappers.table import (
    has_no_statistics,
    is_in_table,
    normalizer_behind,
    preprocessing_wrappers,
    step_from_table,
)
from policyport.steps.wrappers.traced import TracedStep
from policyport.steps.wrappers.tracing import samples_of, trace_wrapper
from policyport.steps.wrappers.watching import (
    has_own_stepping,
)

_ADDED_BY_A_MODEL = "VecTransposeImage"


@dataclass(frozen=True)
class FoundWrapper:
    name: str  # of its class
    wrapper: Any = None  # unless it is out of reach, as in another process
    is_preprocessing: bool = False  # see `preprocessing_wrappers`
    may_play: bool = False  # a model's own environment may be in the middle of a training
    twin: Twin | None = None  # where this one is of the user's environment


@dataclass
class Wrappers:
    """What an export does about the wrappers. Each list is in the order that an observation meets."""

    are_left: bool = False  # as the user asked
    steps: list[Step] = field(default_factory=list)
    built_in: list[str] = field(default_factory=list)  # the classes behind those steps
    observation_space: Space | None = None  # beneath them, if they change observations
    preprocessing: dict[str, Step | None] = field(default_factory=dict)  # after those, by class
    left: list[LeftWrapper] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # The user's subclasses of a library's normaliser, with that one's name. They are traced as they are.
    own_normalizers: dict[str, str] = field(default_factory=dict)
    keepers: dict[str, str] = field(default_factory=dict)  # of the environment's own arrays, by side

    @property
    def normalizers(self) -> list[Normalize]:
        return [step for step in self.steps if isinstance(step, Normalize)]

    def findings_for(self, observed: Space) -> list[Finding]:
        """List the findings, with one on what the export takes, which is `observed`."""
        if self.built_in:
            text = f"Built in {', '.join(self.built_in)}. The export takes the environment's own observation"
            return [
                note("observation", f"{text}, from before any wrapper: {spaces.describe(observed)}."),
                *self.findings,
            ]
        if self.are_left and self.left:
            text = f"The export takes its observation as {self.left[-1].name} returns it"
            return [note("observation", f"{text}: {spaces.describe(observed)}."), *self.findings]
        return self.findings

    def with_last_normalizer(self, chosen: Normalize | None) -> "Wrappers":
        steps = (chosen if step is self.normalizers[-1] else step for step in self.steps)
        return replace(self, steps=[step for step in steps if step])


def find_wrappers(env: Any, may_play: bool = True) -> list[FoundWrapper]:
    """List the wrappers that may change observations or actions, from the inside."""
    if is_torchrl(env):
        inside = [FoundWrapper(x.name) for x in find_wrappers(BaseEnv(env).gymnasium_env)]
        return [*inside, *(FoundWrapper(type(x).__name__, x) for x in driving_transforms(env))]
    preprocessing = {id(wrapper) for wrapper in preprocessing_wrappers(env)}
    reached = [x for x in all_wrappers(env) if not is_neutral(x)]
    found = [FoundWrapper(type(x).__name__, x, id(x) in preprocessing, may_play) for x in reached]
    return [*found, *map(FoundWrapper, remote_wrappers(env))][::-1]


def lacking(wanted: Sequence[FoundWrapper], found: Sequence[FoundWrapper]) -> list[str]:
    """Name those of the `wanted` wrappers that are not among the ones `found`."""
    missing = Counter(x.name for x in wanted) - Counter(x.name for x in found)
    return [name for name in missing if name != _ADDED_BY_A_MODEL]


def paired(ours: Sequence[FoundWrapper], trained: Sequence[FoundWrapper]) -> list[FoundWrapper]:
    """Give each of `ours` its twin among the wrappers of training, where there are as many of its class."""

    def with_twin(at: int, entry: FoundWrapper) -> FoundWrapper:
        own, places = ([i for i, x in enumerate(side) if x.name == entry.name] for side in (ours, trained))
        if len(own) != len(places) or entry.name == _ADDED_BY_A_MODEL:
            return entry
        place = places[own.index(at)]
        return replace(entry, twin=Twin(at, place, trained[place].wrapper))

    return list(itertools.starmap(with_twin, enumerate(ours)))


def read_wrappers(found: Sequence[FoundWrapper], leave: bool, facts: Facts) -> Wrappers:
    """Turn wrappers into steps, or with `leave` only those that a source plans with.

    Raises:
        InputError: One changes observations or actions, and cannot be built in.
    """
    wrappers = Wrappers(
        leave, preprocessing={x.name: step_from_table(x.wrapper) for x in found if x.is_preprocessing}
    )
    others = [x for x in found if not x.is_preprocessing]
    wrappers.own_normalizers = {x.name: base for x in others if (base := normalizer_behind(x.wrapper))}
    if leave:
        return _leaving(others, wrappers)
    if hidden := ", ".join(x.name for x in others if x.wrapper is None):
        raise InputError(
            f"{hidden} cannot be reached in other processes, or inside a TorchRL environment. Pass as env "
            f"one Gymnasium environment with the same wrappers, or a DummyVecEnv of it. {LEAVE}"
        )
    bare, trials = None, list[Trial]()
    made = {id(x): wrappers.preprocessing[x.name] for x in found if x.is_preprocessing}
    for entry in others:
        if entry.twin:
            require_same_skip(entry.wrapper, entry.twin)
        if jobs := emulator_jobs(entry.wrapper):
            _leave_driving(as_left(entry.wrapper), jobs, wrappers)
        if jobs is not None and entry.name not in FORMULAS:
            continue
        bare = (
            bare
            or Environment(wrapped(entry.wrapper), "", [x.wrapper for x in others]).spec.observation_space
        )
        observations = _observations_after(wrappers.steps, bare)
        step = made[id(entry)] = _step_of(entry, observations, wrappers, facts)
        if isinstance(step, WrapperStep):
            trials.append(Trial(step, observations, samples_of(declared_space(step.wrapper, "action"))))
            _check_alone(entry, trials[-1])
        if step and (not isinstance(step, WrapperStep) or step.observes or step.acts):
            wrappers.steps.append(step)
            wrappers.built_in.append(entry.name)
    require_no_shared_writes(trials)
    wrappers.keepers = keepers(wrappers.steps, trials)
    drivers = [x.name for x in wrappers.left]
    require_same_order([Placed(x.name, x.twin, made.get(id(x)), x.name in drivers) for x in found if x.twin])
    # Memory of what a wrapper observes needs the observation as it is there, just as changing it does.
    if any(step.stages_in or _has_memory(step) for step in wrappers.steps):
        wrappers.observation_space = bare
    return wrappers


def _check_alone(entry: FoundWrapper, trial: Trial) -> None:
    if isinstance(trial.step, TracedStep):
        require_own_arrays(trial)
    if entry.twin:
        require_same_work(trial, entry.twin)


def _leaving(found: Sequence[FoundWrapper], wrappers: Wrappers) -> Wrappers:
    wrappers.left = [as_left(x.wrapper) if emulator_jobs(x.wrapper) else LeftWrapper(x.name) for x in found]
    if names := ", ".join(dict.fromkeys(x.name for x in found)):
        wrappers.findings.append(left_to_user("wrappers-left-out", f"the wrappers {names}"))
    return wrappers


def _leave_driving(left: LeftWrapper, jobs: Sequence[str], wrappers: Wrappers) -> None:
    """Leave a wrapper that drives the environment to the caller, who will do that outside all the others."""
    for name, step in zip(wrappers.built_in, wrappers.steps, strict=True):
        if (
            _has_memory(step)
            or (step.stages_in and left.name in POOLING)
            or (step.stages_out and left.name in AT_RESET)
        ):
            raise InputError(
                f"{left.name} drives the environment from above {name}, which so acts on steps that the "
                f"policy never sees. {LEAVE}"
            )
    wrappers.left.append(left)
    wrappers.findings += [left_to_user("emulator", job) for job in jobs]


def _has_memory(step: Step) -> bool:
    return isinstance(step, WrapperStep) and step.has_memory


def _observations_after(steps: Sequence[Step], space: Space) -> list[Any]:
    """Make up a few observations of `space`, and pass them through the originals of `steps`."""
    with np.errstate(all="ignore"):
        batches = (trees.map_arrays(lambda x: x[np.newaxis], row) for row in samples_of(space))
        return [trees.map_arrays(lambda x: x[0], Originals(steps).observe(batch)) for batch in batches]


def _step_of(entry: FoundWrapper, observations: list[Any], wrappers: Wrappers, facts: Facts) -> Step | None:
    wrapper, name = entry.wrapper, entry.name if is_from_library(entry.wrapper) else ""
    if is_in_table(wrapper):
        return step_from_table(wrapper)
    if normalizer_behind(wrapper) and has_no_statistics(wrapper):
        raise InputError(f"{entry.name} has seen no observation. Load the statistics of training into it.")
    if name == "VecExtractDictObs":
        return PickKey(wrapper.key)
    if name == "AddRenderObservation":
        raise cannot_build_in(wrapper, "it renders the environment, which an export cannot do.")
    if name in (*FORMULAS, "FrameStackObservation"):
        kind = FormulaStep if name in FORMULAS else FrameStackStep
        return kind(
            wrapper, Isolated.of(wrapper, methods_only=not has_own_stepping(wrapper)), observations[0]
        )
    if kinds(wrapper) & {"VectorizeTransformObservation", "VectorizeTransformAction"}:
        wrapper = _for_one_member(wrapper)
    step, repeats = trace_wrapper(wrapper, observations, entry.may_play, facts)
    if repeats > 1:
        _leave_driving(LeftWrapper(entry.name, repeats), [repeating(repeats)], wrappers)
    elif not (step.observes or step.acts) and has_own_stepping(wrapper):
        text = f"{entry.name} changes no observation and no action, so it is not built in."
        wrappers.findings.append(note("stepping-left-out", text))
    return step


def _for_one_member(vectorised: Any) -> Any:
    """Give the wrapper that `vectorised` applies to each member, over a stand-in that has both spaces."""
    single, beneath = copy.copy(vectorised.wrapper), vectorised.env
    single.env = SimpleNamespace(
        observation_space=beneath.single_observation_space, action_space=beneath.single_action_space
    )
    return single
