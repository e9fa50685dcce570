"""Readings that lie outside those of training, and what would bring them in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from policyport.contract.controller import Controller
from policyport.contract.manifest import Manifest
from policyport.contract.readings import UsualReadings
from policyport.contract.signature import Role, TensorSpec
from policyport.field.changes import DEGREES, Change
from policyport.field.describing import figures
from policyport.field.findings import LogFinding, span, subject
from policyport.field.log import Log

_SIGMAS = 5  # of a normaliser's
_SPANS = 4  # of what a few episodes saw, on each side of that
_OFTEN, _MOSTLY, _ALWAYS = 0.1, 0.5, 0.97  # shares of the steps
_SPIKE = 50  # times the range's half width, which is too far even once
_FEWEST_STEPS, _FIRST_STEPS = 5, 2
_FACTORS = (DEGREES, 10.0, 100.0, 1000.0, 1e4, 1e6)
_DEGREES_ARE_LIKELY = 1.0  # how much further off, in the log of the factor, degrees may be and still be named
# What no legged robot's sensor exceeds for long, and its usual size. Positions count from the default pose.
_SENSORS = {
    "joint_position": (np.pi, 0.15),
    "joint_velocity": (50.0, 1.5),
    "angular_velocity": (12.0, 0.5),
    "linear_velocity": (10.0, 0.5),
    "command": (8.0, 0.5),
}
_WALKERS_REACH, _BEYOND_A_WALK, _PAST_A_LIMIT = 1.3, 0.6, 0.3  # radians


@dataclass(frozen=True)
class Band:
    """Where each element of an input may lie, and where it usually does."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    share: float = _OFTEN  # of the steps that may lie outside
    has_one_unit: bool = False

    def excludes(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values < self.low) | (values > self.high))

    def offenders(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self.excludes(values).mean(axis=0) > self.share)

    def takes(self, fix: Change, values: np.ndarray) -> bool:
        """Say whether the fix brings the values in. A robot may flail after its first steps."""
        first = values[:_FIRST_STEPS]
        mends_first = (
            self.has_one_unit and self.offenders(first).any() and not self.offenders(fix.of(first)).any()
        )
        lenient = replace(self, share=_MOSTLY) if self.has_one_unit else self
        return bool(mends_first or not lenient.offenders(fix.of(values)).any())


def bands(manifest: Manifest, usual: Mapping[str, UsualReadings]) -> dict[str, Band]:
    found = {}
    for spec in manifest.signature.having(Role.OBSERVATION):
        sensor = manifest.sensor_of(spec)
        if manifest.controller and sensor in _SENSORS:
            found[spec.name] = _of_sensor(manifest.controller, sensor, spec.shape[0], usual.get(spec.name))
        elif spec.dtype == "float32" and sensor != "orientation":
            found[spec.name] = _of_observation(manifest, spec, usual.get(spec.name))
    return found


def _of_sensor(controller: Controller, sensor: str, size: int, walked: UsualReadings | None) -> Band:
    """Go by physics more than by the walks, which tried only some commands."""
    reach, typical = (np.full(size, x) for x in _SENSORS[sensor])
    if sensor in ("joint_position", "joint_velocity"):
        reach[list(controller.wheels)] = np.inf
    if sensor != "joint_position":
        return Band(-reach, reach, np.zeros(size), typical, has_one_unit=True)
    pose = np.array(controller.default_position)
    low, high = pose - reach, pose + reach
    if any(term.name == "command" for term in controller.observation):
        near = [pose - _WALKERS_REACH, pose + _WALKERS_REACH]
        if walked and walked.low and walked.high:
            near = [
                np.minimum(walked.low, pose) - _BEYOND_A_WALK,
                np.maximum(walked.high, pose) + _BEYOND_A_WALK,
            ]
        low, high = np.where(np.isinf(reach), [low, high], near)
    if controller.position_limits:
        limits = np.transpose(controller.position_limits)
        low, high = np.maximum(low, limits[0] - _PAST_A_LIMIT), np.minimum(high, limits[1] + _PAST_A_LIMIT)
    return Band(low, high, pose, typical, _MOSTLY, has_one_unit=True)


