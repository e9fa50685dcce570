"""Searching for mistakes in the numbers on their way to the policy, and from it.

Each is scored on a short window of the log, and the best are then tried on all of it.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from policyport.field.changes import Change, changed
from policyport.field.describing import cause_of, what_happened
from policyport.field.disagreement import Disagreement
from policyport.field.findings import LogFinding
from policyport.field.fitting import (
    BOTH,
    OFFSETS,
    ONE_SCALE,
    SCALES,
    best_of_one_element,
    best_order,
    best_scalings,
)
from policyport.field.log import ACTION
from policyport.field.mistakes import Mistakes
from policyport.field.window import Trial, Window

_MOST_MISTAKES = 3  # at once
_MOST_TRIED = 6  # on the whole log, of each list of changes
_MOST_ALTERNATIVES, _MOST_CHOICES = 3, 1000
_MOST_FITTED = 2  # of the rounds, which differ in their clock or their base
_STAGES = (ONE_SCALE, "one element", OFFSETS, SCALES, "order", BOTH)
_PROMISING, _HELPFUL = 0.6, 0.97  # of the score before


def search_around(case: Disagreement, hints: Trial) -> list[LogFinding]:
    """Give the findings that explain the log, if any. `hints` are what its readings themselves call for.

    Raises:
        BudgetSpent: The policy is too costly to try every mistake.
    """
    mistakes = Mistakes(case.referee.player.manifest, case.log)
    if explained := _confirmed(case, mistakes, filter(None, (hints, _other_choices(case)))):
        return explained
    window = Window.at_first_difference(case.referee.player, case.log, case.found)
    windows = window.with_likely_clocks([[], hints, *([change] for change in mistakes.of_whole_tensors())])
    rounds = [
        _Round(window, mistakes, base) for window in windows for base in ([[], hints] if hints else [[]])
    ]
    for depth in range(_MOST_MISTAKES):
        for trials in _promising_trials(rounds, fits=depth < _MOST_MISTAKES - 1):
            if explained := _confirmed(case, mistakes, trials):
                return explained
        best = min(rounds, key=lambda each: each.best_listed[0])
        score, change = best.best_listed
        if score >= _HELPFUL * best.before:
            break
        rounds = [_Round(best.window, mistakes, [*best.base, change])]
    return []


def _other_choices(case: Disagreement) -> Trial:
    """For one discrete action, take each logged choice for that which the policy most often made there."""
    own = case.found.actions.ravel()
    logged = case.log.values[ACTION][: len(own)].ravel()
    if (
        case.referee.player.is_discrete.tolist() != [True]
        or len(seen := np.unique(logged[np.isfinite(logged)])) > _MOST_CHOICES
    ):
        return []
    choices = {x: Counter(own[logged == x].tolist()).most_common(1)[0][0] for x in seen.tolist()}
    return [Change((ACTION,), choices=choices)] if len({*choices.values()}) == len(choices) else []


def _promising_trials(rounds: Sequence["_Round"], fits: bool) -> Iterator[list[Trial]]:
    """Go from the cheapest kind of search to the dearest."""
    mistakes = rounds[0].mistakes
    for changes in map(list, (mistakes.of_whole_tensors(), mistakes.of_some_elements())):
        trials = dict.fromkeys(tuple(trial) for each in rounds for trial in each.listed(changes))
        yield sorted(trials, key=lambda trial: sum(len(change.tensors) for change in trial))
    best = sorted(rounds, key=lambda each: each.best_listed[0])[:_MOST_FITTED] if fits else []
    for stage in _STAGES:
        for each in best:
            yield from each.fitted(stage)


@dataclass
class _Round:
    """The search for one more mistake, on top of `base`. Each stage yields lists of promising trials."""

    window: Window
    mistakes: Mistakes
    base: Trial
    before: float = field(init=False)
    _scores: dict[Change, float] = field(default_factory=dict)  # of the listed mistakes

    def __post_init__(self) -> None:
        self.before = float(self.window.scores([self.base])[0])

    @property
    def best_listed(self) -> tuple[float, Change]:
        best = min(self._scores, key=self._scores.__getitem__)
        return self._scores[best], best

    def listed(self, changes: Sequence[Change]) -> list[Trial]:
        self._scores |= (scores := self._scored(changes))
        return self._promising(scores)

    def fitted(self, stage: str) -> Iterator[list[Trial]]:
        """Improve on the best mistakes so far, first in the tensors where those helped most."""
        ranked = [x for x in sorted(self._scores, key=self._scores.__getitem__) if not x.delay]
        for group in dict.fromkeys(x.tensors for x in ranked if x.tensors in self.mistakes.groups):
            for change in self._fits(stage, group, [x for x in ranked if x.tensors == group]):
                yield self._promising(self._scored([change]))

    def _fits(self, stage: str, group: tuple[str, ...], ranked: Sequence[Change]) -> Iterator[Change]:
        window, base, (name, *others) = self.window, self.base, group
        if stage == "order":
            yield from (best_order(window, base, x) for x in [x for x in ranked if x.order is not None][:1])
        elif stage == "one element" and not others:
            yield from best_of_one_element(window, base, name)
        elif not (others or window.player.is_discrete.any()):
            best = next(x for x in ranked if x.order is None and np.any(x.scale))
            for start in (None, best) if self._scores[best] < _HELPFUL * self.before else (None,):
                yield from best_scalings(window, base, name, self.mistakes.centre(name), stage, start)

    def _scored(self, changes: Sequence[Change]) -> dict[Change, float]:
        scores = self.window.scores([[*self.base, x] for x in changes]).tolist() if changes else []
        return dict(zip(changes, scores, strict=True))

    def _promising(self, scores: dict[Change, float]) -> list[Trial]:
        # Rounded, so that of nearly equal ones the simpler comes first.
        best = sorted(scores, key=lambda x: round(scores[x] / (self.before or 1), 2))[:_MOST_TRIED]
        return [[*self.base, x] for x in best if scores[x] < _PROMISING * self.before]


def _confirmed(case: Disagreement, mistakes: Mistakes, trials: Iterable[Trial]) -> list[LogFinding]:
    """Give the findings of the first trial that mends the log, and of others that the log fits as well."""
    manifest, findings, kinds = mistakes.manifest, list[LogFinding](), set[object]()
    for trial in trials:
        corrected = changed(case.log, trial)
        # A later change may only have undone a wrong hint.
        same = {
            name
            for name, x in case.log.values.items()
            if np.allclose(x, corrected.values[name], 1e-4, 0, True)
        }
        parts = [(x, name, mistakes.centre(name)) for x in trial for name in x.tensors if name not in same]
        kind = tuple((name, cause_of(manifest, x, name, centre)) for x, name, centre in parts)
        if not parts or kind in kinds or len(kinds) == _MOST_ALTERNATIVES:
            continue
        if mended := case.mended(corrected):
            fewer = (x for count in range(1, len(trial)) for x in itertools.combinations(trial, count))
            if simpler := next(filter(None, (_confirmed(case, mistakes, [x]) for x in fewer)), None):
                return findings or simpler
            for (change, name, centre), (_, cause) in zip(parts, kind, strict=True):
                text = f"{'Or: ' if kinds else ''}{what_happened(manifest, change, name, centre)}"
                text += f", as one of {len(parts)} mistakes" if len(parts) > 1 else ""
                findings.append(
                    case.explained(name, cause, text, mended, change.elements(len(centre)).tolist())
                )
            kinds.add(kind)
    return findings
