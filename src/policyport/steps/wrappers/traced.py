"""The step of a traced wrapper, with no more state than its observations and actions depend on.

A wrapper's `step` spans two calls of a policy: it passes the action on in one, and returns the observation in
the next. If the second half needs nothing from the first, memory is brought up to date as the action leaves.
Otherwise the action is kept, and the whole `step` is run again once its observation has come.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.contract.findings import Finding, note
from policyport.contract.spaces import Space
from policyport.frontends import trees
from policyport.frontends.numpy.array import Traced
from policyport.frontends.numpy.branches import Results, select
from policyport.frontends.purity.values import contents
from policyport.graph.builder import Tensor
from policyport.steps.base import State, Tree
from policyport.steps.observations import conformed
from policyport.steps.wrappers.machine import (
    ACTION,
    LAST_ACTION,
    MEMORY,
    MOST_PHASES,
    OBSERVATION,
    PHASE,
    STARTED,
    Key,
    Machine,
    Slot,
)
from policyport.steps.wrappers.stepping import WrapperStep


class Dataflow:
    """What the observation and the action of a wrapper depend on, directly or through its memory."""

    def __init__(self, machine: Machine) -> None:
        reset, step = machine.reset, machine.step
        observed, acted = _of_kind(step, OBSERVATION), _of_kind(step, ACTION)
        needed = {*observed, *acted}
        while True:
            self.inputs = machine.reads([x[key] for x in (reset, step) for key in needed if key in x])
            if not (more := set(_of_kind(self.inputs, MEMORY)) - needed):
                break
            needed |= more
        self.memory = [key for key in machine.inputs if key in needed and key[0] == MEMORY]
        self.results = [*observed, *acted, *self.memory]

        def reads(results: Results, keys: Collection[Key]) -> set[Key]:
            return machine.reads([results[key] for key in keys if key in results])

        def are_alike(first: Results, second: Results, keys: Collection[Key]) -> bool:
            return first.keys() >= {*keys} and machine.fingerprints(first, keys) == machine.fingerprints(
                second, keys
            )

        given = [_of_kind(machine.unchanged, kind) for kind in (OBSERVATION, ACTION)]
        resets_alike = are_alike(reset, step, observed)
        self.observes = not (
            resets_alike and observed == given[0] and are_alike(step, machine.unchanged, observed)
        )
        self.acts = not (acted == given[1] and are_alike(step, machine.unchanged, acted))
        self.updates_on_acting = not _of_kind(reads(step, self.memory), OBSERVATION) and all(
            key[0] == OBSERVATION for key in reads(step, observed)
        )
        second_half = reads(step, [*observed, *self.memory])
        self.keeps_action = not self.updates_on_acting and bool(_of_kind(second_half, ACTION))
        if self.updates_on_acting:
            resets_alike &= not _of_kind(reads(reset, self.memory), OBSERVATION)
        else:
            resets_alike &= are_alike(reset, step, self.memory) and (MEMORY, PHASE) not in self.memory
        self.needs_flag = not resets_alike  # to tell the first call, which stands for the reset
        remembered = reads(reset, self.memory) | reads(step, self.memory)
        self.joins_sides = bool(
            (self.observes and _of_kind(second_half, ACTION))
            or (self.acts and _of_kind(remembered, OBSERVATION))
        )
        kept = reads(reset, [*observed, *self.memory])
        self.not_reset = [slot for slot in machine.slots.values() if (MEMORY, slot.name) in kept]


def _of_kind(keys: Collection[Key], kind: str) -> list[Key]:
    return [key for key in keys if key[0] == kind]


@dataclass(frozen=True)
class TracedStep(WrapperStep):
    machine: Machine
    flow: Dataflow

    @property
    def observes(self) -> bool:  # type: ignore[override]
        return self.flow.observes

    @property
    def acts(self) -> bool:  # type: ignore[override]
        return self.flow.acts

    @property
    def has_memory(self) -> bool:  # type: ignore[override]
        return bool(self.flow.memory) or self.flow.needs_flag or self.flow.keeps_action

    @property
    def joins_sides(self) -> bool:  # type: ignore[override]
        return self.flow.joins_sides

    @property
    def episode_length(self) -> int:
        """Pass every phase, and let any reading go through the longest queue."""
        longest = max(
            [self.machine.phase_count, *(max(x.shape, default=1) for x in self._slots), len(self._slots)]
        )
        return min(longest, MOST_PHASES) + 2 if self.has_memory else 0

    @property
    def findings(self) -> Sequence[Finding]:
        fresh, used = self.isolated.copy(), self.isolated.copy()
        with np.errstate(all="ignore"):
            for wrapper in (fresh, used):
                wrapper.reset(self.example)
            used.step(self.machine.action, self.example, repeats=self.machine.repeats)
            used.reset(self.example)
        before, after = fresh.attributes(), used.attributes()
        kept = [x for x in self._slots if contents(before.get(x.path)) != contents(after.get(x.path))]
        if not (names := ", ".join(dict.fromkeys(str(x.path[0]) for x in (*self.flow.not_reset, *kept)))):
            return []
        text = (
            f"The reset of {self.name} leaves {names} as it is. In the export, each episode starts that anew."
        )
        return [note("wrapper-memory-restarts", text)]

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        flow, wrapper = self.flow, self.isolated.copy()
        starts_after_reset = flow.updates_on_acting and not flow.needs_flag
        if starts_after_reset:
            wrapper.reset(self.example)
        values, state = wrapper.attributes(), {}
        for slot in self._slots:
            value = values.get(slot.path) if starts_after_reset or slot in flow.not_reset else None
            fits = value is not None and np.shape(value) == slot.shape
            state[slot.name] = np.asarray(value, slot.zeros.dtype) if fits else slot.zeros
        if (MEMORY, PHASE) in flow.memory:
            state[PHASE] = np.zeros((), np.int32)
        if flow.keeps_action:
            state |= {
                _action_name(at): np.zeros_like(x) for at, x in trees.arrays(self.machine.action).items()
            }
        return state | {STARTED: np.zeros((), np.float32)} if flow.needs_flag else state

    def observe(self, observation: Tree, state: State) -> Tree:
        if not (self.observes or self.has_memory):
            return observation
        given = _keyed(
            OBSERVATION, conformed(observation, trees.space_of(self.example), f"{self.name} takes")
        )
        if self.flow.keeps_action:
            given |= {(ACTION, *at): state[_action_name(at)] for at in trees.arrays(self.machine.action)}
        reset, results = self._call(given, state)
        if self.flow.updates_on_acting:
            results |= {key: state[key[1]] for key in self.flow.memory}
        if self.flow.needs_flag:
            started = state.raise_flag(STARTED)
            results |= {key: select(started, results.get(key, x), x) for key, x in reset.items()}
        self._update(state, results)
        return _nested(OBSERVATION, results, self.machine.observed) if self.observes else observation

    def act(self, action: Tree, state: State) -> Tree:
        if not (self.acts or self.has_memory):
            return action
        given = _keyed(ACTION, conformed(action, trees.space_of(self.machine.action), f"{self.name} takes"))
        _, results = self._call(given, state)
        if self.flow.updates_on_acting:
            self._update(state, results)
        elif self.flow.keeps_action:
            state.update({_action_name(key[1:]): x for key, x in given.items()})
        return _nested(ACTION, results, self.machine.taken) if self.acts else action

    @property
    def _slots(self) -> list[Slot]:
        return [slot for slot in self.machine.slots.values() if (MEMORY, slot.name) in self.flow.memory]

    @cached_property
    def _graph(self) -> ir.Model:
        return self.machine.finished()

    def _call(self, given: Results, state: State) -> tuple[Results, Results]:
        """Give the results of a reset and of a step. Any that reads an input not `given` goes unused."""
        anchor, machine = next(iter(given.values())), self.machine
        given = given | {key: state[key[1]] for key in self.flow.memory}

        def zeros(x: Tensor) -> Tensor:
            return Traced(anchor, anchor.dtype).like(np.zeros(x.shape, x.dtype)).tensor.astype(x.dtype)

        inputs = [given.get(key) or zeros(x) for key, x in machine.inputs.items()]
        outputs = iter(anchor.builder.inline(self._graph, inputs))
        return {key: next(outputs) for key in machine.reset}, {key: next(outputs) for key in machine.step}

    def _update(self, state: State, results: Results) -> None:
        state.update({key[1]: results[key] for key in self.flow.memory if key in results})


def _action_name(path: Sequence[Any]) -> str:
    return "_".join((LAST_ACTION, *map(str, path)))


def _keyed(kind: str, tensors: Tree) -> Results:
    return {(kind, *path): x for path, x in trees.arrays(tensors).items()}


def _nested(kind: str, results: Results, example: Any) -> Tree:
    return trees.filled(example, {path: results[(kind, *path)] for path in trees.arrays(example)})
