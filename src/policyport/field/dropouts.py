"""Readings that are missing, stuck or stale, and steps that come late."""

from collections.abc import Iterator

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.readings import UsualReadings
from policyport.contract.signature import Role, TensorSpec
from policyport.field.findings import LogFinding, span, subject
from policyport.field.log import Log
from policyport.files.columns import TIME

_SHORTEST_STUCK, _LEAD_IN = 15, 8  # steps
_PLAINLY = 8  # times its rounding: a move that the log is sure to show
_LEAST_MOVEMENT = 0.005  # of a sensor of a robot that moves
_MOST = 0.7  # of the steps
_STALE = (0.25, 0.95)  # the share of steps that repeat the one before
_LIVE_SENSORS = ("orientation", "angular_velocity", "linear_velocity", "joint_position", "joint_velocity")
_MOST_ELEMENTS = 1024
_LATE, _OFF_RATE = 1.6, 0.15  # of the period


def gaps(manifest: Manifest, log: Log) -> Iterator[LogFinding]:
    for name, missing in log.gaps.items():
        elements, steps = np.flatnonzero(missing.any(axis=0)), np.asarray(missing.any(axis=1))
        named = subject(manifest, name, elements, missing.shape[1])
        text = f"{named} is NaN, infinite or empty in {steps.sum():,} steps, first at step {steps.argmax()}."
        curves = {"logged": np.where(missing, np.nan, log.values[name])}
        yield LogFinding(name, "NaN", text, span(steps), elements.tolist(), curves)


def late_steps(manifest: Manifest, log: Log) -> Iterator[LogFinding]:
    if not manifest.controller or log.times is None:
        return
    lengths, period = np.diff(log.times.astype(float), prepend=np.nan), manifest.controller.period
    is_timed = np.isfinite(lengths) & ~log.starts
    if not is_timed.any() or (usual := float(np.median(lengths[is_timed]))) <= 0:
        return
    if (lengths[is_timed] == 1).all():  # it counts steps
        return
    unit = 1000.0 ** round(np.log10(usual / period) / 3)  # seconds, milliseconds and so on
    lengths, usual = np.where(is_timed, lengths / unit, np.nan), usual / unit
    curves = {"seconds since the step before": lengths[:, np.newaxis]}
    if abs(usual / period - 1) > _OFF_RATE:
        text = f"The steps are {usual:.3g} s apart, but the policy acts every {period:g} s."
        yield LogFinding(TIME, "another rate", text, span(is_timed), [], curves)
    elif (late := lengths > _LATE * period).any():
        text = f"{late.sum():,} steps come late, by up to {np.nanmax(lengths) - period:.3g} s."
        yield LogFinding(TIME, "late", text, span(late), [], curves)


def stuck_or_stale(manifest: Manifest, log: Log, usual: dict[str, UsualReadings]) -> Iterator[LogFinding]:
    motions = [
        _Motion(manifest, log, spec, usual.get(spec.name))
        for spec in manifest.signature.having(Role.OBSERVATION)
        if spec.dtype == "float32"
        and log.values[spec.name].shape[1] <= _MOST_ELEMENTS
        and manifest.sensor_of(spec) != "command"
    ]
    is_lively = np.any([np.zeros(len(log), bool), *(x.moves.any(axis=1) for x in motions)], axis=0)
    for motion in motions:
        name, stuck = motion.name, motion.stuck(is_lively)
        size, curves = stuck.shape[1], {"logged": log.values[name]}
        if len(elements := np.flatnonzero(stuck.any(axis=0))):
            first, last = span(np.asarray(stuck.any(axis=1)))
            text = f"{subject(manifest, name, elements, size)} is stuck from step {first} to {last}."
            yield LogFinding(name, "stuck", text, (first, last), elements.tolist(), curves)
        elif len(elements := motion.stale()):
            is_old = np.asarray(motion.repeats[:, elements].all(axis=1))
            text = (
                f"{subject(manifest, name, elements, size)} comes late: {is_old.mean():.0%} of the steps "
                "repeat the reading before, as from a sensor that is slower than the policy."
            )
            yield LogFinding(name, "late", text, span(is_old), elements.tolist(), curves)


