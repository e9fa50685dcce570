"""Finding what makes a forward pass more than a function of its inputs: memory, and Python's randomness.

A trace would freeze both. What a call changes is found by comparison, and whether that matters by putting
other values in its place, so a counter shows without being played up to its threshold.
"""

import random
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from policyport.contract.errors import InputError
from policyport.frontends import trees
from policyport.frontends.patches import Patch, own_randomness, patched
from policyport.frontends.pytorch.slots import GENERATORS, Slot, generator_state, slots_of, with_numbers
from policyport.frontends.pytorch.watching import Watch, watching

_TRIAL_NUMBERS = (
    0,
    1,
    2,
    3,
    -1,
    0.37,
    *(10**power - less for power in (1, 2, 3, 4, 6, 9) for less in (0, 1)),
)
_UNIT_DRAWS = ("random", "rand", "random_sample")
_REPEATS = 16


@dataclass(frozen=True)
class Purity:
    watch: Watch
    remembered: dict[str, Any] = field(default_factory=dict)  # changes the action; by name, with a value
    suspects: list[str] = field(default_factory=list)  # changed and read, with no effect that was found
    generators: list[str] = field(default_factory=list)  # that it draws from

    def require_pure(self) -> list[str]:
        """Raise InputError for memory. Returns warnings of what may matter, though it did not show."""
        if self.remembered:
            raise memory_error(self.remembered)
        findings = [f"changes and reads {', '.join(self.suspects)}"] * bool(self.suspects)
        findings += [f"draws from {', '.join(self.generators)}"] * bool(self.generators)
        findings += ["uses the clock"] * self.watch.reads_clock
        return [
            f"The forward pass {finding}. That changed no action in any trial, so the export leaves it out. "
            "If it can change one, the export is wrong then."
            for finding in findings
        ]


def memory_error(names: Any, reason: str = "") -> InputError:
    return InputError(
        f"The policy keeps memory in {', '.join(names)}: each call changes that, and later actions depend on "
        f"it. An export would freeze it{reason}. Make it a state that forward takes and returns (for a plain "
        "module, with example_state=), or stop changing it in eval mode."
    )


def examine(module: torch.nn.Module, call: Callable[[], Any]) -> Purity:
    """Find out what `call`, a forward pass of `module` on fixed inputs, keeps. That changes `module`.

    Raises:
        InputError: Its action depends on random numbers from outside PyTorch.
    """
    with own_randomness():
        with watching() as watch:
            _result(call)  # which also builds whatever is built once
        before, shared = slots_of(module, watch.ran), _shared_generators()
        with watching() as again:
            _result(call)
        after = slots_of(module, watch.ran)
        changed = _changed(before, after)
        generators = [name for name, state in _shared_generators().items() if state != shared[name]]
        generators += [name for name, slot in changed.items() if isinstance(slot.value, GENERATORS)]
        generators += ["a generator without a seed"] * again.draws_from_system
        trials = _Trials(call, {name: slot for name, slot in changed.items() if name not in generators})
        if generators and trials.depends_on_chance([changed[name] for name in generators if name in changed]):
            raise InputError(
                f"The policy's action depends on random numbers from {', '.join(generators)}, and an export "
                "would freeze one draw. Turn exploration off, or draw with PyTorch and pass --sample."
            )
        read = list(filter(trials.is_read, trials.slots))
        remembered = {name: changed[name].value for name in read if trials.has_effect(name)}
        suspects = [name for name in read if name not in remembered and not trials.is_overwritten(name)]
        if suspects and (rarely := _changed(after, slots_of(module, watch.ran), but=changed)):
            # Some value of a suspect led to these writes, as when an action is renewed every few steps.
            later = _Trials(call, {**trials.slots, **rarely})
            if kept := list(filter(later.has_effect, rarely)):
                remembered |= {name: later.slots[name].value for name in (*suspects, *kept)}
        for slot in trials.slots.values():
            slot.set(slot.value)
    return Purity(watch, remembered, suspects, generators)


def _changed(
    before: Mapping[str, Slot], after: Mapping[str, Slot], but: Container[str] = ()
) -> dict[str, Slot]:
    names = (name for name in after if name in before and name not in but)
    return {name: after[name] for name in names if before[name].mark != after[name].mark}


def _shared_generators() -> dict[str, bytes]:
    return {"Python's `random`": generator_state(random), "`numpy.random`": generator_state(np.random)}


def _result(call: Callable[[], Any]) -> list[bytes]:
    torch.default_generator.manual_seed(0)
    return [trees.as_numpy(x).tobytes() for x in trees.arrays(call()).values()]


class _Unreadable:
    """Can be overwritten, counted up and appended to, as caches and logs are. Any other use fails."""

    def __add__(self, other: Any) -> Any:
        return self

    append = extend = add_ = __iadd__ = __add__

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError

    def __bool__(self) -> NoReturn:
        raise TypeError

    __hash__ = None  # type: ignore[assignment]


class _Trials:
    """Calls that each start from the same contents of `slots`, but for one change."""

    def __init__(self, call: Callable[[], Any], slots: Mapping[str, Slot]) -> None:
        self._call, self.slots = call, slots
        self._usual = self._outcome({})

    def is_read(self, name: str) -> bool:
        return self._outcome({name: _Unreadable()}) != self._usual

    def has_effect(self, name: str) -> bool:
        others = (with_numbers(self.slots[name].value, number) for number in _TRIAL_NUMBERS)
        return any(self._outcome({name: other}) != self._usual for other in others)

    def is_overwritten(self, name: str) -> bool:
        """Whether it is an array that each call fills anew."""
        if not trees.is_array(value := self.slots[name].value):
            return False
        first, second = with_numbers(value, 1), with_numbers(value, 2)
        for array in (first, second):
            self._outcome({name: array})
        return bool((first == second).all())

    def depends_on_chance(self, generators: list[Slot]) -> bool:
        """Try some draws as they come, and then the rarest ones, also of the module's own `generators`."""
        outcomes = [self._outcome({}) for _ in range(_REPEATS)]
        for share in (1e-12, 1 - 1e-12):
            shared = [(owner, _Extreme(owner, share)) for owner in (random, np.random)]
            patches = [
                Patch(owner, name, draw)
                for owner, x in shared
                for name, draw in vars(x).items()
                if name[0] != "_"
            ]
            for slot in generators:
                slot.set(_Extreme(slot.value, share))
            with patched(*patches):
                outcomes.append(self._outcome({}))
        for slot in generators:
            slot.set(slot.value)
        return any(outcome != self._usual for outcome in outcomes)

    def _outcome(self, changes: Mapping[str, Any]) -> list[bytes] | None:
        for name, slot in self.slots.items():
            slot.set(changes[name] if name in changes else with_numbers(slot.value))
        with suppress(Exception):
            return _result(self._call)
        return None


class _Extreme:
    """A generator whose uniform draws all give `share` of their range."""

    def __init__(self, generator: Any, share: float) -> None:
        self._generator, self._share = generator, share
        for name in filter(partial(hasattr, generator), _UNIT_DRAWS):
            setattr(self, name, partial(self._constant, getattr(generator, name)))
        self.uniform = self._between

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def _constant(self, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return draw(*args, **kwargs) * 0 + self._share

    def _between(self, low: Any = 0, high: Any = 1, size: Any = ()) -> Any:
        return low + np.full(size, self._share)[()] * (high - low)
