"""A robot's sensors held against each other: each velocity must be the rate at which its position changes.

That needs no statistics, and shows signs, orders and delays that leave every reading in range.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from policyport.contract.controller import JOINT_TERMS
from policyport.contract.manifest import Manifest
from policyport.field.changes import DEGREES, Change
from policyport.field.describing import count_of_steps
from policyport.field.findings import LogFinding, element_labels, listed, subject
from policyport.field.log import Log

Suspect = tuple[LogFinding, Change | None]

_LONGEST_LAG, _FEWEST_STEPS, _MOST_STEPS = 10, 12, 20_000
_ALIKE, _UNLIKE = 0.8, 0.45  # correlations
_CLEARLY_BETTER = 0.08
_MOVING = 0.08  # rad/s of the base, which a robot that stands does not reach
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


def _is_upright(quaternions: np.ndarray) -> bool:
    """Say whether the robot is upright at least now and then."""
    return bool((uprightness(quaternions) > _TILTED).mean() > 0.02)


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

    def orientation(self) -> Suspect | None:
        name = self.names["orientation"]
        values = self.log.values[name]
        lengths = np.linalg.norm(values, axis=1)
        if (np.abs(lengths - 1) > 0.1).mean() > 0.05 and self._is_motion():
            text = f"{name} is no rotation: its length runs from {lengths.min():.3g} to {lengths.max():.3g}."
            return self._finding(name, "out of range", text, range(4)), None
        if (misread := self._misread(values)) is None:
            text = f"{name} never shows the robot upright. Check how the IMU is mounted."
            return (
                None if _is_upright(values) else (self._finding(name, "out of range", text, range(4)), None)
            )
        (order, reason), change = misread, replace(_QUATERNIONS[misread[0]], tensors=(name,))
        problem = (
            f"in the order {order}, and the policy takes w, x, y, z" if order else "the inverse rotation"
        )
        cause, text = "quaternion order" if order else "sign", f"{name} is {problem}. {reason}"
        return self._finding(name, cause, text, change.elements(4), corrected=change.of(values)), change

    def _misread(self, values: np.ndarray) -> tuple[str, str] | None:
        """Give the form that the quaternions really have, if it is another, and what shows that."""
        own, others = self._fit(values), {form: change.of(values) for form, change in _QUATERNIONS.items()}
        fits = {form: self._fit(x) for form, x in others.items() if _is_upright(x)}
        best = max(fits, key=fits.__getitem__, default=None)
        # Near a level pose, the inverse rotation and a gyroscope of the opposite sign look much alike.
        if best is not None and fits[best] > max(_ALIKE, own + 0.25, 0 if best else 0.03 - own):
            return best, "Read so, it turns as the gyroscope says."
        # A robot may well face backwards. But then its gyroscope agrees, if it moves enough to tell.
        is_belied = (
            len(values) > 2 * _FEWEST_STEPS and abs(own) < _UNLIKE and self._turning(values).std() > _MOVING
        )
        falls = uprightness(others["x, y, z, w"]).min() < _TILTED and own < _ALIKE
        if (is_belied or falls) and np.abs(values[0, 3]) > 0.95:
            return "x, y, z, w", "Read as it is, the robot starts out facing backwards."
        if fits and not _is_upright(values):
            return next(iter(fits)), "Read as it is, the robot is never upright."
        return None

    def velocities(self) -> Iterator[Suspect | None]:
        names, values = self.names, self.log.values
        orientation, position = names["orientation"], names["joint_position"]
        for name, source, rates in (
            (names["angular_velocity"], orientation, self._turning(values[orientation])),
            (
                names["joint_velocity"],
                position,
                np.diff(values[position][:_MOST_STEPS], axis=0) / self.period,
            ),
        ):
            checks = (self._lateness, self._order, self._signs, self._scale)
            if found := next(filter(None, (check(name, source, rates) for check in checks)), None):
                curves = {"logged": values[name], f"from {source}": rates}
                yield replace(found[0], curves=curves), found[1]

    def joints_are_as_fast(self) -> bool:
        """Say whether the joints really move about as fast as their velocities say, however wild that is."""
        positions, velocities = (self.log.values[self.names[x]][:_MOST_STEPS] for x in JOINT_TERMS)
        rates = np.diff(positions, axis=0)[~self.log.starts[1:_MOST_STEPS]] / self.period
        return bool(np.linalg.norm(velocities) < 4 * np.linalg.norm(rates))

    def _lateness(self, name: str, source: str, rates: np.ndarray) -> Suspect | None:
        lags = range(-_LONGEST_LAG, _LONGEST_LAG + 1)
        likeness = {lag: self._correlations(rates, name, lag).diagonal() for lag in lags}
        strength = {lag: float(np.abs(x).mean()) for lag, x in likeness.items()}
        lag = max(strength, key=strength.__getitem__)
        if strength[lag] <= max(_ALIKE, strength[0] + _CLEARLY_BETTER) or likeness[lag].min() <= 0:
            return None
        late, early = (name, source) if lag > 0 else (source, name)
        text = f"{late} comes {count_of_steps(lag)} late, compared with {early}."
        return self._finding(late, "late", text, range(self.log.values[late].shape[1])), Change(
            (late,), delay=-abs(lag)
        )

    def _order(self, name: str, source: str, rates: np.ndarray) -> Suspect | None:
        likeness = np.abs(self._correlations(rates, name, 0))
        best = likeness.max(axis=1)
        moved = np.flatnonzero((best > _ALIKE) & (likeness.diagonal() < best - 0.3))
        if len(moved) < 2:
            return None
        labels = (element_labels(self.manifest, name, x) for x in (moved, likeness.argmax(axis=1)[moved]))
        pairs = listed([f"{a} goes with {b}" for a, b in zip(*labels, strict=True)])
        cause = "joint order" if name == self.names["joint_velocity"] else "order"
        return self._finding(
            name, cause, f"{source} and {name} are in different orders: {pairs}.", moved
        ), None

    def _signs(self, name: str, source: str, rates: np.ndarray) -> Suspect | None:
        likeness = self._correlations(rates, name, 0).diagonal()
        is_flipped = (likeness < -_ALIKE) | (likeness.max() < 0 and likeness.mean() < -_UNLIKE)
        if not len(flipped := np.flatnonzero(is_flipped)):
            return None
        named = subject(self.manifest, name, flipped, len(likeness))
        text = f"{named} and {source} move in opposite directions, so one has the wrong sign."
        return self._finding(name, "sign", text, flipped), Change((name,), np.where(is_flipped, -1, 1))

    def _scale(self, name: str, source: str, rates: np.ndarray) -> Suspect | None:
        is_alike = self._correlations(rates, name, 0).diagonal() > _ALIKE
        if is_alike.mean() < 1 / 3:
            return None
        derived, logged = (x[:, is_alike].std(axis=0) for x in self._paired(rates, name, 0))
        if 1 / _OTHER_SCALE < (ratio := float(np.median(logged / derived))) < _OTHER_SCALE:
            return None
        cause, factor = ("degrees", DEGREES) if abs(np.log(ratio / DEGREES)) < 0.3 else ("scale", ratio)
        text = f"{name} is {ratio:.2g} times the rate at which {source} changes"
        text += ", as if in degrees." if cause == "degrees" else "."
        return self._finding(name, cause, text, range(len(is_alike))), Change((name,), 1 / factor)

    def _finding(
        self, name: str, cause: str, text: str, elements: Iterable[int], **curves: np.ndarray
    ) -> LogFinding:
        steps, logged = (0, len(self.log) - 1), {"logged": self.log.values[name]}
        return LogFinding(name, cause, text, steps, list(map(int, elements)), logged | curves)

    def _paired(self, rates: np.ndarray, name: str, lag: int) -> tuple[np.ndarray, np.ndarray]:
        """Give the rates between two steps, and the mean of the velocities logged `lag` steps later."""
        values, firsts = self.log.values[name], self.log.part(0, _MOST_STEPS).episode_starts()
        steps = np.arange(max(-lag, 0), len(rates) - max(lag, 0))
        steps = steps[firsts[steps + min(lag, 0)] == firsts[steps + max(lag, 0) + 1]]
        return rates[steps], (values[steps + lag] + values[steps + lag + 1]) / 2

    def _correlations(self, rates: np.ndarray, name: str, lag: int) -> np.ndarray:
        """Correlate each rate with each velocity. Few steps count for less, as they can agree by chance."""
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
        values = self.log.values[self.names["orientation"]][:_MOST_STEPS]
        return bool(np.abs(np.diff(values, axis=0, prepend=values[:1])).mean() < 0.1)
