"""Covering each side of each branch: by looking for inputs that take it, and failing that by forcing it."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from policyport.contract.branches import BranchCoverage, Decision, Forced, SideCoverage, side_name
from policyport.contract.findings import Finding, not_checked
from policyport.contract.progress import with_progress
from policyport.contract.reference import Original, Reference, ReferenceInput, ReferenceOutput
from policyport.contract.spaces import Leaf
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.runtime.runners import Runner
from policyport.verification.boundaries import either_side, movable_inputs
from policyport.verification.budget import Budget
from policyport.verification.judge import Judge
from policyport.verification.oracle import Oracle
from policyport.verification.replay import replay_alone
from policyport.verification.report import Check
from policyport.verification.stability import stable_steps

_SEARCH_STEPS = 300  # for each side that no input has taken
_PAIRS = 4  # of probes around the threshold of each branch
_FORCED_STEPS = 24
_MOST_FORCINGS = 512
Side = tuple[str, int]


class Branches(Protocol):
    """The exported graph, with a view of its branches."""

    @property
    def sides(self) -> Mapping[str, tuple[int, ...]]: ...

    def follow(self, inputs: Arrays, forced: Forced) -> tuple[Arrays, list[Decision]]:
        """Take one step on one row, the state included. Gives the outputs, and the decisions on the way."""

    def forced_targets(self, forced: Forced) -> dict[str, Runner]:
        """Give a runner for one row in each target, whose branches take these sides."""


@dataclass(frozen=True)
class _Step:
    inputs: Arrays  # with the state
    decisions: Sequence[Decision]

    @property
    def sides(self) -> set[Side]:
        return {(x.name, x.side) for x in self.decisions}


class BranchChecks:
    def __init__(
        self, branches: Branches, judge: Judge, original: Original, rng: np.random.Generator
    ) -> None:
        self._branches, self._judge, self._original, self._rng = branches, judge, original, rng
        self._manifest, self._budget = judge.manifest, Budget.of(judge.manifest)
        self._taken, self._forced, self._near = Counter[Side](), Counter[Side](), Counter[str]()
        self._repeated: set[str] = set()  # the branches that a step meets more than once, as in a loop
        self._aims: dict[bytes, str] = {}  # the branch whose threshold each probe lies beside

    def probes(self, trace: Trace) -> Trace | None:
        """Make episodes that end on a side that `trace` does not take, or just beside a threshold."""
        steps, episodes = list(self._follow(trace)), list[Trace]()
        found: list[tuple[int, _Step]] = list(enumerate(steps))
        for name, side in self._all_sides():
            if not any((name, side) in step.sides for _, step in found) and (
                hit := self._search(found, name, side)
            ):
                found.append(hit)
                episodes.append(self._episode_to(trace, hit[0], hit[1].inputs))
        for name in with_progress(self._branches.sides):
            for at, inputs in self._around_threshold(found, name):
                episodes.append(self._episode_to(trace, at, inputs))
                self._aims[self._fingerprint(inputs)] = name
        return Trace.join(episodes) if episodes else None

    def count(self, trace: Trace) -> None:
        """Note the sides that the steps of `trace` take, on which the targets have been compared."""
        for step in self._follow(trace):
            self._taken.update(step.sides)
            self._repeated |= {name for name, n in Counter(x.name for x in step.decisions).items() if n > 1}
            if name := self._aims.get(self._fingerprint(step.inputs)):
                self._near[name] += 1

    def force(self, trace: Trace, scouts: bool) -> list[Check]:
        """Compare the sides that no step took. A loop is also held to each side, for its late iterations."""
        forcing, checks = self._original.forcing, list[Check]()
        if forcing is None:
            return []
        probes = trace.take(np.arange(min(len(trace), self._budget.some(_FORCED_STEPS))))
        probes, queue, tried = Trace(probes.inputs, probes.episode_start), deque[Forced]([{}]), set[Side]()
        while queue and len(tried) < _MOST_FORCINGS:
            forced = queue.popleft()
            if forced and any(not self._taken[side] or side[0] in self._repeated for side in forced.items()):
                checks += self._compare_forced(probes, forced, scouts)
            met = {x.name for step in self._follow(probes, forced) for x in step.decisions}
            for side in self._all_sides():
                if side[0] in met - forced.keys() and side[0] in forcing.names and side not in tried:
                    tried.add(side)
                    queue.append({**forced, side[0]: side[1]})
        return _joined_by_target(checks)

    @property
    def coverage(self) -> list[BranchCoverage]:
        return [
            BranchCoverage(
                name,
                tuple(
                    SideCoverage(side_name(x, sides), self._taken[name, x], self._forced[name, x])
                    for x in sides
                ),
                self._near[name],
            )
            for name, sides in self._branches.sides.items()
        ]

    @property
    def findings(self) -> list[Finding]:
        unseen = [
            f"{x.name} is {y.side}" for x in self.coverage for y in x.sides if not (y.steps or y.forced_steps)
        ]
        text = f"What the policy does where {'; '.join(unseen)}: no input or forcing led to an action there."
        return [not_checked("sides-not-compared", text)] if unseen else []

    def _all_sides(self) -> list[Side]:
        return [(name, side) for name, sides in self._branches.sides.items() for side in sides]

    def _step(self, inputs: Arrays) -> _Step:
        return _Step(inputs, self._branches.follow(inputs, {})[1])

    def _follow(self, trace: Trace, forced: Forced | None = None) -> Iterator[_Step]:
        signature = self._manifest.signature
        state = signature.initial_state(1)
        for at in with_progress(range(len(trace))):
            inputs = {name: array[at : at + 1] for name, array in trace.inputs.items()}
            inputs |= signature.initial_state(1) if trace.episode_start[at] else state
            outputs, decisions = self._branches.follow(inputs, forced or {})
            state = {before.name: outputs[after.name] for before, after in signature.state_pairs}
            yield _Step(inputs, decisions)

    def _search(self, found: Sequence[tuple[int, _Step]], name: str, side: int) -> tuple[int, _Step] | None:
        """Climb from the step that came closest, by random moves that grow for as long as they help."""

        def closeness(step: _Step) -> float:
            margins = (
                x.margin if side else -x.margin
                for x in step.decisions
                if x.name == name and x.margin is not None
            )
            return max((x for x in margins if np.isfinite(x)), default=-np.inf)

        (at, best), spaces = max(found, key=lambda pair: closeness(pair[1])), self._manifest.spaces_by_name()
        names = movable_inputs(self._manifest.signature)
        move, size = dict[str, np.ndarray](), 1.0
        for _ in range(self._budget.some(_SEARCH_STEPS) if names and closeness(best) > -np.inf else 0):
            move = {x: 2 * move[x] if move else size * self._direction(best.inputs[x]) for x in names}
            step = self._step(best.inputs | {x: _moved(best.inputs[x], move[x], spaces[x]) for x in names})
            if (name, side) in step.sides:
                return at, step
            if closeness(step) > closeness(best):
                best = step
            else:
                move, size = {}, 10 ** self._rng.uniform(-3, 1)
        return None

    def _direction(self, values: np.ndarray) -> np.ndarray:
        """Draw a move of all elements or of a few, each in proportion to its size."""
        is_moved = self._rng.random(values.shape) < self._rng.choice([1, 0.3, 1.5 / values.size])
        return (
            is_moved
            * self._rng.standard_normal(values.shape)
            * np.maximum(np.abs(np.nan_to_num(values, posinf=0, neginf=0)), 1)
        )

    def _around_threshold(
        self, found: Sequence[tuple[int, _Step]], name: str
    ) -> Iterator[tuple[int, Arrays]]:
        def answers(step: _Step) -> tuple[int, ...]:
            return tuple(x.side for x in step.decisions if x.name == name)

        by_answers = defaultdict[tuple[int, ...], list[tuple[int, _Step]]](list)
        for at, step in found:
            by_answers[answers(step)].append((at, step))
        groups, names = [x for key, x in by_answers.items() if key], movable_inputs(self._manifest.signature)
        for _ in range(
            self._budget.some(max(_PAIRS, len(self._branches.sides[name]))) if len(groups) > 1 else 0
        ):
            ends = (groups[x] for x in self._rng.permutation(len(groups))[:2])
            (at, start), (_, end) = (self._one_of(group) for group in ends)
            moved = {x: end.inputs[x] for x in names}
            yield from ((at, x) for x in either_side(start.inputs, moved, lambda x: answers(self._step(x))))

    def _one_of(self, steps: Sequence[tuple[int, _Step]]) -> tuple[int, _Step]:
        """Draw a step. With state it is an early one, since a probe repeats all that led up to it."""
        among = min(len(steps), 8) if self._manifest.signature.state_pairs else len(steps)
        return steps[int(self._rng.integers(among))]

    def _episode_to(self, trace: Trace, at: int, inputs: Arrays) -> Trace:
        """Lead up to step `at` of `trace`, as far as the policy has state, and take it on other inputs."""
        start = max(np.flatnonzero(trace.episode_start[: at + 1]), default=0)
        before = trace.take(np.arange(start if self._manifest.signature.state_pairs else at, at)).inputs
        joined = concatenate([before, inputs])
        return Trace(joined, np.arange(len(next(iter(joined.values())))) == 0)

    def _fingerprint(self, inputs: Arrays) -> bytes:
        return b"".join(inputs[name].tobytes() for name in movable_inputs(self._manifest.signature))

    def _compare_forced(self, probes: Trace, forced: Forced, scouts: bool) -> list[Check]:
        assert self._original.forcing
        runners, original = self._branches.forced_targets(forced), self._original
        reference = partial(_within, partial(self._original.forcing.taking, forced), original.reference)
        oracle = Oracle(self._manifest, reference, runners["onnx"] if scouts else None)
        if not (answered := oracle.answer(probes).steps):
            return []
        trace = Trace.join(answered)
        kept = stable_steps(
            oracle,
            trace,
            original.statistics,
            self._judge.tolerance,
            self._rng,
            runners["onnx"],
            are_exact=True,
        )
        if not len(kept):
            return []
        trace = trace.take(kept)
        for step in self._follow(trace, forced):
            self._forced.update(x for x in step.sides if x in forced.items() or not self._taken[x])
        sides = ", ".join(
            f"{name} is {side_name(x, self._branches.sides[name])}" for name, x in forced.items()
        )
        checks = (replay_alone(self._judge, target, runner, trace) for target, runner in runners.items())
        cause = f"it acts otherwise where {sides}."
        return [replace(x, mismatch=x.mismatch and replace(x.mismatch, cause=cause)) for x in checks]


def _within(
    context: Callable[[], AbstractContextManager[object]], reference: Reference, query: ReferenceInput
) -> ReferenceOutput:
    with context():
        return reference(query)


def _moved(values: np.ndarray, move: np.ndarray, space: Leaf) -> np.ndarray:
    largest = np.finfo(np.float32).max
    return np.clip(values + move, np.maximum(space.low, -largest), np.minimum(space.high, largest)).astype(
        values.dtype
    )


def _joined_by_target(checks: Sequence[Check]) -> list[Check]:
    joined = []
    for target in dict.fromkeys(check.target for check in checks):
        own = [check for check in checks if check.target == target]
        joined.append(
            Check(
                target,
                "forced branches",
                sum(check.steps for check in own),
                max((check.max_error for check in own if check.max_error is not None), default=None),
                sum(check.differing for check in own),
                sum(check.near_ties for check in own),
                next((check.mismatch for check in own if check.mismatch), None),
            )
        )
    return joined
