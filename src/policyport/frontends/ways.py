"""Following each way through Python that branches on values, and joining the ways into one graph.

The code is run again and again. Each run answers its first branches as an earlier one did, and the next one
otherwise, until no answer is left untried.
"""

import dis
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from policyport.contract.branches import YES_OR_NO, LoopLimit
from policyport.contract.errors import InputError, raise_if_ours
from policyport.contract.facts import Facts
from policyport.contract.settings import MAX_ITERATIONS
from policyport.frontends.purity.watching import is_the_policys
from policyport.graph import markers
from policyport.graph.builder import Tensor, op

MOST_WAYS = 256
MOST_VISITS = 1100  # of one branch on one way. A loop that passes this has no bound of its own.
_MOST_RUNS = 4096  # with those that give no action
_USUAL_ITERATIONS = 64


def loop_limit(facts: Facts) -> LoopLimit:
    def ask(place: str) -> int:
        where = (
            f"The loop at {place} runs for as long as a value says. A step that needs more iterations than "
            "this gives an error, and no action."
        )
        limit = facts.settle(MAX_ITERATIONS, where, _USUAL_ITERATIONS)
        if facts.open:  # tracing with a stand-in would only take time
            raise facts.question()
        return limit

    return ask


@dataclass(frozen=True)
class Branch:
    """One visit to a place where the code branches."""

    name: str
    visit: int
    sides: tuple[int, ...] = YES_OR_NO
    is_open: bool = False  # whether the value may be none of the sides


class Ending(Enum):
    ACTS = "acts"
    REJECTS = "rejects"  # in the code's own `assert` or `raise`
    FAILS = "fails"  # at a loop's limit, or in an error that the original would meet too


class CheckFailed(Exception):
    """Stands for an `assert` or a `raise` of the policy's own that did not run in Python."""


class TooManyWays(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"it branches on values in more than the limit of {MOST_WAYS} ways")
        self.name = name


class _PastTheLimit(BaseException):
    """No `except Exception` of the policy's may catch it."""


@dataclass
class Way:
    """One run of the code."""

    given: Sequence[int] = ()  # the answers to its first branches
    limits: Mapping[str, int] = field(default_factory=dict)  # on the iterations of loops, by name
    taken: dict[Branch, int] = field(default_factory=dict)
    ending: Ending = Ending.FAILS
    result: Any = None
    error: Exception | None = None
    _visits: Counter[str] = field(default_factory=Counter)
    _latest: dict[str, int] = field(default_factory=dict)

    def visit(self, name: str) -> int:
        """Count a visit to a branch, and give its number."""
        self._visits[name] += 1
        if self._visits[name] > self.limits.get(name, MOST_VISITS) + 1:
            raise _PastTheLimit(name)
        return self._visits[name]

    def take(self, branch: Branch) -> int:
        """Answer a branch. Past the given answers it repeats itself, so that an endless loop soon shows."""
        usual = self._latest.get(branch.name, branch.sides[0])
        side = self.given[len(self.taken)] if len(self.taken) < len(self.given) else usual
        self.taken[branch] = self._latest[branch.name] = side if side in branch.sides else branch.sides[0]
        return self.taken[branch]


def explore(run: Callable[[Way], Any], limit: LoopLimit) -> list[Way]:
    """Call `run` once for each way. It asks the way that it is given for the side of each branch.

    Raises:
        TooManyWays: More than MOST_WAYS of them act.
    """
    limits: dict[str, int] = {}
    while isinstance(found := _explore_within(run, limits), str):
        limits[found] = limit(found)
    return found


def _explore_within(run: Callable[[Way], Any], limits: Mapping[str, int]) -> list[Way] | str:
    """Give the ways, or else the name of a loop that needs a limit."""
    ways: list[Way] = []
    pending: list[tuple[tuple[int, ...], Branch | None]] = [((), None)]
    acting = defaultdict[str, set[int]](set)  # the sides of each branch that have led to an action
    while pending:
        way = Way(pending.pop()[0], limits)
        if name := _follow(run, way):
            return name
        ways.append(way)
        answers = tuple(way.taken.values())
        for depth, (branch, side) in enumerate(way.taken.items()):
            if way.ending is Ending.ACTS:
                acting[branch.name].add(side)
            if depth >= len(way.given):
                pending += [((*answers[:depth], x), branch) for x in reversed(branch.sides) if x != side]
        if isinstance(way.error, IndexError):
            pending = [x for x in pending if not _is_further_out(x[0], answers)]
        sure = [x for sides, x in pending if x and x.sides == YES_OR_NO and sides[-1] in acting[x.name]]
        if len(sure) + sum(x.ending is Ending.ACTS for x in ways) > MOST_WAYS or len(ways) > _MOST_RUNS:
            raise TooManyWays(Counter(x.name for x in (*sure, *way.taken)).most_common(1)[0][0])
    return ways


