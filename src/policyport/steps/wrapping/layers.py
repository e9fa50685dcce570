"""One wrapper each: traced into the graph, and run as it is for the reference."""

import copy
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.manifest import Stage
from policyport.contract.spaces import Discrete, MultiBinary, MultiDiscrete
from policyport.environments.spaces import read_space
from policyport.environments.unwrapping import detached
from policyport.environments.wrappers import is_from_library, is_vectorised
from policyport.frontends import trees
from policyport.frontends.numpy.array import Traced, UntraceableError
from policyport.frontends.numpy.functions import take
from policyport.frontends.numpy.tracing import if_traced, trace_numpy
from policyport.graph.builder import Tensor
from policyport.steps.observations import ObservationStep
from policyport.steps.wrapping import formulas

DeclareState = Callable[[Mapping[str, np.ndarray]], tuple[dict[str, Tensor], Callable[[Any], None]]]
_MOST_CHOICES = 4096  # of a function that is built in as a table


class Layer(Protocol):
    @property
    def stage(self) -> Stage: ...

    def build(self, tensors: Any, declare: DeclareState) -> Any:
        """Add the wrapper to the graph. It takes and gives nested tensors."""

    def apply(self, row: Any, memory: Any) -> tuple[Any, Any]:
        """Run the wrapper on nested arrays without a batch axis. `memory` is None as an episode starts."""


def cannot_build_in(wrapper: Any, problem: str) -> InputError:
    return InputError(
        f"The wrapper {type(wrapper).__name__} cannot be built in: {problem}\n"
        "Write it as an ObservationWrapper or ActionWrapper of plain numpy functions, without memory. "
        "Or leave out --wrappers all, and do its work yourself."
    )


@dataclass(frozen=True)
class StepLayer(Layer):
    """A wrapper that an export builds in by default, where it lies on the outside."""

    step: ObservationStep

    @property
    def stage(self) -> Stage:
        return self.step.stage

    def build(self, tensors: Any, declare: DeclareState) -> Any:
        space = trees.space_of(tensors)
        self.step.output_space(space)
        state, carry = declare(self.step.initial_state(space))
        parts, next_state = self.step.build(trees.arrays(tensors), state)
        carry(next_state)
        return trees.filled(tensors, parts)

    def apply(self, row: Any, memory: Any) -> tuple[Any, Any]:
        batch, memory = self.step.apply(trees.map_arrays(lambda x: x[np.newaxis], as_arrays(row)), memory)
        return trees.map_arrays(lambda x: x[0], batch), memory


@dataclass(frozen=True)
class PickedKey(Layer):
    """Stable-Baselines3's VecExtractDictObs."""

    key: str

    @property
    def stage(self) -> Stage:
        return Stage("wrapper", f"VecExtractDictObs: only {self.key}")

    def build(self, tensors: Any, declare: DeclareState) -> Any:
        return tensors[self.key]

    def apply(self, row: Any, memory: None) -> tuple[Any, None]:
        return row[self.key], None


@dataclass(frozen=True)
class NumpyLayer(Layer):
    """A wrapper whose method `observation` or `action` is traced, unless a formula stands in for it."""

    wrapper: Any
    method: str

    @property
    def name(self) -> str:
        return type(self.wrapper).__name__

    @property
    def stage(self) -> Stage:
        return Stage("wrapper", self.name)

    @property
    def has_formula(self) -> bool:
        return self.name in formulas.FORMULAS and is_from_library(self.wrapper)

    @property
    def has_memory(self) -> bool:
        return self.has_formula and self.name in formulas.WITH_MEMORY

    @cached_property
    def apart(self) -> Any:
        return detached(self.wrapper)

    def build(self, tensors: Any, declare: DeclareState) -> Any:
        import gymnasium

        wrapper, remembered = detached(self.wrapper), []

        def remember(name: str, shape: tuple[int, ...], dtype: Any) -> Traced:
            state, carry = declare({name: np.zeros(shape, dtype)})
            remembered.append((name, Traced(state[name], dtype), carry))
            return remembered[-1][1]

        def function(row: Any) -> Any:
            if self.has_formula:
                return formulas.FORMULAS[self.name](wrapper, row, remember)
            return self.call(wrapper, row)

        patches = [
            if_traced(x, "flatten", formulas.flatten) for x in (gymnasium.spaces, gymnasium.spaces.utils)
        ]
        try:
            result = trace_numpy(function, tensors, patches)
        except UntraceableError as error:
            if (looked_up := self._from_table(tensors)) is None:
                raise cannot_build_in(self.wrapper, str(error)) from error
            return looked_up
        for name, array, carry in remembered:
            carry({name: array.tensor})
        return result

    def apply(self, row: Any, memory: Any) -> tuple[Any, Any]:
        row = copy.deepcopy(as_arrays(row))  # a wrapper may change it in place
        if self.has_memory:
            wrapper = detached(self.wrapper if memory is None else memory)
            wrapper.env.observation = row
            return as_arrays((wrapper.reset() if memory is None else wrapper.step(None))[0]), wrapper
        if self.has_formula and self.name == "AtariPreprocessing":
            return formulas.atari_frame(self.apart, row), None
        return as_arrays(self.call(self.apart, row)), None

    def call(self, wrapper: Any, row: Any) -> Any:
        if not is_vectorised(wrapper):
            return getattr(wrapper, self.method)(row)
        batch = getattr(wrapper, f"{self.method}s")(trees.map_arrays(lambda x: x[np.newaxis], row))
        return trees.map_arrays(lambda x: x[0], batch)

    def _from_table(self, tensors: Any) -> Any | None:
        """A function of few choices needs no tracing, whatever it does: ask it about each."""
        owner = self.wrapper if self.method == "action" else self.wrapper.env
        leaf = read_space(getattr(owner, "single_" * is_vectorised(owner) + f"{self.method}_space"))
        if self.has_formula or not isinstance(leaf, (Discrete, MultiDiscrete, MultiBinary)):
            return None
        low, counts = np.ravel(leaf.low), np.ravel(leaf.high - leaf.low + 1).tolist()
        if math.prod(counts) > _MOST_CHOICES:
            return None
        choices = (
            (low + choice).reshape(leaf.shape)[()] for choice in itertools.product(*map(range, counts))
        )
        answers = [self.apply(choice, None)[0] for choice in choices]
        strides = [math.prod(counts[index + 1 :]) for index in range(len(counts))]

        def look_up(choice: Any) -> Any:
            place = ((choice.ravel() - low) * strides).sum()
            tables = {at: [spaces.pick(answer, at) for answer in answers] for at in trees.arrays(answers[0])}
            return trees.filled(answers[0], {at: take(table, place, 0) for at, table in tables.items()})

        return trace_numpy(look_up, tensors)


def as_arrays(value: Any) -> Any:
    """Turn the numbers and lists that a wrapper may return into numpy's."""
    if isinstance(value, dict):
        return {key: as_arrays(part) for key, part in value.items()}
    return tuple(map(as_arrays, value)) if isinstance(value, tuple) else np.asarray(value)[()]
