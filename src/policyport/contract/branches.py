"""The places where a policy's own code branches, as the frontends, the graph and the checks all name them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it imports numpy, which --help does without
    from policyport.contract.noise import GivenNoise

YES_OR_NO = (1, 0)
Forced = Mapping[str, int]  # the side to take, whatever the values say, by the name of each branch
# Gives the most iterations for the loop at a place, which has no bound of its own. It may ask the user.
LoopLimit = Callable[[str], int]


@dataclass(frozen=True)
class Forcing:
    """How the checks can make the original take a side."""

    names: Collection[str]  # of the branches that this works for
    taking: Callable[[Forced], AbstractContextManager[object]]  # inside which the reference takes those sides


class Steering:
    """The sides and the noise that a reference is to take at present, if it runs a copy of its graph."""

    def __init__(self) -> None:
        self.forced: tuple[tuple[str, int], ...] = ()
        self.noise: GivenNoise | None = None

    @contextmanager
    def taking(self, forced: Forced) -> Iterator[None]:
        self.forced = tuple(forced.items())
        try:
            yield
        finally:
            self.forced = ()

    @contextmanager
    def drawing(self, noise: "GivenNoise") -> Iterator[None]:
        self.noise = noise
        try:
            yield
        finally:
            self.noise = None


@dataclass(frozen=True)
class Decision:
    """One branch, as one step took it."""

    name: str
    side: int
    margin: float | None = None  # how far a condition is above the point where it turns true, if that shows


@dataclass(frozen=True)
class SideCoverage:
    side: str
    steps: int  # on which the targets were compared as the policy took it by itself
    forced_steps: int = 0


@dataclass(frozen=True)
class BranchCoverage:
    name: str
    sides: tuple[SideCoverage, ...]
    near_threshold: int = 0  # of those steps, the ones that were placed just beside a change of side


def side_name(side: int, sides: tuple[int, ...]) -> str:
    return str(bool(side)).lower() if sides == YES_OR_NO else str(side)
