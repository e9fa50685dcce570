"""Whether a policy takes a log's actions, allowing for all that the log leaves open.

Rounding, gaps and an unknown state at the start each move the action by an amount that only the policy knows.
So further lanes replay the log with those shaken, and a step may differ by as much as the lanes do.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from policyport.contract.trace import Arrays
from policyport.field.log import ACTION, Log
from policyport.field.player import Player

_SHAKEN, _SHAKE = 8, 4  # lanes, in opposite pairs; and how many times its slack each number is moved
_LAST_BITS = 2.0**-22  # in which engines differ
_OTHER_STATES, _STATE_MARGIN = 4, 8  # lanes that open otherwise; and how many times their spread is allowed
_VAGUEST = 0.2  # of the action's scale. A step that is allowed more shows nothing.
_CHUNK, _OPENING, _FIRST_STEPS = 256, 48, 4


@dataclass(frozen=True)
class Agreement:
    """Each array has a row for each step that was replayed."""

    actions: np.ndarray  # the policy's
    errors: np.ndarray  # [steps, elements], as a share of the scale, and 1 for another choice
    allowed: np.ndarray
    is_judged: np.ndarray
    opening: Arrays  # the state from which it was played
    spare_share: float = 0.0  # of the steps, that may differ

    @property
    def differs(self) -> np.ndarray:
        return np.asarray(self.errors.max(axis=1) > self.allowed)

    @property
    def holds(self) -> bool:
        return bool(self.differs.sum() <= self.spare_share * len(self.allowed))


@dataclass(frozen=True)
class Referee:
    player: Player
    tolerance: float
    spare_share: float = 0.0  # of discrete actions that may differ, as in lower precision

    def judge(self, log: Log, patience: int = 0) -> Agreement:
        """Replay the log, and stop some `patience` steps after the first that differs."""
        opening = self.player.fresh()
        is_known = log.starts[0] or not self.player.has_state
        if not (is_known or log.states_first_start):  # it may well start with an episode
            first = self._replay(log.part(0, _FIRST_STEPS), [opening], _SHAKEN, 0)
            is_known = first.is_judged.all() and not first.differs.any()
        if not is_known:
            return self._replay(log, self._openings(log), _SHAKEN, patience)
        exact = self._replay(log, [opening], 0, 0)
        return exact if exact.holds else self._replay(log, [opening], _SHAKEN, patience)

    def _openings(self, log: Log) -> list[Arrays]:
        """Give states that the log might start from: some that it leads to, with the clock that fits best."""
        player, part, states = self.player, log.part(0, _OPENING), []
        state = player.fresh()
        for number in range(_OTHER_STATES):  # at uneven times, so that a gait is met in several phases
            state = player.play_alone(log.part(0, 17 + 12 * number), state)[1]
            states.append({name: np.nan_to_num(x) for name, x in state.items()})
        states.append(player.fresh())  # the log may start just after an episode did
        for name, clocks in player.clocks.items():
            lanes = {key: x.repeat(len(clocks), axis=0) for key, x in states[0].items()} | {name: clocks}
            errors = player.play_alone(part, lanes)[0] - part.values[ACTION][:, np.newaxis]
            best = np.nan_to_num(np.abs(errors[len(part) // 2 :])).mean(axis=(0, 2)).argmin()
            states = [state | {name: clocks[[best]]} for state in states]
        return states

    def _replay(self, log: Log, openings: list[Arrays], shaken: int, patience: int) -> Agreement:
        chunks, first = [], None
        spare = self.spare_share if self.player.is_discrete.all() else 0.0
        for start, chunk in self._chunks(log, openings, shaken):
            chunks.append(chunk)
            if first is None and not spare and chunk.differs.any():
                first = start
            if first is not None and start >= first + patience:
                break
        fields = ("actions", "errors", "allowed", "is_judged")
        actions, errors, allowed, is_judged = (
            np.concatenate([getattr(x, f) for x in chunks]) for f in fields
        )
        return Agreement(actions, errors, allowed, is_judged, openings[0], spare)

    def _chunks(self, log: Log, openings: list[Arrays], shaken: int) -> Iterator[tuple[int, Agreement]]:
        player, rng, first = self.player, np.random.default_rng(0), openings[0]
        state = {name: np.concatenate([x[name] for x in [first] * shaken + openings]) for name in first}
        longest = min(_CHUNK if player.has_state else 16 * _CHUNK, player.rows_at_once)
        start = 0
        while start < len(log):  # in short parts at first, since most wrong causes fail at once
            part = log.part(start, start + min(max(start, _OPENING), longest))
            lanes = {name: _lanes(part, name, shaken, len(openings), rng) for name in part.values}
            actions, state = player.play(lanes, part.starts, state)
            yield start, self._compared(part, actions, shaken)
            start += len(part)

    def _compared(self, log: Log, lanes: np.ndarray, shaken: int) -> Agreement:
        own, logged, is_discrete = lanes[:, shaken], log.values[ACTION], self.player.is_discrete
        scale = self.player.scale_of(own)
        is_missing = np.isnan(logged)
        errors = np.nan_to_num(
            (np.abs(own - logged) - np.where(is_discrete, 0, log.slack[ACTION])) / scale, nan=np.inf
        )
        errors = np.where(is_missing, 0, np.where(is_discrete, own != logged, errors.clip(min=0)))
        spreads = np.nan_to_num(np.abs(lanes - own[:, np.newaxis]) / scale[:, np.newaxis], nan=np.inf).max(
            axis=2
        )
        spreads[:, shaken:] *= _STATE_MARGIN
        allowed = spreads.max(axis=1)
        if not is_discrete.all():  # a few lanes can miss the worst direction, but seldom thrice running
            allowed = np.max([np.pad(allowed, 1, "edge")[at : at + len(own)] for at in range(3)], axis=0)
        allowed = np.where(log.is_open, np.inf, allowed)
        is_judged = (allowed < _VAGUEST) & ~is_missing.any(axis=1)
        return Agreement(own, errors, allowed + (0 if is_discrete.all() else self.tolerance), is_judged, {})


def _lanes(log: Log, name: str, shaken: int, plain: int, rng: np.random.Generator) -> np.ndarray:
    lanes = np.repeat(log.values[name][:, np.newaxis], shaken + plain, axis=1)
    if shaken and name in log.slack:
        slack = log.slack[name] + _LAST_BITS * np.abs(np.nan_to_num(log.values[name], posinf=0, neginf=0))
        signs = rng.integers(2, size=lanes[:, : shaken // 2].shape, dtype=np.int8) * 2 - 1
        lanes[:, :shaken] += _SHAKE * slack[:, np.newaxis] * np.concatenate([signs, -signs], axis=1)
    return lanes
