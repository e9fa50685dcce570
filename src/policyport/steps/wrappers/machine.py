"""Tracing a wrapper's `reset` and `step` into one graph, with what it remembers as inputs and outputs.

Whatever comes to hold a traced value, or a number that changes, is memory. All else that changes, such as a
flag, a None or the length of a queue, is the wrapper's phase. Each phase that it can reach is traced once.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.contract import spaces
from policyport.contract.names import identifiers
from policyport.frontends import trees
from policyport.frontends.numpy import lookups
from policyport.frontends.numpy.array import Traced, UntraceableError
from policyport.frontends.numpy.branches import Expressions, Results, all_ways
from policyport.frontends.numpy.tracing import numbers_traced_in, trace_numpy, traceable
from policyport.frontends.purity.values import contents
from policyport.graph.builder import Builder, Tensor
from policyport.steps.wrappers import formulas
from policyport.steps.wrappers.isolation import Isolated, Path, as_arrays

MOST_PHASES = 64
OBSERVATION, ACTION, MEMORY, UNKNOWN = "observation", "action", "memory", "unknown"
PHASE, STARTED, LAST_ACTION = "phase", "started", "previous_action"  # names of state that is no attribute
Key = tuple[Any, ...]  # of an input or a result: its kind, and then its path or its name


@dataclass(frozen=True)
class Rehearsal:
    """A made-up episode of the real wrapper, which shows what it gives and which of its numbers change."""

    observation: Any
    action: Any
    observed: list[Any]  # at the reset, and then at each step
    taken: list[list[Any]]  # by the environment, within each step
    snapshots: list[dict[Path, Any]]  # of its attributes: at first, and after each call

    @classmethod
    def of(
        cls, template: Isolated, observations: Sequence[Any], actions: Sequence[Any], steps: int
    ) -> "Rehearsal":
        wrapper = template.copy()
        played = cls(
            observations[0],
            actions[0],
            [as_arrays(wrapper.reset(observations[0]))],
            [],
            [template.attributes()],
        )
        for step in range(1, steps + 1):
            played.snapshots.append(wrapper.copy().attributes())
            taken, observed = wrapper.step(
                actions[step % len(actions)], observations[step % len(observations)]
            )
            played.taken.append(list(map(as_arrays, taken)))
            played.observed.append(as_arrays(observed))
        return played

    def changing(self, with_small_counters: bool) -> set[Path]:
        """Find the numbers that change. A counter of few values, such as an index, can be a phase instead."""
        values = defaultdict(set)
        for snapshot in self.snapshots:
            for path, leaf in snapshot.items():
                values[path].add(contents(leaf))
        last = self.snapshots[-1]
        small = {x for x in last if isinstance(last[x], (int, np.integer)) and len(values[x]) <= MOST_PHASES}
        paths = [x for x in last if len(values[x]) > 1 and (with_small_counters or x not in small)]
        return {_kind_of(path, last[path]) for path in paths}


def _kind_of(path: Path, leaf: Any) -> Path:
    """Make the items of a list alike, and a number unlike the array that may take its place."""
    return (
        *(None if isinstance(key, int) else key for key in path),
        np.ndim(leaf) if _is_number(leaf) else None,
    )


def _is_number(leaf: Any) -> bool:
    is_numeric = isinstance(leaf, (int, float, np.number)) and not isinstance(leaf, bool)
    return is_numeric or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub")


@dataclass(frozen=True)
class Slot:
    """One array of a wrapper's memory."""

    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype  # as its code sees it

    @property
    def zeros(self) -> np.ndarray:
        return np.zeros(self.shape, np.float32 if self.dtype.kind == "f" else np.int32)


