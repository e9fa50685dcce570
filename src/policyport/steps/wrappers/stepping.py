"""The steps of wrappers that need no tracing, and the original of every wrapper's step: a copy of itself."""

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
from policyport.contract.spaces import Leaf, Space
from policyport.environments.spaces import read_space
from policyport.environments.wrappers import is_vectorised, wrapped
from policyport.frontends import trees
from policyport.frontends.numpy.array import Traced, UntraceableError
from policyport.frontends.numpy.functions import take
from policyport.frontends.numpy.tracing import trace_numpy
from policyport.steps.base import Memory, State, Step, Tree
from policyport.steps.history import History
from policyport.steps.wrappers import formulas
from policyport.steps.wrappers.isolation import Isolated, as_arrays

LEAVE = "To apply the wrappers yourself, pass --wrappers leave."
IN_FLOAT32 = (
    "Wrappers are computed in float32. If one keeps a time, let it count its steps in an integer, and take "
    f"any remainder of that. {LEAVE}"
)
MOST_CHOICES = 4096  # of a function that is built in as a table
_IN_PLAIN_NUMPY = (
    "Write it with numpy's basic functions, and keep its memory, and copies of any constants, in its own "
    "attributes."
)


def cannot_build_in(wrapper: Any, problem: str, fix: str = _IN_PLAIN_NUMPY) -> InputError:
    return InputError(f"The wrapper {type(wrapper).__name__} cannot be built in: {problem}\n{fix} {LEAVE}")


def declared_space(env: Any, side: str) -> Space:
    """Read the observation space or the action space of a wrapper, or of what lies beneath one."""
    is_batched = hasattr(env, f"single_{side}_space") and is_vectorised(env)
    space = getattr(env, f"single_{side}_space" if is_batched else f"{side}_space")
    return read_space(space[0] if isinstance(space, list) else space)  # Tianshou lists one for each member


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
    """A wrapper that changes observations, unless a subclass says otherwise."""

    wrapper: Any
    isolated: Isolated  # as an episode starts
    example: Any  # one observation that it takes

    observes, acts, has_memory = True, False, False
    joins_sides = False  # whether an observation depends on actions, or an action on observations

    @property
    def name(self) -> str:
        return type(self.wrapper).__name__

    @property
    def stages_in(self) -> Sequence[Stage]:
        return [Stage("wrapper", self.name)] if self.observes else []

    @property
    def stages_out(self) -> Sequence[Stage]:
        return [Stage("wrapper", self.name)] if self.acts else []

    def observation_space(self, outer: Space) -> Space:
        return declared_space(self.wrapper, "observation") if self.observes else outer

    def action_space(self, inner: Space) -> Space:
        return declared_space(wrapped(self.wrapper), "action") if self.acts else inner

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        earlier, action = memory.get("wrapper"), memory.get("action")
        if memory.taken is not None and not self.acts:
            action = as_arrays(memory.taken)

        def observe(row: Any) -> Any:
            wrapper = memory["wrapper"] = (earlier or self.isolated).copy()
            return wrapper.step(action, row)[1] if earlier else wrapper.reset(row)

        return _by_row(observe, observation)

    def original_act(self, action: Tree, memory: Memory) -> Tree:
        """Step a copy, only to see its action. The real step follows once its observation is known."""
        if memory.library is not np and not self.acts:  # a gradient is being taken, which numpy would lose
            return action
        if "wrapper" not in memory:
            self.original_observe(trees.map_arrays(lambda x: x[np.newaxis], self.example), memory)
        space = declared_space(self.wrapper, "action")

        def act(row: Any) -> Any:
            parts = {
                at: np.reshape(spaces.pick(row, at), x.shape)[()] for at, x in spaces.leaves(space).items()
            }
            memory["action"] = spaces.nest(space, parts)
            return memory["wrapper"].copy().step(memory["action"], self.example)[0][0] if self.acts else row

        return _by_row(act, action)


def _by_row(function: Any, batch: Tree) -> Tree:
    rows = range(len(next(iter(trees.arrays(batch).values()))))
    results = [as_arrays(function(trees.map_arrays(itemgetter(row), batch))) for row in rows]
    paths = trees.arrays(results[0])
    return trees.filled(results[0], {at: np.stack([spaces.pick(x, at) for x in results]) for at in paths})


class FormulaStep(WrapperStep):
    """A library's wrapper for whose code a formula stands in."""

    @property
    def has_memory(self) -> bool:  # type: ignore[override]
        return self.name in formulas.CLOCKS

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        return {"time": np.zeros((), np.int32)} if self.has_memory else {}

    def observe(self, observation: Tree, state: State) -> Tree:
        wrapper = self.isolated.copy().wrapper
        if self.has_memory:
            vars(wrapper).update(dict.fromkeys(formulas.CLOCKS[self.name], Traced(state["time"], np.int32)))
            state["time"] += 1
        try:
            return trace_numpy(
                lambda row: formulas.FORMULAS[self.name](wrapper, row), observation, formulas.patches()
            )
        except UntraceableError as error:
            raise cannot_build_in(self.wrapper, str(error)) from error

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        if self.name != "AtariPreprocessing":
            return super().original_observe(observation, memory)
        return _by_row(lambda row: formulas.atari_frame(self.isolated.copy().wrapper, row), observation)

    def original_act(self, action: Tree, memory: Memory) -> Tree:
        return action


class FrameStackStep(FormulaStep):
    """Gymnasium's FrameStackObservation."""

    has_memory = True

    @cached_property
    def _history(self) -> History:
        return History(
            name="frames",
            length=self.wrapper.stack_size,
            started=lambda state: state.raise_flag("frames_started"),
            fill=None if self.wrapper.padding_type == "reset" else self.wrapper.padding_value,
            own_types=("int32",),
        )

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        return {"frames_started": np.zeros((), np.float32), **self._history.initial_state(observed)}

    def observe(self, observation: Tree, state: State) -> Tree:
        stacks = trees.arrays(self._history.observe(observation, state))
        return trees.filled(
            observation, {at: stacks[at].astype(x.dtype) for at, x in trees.arrays(observation).items()}
        )


@dataclass(frozen=True)
class TableStep(WrapperStep):
    """A function of few choices, which needs no tracing whatever it does: it is asked about each."""

    method: str
    space: Leaf

    @property
    def observes(self) -> bool:  # type: ignore[override]
        return self.method == "observation"

    @property
    def acts(self) -> bool:  # type: ignore[override]
        return self.method == "action"

    def observe(self, observation: Tree, state: State) -> Tree:
        return self._look_up(observation) if self.observes else observation

    def act(self, action: Tree, state: State) -> Tree:
        return self._look_up(action) if self.acts else action

    def table(self) -> Tree:
        """Ask the wrapper about each choice."""
        choices = np.ravel(self.space.low) + np.array(list(itertools.product(*map(range, self._counts))))
        original = self.original_observe if self.observes else self.original_act
        return original(choices.reshape(-1, *self.space.shape), Memory())

    @property
    def _counts(self) -> list[int]:
        return np.ravel(self.space.high - self.space.low + 1).tolist()

    def _look_up(self, tensor: Any) -> Tree:
        low, counts, tables = np.ravel(self.space.low), self._counts, self.table()
        strides = [math.prod(counts[index + 1 :]) for index in range(len(counts))]

        def look_up(choice: Any) -> Any:
            place = ((choice.ravel() - low) * strides).sum()
            return trees.map_arrays(lambda table: take(table, place, 0), tables)

        return trace_numpy(look_up, tensor)
