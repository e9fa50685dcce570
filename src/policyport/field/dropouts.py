"""Readings that are missing, stuck or stale, and steps that come late."""

from collections.abc import Iterator

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.readings import UsualReadings
from policyport.contract.signature import Role
from policyport.field.findings import LogFinding, span, subject
from policyport.field.log import Log
from policyport.files.columns import TIME

_SHORTEST_STUCK, _LEAD_IN = 15, 8  # steps
_PLAINLY = 8  # times its rounding: a move that the log is sure to show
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
    specs = [
        x
        for x in manifest.signature.having(Role.OBSERVATION)
        if x.dtype == "float32"
        and log.values[x.name].shape[1] <= _MOST_ELEMENTS
        and manifest.sensor_of(x) != "command"
    ]
    moves = {x.name: _plain_moves(log, x.name) for x in specs}
    # Where nothing moves, the robot may simply be still.
    liveliness = sum((x.sum(axis=1) for x in moves.values()), np.zeros(len(log)))
    for spec in specs:
        name, values, known = spec.name, log.values[spec.name], usual.get(spec.name)
        repeats = np.vstack([np.zeros_like(values[:1], bool), values[1:] == values[:-1]]) & np.isfinite(
            values
        )
        repeats &= ~log.starts[:, np.newaxis] & ~log.gaps.get(name, np.False_)
        is_live = np.full(values.shape[1], manifest.sensor_of(spec) in _LIVE_SENSORS)
        if known and known.moving is not None:
            is_live = np.isin(np.arange(len(is_live)), known.moving)
        may_be_live = is_live | (known is None or known.moving is None)
        space = manifest.spaces_by_name()[name]
        is_saturated = (values <= np.ravel(space.low)) | (values >= np.ravel(space.high))
        stuck = np.zeros_like(repeats)
        for at in np.flatnonzero(may_be_live & (repeats.sum(axis=0) >= _SHORTEST_STUCK)).tolist():
            for start, stop in _long_runs(repeats[:, at] & ~is_saturated[:, at]):
                before = moves[name][max(start - _LEAD_IN, 0) : start, at]
                is_abrupt = (
                    start > _LEAD_IN
                    and before.mean() > 0.6
                    and (is_live[at] or _seldom_rests(repeats[:start, at]))
                )
                is_dead = (
                    is_live[at]
                    and repeats[~log.starts, at][1:].all()
                    and _would_show(log, name, at, known, moves[name])
                )
                if (is_abrupt or is_dead) and (
                    np.mean(liveliness[start:stop] > 0) > 0.8 or (is_abrupt and repeats[start:stop].all())
                ):
                    stuck[start - 1 : stop, at] = True
        if stuck.any():
            elements, (first, last) = np.flatnonzero(stuck.any(axis=0)), span(stuck.any(axis=1))
            text = f"{subject(manifest, name, elements, len(is_live))} is stuck at one value, from step {first} to {last}."
            yield LogFinding(name, "stuck", text, (first, last), elements.tolist(), {"logged": values})
        elif len(stale := _stale(repeats, moves[name], may_be_live)):
            share = repeats[:, stale].all(axis=1)
            text = (
                f"{subject(manifest, name, stale, len(is_live))} comes late: {share.mean():.0%} of the steps "
                "repeat the reading before, as from a sensor that is slower than the policy."
            )
            yield LogFinding(name, "late", text, span(share), stale.tolist(), {"logged": values})


def _plain_moves(log: Log, name: str) -> np.ndarray:
    values = np.nan_to_num(log.values[name], posinf=0, neginf=0)
    least = _PLAINLY * (log.slack[name] + 2.0**-23 * np.abs(values))
    return np.asarray(np.abs(np.diff(values, axis=0, prepend=values[:1])) > least)


def _long_runs(holds: np.ndarray) -> np.ndarray:
    runs = np.flatnonzero(np.diff(holds, prepend=False, append=False)).reshape(-1, 2)
    return runs[runs[:, 1] - runs[:, 0] >= _SHORTEST_STUCK]


def _seldom_rests(repeats: np.ndarray) -> bool:
    """A contact or a goal holds still by its nature."""
    return len(repeats) >= 2 * _SHORTEST_STUCK and bool(repeats.mean() < 0.02)


def _would_show(log: Log, name: str, at: int, known: UsualReadings | None, moves: np.ndarray) -> bool:
    """Say whether the log's rounding is fine enough for this element's usual movement."""
    slack = float(log.slack[name][0, at])
    return known.std[at] > _PLAINLY**2 * slack if known else slack < 1e-4 or bool(moves.mean() > 0.7)


def _stale(repeats: np.ndarray, moves: np.ndarray, may_be_live: np.ndarray) -> np.ndarray:
    """List the elements that jump and hold by turns, all in the same steps."""
    share, turns = repeats.mean(axis=0), np.diff(repeats, axis=0).sum(axis=0)
    holds = (
        may_be_live
        & (_STALE[0] < share)
        & (share < _STALE[1])
        & (turns > max(2 * _SHORTEST_STUCK, len(repeats) / 10))
    )
    holds &= moves.sum(axis=0) > 0.7 * (~repeats).sum(axis=0)
    is_together = holds.sum() > 1 and repeats[:, holds].all(axis=1).mean() > 0.9 * share[holds].min()
    return np.flatnonzero(holds & is_together)