class _Motion:
    """How one input changes from step to step. A contact or a goal holds still by its nature."""

    def __init__(self, manifest: Manifest, log: Log, spec: TensorSpec, known: UsualReadings | None) -> None:
        self.name, self._known, self._slack = spec.name, known, log.slack[spec.name][0]
        values, space = log.values[spec.name], manifest.spaces_by_name()[spec.name]
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        steps = np.abs(np.diff(finite, axis=0, prepend=finite[:1]))
        self._follows = ~log.starts & (np.arange(len(log)) > 0)
        least = np.where(steps > 0, steps, np.inf).min(axis=0)  # a tick, if it is an encoder's
        ticks = np.where(
            (steps < 1.5 * least).sum(axis=0) > (steps == 0).sum(axis=0) + _LEAD_IN, least / 2, 0
        )
        self.moves = steps > _PLAINLY * np.maximum(log.slack[spec.name] + 2.0**-23 * np.abs(finite), ticks)
        self.repeats = (steps == 0) & self._follows[:, np.newaxis] & ~log.gaps.get(spec.name, np.False_)
        self.repeats &= (np.ravel(space.low) < values) & (values < np.ravel(space.high))  # else it saturates
        is_sensor = manifest.sensor_of(spec) in _LIVE_SENSORS
        moving = known.moving if known and not is_sensor else None
        self._is_live = np.isin(np.arange(values.shape[1]), moving or []) | is_sensor
        self._may_be_live = self._is_live | (moving is None)

    def stuck(self, is_lively: np.ndarray) -> np.ndarray:
        """Say where an element stops dead. Where nothing else `is_lively`, the robot may simply be still."""
        stuck = np.zeros_like(self.repeats)
        for at in np.flatnonzero(self._may_be_live & (self.repeats.sum(axis=0) >= _SHORTEST_STUCK)).tolist():
            runs = np.flatnonzero(np.diff(self.repeats[:, at], prepend=False, append=False)).reshape(-1, 2)
            never_moves = self._never_moves(at)
            for start, stop in runs[runs[:, 1] - runs[:, 0] >= _SHORTEST_STUCK].tolist():
                is_abrupt, is_alone = self._stops_abruptly(at, start), is_lively[start:stop].mean() > _MOST
                is_frozen = is_abrupt and self.repeats[start:stop].all()
                if is_frozen or (is_alone and (is_abrupt or never_moves)):
                    stuck[start - 1 : stop, at] = True
        return stuck

    def stale(self) -> np.ndarray:
        """List the elements that jump and hold by turns, all in the same steps."""
        repeats = self.repeats
        share, turns = repeats.mean(axis=0), np.diff(repeats, axis=0).sum(axis=0)
        holds = self._may_be_live & (_STALE[0] < share) & (share < _STALE[1])
        holds &= turns > max(2 * _SHORTEST_STUCK, len(repeats) / 10)
        holds &= self.moves.sum(axis=0) > _MOST * (~repeats).sum(axis=0)
        is_together = holds.sum() > 1 and repeats[:, holds].all(axis=1).mean() > _MOST * share[holds].min()
        return np.flatnonzero(holds & is_together)

    def _stops_abruptly(self, at: int, step: int) -> bool:
        never_rested = step >= 2 * _SHORTEST_STUCK and not self.repeats[:step, at].any()
        was_moving = step > _LEAD_IN and self.moves[step - _LEAD_IN : step, at].mean() > _MOST
        return bool(was_moving and (self._is_live[at] or never_rested))

    def _never_moves(self, at: int) -> bool:
        """Say whether it is dead from the start, in a log that is fine enough to show its usual movement."""
        usual = self._known.std[at] if self._known else _LEAST_MOVEMENT
        would_show = usual > _PLAINLY**2 * self._slack[at] or self.moves.mean() > _MOST
        return bool(self._is_live[at] and would_show and self.repeats[self._follows, at].all())
