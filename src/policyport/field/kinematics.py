"""A robot's sensors held against each other: each velocity must be the rate at which its position changes.

That needs no statistics, and shows signs, orders and delays that leave every reading in range.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.field.changes import DEGREES, Change
from policyport.field.describing import figures
from policyport.field.findings import LogFinding, element_labels, listed, span, subject
from policyport.field.log import Log

Suspect = tuple[LogFinding, Change | None]

_LONGEST_LAG, _FEWEST_STEPS, _MOST_STEPS = 10, 12, 20_000
_ALIKE, _UNLIKE = 0.8, 0.45  # correlations
_CLEARLY_BETTER = 0.08
_OTHER_SCALE = 1.7
_TILTED = 0.5  # the cosine of the tilt at which a robot has fallen
_QUATERNIONS = {
    "x, y, z, w": Change((), order=np.array([3, 0, 1, 2])),
    "z, w, x, y": Change((), order=np.array([1, 2, 3, 0])),
    "": Change((), np.array([1.0, -1, -1, -1])),
}


def uprightness(quaternions: np.ndarray) -> np.ndarray:
    """Give the cosine of the base's tilt."""
    squares = np.square(quaternions, dtype=float)
    return np.asarray(1 - 2 * squares[:, 1:3].sum(axis=1) / np.maximum(squares.sum(axis=1), 1e-12))


def before_falls(log: Log, orientation: str) -> np.ndarray:
    """Say which steps come before any fall of their episode. A log that is never upright has no fall."""
    is_down = uprightness(log.values[orientation]) < _TILTED
    falls = np.cumsum(is_down)
    firsts = log.episode_starts()
    is_up: np.ndarray = np.asarray(falls == (falls - is_down)[firsts])
    return is_up if is_up.any() else ~is_up