def _follow(run: Callable[[Way], Any], way: Way) -> str | None:
    """Run the code, and note how the way ends. Gives the name of any loop that needs a limit."""
    try:
        way.result, way.ending = run(way), Ending.ACTS
    except _PastTheLimit as stop:
        return None if stop.args[0] in way.limits else str(stop.args[0])
    except Exception as error:
        raise_if_ours(error)
        way.error, way.ending = error, Ending.REJECTS if is_on_purpose(error) else Ending.FAILS
    return None


def _is_further_out(answers: Sequence[int], failed: Sequence[int]) -> bool:
    """Say whether an index lies beyond one that has just left its list."""
    is_sibling = len(answers) == len(failed) > 0 and answers[:-1] == failed[:-1]
    return is_sibling and (answers[-1] > failed[-1] > 1 or answers[-1] < failed[-1] < 0)


def is_on_purpose(error: BaseException) -> bool:
    """Say whether the policy's own `assert` or `raise` made `error`, and not in answer to another error."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_raised = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
    return isinstance(error, CheckFailed) or (is_raised and is_the_policys(frame) and not error.__context__)


Results = Sequence[Tensor] | Ending  # of some ways, joined; or how they end, if none of them acts


def join(
    ways: Sequence[Way],
    results_of: Callable[[Way], Sequence[Tensor]],
    value_of: Callable[[Way, Branch], Tensor],
) -> Sequence[Tensor]:
    """Choose between the ways' results in the graph, by the values that they branch on.

    Both functions are asked only about ways that act. A way that rejects its input is left out.
    """

    def joined(group: Sequence[Way], depth: int) -> Results:
        if not (acting := next((way for way in group if way.ending is Ending.ACTS), None)):
            return Ending.FAILS if any(way.ending is Ending.FAILS for way in group) else Ending.REJECTS
        for at, branch in enumerate(list(acting.taken)[depth:], depth):
            by_side = defaultdict[int, list[Way]](list)
            for way in group:
                by_side[way.taken[branch]].append(way)
            kept = {
                x: part for x, part in by_side.items() if any(w.ending is not Ending.REJECTS for w in part)
            }
            if len(kept) > 1 or branch.is_open:
                sides = {side: joined(part, at + 1) for side, part in kept.items()}
                return _chosen(branch, value_of(acting, branch), sides, branch.name in acting.limits)
            (group,) = kept.values()
        return results_of(acting)

    results = joined(ways, 0)
    assert not isinstance(results, Ending)  # the policy has acted on its example
    return results


def _chosen(branch: Branch, value: Tensor, sides: Mapping[int, Results], is_loop: bool) -> Sequence[Tensor]:
    acting = {side: results for side, results in sides.items() if not isinstance(results, Ending)}

    def failing(like: Sequence[Tensor]) -> list[Tensor]:
        return list(map(markers.no_action, like))

    if branch.sides == YES_OR_NO:
        (either, *_), condition = acting.values(), value
        if len(acting) > 1 or is_loop:  # forcing a loop on must reach its limit too
            condition = markers.decision(value, branch.name)
        return markers.choose(
            condition, acting.get(1) or failing(either), acting.get(0) or failing(either), branch.name
        )
    index = markers.decision(value, branch.name, sorted(acting))

    def among(choices: Sequence[int]) -> Sequence[Tensor]:
        if len(choices) > 1:
            low, high = choices[: len(choices) // 2], choices[len(choices) // 2 :]
            return markers.choose(index < high[0], among(low), among(high), branch.name)
        results = acting[choices[0]]
        if not branch.is_open and len(acting) == len(sides):
            return results
        return markers.choose(op("Equal", index, choices[0]), results, failing(results), branch.name)

    return among(sorted(acting))
