"""Judging a file by its return: playing it and the original on the same seeds, until the loss is decided."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import Leaf, has_range, leaves
from policyport.contract.trace import Arrays
from policyport.environments import Episode
from policyport.runtime.runners import Runner
from policyport.verification.closed_loop import ClosedLoop

_log = logging.getLogger(__name__)
FIRST_SEED = 2_000_000
MOST_EPISODES, MOST_STEPS = 10_000, 2_000_000  # for the original's gain, and for each file that is tried
_FLAT_STEPS = 50_000  # if no action has changed a return by then, the environment rewards none
_FEWEST_EPISODES = 40
_GROWTH = 1.25  # between one look at the interval and the next
# At each look, so that over all of them a loss at the limit passes less than once in twenty.
_SIGMAS = 3


@dataclass(frozen=True)
class Loss:
    """The return that a file loses, as a share of the original's gain over a random policy."""

    share: float
    low: float
    high: float
    limit: float
    episodes: int

    @property
    def passed(self) -> bool:
        return self.high <= self.limit

    @property
    def verdict(self) -> str:
        return "passed" if self.passed else "failed" if self.low > self.limit else "undecided"

    def __str__(self) -> str:
        interval = f"{self.low:.1%} to {self.high:.1%} after {self.episodes:,} episodes"
        undecided = ", so that is undecided" if self.verdict == "undecided" else ""
        return (
            f"loses {self.share:.1%} of the original's gain over a random policy ({interval}), "
            f"and the limit is {self.limit:.1%}{undecided}"
        )


def decide(
    losses_of: Callable[[int], np.ndarray], limit: float, budget: int, seeks_gain: bool = False
) -> Loss:
    """Ask for the losses of ever more episodes, until their interval lies on one side of `limit`.

    With `seeks_gain`, go on while a gain beyond the limit shows, but is not yet sure.
    """
    episodes = _FEWEST_EPISODES
    while True:
        losses = losses_of(episodes)
        # A rare fall may not have shown yet, so the upper end counts one more episode that loses it all.
        feared = np.append(losses, 1.0)
        low, high = losses.mean() - _margin(losses, episodes), feared.mean() + _margin(feared, episodes + 1)
        loss = Loss(float(losses.mean()), float(low), float(high), limit, episodes)
        is_hopeless = episodes >= 2 * _FEWEST_EPISODES and max(low, 0) + _margin(losses, budget) > limit
        may_gain = seeks_gain and loss.share < -limit and high >= 0
        if episodes >= budget or (not may_gain and (loss.verdict != "undecided" or is_hopeless)):
            return loss
        episodes = min(math.ceil(episodes * _GROWTH), budget)


def _margin(values: np.ndarray, episodes: int) -> float:
    return _SIGMAS * float(values.std(ddof=1)) / math.sqrt(episodes)


class NoGain(InputError):
    """The original plays no better than a random policy, so its return cannot judge a file."""


