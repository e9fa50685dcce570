"""Making the step of a wrapper from its own code, or saying why that cannot be done."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.settings import PLAIN_STEPPING, WRAPPER_MEMORY
from policyport.contract.spaces import Box, Discrete, Leaf, Space
from policyport.environments.wrappers import is_from_library, is_vectorised, wrapped
from policyport.frontends import trees
from policyport.frontends.numpy.array import UntraceableError
from policyport.frontends.numpy.tracing import located
from policyport.frontends.purity.examining import FrozenReadingError, Purity, examine
from policyport.frontends.purity.readings import CHANCE
from policyport.frontends.purity.values import contents
from policyport.steps.wrappers.isolation import Isolated
from policyport.steps.wrappers.machine import MOST_PHASES, UNKNOWN, Machine, Rehearsal
from policyport.steps.wrappers.stepping import (
    MOST_CHOICES,
    TableStep,
    WrapperStep,
    cannot_build_in,
    declared_space,
)
from policyport.steps.wrappers.traced import Dataflow, TracedStep
from policyport.steps.wrappers.watching import (
    WATCHED_STEPS,
    has_own_stepping,
    may_repeat,
    plainly_hands_on,
    what_stepping_changes,
)

_SAMPLES = 3


def trace_wrapper(
    wrapper: Any, observations: Sequence[Any], may_play: bool, facts: Facts
) -> tuple[WrapperStep, int]:
    """Give the step of a wrapper that takes such `observations`, and how often it repeats each action.

    Raises:
        InputError: It cannot be built in.
    """
    tracer = Tracer(wrapper, observations, samples_of(declared_space(wrapper, "action")))
    try:
        return tracer.step(not has_own_stepping(wrapper), facts)
    except UntraceableError as error:
        if not has_own_stepping(wrapper) or is_vectorised(wrapper) or is_from_library(wrapper):
            raise cannot_build_in(wrapper, str(error)) from error
        why = str(error)
    if not may_play and may_repeat(wrapper):
        raise InputError(
            f"Only play can show how often {type(wrapper).__name__} steps the environment, since {why}\n"
            "Pass the wrapped environment as env."
        )
    # A step that only shapes rewards or keeps records may do anything, as long as it changes nothing else.
    changed, repeats = (
        what_stepping_changes(wrapper, Isolated.of(wrapper, methods_only=True)) if may_play else ("", 1)
    )
    if changed:
        with suppress(UntraceableError):  # what it reads of the environment may exist only after a reset
            return tracer.step(False, facts)
    if changed or not (
        plainly_hands_on(wrapper, may_play) or _is_said_to_be_plain(wrapper, why, may_play, facts)
    ):
        problem = f"its step or reset changes {changed or 'what passes'}, and {why}"
        if may_repeat(wrapper):
            raise cannot_build_in(
                wrapper, problem, "Move its loop into a wrapper that only repeats an action."
            )
        raise cannot_build_in(wrapper, problem)
    try:
        return tracer.step(True, facts)[0], repeats
    except UntraceableError as error:
        raise cannot_build_in(wrapper, str(error)) from error


def _is_said_to_be_plain(wrapper: Any, why: str, was_played: bool, facts: Facts) -> bool:
    if was_played:
        evidence = (
            f"They changed nothing in {WATCHED_STEPS} steps at random, which does not rule out a rare change."
        )
    else:
        evidence = "They were not played either, since the environment is the model's own."
    where = f"Those of {type(wrapper).__name__} cannot be traced: {why}\n  {evidence}"
    return facts.settle(PLAIN_STEPPING, where, "true")


@dataclass(frozen=True)
class Tracer:
    """Runs and traces copies of a wrapper on made-up observations and actions."""

    wrapper: Any
    observations: Sequence[Any]
    actions: Sequence[Any]

    def step(self, methods_only: bool, facts: Facts) -> tuple[WrapperStep, int]:
        template = Isolated.of(self.wrapper, methods_only)
        rehearsal = self.rehearse(template)
        self._require_pure(template, rehearsal)
        try:
            machine = self._machine(template, rehearsal)
        except UntraceableError:
            if table := self._table(template, rehearsal):
                return table, 1
            raise
        flow = Dataflow(machine)
        if unknown := sorted({key[1] for key in flow.inputs if key[0] == UNKNOWN}):
            raise cannot_build_in(
                self.wrapper, f"it reads {', '.join(unknown)}, which an export does not have{self._place()}"
            )
        self._settle_memory(template, flow, facts)
        step = TracedStep(self.wrapper, template, self.observations[0], machine, flow)
        self._check_what_seems_unchanged(step, rehearsal)
        return step, machine.repeats

    def rehearse(self, template: Isolated, steps: int = 2 * MOST_PHASES) -> Rehearsal:
        try:
            with np.errstate(all="ignore"):
                return Rehearsal.of(template, self.observations, self.actions, steps)
        except InputError:
            raise
        except Exception as error:
            raise UntraceableError(located(error)) from error

    def ops(self, template: Isolated, rehearsal: Rehearsal) -> Any:
        """Give something that is equal for equal traces, or None if there is no trace.

        That shows what samples may not, such as a wide clip.
        """
        try:
            machine = self._machine(template, rehearsal)
        except UntraceableError:
            return None
        keys = Dataflow(machine).results
        return [machine.fingerprints(x, keys) for x in (machine.reset, machine.step)]

    def draws(self, template: Isolated) -> bool:
        """Tell whether what a wrapper hands on can depend on chance."""
        try:
            self._examine(template, self.rehearse(template))
        except FrozenReadingError:
            return True
        return False

    def _played(self, template: Isolated) -> Any:
        played = self.rehearse(template, _SAMPLES)
        return contents((played.observed, played.taken))

    def _examine(self, template: Isolated, rehearsal: Rehearsal) -> Purity:
        call = partial(self._played, template)
        with np.errstate(all="ignore"):
            # The trace comes first, since a trial decides only the first few visits to each line.
            return examine(template.wrapper, call, lambda _: (self.ops(template, rehearsal), call()))

    def _machine(self, template: Isolated, rehearsal: Rehearsal) -> Machine:
        """Trace every number. Where one serves as an index, try it as a plain integer, then as a lookup."""
        space = declared_space(self.wrapper, "action")
        counters = dict.fromkeys(frozenset(rehearsal.changing(with_small)) for with_small in (True, False))
        is_choice = (
            isinstance(space, Discrete)
            and space.n <= MOST_PHASES
            and not self._is_stateless(template, rehearsal)
        )
        each_choice = [(), range(int(space.low), int(space.high) + 1)] if is_choice else [()]  # type: ignore[union-attr]
        for changing, choices in itertools.product(counters, each_choice):
            with suppress(UntraceableError):
                return Machine(template, rehearsal, changing, choices)
        if self._table(template, rehearsal):
            raise UntraceableError("it is no more than a table")
        return Machine(template, rehearsal, next(iter(counters)), looks_up=True)

    def _is_stateless(self, template: Isolated, rehearsal: Rehearsal) -> bool:
        return template.methods_only and len({contents(x) for x in rehearsal.snapshots}) == 1

    def _table(self, template: Isolated, rehearsal: Rehearsal) -> TableStep | None:
        if not self._is_stateless(template, rehearsal) or len(template.methods) != 1:
            return None
        (method,) = template.methods
        space = declared_space(self.wrapper if method == "action" else wrapped(self.wrapper), method)
        if isinstance(space, Box) or not isinstance(space, Leaf):
            return None
        is_small = math.prod(np.ravel(space.high - space.low + 1).tolist()) <= MOST_CHOICES
        step = TableStep(self.wrapper, template, self.observations[0], method, space)
        return step if is_small and not template.feed.was_read else None

    def _require_pure(self, template: Isolated, rehearsal: Rehearsal) -> None:
        """Refuse what a trace would freeze: a clock, random draws, and memory outside its attributes."""
        try:
            remembered = self._examine(template, rehearsal).remembered
        except FrozenReadingError as error:
            does, fix = (
                ("draws at random: it uses", "Turn its noise off, as for an evaluation.")
                if error.sources[0].startswith(CHANCE)
                else ("reads", "Count its steps instead.")
            )
            problem = f"it {does} {', '.join(error.sources)}{self._place()}"
            raise cannot_build_in(self.wrapper, problem, fix) from error
        if remembered or self._played(template) != self._played(template):
            where = (
                f"in {', '.join(remembered)}" if remembered else "outside its attributes, or draws at random"
            )
            raise cannot_build_in(self.wrapper, f"it keeps memory {where}{self._place()}")

    def _settle_memory(self, template: Isolated, flow: Dataflow, facts: Facts) -> None:
        """Settle what the memory starts from that the wrapper's reset leaves as it is."""
        held = template.attributes()
        if not (paths := [slot.path for slot in flow.not_reset if np.any(held[slot.path])]):
            return
        where = (
            f"{type(self.wrapper).__name__} keeps memory in {', '.join({str(x[0]): 0 for x in paths})} that "
            "is not blank, and that its reset leaves as it is. Say saved if it has not been stepped since "
            "it was made, or give it a reset that sets this memory."
        )
        if facts.settle(WRAPPER_MEMORY, where, "saved") == "zeros":
            template.change_attributes(lambda path, leaf: leaf * 0 if path in paths else leaf)

    def _check_what_seems_unchanged(self, step: TracedStep, rehearsal: Rehearsal) -> None:
        """Hold the trace against the real wrapper where it found nothing, since the proof will not."""
        count = len(rehearsal.observed)
        pairs = [] if step.observes else zip(rehearsal.observed, itertools.cycle(self.observations))
        taken = (
            []
            if step.acts
            else zip(
                (x[0] for x in rehearsal.taken),
                itertools.islice(itertools.cycle(self.actions), 1, count),
                strict=False,
            )
        )
        for given, passed in (*pairs, *taken):
            if not all(np.array_equal(spaces.pick(given, at), x) for at, x in trees.arrays(passed).items()):
                raise UntraceableError(f"it treats a traced array otherwise than numpy's{self._place()}")

    def _place(self) -> str:
        own = (getattr(type(self.wrapper), name, None) for name in ("observation", "action", "step"))
        code = getattr(vars(self.wrapper).get("func") or next(filter(None, own), None), "__code__", None)
        return f", at {code.co_filename}:{code.co_firstlineno}" if code else ""


def samples_of(space: Space) -> list[Any]:
    """Draw a few values from `space`, nested and without a batch axis."""
    rng = np.random.default_rng(0)

    def drawn(leaf: Leaf) -> Any:
        low = np.maximum(leaf.low, np.minimum(leaf.high, 1) - 256)
        high = np.minimum(leaf.high, low + 512) + (0 if leaf.dtype == "float32" else 0.999)
        values = rng.uniform(low, high, leaf.shape)
        return (values if leaf.dtype == "float32" else np.floor(values)).astype(leaf.dtype)[()]

    leaves = spaces.leaves(space)
    return [spaces.nest(space, {path: drawn(leaf) for path, leaf in leaves.items()}) for _ in range(_SAMPLES)]