@dataclass(frozen=True)
class Kinematics:
    manifest: Manifest
    log: Log
    names: dict[str, str]  # of each sensor's tensor
    period: float

    def orientation(self) -> Iterator[Suspect]:
        name, everywhere = self.names["orientation"], (0, len(self.log) - 1)
        values = self.log.values[name]
        lengths = np.linalg.norm(values, axis=1)
        if (wrong := np.abs(lengths - 1) > 0.1).mean() > 0.05 and self._is_motion():
            text = f"{name} is no rotation: its length is {np.median(lengths[wrong]):.3g}, and a quaternion's is 1."
            yield LogFinding(name, "out of range", text, span(wrong), [0, 1, 2, 3], {"logged": values}), None
            return
        own, others = (
            self._fit(values),
            {x: change.of(values, np.zeros(1)) for x, change in _QUATERNIONS.items()},
        )
        order = max(others, key=lambda x: self._fit(others[x]))
        is_shown = self._fit(others[order]) > max(_ALIKE, own + 0.25) and self._is_upright(others[order])
        # Near a level pose, the inverse rotation and a gyroscope of the opposite sign look much alike.
        is_shown &= bool(order) or self._fit(others[order]) > -own
        reason = "Read so, it turns as the gyroscope says."
        if not is_shown and own < _UNLIKE and np.median(np.abs(values[:_FEWEST_STEPS, 3])) > 0.95:
            order, is_shown, reason = (
                "x, y, z, w",
                True,
                "Read as it is, the robot starts out facing backwards.",
            )
        if not is_shown and not self._is_upright(values):
            order = next((x for x in others if self._is_upright(others[x])), order)
            is_shown, reason = self._is_upright(others[order]), "Read as it is, the robot is never upright."
            if not is_shown:
                text = f"{name} never shows the robot upright. Check how the IMU is mounted."
                yield (
                    LogFinding(name, "out of range", text, everywhere, [0, 1, 2, 3], {"logged": values}),
                    None,
                )
        if is_shown:
            problem = (
                f"is in the order {order}, and the policy takes w, x, y, z"
                if order
                else "is the inverse rotation: x, y and z have the opposite sign"
            )
            curves, change = {"logged": values, "corrected": others[order]}, _QUATERNIONS[order]
            finding = LogFinding(
                name,
                "quaternion order" if order else "sign",
                f"{name} {problem}. {reason}",
                everywhere,
                change.elements(4).tolist(),
                curves,
            )
            yield finding, Change((name,), change.scale, order=change.order)

    def velocities(self) -> Iterator[Suspect]:
        names, values = self.names, self.log.values
        yield from self._compared(
            "angular_velocity", "orientation", self._turning(values[names["orientation"]])
        )
        yield from self._compared(
            "joint_velocity",
            "joint_position",
            np.diff(values[names["joint_position"]][:_MOST_STEPS], axis=0) / self.period,
        )

    def _compared(self, sensor: str, source: str, rates: np.ndarray) -> Iterator[Suspect]:
        name, other = self.names[sensor], self.names[source]
        values, size = self.log.values[name], rates.shape[1]
        likeness = {
            lag: self._correlations(rates, name, lag) for lag in range(-_LONGEST_LAG, _LONGEST_LAG + 1)
        }
        strength = {lag: float(np.abs(x.diagonal()).mean()) for lag, x in likeness.items()}
        curves = {"logged": values, f"from {other}": rates}

        def finding(tensor: str, cause: str, text: str, elements: np.ndarray) -> LogFinding:
            return LogFinding(tensor, cause, text, (0, len(values) - 1), elements.tolist(), curves)

        lag = max(strength, key=strength.__getitem__)
        if (
            lag
            and strength[lag] > max(_ALIKE, strength[0] + _CLEARLY_BETTER)
            and likeness[lag].diagonal().min() > 0
        ):
            late, early = (name, other) if lag > 0 else (other, name)
            text = f"{late} comes {abs(lag)} step{'s' if abs(lag) > 1 else ''} late, compared with {early}."
            yield (
                finding(late, "late", text, np.arange(self.log.values[late].shape[1])),
                Change((late,), delay=-abs(lag)),
            )
            return
        own, order = likeness[0].diagonal(), np.abs(likeness[0]).argmax(axis=1)
        best = np.abs(likeness[0]).max(axis=1)
        moved = np.flatnonzero((best > _ALIKE) & (np.abs(own) < best - 0.3))
        if len(moved) > 1:
            labels = (element_labels(self.manifest, name, x) for x in (moved, order[moved]))
            pairs = listed([f"{a} goes with {b}" for a, b in zip(*labels, strict=True)])
            text = f"{other} and {name} are in different orders: {pairs}."
            yield finding(name, "joint order" if sensor == "joint_velocity" else "order", text, moved), None
            return
        if len(flipped := np.flatnonzero(own < -_ALIKE + (0.2 if np.mean(own) < -_UNLIKE else 0))):
            flipped = np.arange(size) if own.max() < 0 else flipped
            text = f"{subject(self.manifest, name, flipped, size)} and {other} move in opposite directions, so one has the wrong sign."
            yield (
                finding(name, "sign", text, flipped),
                Change((name,), np.where(np.isin(range(size), flipped), -1, 1)),
            )
        elif (is_alike := own > _ALIKE).sum() >= size / 3:
            pair = self._paired(rates, name, 0)
            ratio = float(np.median((pair[1].std(axis=0) / (pair[0].std(axis=0) + 1e-30))[is_alike]))
            if not 1 / _OTHER_SCALE < ratio < _OTHER_SCALE:
                is_degrees = abs(np.log(ratio / DEGREES)) < 0.3
                text = f"{name} is {figures(np.round([ratio], 3))} times the rate at which {other} changes{', as in degrees' if is_degrees else ''}."
                change = Change((name,), 1 / (DEGREES if is_degrees else ratio))
                yield finding(name, "degrees" if is_degrees else "scale", text, np.arange(size)), change

    def _paired(self, rates: np.ndarray, name: str, lag: int) -> tuple[np.ndarray, np.ndarray]:
        """Give the rates between two steps, and the mean of the velocities logged `lag` steps later."""
        values, firsts = self.log.values[name], self.log.part(0, _MOST_STEPS).episode_starts()
        steps = np.arange(max(-lag, 0), len(rates) - max(lag, 0))
        steps = steps[firsts[steps + min(lag, 0)] == firsts[steps + max(lag, 0) + 1]]
        return rates[steps], (values[steps + lag] + values[steps + lag + 1]) / 2

    def _correlations(self, rates: np.ndarray, name: str, lag: int) -> np.ndarray:
        """Correlate each rate with each velocity. Few steps count for less, since they can agree by chance."""
        pair = self._paired(rates, name, lag)
        if (count := len(pair[0])) < _FEWEST_STEPS:
            return np.zeros((rates.shape[1],) * 2)
        a, b = (
            x / (np.linalg.norm(x, axis=0) + 1e-30) for x in (x - x.mean(axis=0, dtype=float) for x in pair)
        )
        return np.asarray(a.T @ b * (1 - 3 / count))

    def _turning(self, quaternions: np.ndarray) -> np.ndarray:
        """Give the angular velocity between each two steps, in the base's frame."""
        q = quaternions[:_MOST_STEPS].astype(float)
        before, after = q[:-1], q[1:] * np.where((q[:-1] * q[1:]).sum(axis=1, keepdims=True) < 0, -1, 1)
        axis = (
            before[:, :1] * after[:, 1:]
            - after[:, :1] * before[:, 1:]
            - np.cross(before[:, 1:], after[:, 1:])
        )
        return np.asarray(2 * axis / self.period)

    def _fit(self, quaternions: np.ndarray) -> float:
        return float(
            self._correlations(self._turning(quaternions), self.names["angular_velocity"], 0)
            .diagonal()
            .mean()
        )

    def _is_motion(self) -> bool:
        """Tell a robot's log from made-up steps, whose quaternions have any length."""
        return (
            bool(
                np.abs(np.diff(self.log.values[self.names["orientation"]][:_MOST_STEPS], axis=0)).mean() < 0.1
            )
            if len(self.log) > 1
            else True
        )

    @staticmethod
    def _is_upright(quaternions: np.ndarray) -> bool:
        return bool((uprightness(quaternions) > _TILTED).mean() > 0.02)