class Machine:
    """The graph of both calls. `reset` and `step` are its results, which follow from its `inputs`."""

    def __init__(
        self,
        template: Isolated,
        rehearsal: Rehearsal,
        changing: Collection[Path],
        choices: Sequence[int] = (),
        looks_up: bool = False,
    ) -> None:
        """Trace `template`. With `choices`, its action is each of these plain integers in turn.

        With `looks_up`, a traced integer may index its arrays.

        Raises:
            UntraceableError: It names the line that a graph cannot follow.
        """
        self._builder, self.expressions = Builder(), Expressions()
        self._changing, self._choices = changing, choices
        self._patches = [*formulas.patches(), *(lookups.patches() if looks_up else ())]
        # One example each of what it takes as an action, passes on, and gives as an observation.
        self.action, self.taken, self.observed = (
            rehearsal.action,
            rehearsal.taken[-1][0],
            rehearsal.observed[-1],
        )
        self.repeats = len(rehearsal.taken[0])
        self.inputs: dict[Key, Tensor] = {}
        self.slots: dict[Hashable, Slot] = {}
        self._phases: dict[Hashable, Isolated] = {}
        observation = self._declare_tree(OBSERVATION, rehearsal.observation)
        self._given = observation, self._declare_tree(ACTION, rehearsal.action)
        self._phase = self._declare((MEMORY, PHASE), np.int32(0))

        saved = template.copy()
        self._remember(saved)
        if looks_up:
            saved.change_attributes(lambda _, x: x.view(lookups.Table) if type(x) is np.ndarray else x)
        with numbers_traced_in(template.functions()):
            self.reset = all_ways(lambda: self._trace(saved, is_reset=True), self.expressions)
            by_phase: list[Results] = []
            while len(by_phase) < len(self._phases):
                phase = list(self._phases.values())[len(by_phase)]
                by_phase.append(all_ways(partial(self._trace, phase, is_reset=False), self.expressions))
        self.step, self.phase_count = self._by_phase(by_phase), len(by_phase)
        self.unchanged = self._flat(OBSERVATION, trace_numpy(lambda x: x, observation), rehearsal.observation)
        self.unchanged |= self._flat(ACTION, trace_numpy(lambda x: x, self._given[1]), rehearsal.action)

    def reads(self, tensors: Collection[Tensor]) -> set[Key]:
        """Find the inputs whose values can change any of `tensors`."""
        names = frozenset[str]().union(*map(self.expressions.inputs_of, tensors))
        return {key for key, x in self.inputs.items() if x.value.name in names}

    def fingerprints(self, results: Results, keys: Collection[Key]) -> list[int | None]:
        return [self.expressions.fingerprint(results[key]) if key in results else None for key in keys]

    def finished(self) -> ir.Model:
        """Give the graph, whose outputs are the results of `reset` and then those of `step`."""
        inputs = {f"input {index}": x for index, x in enumerate(self.inputs.values())}
        outputs = [*self.reset.values(), *self.step.values()]
        return self._builder.build(inputs, {f"output {index}": x for index, x in enumerate(outputs)})

    def _trace(self, phase: Isolated, is_reset: bool) -> Results:
        def call(given: tuple[Any, Any]) -> dict[Any, Any]:
            (observation, action), wrapper, unknown = (
                given,
                phase.copy(),
                partial(self._unknown, counter=Counter()),
            )
            wrapper.change_attributes(lambda path, x: self._recall(x) if isinstance(x, Slot) else x)
            if callable(function := vars(wrapper.wrapper).get("func")):  # of Gymnasium's Transform wrappers
                wrapper.wrapper.func = traceable(function)
            if is_reset:
                return {OBSERVATION: wrapper.reset(observation, unknown), **self._next_phase(wrapper)}
            choice = next(
                (np.int64(x) for x in self._choices if x == self._choices[-1] or action == x), action
            )
            taken, observed = wrapper.step(choice, observation, unknown, self.repeats)
            if self._choices:  # a choice that comes out as it went in is not changed
                taken = [action if isinstance(x, (int, np.integer)) and x == choice else x for x in taken]
            return {OBSERVATION: observed, ACTION: tuple(taken), **self._next_phase(wrapper)}

        traced = trace_numpy(call, self._given, self._patches)
        results = self._flat(OBSERVATION, traced.pop(OBSERVATION), self.observed)
        actions = [self._flat(ACTION, x, self.taken) for x in traced.pop(ACTION, ())]
        if not is_reset and (
            len(actions) != self.repeats or len({tuple(self.fingerprints(x, x)) for x in actions}) != 1
        ):
            raise UntraceableError("it does not step the environment as often each time, with one action")
        memory = {key: x.astype(self.inputs[key].dtype) for key, x in traced.items()}
        return results | memory | (actions[0] if actions else {})

    def _next_phase(self, wrapper: Isolated) -> dict[Key, Any]:
        memory, structure = self._remember(wrapper)
        self._phases.setdefault(structure, wrapper)
        if len(self._phases) > MOST_PHASES:
            earlier, latest = (dict(x) for x in list(self._phases)[-2:])  # type: ignore[call-overload]
            names = ", ".join({str(x[0]): 0 for x in latest if latest[x] != earlier.get(x)})
            raise UntraceableError(f"what it keeps in {names} does not settle within {MOST_PHASES} steps")
        return memory | {(MEMORY, PHASE): list(self._phases).index(structure)}

    def _remember(self, wrapper: Isolated) -> tuple[dict[Key, Any], Hashable]:
        """Take the memory out of `wrapper`, and leave slots. Also give what tells its phase apart."""
        memory, structure = {}, []

        def take(path: Path, leaf: Any) -> Any:
            if not (
                isinstance(leaf, Traced) or (_is_number(leaf) and _kind_of(path, leaf) in self._changing)
            ):
                structure.append((path, contents(leaf)))
                return leaf
            slot = self._slot(path, leaf if isinstance(leaf, Traced) else np.asarray(leaf))
            memory[MEMORY, slot.name] = leaf
            structure.append((path, slot.name))
            return slot

        wrapper.change_attributes(take)
        return memory, frozenset(structure)

    def _slot(self, path: Path, array: Any) -> Slot:
        if (key := (path, array.shape, array.dtype.kind)) not in self.slots:
            taken = [PHASE, STARTED, LAST_ACTION, *(slot.name for slot in self.slots.values())]
            (name,) = identifiers(["_".join(str(part).strip("_") for part in path)], taken)
            self.slots[key] = Slot(name, path, array.shape, array.dtype)
            self._declare((MEMORY, name), self.slots[key].zeros)
        return self.slots[key]

    def _recall(self, slot: Slot) -> Traced:
        return Traced(self.inputs[MEMORY, slot.name], slot.dtype)

    def _unknown(self, words: str, example: Any, counter: Counter[str]) -> Traced:
        array = example if isinstance(example, Traced) else np.asarray(example)
        counter[words] += 1
        key = (UNKNOWN, words, counter[words], array.shape, array.dtype.kind)
        return Traced(self.inputs.get(key) or self._declare(key, array), array.dtype)

    def _by_phase(self, by_phase: Sequence[Results]) -> Results:
        joined, later = Results(), Results()
        for phase, results in reversed(list(enumerate(by_phase))):
            for key, x in results.items():
                if key not in later:
                    joined[key] = x
                elif self.expressions.fingerprint(x) != self.expressions.fingerprint(later[key]):
                    joined[key] = self.expressions.select(self._phase < phase + 1, x, joined[key])
                later[key] = x
        return joined

    def _flat(self, kind: str, tensors: Any, example: Any) -> Results:
        """List `tensors` by their paths, with the shapes and types that the real wrapper gave."""
        parts = trees.arrays(tensors)
        wanted = trees.arrays(example).items()
        if any(at not in parts or np.prod(parts[at].shape) != x.size for at, x in wanted):
            raise UntraceableError(f"the {kind} that it gives is not always of one shape")
        return {
            (kind, *at): parts[at].reshape(x.shape).astype(spaces.contract_dtype(x.dtype)) for at, x in wanted
        }

    def _declare_tree(self, kind: str, row: Any) -> Any:
        return trees.filled(row, {at: self._declare((kind, *at), x) for at, x in trees.arrays(row).items()})

    def _declare(self, key: Key, example: Any) -> Tensor:
        dtype = spaces.contract_dtype(example.dtype)
        self.inputs[key] = self._builder.input(str(len(self.inputs)), dtype, example.shape)
        return self.inputs[key]
