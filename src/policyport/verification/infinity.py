"""Trying infinite readings, where the space allows them, in the original and in each target.

Most spaces are unbounded only because nobody stated a bound, so no outcome here fails an export. A target
that acts where it should not gets limits instead, and `Policy` refuses what lies outside them.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.findings import left_to_user, not_checked
from policyport.contract.infinity import SIGNS, InfinityLimits, Span
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import leaves
from policyport.contract.trace import Trace
from policyport.runtime.policy import no_infinity
from policyport.runtime.runners import Runner
from policyport.verification.budget import Budget
from policyport.verification.compare import differences
from policyport.verification.oracle import Oracle
from policyport.verification.replay import EngineFault, one_by_one, play_back
from policyport.verification.report import Report

_STEPS = 3  # of each trial. The last is finite, and shows what the others left in the state.
_SINGLES, _SUBSETS = 12, 4
_QUICK_SEARCH, _LONG_SEARCH = 32, 4096  # trials
_FEWEST_RUNS = 50  # of the network, to try the samples and make a quick search
_TOO_COSTLY = not_checked(
    "infinity", "Infinite readings, for which the budget is spent. Python refuses them."
)
_KEEP_IT_OUT = left_to_user(
    "infinity-differs",
    "keeping infinite readings from it outside Python, as it takes some unlike the original",
)

# Gives a trace with the actions on these steps, or None if it has no finite action on one of them.
Actor = Callable[[Trace], Trace | None]


def original_actor(oracle: Oracle) -> Actor:
    def act(steps: Trace) -> Trace | None:
        with np.errstate(all="ignore"):
            answers = oracle.answer(steps).steps
        return Trace.join(answers) if len(answers) == len(steps) else None

    return act


def target_actor(manifest: Manifest, runner: Runner, limits: InfinityLimits | None = None) -> Actor:
    """Act as `Policy` would with this runner and these limits."""

    def act(steps: Trace) -> Trace | None:
        try:
            if limits:
                limits.check(steps.inputs)
            outputs = play_back(runner, manifest, steps, one_by_one(steps))
        except (InputError, EngineFault):
            return None
        actions = {spec.name: outputs[spec.name] for spec in manifest.signature.having(Role.ACTION)}
        is_finite = all(np.isfinite(action).all() for action in actions.values())
        return replace(steps, outputs=actions) if is_finite else None

    return act


def limit_infinity(
    manifest: Manifest,
    witness: Actor,
    runners: Mapping[str, Runner],
    trace: Trace,
    report: Report,
    reduced: Collection[str],
) -> None:
    """Compare each runner with `witness` on infinite readings, and put the limits that it needs in `report`.

    The targets that will be `reduced` always get limits: their rounding turns a layer's infinity into NaN.
    """
    infinities = _Infinities(manifest, trace)
    if not len(infinities.allowed) or not len(infinities.finite_steps):
        return
    if Budget.of(manifest).runs < _FEWEST_RUNS:
        report.infinity |= dict.fromkeys(runners, no_infinity(manifest))
        report.add(_TOO_COSTLY)
        return
    for target, runner in runners.items():
        trials = _Trials(manifest, infinities, witness, target_actor(manifest, runner), report.tolerance)
        if any(map(trials.is_wrong, infinities.samples())) or target in reduced:
            limits = trials.limits()
            report.infinity[target] = replace(limits, any_one=limits.any_one and target not in reduced)
        if trials.gave_other_number:
            report.add(replace(_KEEP_IT_OUT, target=target))


class _Infinities:
    """Numbers the infinities that the space allows: each element of each input, once for each sign."""

    def __init__(self, manifest: Manifest, trace: Trace) -> None:
        self._trace, spaces = trace, leaves(manifest.observation_space)
        specs = [x for x in manifest.signature.having(Role.OBSERVATION) if x.dtype == "float32"]
        self._places = [(spec.name, sign) for spec in specs for sign in SIGNS]
        bounds = {spec.name: (spaces[spec.path].low, spaces[spec.path].high) for spec in specs}
        is_allowed = [np.isin(bounds[name], SIGNS[sign]).any(axis=0).ravel() for name, sign in self._places]
        is_seen = [(trace.inputs[name] == SIGNS[sign]).any(axis=0).ravel() for name, sign in self._places]
        self._starts = np.cumsum([0, *map(len, is_allowed)])
        self.allowed, self.seen = (np.flatnonzero(np.hstack([[], *flags])) for flags in (is_allowed, is_seen))
        self.finite_steps = np.flatnonzero(trace.is_finite())

    def elements(self, numbers: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        found: dict[str, dict[str, np.ndarray]] = {}
        for (name, sign), start, stop in zip(self._places, self._starts, self._starts[1:], strict=False):
            found.setdefault(name, {})[sign] = numbers[(start <= numbers) & (numbers < stop)] - start
        return found

    def steps_with(self, numbers: np.ndarray) -> Trace:
        """Make a short episode with these infinities. Its first two steps differ in which sign prevails."""
        inputs = self._trace.take(np.resize(self.finite_steps, _STEPS)).inputs
        for name, by_sign in self.elements(numbers).items():
            rows = inputs[name].reshape(_STEPS, -1)
            for step, signs in enumerate((list(SIGNS), list(SIGNS)[::-1])):
                for sign in signs:
                    rows[step, by_sign[sign]] = SIGNS[sign]
            inputs[name] = rows.reshape(inputs[name].shape)
        return Trace(inputs, np.arange(_STEPS) == 0)

    def samples(self) -> list[np.ndarray]:
        """Choose all infinities at once, those that were seen, some halves, and some single ones."""
        rng, allowed = np.random.default_rng(0), self.allowed
        halves = [rng.permutation(allowed)[: len(allowed) // 2] for _ in range(_SUBSETS)]
        return [numbers for numbers in (allowed, self.seen, *halves, *_singles(allowed)) if len(numbers)]


def _singles(numbers: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(numbers)[:_SINGLES, np.newaxis]


def _spans(elements: np.ndarray) -> list[Span]:
    runs = np.split(elements, np.flatnonzero(np.diff(elements) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


@dataclass
class _Trials:
    """Holds one target against the witness."""

    manifest: Manifest
    infinities: _Infinities
    witness: Actor
    target: Actor
    tolerance: float
    gave_other_number: bool = False  # for a continuous action that is finite in the witness too

    def is_wrong(self, numbers: np.ndarray) -> bool:
        """Say whether the target acts on these infinities, and not as the witness does. It may refuse."""
        steps = self.infinities.steps_with(numbers)
        actual = self.target(steps)
        return actual is not None and not self._agrees(steps, actual)

    def is_right(self, numbers: np.ndarray) -> bool:
        steps = self.infinities.steps_with(numbers)
        actual = self.target(steps)
        return actual is not None and self._agrees(steps, actual)

    def _agrees(self, steps: Trace, actual: Trace) -> bool:
        if (expected := self.witness(steps)) is None:
            return False
        expected = replace(expected, outputs={name: expected.outputs[name] for name in actual.outputs})
        found = differences(self.manifest, expected, actual.outputs, self.tolerance)
        self.gave_other_number |= bool((found.errors > self.tolerance).any())
        return not found.differs.any()

    def limits(self) -> InfinityLimits:
        allowed = self.infinities.allowed
        # Only where the policy takes some infinities and not others is there much to search for.
        is_mixed = len({self.is_right(one) for one in _singles(allowed)}) > 1
        budget = Budget.of(self.manifest)
        count = min(_LONG_SEARCH, budget.runs) if is_mixed else budget.some(_QUICK_SEARCH)
        taken = self._search(allowed, count)
        if 0 < len(taken) < len(allowed):
            # A layer that saturates takes any one infinity, so each search keeps the first that it tries.
            taken = np.intersect1d(taken, self._search(allowed[::-1], count))
        any_one = not any(map(self.is_wrong, _singles(np.setdiff1d(allowed, taken))))
        spans = {
            name: {sign: _spans(elements) for sign, elements in by_sign.items()}
            for name, by_sign in self.infinities.elements(taken).items()
        }
        return InfinityLimits(spans, any_one)

    def _search(self, numbers: np.ndarray, trials: int) -> np.ndarray:
        """Gather infinities that are right all at once, starting from those that were seen."""
        seen, taken = self.infinities.seen, numbers[:0]
        if len(seen) and self.is_right(seen):
            taken = seen
        return grow_by_halving(taken, numbers[~np.isin(numbers, taken)], self.is_right, trials)


def grow_by_halving(
    taken: np.ndarray, candidates: np.ndarray, accepts: Callable[[np.ndarray], bool], trials: int
) -> np.ndarray:
    """Add groups of `candidates` to `taken` while `accepts` holds for all at once. Halve each that fails."""
    groups = deque([candidates])
    while groups and trials:
        group, trials = groups.popleft(), trials - 1
        if accepts(more := np.union1d(taken, group)):
            taken = more
        elif len(group) > 1:
            groups += np.array_split(group, 2)
    return taken
