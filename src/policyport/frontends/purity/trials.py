"""Try whether a slot, a clock or a draw can change the action.

Each trial starts from the same contents and takes one decision another way. A counter thus shows without
being played up to its threshold, and one that is only logged passes.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from policyport.frontends.patches import patched
from policyport.frontends.purity.readings import Readings
from policyport.frontends.purity.slots import ABSENT, Slot, changed_slots, created_slots, is_inside, slots_of
from policyport.frontends.purity.tracking import Decision, Decisions, Origin, Sources, numbers_in, tracked
from policyport.frontends.purity.values import array_contents, contents, is_array, mapped, with_numbers
from policyport.frontends.purity.watching import EndlessLoop, Watch, watching

_ACTION = ""  # among the names of the slots that a trial changes
_USUAL_NUMBERS = (0, 1, 2, 3, -1, 0.37, *(10**power - less for power in (1, 2, 3, 4, 6) for less in (0, 1)))
_MOST_NUMBERS, _LARGEST_NUMBER = 64, 10**7  # a number may become the length of an array
_MOST_COMBINATIONS = 128
_SPARE_LINES = 2000  # that a trial may run beyond ten times those of a usual call


@dataclass
class Trial:
    """A frontend is told this of one trial, so that it can follow the memory through its own tensors."""

    decisions: Decisions
    memory: Mapping[str, Any]  # the contents of each slot that calls change
    constants: Collection[Any]  # those of all other slots
    describe_array: Callable[[Any], Any] = array_contents  # for what the call leaves in the slots


# Makes one call, and returns something that is equal only if the policy would act alike on any input.
Outcome = Callable[[Trial], Any]


class Examined:
    """This holds a policy, the code that it has run, and the objects that this code can reach."""

    def __init__(self, root: Any, watch: Watch) -> None:
        self.ran, self.most_lines = dict(watch.ran), 10 * watch.lines + _SPARE_LINES
        self._root, self._others = root, [*watch.objects.values(), *watch.closures()]

    def slots(self) -> dict[str, Slot]:
        return slots_of(self._root, self._others, self.ran)


@contextmanager
def standing_in(readings: Readings, slots: Mapping[str, Slot]) -> Iterator[None]:
    with patched(readings.imports), ExitStack() as undo:
        for name, slot in slots.items():
            if (stand_in := readings.stand_in(slot.value, name)) is not slot.value:
                slot.set(stand_in)
                undo.callback(slot.set, slot.value)
        yield


class _Unreadable:
    """This can be overwritten, counted up and appended to, as caches and logs are. Any other use fails."""

    def __add__(self, other: Any) -> Any:
        return self

    append = extend = add_ = __iadd__ = __add__

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError

    def __bool__(self) -> NoReturn:
        raise TypeError

    __hash__ = None  # type: ignore[assignment]


@dataclass(frozen=True)
class _Result:
    """A result tells how a trial ended. One that fails has no action, so it shows no other action either."""

    final: Mapping[str, Any] | None  # the action, and what each slot of the memory holds afterwards
    met: Mapping[Hashable, Decision]
    read: Collection[str]


@dataclass(frozen=True)
class _Variant:
    forced: Mapping[Hashable, Any]  # decisions by their keys, and the contents of slots by their names
    sources: Sources  # that those rest on
    bases: tuple[_Result, ...]  # of the variants that it extends, whose effects are not its own


class Trials:
    def __init__(
        self, policy: Examined, outcomes: Sequence[Outcome], slots: dict[str, Slot], memory: dict[str, Any]
    ) -> None:
        self._policy, self._slots = policy, slots
        # Some code takes no tracked value, but only the plain type.
        self._ways = list(itertools.product(outcomes, (True, False)))
        self._outcome, self._tracks = self._ways[0]
        self._memory = memory  # the slots that calls change, each with another value that it has had
        self._found: dict[str, Any] = {}  # likewise, those that only some trial has changed
        self._copies = {name: _spare(slot.value) for name, slot in slots.items()}
        self._earlier: dict[Hashable, Any] = {}
        self.looked_up: set[str] = set()
        constants = [x for code in policy.ran for x in code.co_consts]
        held = [slot.value for name, slot in slots.items() if _is_named(name, policy) and name not in memory]
        numbers = dict.fromkeys((*_USUAL_NUMBERS, *numbers_in(constants), *numbers_in(held)))
        self._numbers = [x for x in numbers if abs(x) <= _LARGEST_NUMBER][:_MOST_NUMBERS]

    def causes(self) -> list[str]:
        """Name the slots, clocks and generators that can change this action or a later one."""
        while True:
            known = len(self._policy.ran)
            effects = self._effects()
            if not self._found and len(self._policy.ran) == known:
                break
            self._memory, self._found = self._memory | self._found, {}
        reached = [_ACTION]
        for name in reached:  # which grows
            reached += sorted(x for x, changed in effects.items() if name in changed and x not in reached)
        return sorted(reached[1:])

    def first_call_causes(self, first: Mapping[str, Any]) -> list[str]:
        """Name the slots, of those that only the `first` call changed, that made its action another one."""

        def acts_otherwise(held: Mapping[str, Any]) -> bool:
            final = self._run(held).final
            return bool(final and usual and final[_ACTION] != usual[_ACTION])

        first = {name: value for name, value in first.items() if name in self._slots}
        usual = self._run({}).final if first else None
        if not first or not acts_otherwise(first):
            return []
        return [name for name, value in first.items() if acts_otherwise({name: value})] or list(first)

    def _usual(self) -> _Result | None:
        """Find the keenest way to run trials in which a call ends the same twice. Give its result."""
        for way in self._ways:
            self._outcome, self._tracks = way
            usual = self._run({})
            if usual.final is not None and (self._run({}).final or {}).get(_ACTION) == usual.final[_ACTION]:
                return usual
        return None

    def _effects(self) -> dict[str, set[str]]:
        """Find what each source can change: the action, or slots of the memory."""
        if (usual := self._usual()) is None:  # as after shuffling in place
            return {name: {_ACTION} for name in self._run({}).read or self._memory}
        if not usual.met and not usual.read and not self._reads_memory(usual):
            return {}
        effects, met = defaultdict[str, set[str]](set), set(usual.met)
        start = _Variant({}, Sources(), ())
        queue = deque([*_extended(start, usual, usual.met), *self._other_contents(usual)])
        branches: list[tuple[_Variant, _Result]] = []

        def attempt(variant: _Variant) -> None:
            if any(_ACTION in effects[name] for name in variant.sources):
                return
            result = self._run(variant.forced)
            for name, value in (result.final or {}).items():
                if all(base.final is None or base.final[name] != value for base in (usual, *variant.bases)):
                    for source in variant.sources:
                        effects[source].add(name)
            queue.extend(_extended(variant, result, [key for key in result.met if key not in met]))
            met.update(result.met)
            if all(key in result.met and result.met[key].is_branch for key in variant.forced):
                branches.append((variant, result))

        while queue:
            attempt(queue.popleft())
        queue.extend(itertools.islice(_combined(list(branches)), _MOST_COMBINATIONS))
        while queue:
            attempt(queue.popleft())
        return effects

    def _reads_memory(self, usual: _Result) -> bool:
        tried = (dict.fromkeys(self._memory, _Unreadable()), self._memory)
        action = (usual.final or {})[_ACTION]
        return any((self._run(held).final or {}).get(_ACTION) != action for held in tried)

    def _other_contents(self, usual: _Result) -> Iterator[_Variant]:
        for name, earlier in self._memory.items():
            others, final = [earlier], self._run({name: _Unreadable()}).final
            rest = {key: value for key, value in (usual.final or {}).items() if key != name}
            if final is None or any(final[key] != value for key, value in rest.items()):
                filled = (with_numbers(self._copies[name], number) for number in self._numbers)
                others += {contents(value): value for value in filled}.values()
            yield from (_Variant({name: other}, Sources([name]), ()) for other in others)

    def _run(self, forced: Mapping[Any, Any]) -> _Result:
        decisions = Decisions(forced, self._numbers, looked_up=self.looked_up)
        readings = Readings(decisions, self._earlier, self._tracks)
        varied = [name for name in self._slots if name in self._memory or name in forced]
        others = {name: slot for name, slot in self._slots.items() if name not in varied}
        held = {name: with_numbers(forced.get(name, self._copies[name])) for name in varied}
        memory = {name: held[name] for name in self._memory}
        trial = Trial(decisions, memory, [*(x.value for x in others.values()), *forced.values()])
        for name in reversed(varied):  # a container last, since its copy holds its parts
            origin = Origin(decisions, Sources([name]))
            is_tracked = self._tracks and name in memory
            self._slots[name].set(tracked(held[name], origin) if is_tracked else held[name])
        final: dict[str, Any] | None = None
        try:
            with standing_in(readings, others), watching(self._policy.most_lines) as watch:
                final = {_ACTION: self._outcome(trial)}
        except (Exception, EndlessLoop, SystemExit):
            final = None
        finally:
            decisions.is_over = True
            after = self._policy.slots()
            if final is not None:
                kept = {name: after[name].value if name in after else ABSENT for name in self._memory}
                final |= {name: contents(value, trial.describe_array) for name, value in kept.items()}
            self._restore(after, varied, notes_changes=forced.keys().isdisjoint(set(varied) - memory.keys()))
        self._learn_of(watch)
        return _Result(final, decisions.met, readings.sources)

    def _restore(self, after: Mapping[str, Slot], varied: Collection[str], notes_changes: bool) -> None:
        """Undo a trial. What it changed beyond the known memory is memory too."""
        for name in created_slots(self._slots, after):
            if not is_inside(name, varied):
                self._slots[name] = Slot(ABSENT, None, after[name].set)
                self._copies[name] = ABSENT
        for name in [*changed_slots(self._slots, after), *varied]:
            slot = self._slots[name]
            if name not in varied and is_inside(name, varied):
                continue
            if name not in varied and contents(after[name].value) != contents(self._copies[name]):
                if notes_changes:
                    self._found.setdefault(name, after[name].value)
                if after[name].value is slot.value:  # it was changed in place
                    slot = Slot(with_numbers(self._copies[name]), None, slot.set)
            slot.set(slot.value)
            self._slots[name] = slot.renewed()

    def _learn_of(self, watch: Watch) -> None:
        """Add the globals of any code that only a trial has run."""
        if not watch.ran.keys() <= self._policy.ran.keys():
            self._policy.ran |= watch.ran
            for name, slot in self._policy.slots().items():
                if name not in self._slots:
                    self._slots[name], self._copies[name] = slot, _spare(slot.value)


def _extended(variant: _Variant, result: _Result, keys: Iterable[Hashable]) -> list[_Variant]:
    """Vary `variant` by taking each of these decisions every other way. Branches come first."""
    return [
        _Variant({**variant.forced, key: other}, variant.sources | result.met[key].sources, (result,))
        for key in sorted(keys, key=lambda key: not result.met[key].is_branch)
        for other in result.met[key].others
    ]


def _combined(branches: list[tuple[_Variant, _Result]]) -> Iterator[_Variant]:
    """Take several branches at once, for conditions that are only joined afterwards."""
    for size in range(2, len(branches) + 1):
        for group in itertools.combinations(branches, size):
            forced = {key: other for variant, _ in group for key, other in variant.forced.items()}
            sources = Sources().union(*(variant.sources for variant, _ in group))
            yield _Variant(forced, sources, tuple(result for _, result in group))


def _is_named(name: str, policy: Examined) -> bool:
    last = name.replace(" ", ".").rpartition(".")[2]
    return any(last in code.co_names or last in code.co_freevars for code in policy.ran)


def _spare(value: Any) -> Any:
    """Copy what a trial might change in place, but not whole layers' weights."""

    def copied(leaf: Any) -> Any:
        is_large = is_array(leaf) and (array_contents(leaf) is None or np.prod(leaf.shape) > 2**16)
        return leaf if is_large else with_numbers(leaf)

    return mapped(value, copied)
