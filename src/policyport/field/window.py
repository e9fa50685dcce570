"""The few steps of a log on which thousands of mistakes can be tried at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyport.contract.trace import Arrays
from policyport.field.agreement import Agreement
from policyport.field.changes import Change
from policyport.field.log import ACTION, Log
from policyport.field.mistakes import LONGEST_DELAY
from policyport.field.player import Player

Trial = Sequence[Change]

_STEPS, _DISCRETE_STEPS = 32, 256
_SETTLED = 50  # agreeing steps, after which an unknown opening state no longer matters
_WARM_UP = 20
_LIKELY_CLOCKS = 5  # since a mistake, and above all a delay, moves the best one
_CLOCKS = 20  # at which every trial is glanced at
_MOST_VALUES = 2**24  # in the lanes of one call
_WORST = 1e3


class BudgetSpent(Exception):
    pass


@dataclass
class Budget:
    multiplications: float = 2e12
    _LEAST_PER_ROW = 20_000  # what a step costs around a tiny network

    def spend(self, rows: int, work: int) -> None:
        self.multiplications -= rows * (work + self._LEAST_PER_ROW)
        if self.multiplications < 0:
            raise BudgetSpent


@dataclass(frozen=True)
class Window:
    player: Player
    log: Log
    first: int  # the step at which playing starts
    state: Arrays
    steps: int
    budget: Budget
    settling: int = 0  # the steps after which an unknown state no longer matters
    warm_up: int = 0  # the steps that are played before any is scored

    @staticmethod
    def at_first_difference(player: Player, log: Log, found: Agreement) -> Window:
        in_whole_episodes = found.differs & log.starts[log.episode_starts()[: len(found.differs)]]
        step = int(
            (in_whole_episodes if player.has_state and in_whole_episodes.any() else found.differs).argmax()
        )
        start, state = int(log.episode_starts()[step]), found.opening
        steps = _DISCRETE_STEPS if player.is_discrete.all() else _STEPS
        if player.has_state and not log.starts[start] and found.is_judged[:step].sum() < _SETTLED:
            is_settled = found.allowed <= 2 * np.median(found.allowed[len(found.allowed) // 2 :])
            settling = min(int(is_settled.argmax()) + LONGEST_DELAY, len(log) // 2)
            return Window(player, log, 0, state, steps, Budget(), settling, min(settling, _WARM_UP))
        for first in range(start, step, player.rows_at_once) if player.has_state else ():
            state = player.play_alone(log.part(first, min(first + player.rows_at_once, step)), state)[1]
        first = step if player.has_state else max(min(step, len(log) - steps), 0)
        return Window(player, log, first, state, steps, Budget())

    def with_likely_clocks(self, trials: Sequence[Trial]) -> list[Window]:
        """Where the phase of the gait is not known, give the few at which any of `trials` does best."""
        if not (self.settling and self.player.clocks):
            return [self]
        ((name, clocks),) = self.player.clocks.items()
        windows = [replace(self, state=self.state | {name: clock[np.newaxis]}) for clock in clocks]
        glances = [
            replace(x, warm_up=2, steps=4).scores(trials) for x in windows[:: len(windows) // _CLOCKS + 1]
        ]
        few = [trials[0], *(trials[at] for at in np.argsort(np.min(glances, axis=0))[:3])]
        return sorted(windows[:: len(windows) // (20 * _CLOCKS) + 1], key=lambda x: x.scores(few).min())[
            :_LIKELY_CLOCKS
        ]

    def longer(self, steps: int) -> Window:
        """Give a window for fitting, which needs a state that has settled further."""
        return replace(self, warm_up=self.settling, steps=max(steps, self.steps))

    def scores(self, trials: Sequence[Trial]) -> np.ndarray:
        """Score each trial, the lower the better. The root keeps a few bad steps from deciding."""
        return np.concatenate(
            [np.sqrt(np.sqrt(np.square(x).mean(axis=2))).mean(axis=1) for x in self._batches(trials)]
        )

    def errors(self, trials: Sequence[Trial]) -> np.ndarray:
        """Give each trial's errors as one row."""
        return np.concatenate(list(self._batches(trials))).reshape(len(trials), -1)

    def _batches(self, trials: Sequence[Trial]) -> Iterator[np.ndarray]:
        lead = min(self.first, LONGEST_DELAY)
        part = self.log.part(self.first - lead, self.first + self.warm_up + self.steps + LONGEST_DELAY)
        played = slice(lead, lead + self.warm_up + self.steps)
        size = max(_MOST_VALUES // sum(x.size for x in part.values.values()), 1)
        for start in range(0, len(trials), size):
            yield self._errors(part, played, trials[start : start + size])

    def _errors(self, part: Log, played: slice, trials: Sequence[Trial]) -> np.ndarray:
        """Give [trials, steps, elements]."""
        self.budget.spend(len(trials) * len(part.starts[played]), self.player.manifest.work)
        firsts = part.episode_starts()
        lanes = {
            name: np.repeat(x[played, np.newaxis], len(trials), axis=1) for name, x in part.values.items()
        }
        for lane, trial in enumerate(trials):
            values = dict(part.values)
            for change in trial:
                for name in change.tensors:
                    values[name] = change.of(values[name], firsts)
                    lanes[name][:, lane] = values[name][played]
        state = {name: x.repeat(len(trials), axis=0) for name, x in self.state.items()}
        actions, logged = self.player.play(lanes, part.starts[played], state)[0], lanes[ACTION]
        errors = np.where(
            self.player.is_discrete, actions != logged, np.nan_to_num(actions, nan=_WORST) - logged
        )
        errors[part.is_open[played]] = 0
        return np.nan_to_num(errors[self.warm_up :]).clip(-_WORST, _WORST).swapaxes(0, 1).astype(float)
