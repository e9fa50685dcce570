"""Finding arrays that are shared and changed in place. A graph has only values, so it would act otherwise."""

import copy
import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.environments.wrappers import is_vectorised
from policyport.frontends import trees
from policyport.frontends.purity.values import contents
from policyport.steps.base import Step
from policyport.steps.wrappers.feed import Feed
from policyport.steps.wrappers.isolation import Isolated
from policyport.steps.wrappers.stepping import LEAVE, WrapperStep, cannot_build_in

_STEPS = 6


@dataclass(frozen=True)
class Trial:
    """A wrapper's step, with made-up values for it."""

    step: WrapperStep
    observations: Sequence[Any]
    actions: Sequence[Any]

    def play(self, wrapper: Isolated, steps: range = range(_STEPS)) -> Any:
        given = [
            (self.actions[at % len(self.actions)], self.observations[at % len(self.observations)])
            for at in steps
        ]
        with np.errstate(all="ignore"):
            return [
                contents(wrapper.step(*x) if at else wrapper.reset(x[1]))
                for at, x in zip(steps, given, strict=True)
            ]


def require_own_arrays(trial: Trial) -> None:
    """Refuse a wrapper that writes to one of its attributes through another."""
    trial.play(wrapper := trial.step.isolated.copy(), range(2))
    arrays = {path: x for path, x in wrapper.attributes().items() if isinstance(x, np.ndarray)}
    before = {path: contents(x) for path, x in arrays.items()}
    trial.play(wrapper, range(2, _STEPS))
    written = {path for path, x in arrays.items() if contents(x) != before[path]}
    # Copying the wrapper has parted the views that it was made with.
    as_made = {(name,): x for name, x in vars(trial.step.wrapper).items() if isinstance(x, np.ndarray)}
    for held in (arrays, as_made):
        for first, second in itertools.product(sorted(written & held.keys(), key=str), held):
            if first != second and np.shares_memory(held[first], held[second]):
                problem = f"{first[0]} and {second[0]} are views of one array, which it changes in place."
                raise cannot_build_in(trial.step.wrapper, problem)


class _Tap(Feed):
    """Keeps the very arrays that a wrapper is handed and hands on, and can overwrite them afterwards."""

    def listen(self, side: str, spoils: str) -> None:
        vars(self).update(_side=side, _spoils=spoils, handed=[], passed=[], _spoilt=[])

    def batch(self, row: Any, side: str = "observation") -> Any:
        batch = super().batch(row)
        if side == self._side:
            if self._spoils == "handed":
                self._spoil(self.handed)
            self.handed.extend(_with_contents(batch))
        return batch

    def row(self, batch: Any, side: str = "observation") -> Any:
        row = copy.deepcopy(super().row(batch))
        if side == self._side:
            self.passed.extend(arrays := _with_contents(batch))
            if self._spoils == "passed":
                self._spoil(arrays)
        return row

    def _spoil(self, arrays: Sequence[tuple[np.ndarray, Any]]) -> None:
        for array in (array for array, _ in arrays if array.flags.writeable):
            self._spoilt.append((array, array.copy()))
            array[...] = array == 0

    def restore(self) -> None:
        """Undo the overwriting, since a wrapper may hand on a constant, such as the bounds of its space."""
        for array, before in reversed(self._spoilt):
            array[...] = before


def _with_contents(tree: Any) -> list[tuple[np.ndarray, Any]]:
    return [(x, contents(x)) for x in trees.arrays(tree).values() if isinstance(x, np.ndarray)]


def require_no_shared_writes(trials: Sequence[Trial]) -> None:
    """Refuse a wrapper that changes an array in place while another one still uses it.

    `trials` are in the order that an observation meets.
    """
    for side, in_turn in (("observation", trials), ("action", trials[::-1])):
        holders: list[Trial] = []  # those that have had the array which is now handed on
        for trial in in_turn if len(trials) > 1 else ():
            tap, _ = _tapped(trial, side)
            for holder in holders:
                if _is_changed(tap.handed) and _depends_on(holder, side, "passed"):
                    raise _shared(side, trial, holder)
                if _is_changed(_tapped(holder, side)[0].passed) and _depends_on(trial, side, "handed"):
                    raise _shared(side, holder, trial)
            holders = [*holders, trial] if _hands_on(tap) else [trial]


def keepers(steps: Sequence[Step], trials: Sequence[Trial]) -> dict[str, str]:
    """Name the wrappers that still use the environment's own observation, or its action, in a later step."""
    by_step, found = {id(trial.step): trial for trial in trials}, {}
    for side, arrays in (("observation", "handed"), ("action", "passed")):
        for step in steps:
            trial = by_step.get(id(step))
            if side == "observation" and (trial is None or is_vectorised(trial.step.wrapper)):
                break  # a normaliser makes a new array, and so does a vectorised environment
            if trial and _depends_on(trial, side, arrays):
                found[side] = trial.step.name
            if trial and not _hands_on(_tapped(trial, side)[0]):
                break
    return found


def _hands_on(tap: _Tap) -> bool:
    """Tell whether a wrapper passes on the very array that it was handed, or a view of it."""
    pairs = itertools.product(tap.handed, tap.passed)
    return not tap.handed or any(np.may_share_memory(x, y) for (x, _), (y, _) in pairs)


def _tapped(trial: Trial, side: str, spoils: str = "") -> tuple[Any, Any]:
    wrapper, results = Isolated.of(trial.step.wrapper, trial.step.isolated.methods_only, _Tap), None
    wrapper.feed.listen(side, spoils)
    try:
        with suppress(Exception):  # on what was overwritten, or for a wrapper that drives an emulator
            results = trial.play(wrapper)
    finally:
        wrapper.feed.restore()
    return wrapper.feed, results


def _is_changed(arrays: Sequence[tuple[np.ndarray, Any]]) -> bool:
    return any(contents(array) != before for array, before in arrays)


def _depends_on(trial: Trial, side: str, spoils: str) -> bool:
    """Tell whether a wrapper still uses arrays after it was handed them, or has passed them on."""
    return bool(_tapped(trial, side)[1] != _tapped(trial, side, spoils)[1])


def _shared(side: str, writer: Trial, reader: Trial) -> InputError:
    return InputError(
        f"{writer.step.name} changes an {side} in place that {reader.step.name} still uses, which a graph "
        f"cannot do. Compute a new array there, as `x = x * 2` does and `x *= 2` does not. That changes what "
        f"the policy meets, so check its return. {LEAVE}"
    )
