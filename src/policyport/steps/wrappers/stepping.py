"""One wrapper as a step: traced into the graph, and run as it is for the reference."""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.manifest import Stage
from policyport.contract.spaces import Discrete, MultiBinary, MultiDiscrete, Space
from policyport.environments.spaces import read_space
from policyport.environments.unwrapping import detached
from policyport.environments.wrappers import is_from_library, is_vectorised
from policyport.frontends import trees
from policyport.frontends.numpy.array import Traced, UntraceableError
from policyport.frontends.numpy.functions import take
from policyport.frontends.numpy.tracing import if_traced, trace_numpy
from policyport.steps.base import Memory, State, Step, Tree
from policyport.steps.history import History
from policyport.steps.wrappers import formulas

LEAVE = "To apply the wrappers yourself, pass --wrappers leave."
_MOST_CHOICES = 4096  # of a function that is built in as a table


def cannot_build_in(wrapper: Any, problem: str) -> InputError:
    return InputError(
        f"The wrapper {type(wrapper).__name__} cannot be built in: {problem}\n"
        f"Write it as an ObservationWrapper or ActionWrapper of plain numpy functions. {LEAVE}"
    )


@dataclass(frozen=True)
class PickKey(Step):
    """Stable-Baselines3's VecExtractDictObs."""

    key: str

    @property
    def stages_in(self) -> Sequence[Stage]:
        return [Stage("wrapper", f"VecExtractDictObs: only {self.key}")]

    def observation_space(self, outer: Any) -> Space:
        return outer.spaces[self.key]

    def observe(self, observation: Tree, state: State) -> Tree:
        return observation[self.key]

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        return observation[self.key]


