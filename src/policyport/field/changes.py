"""A mistake, stated as the change that turns a log into what the policy really saw or gave."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyport.field.log import Log, spread_of

DEGREES = 180 / math.pi


@dataclass(frozen=True, eq=False)
class Change:
    """Step t becomes `scale * logged[t - delay][order] + offset`, in each of `tensors`."""

    tensors: tuple[str, ...]
    scale: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0
    order: np.ndarray | None = None
    delay: int = 0
    choices: Mapping[float, float] | None = None  # for a discrete action, instead: what each stands for

    def of(self, values: np.ndarray, episode_starts: np.ndarray | int = 0) -> np.ndarray:
        if self.choices:
            return np.select([values == x for x in self.choices], [*self.choices.values()], values).astype(
                "f4"
            )
        if self.delay:
            values = values[(np.arange(len(values)) - self.delay).clip(episode_starts, len(values) - 1)]
        if self.order is not None:
            values = values[:, self.order]
        if np.all(self.scale == 1) and np.all(self.offset == 0):
            return values
        return values * np.float32(self.scale) + np.float32(self.offset)

    def elements(self, size: int) -> np.ndarray:
        """List those that it changes."""
        if self.order is not None:
            return np.flatnonzero(self.order != np.arange(size))
        return np.flatnonzero(
            np.full(size, bool(self.delay or self.choices)) | (self.scale != 1) | (self.offset != 0)
        )


def changed(log: Log, changes: Sequence[Change]) -> Log:
    firsts = log.episode_starts()
    for change in changes:
        values, slack, is_open = dict(log.values), dict(log.slack), log.is_open
        # Near the ends of an episode, a delay reaches for steps that the log does not hold.
        source = np.arange(len(log)) - change.delay
        within = source.clip(0, len(log) - 1)
        is_lost = (source != within) | (firsts[within] != firsts)
        for name in change.tensors:
            values[name] = change.of(values[name], firsts)
            if name in slack:
                slack[name] = replace(change, scale=np.abs(change.scale), offset=0, choices=None).of(
                    slack[name], firsts
                )
                if change.delay:
                    slack[name] = np.where(is_lost[:, np.newaxis], spread_of(values[name]), slack[name])
        log = replace(log, values=values, slack=slack, is_open=is_open | is_open[within] | is_lost)
    return log