def _of_observation(manifest: Manifest, spec: TensorSpec, usual: UsualReadings | None) -> Band:
    space = manifest.spaces_by_name()[spec.name]
    low, high = (
        np.ravel(np.where(np.abs(x) < 1e30, x, np.sign(x) * np.inf)).astype(float)
        for x in (space.low, space.high)
    )
    is_bounded = np.isfinite(low) & np.isfinite(high)
    margin = 0.01 * np.where(is_bounded, high - low, 0)
    if usual is None:
        return Band(
            low - margin, high + margin, np.where(is_bounded, low.clip(-1e30) + 50 * margin, 0), 25 * margin
        )
    mean, std = np.array(usual.mean), np.array(usual.std)
    reach = _SIGMAS * std + 1e-3 * np.abs(mean)
    ends = [mean - reach, mean + reach]
    if usual.low and usual.high:
        seen = np.array([usual.low, usual.high])
        beyond = 0 if usual.is_from_normalizer else _SPANS * (seen[1] - seen[0])
        ends = [np.minimum(ends[0], seen[0] - beyond), np.maximum(ends[1], seen[1] + beyond)]
    if not usual.is_from_normalizer:
        # A few episodes show little of a goal, a command or a drift, and less than stated bounds do.
        is_shown = np.isin(np.arange(len(mean)), usual.moving or []) & ~is_bounded
        stated = [np.minimum(low - margin, usual.low or low), np.maximum(high + margin, usual.high or high)]
        ends = list(np.where(is_shown, ends, stated))
    return Band(ends[0], ends[1], mean, std)


def out_of_range(
    manifest: Manifest, log: Log, name: str, band: Band, is_usable: np.ndarray
) -> tuple[LogFinding, Change | None] | None:
    """Judge an input at the usable steps. Also gives the change that would bring it in range, if any."""
    values, slack = log.values[name], log.slack[name].min(axis=0)
    band, seen = replace(band, low=band.low - slack, high=band.high + slack), values[is_usable]
    if len(seen) < (1 if band.has_one_unit else _FEWEST_STEPS):
        return None
    wrong, fix, cause, remedy = band.offenders(seen), None, "out of range", ""
    if wrong.any():
        fits = (x for x in _fixes(name, seen, band, wrong) if band.takes(x[2], seen))
        cause, remedy, fix = next(fits, (cause, "", None))
    elif not (
        wrong := (np.abs(seen - band.mean) > _SPIKE * np.maximum(band.high - band.low, 0.1) / 2).any(axis=0)
    ).any():
        return None
    worst = int(np.where(wrong, band.excludes(seen).mean(axis=0), -1).argmax())
    elements = fix.elements(len(wrong)) if fix else np.flatnonzero(wrong)
    text = (
        f"{subject(manifest, name, elements, len(wrong))} is out of range: "
        f"{subject(manifest, name, [worst], len(wrong))} runs from {seen[:, worst].min():.3g} to "
        f"{seen[:, worst].max():.3g}, where {band.low[worst]:.3g} to {band.high[worst]:.3g} is expected. "
        f"{remedy}"
    )
    curves = {"logged": values} | ({"corrected": fix.of(values)} if fix else {})
    steps = span(band.excludes(values)[:, wrong].any(axis=1) & is_usable)
    return LogFinding(name, cause, text.strip(), steps, elements.tolist(), curves), fix


def _fixes(name: str, seen: np.ndarray, band: Band, wrong: np.ndarray) -> Iterator[tuple[str, str, Change]]:
    """Yield what might bring the `wrong` elements in range, the likeliest first."""
    sizes = np.sqrt(np.square(seen, dtype=float).mean(axis=0)) + 1e-30, np.hypot(band.mean, band.std) + 1e-30
    ratio = float(np.median(np.log(sizes[0] / sizes[1])[wrong]))
    if abs(ratio) < np.log(4):
        if (
            band.excludes(seen)[:, wrong].mean() < _ALWAYS
        ):  # it may have got there, as a robot that sinks does
            return
        yield "sign", "The opposite sign brings it in range.", Change((name,), np.where(wrong, -1, 1))
        shift = np.where(wrong, band.mean - np.median(seen, axis=0), 0)
        if band.has_one_unit:  # so it is the default pose
            for word, pose in (("added", band.mean), ("subtracted", -band.mean)):
                yield (
                    "offset",
                    f"It is in range once the default pose is {word}.",
                    Change((name,), offset=pose),
                )
        yield "offset", f"Adding {figures(shift[wrong])} brings it in range.", Change((name,), offset=shift)
        return
    factors = [x if ratio > 0 else 1 / x for x in _FACTORS]
    leeway = _DEGREES_ARE_LIKELY * (2 if band.has_one_unit else 1)
    nearness = [abs(np.log(x) - ratio) - (leeway if x == DEGREES else 0) for x in factors]
    if band.has_one_unit and ratio < 0:
        yield "offset", "It is in range once the default pose is added.", Change((name,), offset=band.mean)
    for factor in np.array(factors)[np.argsort(nearness)[:2]]:
        change = Change((name,), np.where(wrong | band.has_one_unit, 1 / factor, 1))
        if factor == DEGREES:
            yield "degrees", "It is in range if it is in degrees, and the policy takes radians.", change
        else:
            yield "scale", f"A scale of {1 / factor:.3g} brings it in range.", change