@dataclass(frozen=True)
class WrapperStep(Step):
    """A wrapper whose method `observation` or `action` is traced, unless a formula stands in for it."""

    wrapper: Any
    method: str

    @property
    def name(self) -> str:
        return type(self.wrapper).__name__

    @property
    def stages_in(self) -> Sequence[Stage]:
        return [Stage("wrapper", self.name)] if self.method == "observation" else []

    @property
    def stages_out(self) -> Sequence[Stage]:
        return [Stage("wrapper", self.name)] if self.method == "action" else []

    @property
    def has_formula(self) -> bool:
        return self.name in formulas.FORMULAS and is_from_library(self.wrapper)

    @property
    def has_memory(self) -> bool:
        return self.has_formula and self.name in formulas.CLOCKS

    @cached_property
    def apart(self) -> Any:
        return detached(self.wrapper)

    def observation_space(self, outer: Space) -> Space:
        return _declared(self.wrapper, "observation")

    def action_space(self, inner: Space) -> Space:
        return _declared(self.wrapper.env, "action") if self.stages_out else inner

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        return {"time": np.zeros((), np.int32)} if self.has_memory else {}

    def observe(self, observation: Tree, state: State) -> Tree:
        return self._traced(observation, state) if self.stages_in else observation

    def act(self, action: Tree, state: State) -> Tree:
        return self._traced(action, state) if self.stages_out else action

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        return self._by_row(observation, memory) if self.stages_in else observation

    def original_act(self, action: Tree, memory: Memory) -> Tree:
        return self._by_row(action, memory) if self.stages_out else action

    def _traced(self, tensors: Tree, state: State) -> Tree:
        import gymnasium

        wrapper = detached(self.wrapper)
        if self.has_memory:
            vars(wrapper).update(dict.fromkeys(formulas.CLOCKS[self.name], Traced(state["time"], np.int32)))
            state["time"] += 1
        function = formulas.FORMULAS[self.name] if self.has_formula else self.call
        patches = [
            if_traced(x, "flatten", formulas.flatten) for x in (gymnasium.spaces, gymnasium.spaces.utils)
        ]
        try:
            return trace_numpy(lambda row: function(wrapper, row), tensors, patches)
        except UntraceableError as error:
            if (looked_up := self._from_table(tensors)) is None:
                raise cannot_build_in(self.wrapper, str(error)) from error
            return looked_up

    def _by_row(self, batch: Tree, memory: Memory) -> Tree:
        rows = range(len(next(iter(trees.arrays(batch).values()))))
        results = [self.apply(trees.map_arrays(itemgetter(row), batch), memory) for row in rows]
        paths = trees.arrays(results[0])
        return trees.filled(results[0], {at: np.stack([spaces.pick(x, at) for x in results]) for at in paths})

    def apply(self, row: Any, memory: dict[str, Any]) -> Any:
        row = copy.deepcopy(as_arrays(row))  # a wrapper may change it in place
        if self.has_memory:
            is_first = not memory
            wrapper = memory["wrapper"] = detached(memory.get("wrapper", self.wrapper))
            wrapper.env.observation = row
            return as_arrays((wrapper.reset() if is_first else wrapper.step(None))[0])
        if self.has_formula and self.name == "AtariPreprocessing":
            return formulas.atari_frame(self.apart, row)
        return as_arrays(self.call(self.apart, row))

    def call(self, wrapper: Any, row: Any) -> Any:
        if not is_vectorised(wrapper):
            return getattr(wrapper, self.method)(row)
        batch = getattr(wrapper, f"{self.method}s")(trees.map_arrays(lambda x: x[np.newaxis], row))
        return trees.map_arrays(lambda x: x[0], batch)

    def _from_table(self, tensors: Any) -> Any | None:
        """A function of few choices needs no tracing, whatever it does: ask it about each."""
        leaf = _declared(self.wrapper if self.stages_out else self.wrapper.env, self.method)
        if self.has_formula or not isinstance(leaf, (Discrete, MultiDiscrete, MultiBinary)):
            return None
        low, counts = np.ravel(leaf.low), np.ravel(leaf.high - leaf.low + 1).tolist()
        if math.prod(counts) > _MOST_CHOICES:
            return None
        choices = (
            (low + choice).reshape(leaf.shape)[()] for choice in itertools.product(*map(range, counts))
        )
        answers = [self.apply(choice, {}) for choice in choices]
        strides = [math.prod(counts[index + 1 :]) for index in range(len(counts))]

        def look_up(choice: Any) -> Any:
            place = ((choice.ravel() - low) * strides).sum()
            tables = {at: [spaces.pick(answer, at) for answer in answers] for at in trees.arrays(answers[0])}
            return trees.filled(answers[0], {at: take(table, place, 0) for at, table in tables.items()})

        return trace_numpy(look_up, tensors)


class FrameStackStep(WrapperStep):
    """Gymnasium's FrameStackObservation."""

    has_formula = has_memory = True

    @cached_property
    def _history(self) -> History:
        return History(
            name="frames",
            length=self.wrapper.stack_size,
            started=lambda state: state.raise_flag("frames_started"),
            fill=None if self.wrapper.padding_type == "reset" else self.wrapper.padding_value,
            holds_integers=True,
        )

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        return {"frames_started": np.zeros((), np.float32), **self._history.initial_state(observed)}

    def observe(self, observation: Tree, state: State) -> Tree:
        stacks = trees.arrays(self._history.observe(observation, state))
        return trees.filled(
            observation, {at: stacks[at].astype(x.dtype) for at, x in trees.arrays(observation).items()}
        )


def _declared(env: Any, side: str) -> Space:
    return read_space(getattr(env, f"single_{side}_space" if is_vectorised(env) else f"{side}_space"))


def as_arrays(value: Any) -> Any:
    """Turn the numbers and lists that a wrapper may return into numpy's."""
    if isinstance(value, dict):
        return {key: as_arrays(part) for key, part in value.items()}
    return tuple(map(as_arrays, value)) if isinstance(value, tuple) else np.asarray(value)[()]
