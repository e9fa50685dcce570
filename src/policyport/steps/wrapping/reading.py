"""Sorting every wrapper of an environment: built in, left to whoever drives it, harmless, or refused."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note
from policyport.environments import Environment, Layers
from policyport.environments.classes import kinds
from policyport.environments.emulator import POOLING, emulator_jobs
from policyport.environments.watching import has_own_stepping, plainly_hands_on, what_stepping_changes
from policyport.environments.wrappers import (
    all_wrappers,
    is_from_library,
    is_neutral,
    is_vectorised,
    remote_wrappers,
)
from policyport.steps.observations import Normalize
from policyport.steps.wrappers import can_build_in, wrapper_steps
from policyport.steps.wrapping.formulas import FORMULAS
from policyport.steps.wrapping.layers import Layer, NumpyLayer, PickedKey, StepLayer, cannot_build_in

_METHODS = {
    **dict.fromkeys(("ObservationWrapper", "VectorObservationWrapper"), "observation"),
    **dict.fromkeys(("ActionWrapper", "VectorActionWrapper"), "action"),
}


@dataclass
class Stack:
    """The wrappers beneath those that an export builds in by default."""

    bare: Environment  # what is left without those that are built in
    observations: list[Layer] = field(default_factory=list)  # in the order in which one meets them
    actions: list[Layer] = field(default_factory=list)  # likewise
    built_in: list[str] = field(default_factory=list)  # the names of their classes
    seen: list[str] = field(default_factory=list)  # the names of all
    emulator_jobs: list[str] = field(default_factory=list)
    only_played: list[str] = field(default_factory=list)  # whose own step and reset were harmless in play
    findings: list[Finding] = field(default_factory=list)

    @property
    def normalizers(self) -> dict[int, Normalize]:
        """By their place among `observations`."""
        steps = (layer.step if isinstance(layer, StepLayer) else None for layer in self.observations)
        return {place: step for place, step in enumerate(steps) if isinstance(step, Normalize)}

    @property
    def has_memory(self) -> bool:
        return any(isinstance(layer, NumpyLayer) and layer.has_memory for layer in self.observations)

    def observe(self, observation: Any, memories: Sequence[Any] | None) -> tuple[Any, list[Any]]:
        """Run the real wrappers on one observation. `memories` is None as an episode starts."""
        kept = []
        for layer, memory in zip(self.observations, memories or [None] * len(self.observations), strict=True):
            observation, memory = layer.apply(observation, memory)
            kept.append(memory)
        return observation, kept

    def act(self, action: Any) -> Any:
        for layer in self.actions:
            action, _ = layer.apply(action, None)
        return action


def read_stack(env: Environment, may_play: bool) -> Stack:
    """Raises InputError for a wrapper that changes observations or actions, and cannot be built in."""
    if remote := remote_wrappers(env.layers.inner):
        raise InputError(
            f"--wrappers all cannot reach {', '.join(remote)} in other processes. Pass as env one "
            "environment with the same wrappers, or a vectorised one that runs in this process, such as "
            "DummyVecEnv."
        )
    stack = Stack(env)
    for wrapper in reversed(all_wrappers(env.layers.inner)):
        stack.seen.append(type(wrapper).__name__)
        if (jobs := emulator_jobs(wrapper)) is not None:
            _check_order(wrapper, stack)
            stack.emulator_jobs += jobs
            if type(wrapper).__name__ not in FORMULAS:
                continue
        if not is_neutral(wrapper):
            _add(wrapper, stack, may_play)
    return replace(stack, bare=env.unwrapped(stack.built_in))


def _check_order(wrapper: Any, stack: Stack) -> None:
    if stack.actions or stack.has_memory or (stack.observations and type(wrapper).__name__ in POOLING):
        raise InputError(
            f"{type(wrapper).__name__} drives the environment from above {stack.built_in[-1]}, which so acts "
            "on steps that the policy never sees. Leave out --wrappers all, and do their work yourself."
        )


def _add(wrapper: Any, stack: Stack, may_play: bool) -> None:
    name = type(wrapper).__name__
    if can_build_in(wrapper):
        stack.observations += map(StepLayer, wrapper_steps(Layers(None, (wrapper,), ())))
    elif name == "VecExtractDictObs" and is_from_library(wrapper):
        stack.observations.append(PickedKey(wrapper.key))
    elif name in FORMULAS and is_from_library(wrapper):
        stack.observations.append(NumpyLayer(wrapper, "observation"))
    else:
        if kinds(wrapper) & {"VectorizeTransformObservation", "VectorizeTransformAction"}:
            wrapper = wrapper.wrapper  # which it applies to each member
        _require_plain_stepping(wrapper, stack, may_play)
        method = next((method for kind, method in _METHODS.items() if kind in kinds(wrapper)), None)
        if method is None:
            return
        if method == "action":
            stack.actions.insert(0, NumpyLayer(wrapper, method))
        else:
            stack.observations.append(NumpyLayer(wrapper, method))
    stack.built_in.append(name)


def _require_plain_stepping(wrapper: Any, stack: Stack, may_play: bool) -> None:
    name = type(wrapper).__name__
    if not has_own_stepping(wrapper):
        return
    if is_vectorised(wrapper) or is_from_library(wrapper):
        raise cannot_build_in(wrapper, "its step and reset cannot be traced.")
    if not may_play:
        raise InputError(
            f"Only playing shows what {name} changes, and the model's own environment is not played. "
            "Pass an environment with the same wrappers as env=."
        )
    if changed := what_stepping_changes(wrapper):
        code = type(wrapper).step.__code__
        place = f"{code.co_filename}:{code.co_firstlineno}"
        raise cannot_build_in(wrapper, f"its step or reset changes {changed}, at {place}")
    if not plainly_hands_on(wrapper):
        stack.only_played.append(name)
    text = f"The step and reset of {name} change no observation and no action, so they are not built in."
    stack.findings.append(note("stepping-left-out", text))


def with_normalizer(stack: Stack, chosen: Normalize | None) -> Stack:
    """Put `chosen` in the place of the outermost normaliser."""
    layers, place = stack.observations, max(stack.normalizers)
    return replace(
        stack, observations=[*layers[:place], *([StepLayer(chosen)] if chosen else []), *layers[place + 1 :]]
    )