class ReturnTrial:
    """Holds the original's episodes, with which every file is compared. Its float32 master plays those."""

    def __init__(self, loop: ClosedLoop, master: Runner) -> None:
        self._loop = loop
        self._original = _Player(loop, master)
        _log.info(f"Playing {loop.env.name} in float32, and at random")
        self._random = _Player(loop, _random_runner(loop.manifest, np.random.default_rng(0)))
        self._budget = self._original.budget()
        self._gain_episodes = self._find_gain()
        self._random_return = float(self._random.returns(self._gain_episodes).mean())

    def _find_gain(self) -> int:
        """Play more episodes until the original's gain is clear. Gives their number, or raises NoGain."""
        episodes, budget = _FEWEST_EPISODES, min(self._budget, self._random.budget())
        while True:
            ours, theirs = self._original.returns(episodes), self._random.returns(episodes)
            gain, margin = float((ours - theirs).mean()), _margin(ours - theirs, episodes)
            if gain > margin:
                return episodes
            is_flat = np.array_equal(ours, theirs) and self._original.steps >= _FLAT_STEPS
            if episodes >= budget or gain + margin < 0 or is_flat:
                raise NoGain(
                    f"In {episodes:,} episodes of {self._loop.env.name} the original's mean return is "
                    f"{ours.mean():.4g}, and a random policy's {theirs.mean():.4g}, so it has no clear gain "
                    "of which to lose a share. Check the environment, or pass --max-error without "
                    "--max-loss, to judge the actions instead."
                )
            episodes = min(math.ceil(episodes * _GROWTH), budget)
            _log.info(f"Playing {episodes:,} episodes of {self._loop.env.name} in float32, and at random")

    def judge(
        self, name: str, runner: Runner, limit: float, loop: ClosedLoop | None = None
    ) -> tuple[Loss, dict[str, float]]:
        """Decide the runner's loss, and return it with the mean returns on the seeds that were played.

        Another policy than the original plays in a `loop` of its own, and may prove better.
        """
        export = _Player(loop or self._loop, runner)

        def losses_of(episodes: int) -> np.ndarray:
            _log.info(f"Playing {episodes:,} episodes of {self._loop.env.name} with {name}")
            return (self._original.returns(episodes) - export.returns(episodes)) / self.gain(episodes)

        loss = decide(losses_of, limit, self._budget, seeks_gain=loop is not None)
        original, own = (float(player.returns(loss.episodes).mean()) for player in (self._original, export))
        return loss, {"export": own, "float32": original, "random": self._random_return}

    def gain(self, episodes: int) -> float:
        """Give the unit of a loss over so many episodes."""
        return abs(
            float(self._original.returns(max(episodes, self._gain_episodes)).mean()) - self._random_return
        )


class _Player:
    def __init__(self, loop: ClosedLoop, runner: Runner) -> None:
        self._loop, self._runner = loop, runner
        self.episodes: list[Episode] = []

    @property
    def steps(self) -> int:
        return sum(episode.steps for episode in self.episodes)

    def budget(self) -> int:
        """Say how many episodes of this player a verdict may take."""
        self.returns(_FEWEST_EPISODES)
        return min(MOST_STEPS * len(self.episodes) // self.steps, MOST_EPISODES)

    def returns(self, count: int) -> np.ndarray:
        """Return the returns of `count` seeds. A robot's says how well it followed its command."""
        for number in range(len(self.episodes), count):
            self.episodes.append(self._loop.episode(self._runner, FIRST_SEED + number))
        return np.array([x.walk.score if x.walk else x.total_reward for x in self.episodes[:count]])


def _random_runner(manifest: Manifest, rng: np.random.Generator) -> Runner:
    """Act uniformly within the bounds and the mask, and by a standard normal where there is no bound."""
    signature, spaces = manifest.signature, leaves(manifest.action_space)
    masks = [spec for spec in signature.inputs if spec.mask_groups]

    def run(inputs: Mapping[str, np.ndarray]) -> Arrays:
        outputs = {after.name: inputs[before.name] for before, after in signature.state_pairs}
        allowed = [
            np.flatnonzero(group)
            for mask in masks
            for group in np.split(inputs[mask.name].ravel(), np.cumsum(mask.mask_groups)[:-1])
        ]
        for spec in signature.having(Role.ACTION):
            leaf = spaces[spec.path]
            if spec.dtype != "float32" and len(allowed) >= leaf.low.size:
                action = leaf.low.ravel() + [rng.choice(allowed.pop(0)) for _ in leaf.low.flat]
            else:
                action = _draw(leaf, rng)
            outputs[spec.name] = np.asarray(action, spec.dtype).reshape(1, *spec.shape)
        return outputs

    return run


def _draw(leaf: Leaf, rng: np.random.Generator) -> np.ndarray:
    bounded = has_range(leaf)
    low, high = np.where(bounded, leaf.low, 0), np.where(bounded, leaf.high, 0)
    within = rng.uniform(low, high) if leaf.dtype == "float32" else np.floor(rng.uniform(low, high + 1))
    return np.where(bounded, within, rng.standard_normal(leaf.shape).clip(leaf.low, leaf.high))
