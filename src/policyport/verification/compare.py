"""When two outputs count as the same."""

from dataclasses import dataclass

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import Leaf, has_range, leaves
from policyport.contract.trace import Arrays, Trace

_LAST_BITS = 2.0**-21  # scores this close differ by rounding alone, however often that happens
_TIE = 0.1  # scores within this share of the tolerance tie too, but a fault could hide there, so only rarely
_MOST_TIES = 0.05
_SMALLEST_SCALE = 0.01


@dataclass(frozen=True)
class Differences:
    """Says where an export differs from a trace. Each array has one entry per step."""

    errors: np.ndarray  # the largest continuous error, as a share of the scale
    wrong: Arrays  # by output
    near_ties: np.ndarray

    @property
    def differs(self) -> np.ndarray:
        return np.any(list(self.wrong.values()), axis=0)


def differences(manifest: Manifest, expected: Trace, actual: Arrays, tolerance: float) -> Differences:
    steps, spaces = len(expected), leaves(manifest.action_space)
    errors, near_ties, wrong = np.zeros(steps), np.zeros(steps, bool), {}
    for spec in manifest.signature.step_outputs:
        if spec.name not in expected.outputs:
            continue
        wanted, got = expected.outputs[spec.name], actual[spec.name]
        leaf = spaces.get(spec.path) if spec.role is Role.ACTION else None
        if spec.dtype == "float32":
            if spec.path == ("log_prob",) and spec.role is Role.EXTRA and not spec.shape:
                slack = saturation_slack(manifest, expected)
                got = np.clip(wanted, got - slack, got + slack)
            error = relative_error(wanted, got, leaf)
            errors = np.maximum(errors, error)
            wrong[spec.name] = error > tolerance
        else:
            unequal = wanted != got
            gaps = _gaps(expected.scores.get(spec.name), wanted, got, leaf)
            rounding, excused = (unequal & (gaps <= gap) for gap in (_LAST_BITS, _tie_gap(tolerance)))
            if _any_per_step(excused & ~rounding).sum() > max(2, _MOST_TIES * steps):
                excused = rounding
            near_ties |= _any_per_step(excused)
            wrong[spec.name] = _any_per_step(unequal & ~excused)
    return Differences(errors, wrong, near_ties)


def action_errors(manifest: Manifest, expected: Arrays, actual: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Return each step's largest error of a continuous action, and whether a discrete one differs."""
    specs, spaces = manifest.signature.having(Role.ACTION), leaves(manifest.action_space)
    steps = len(expected[specs[0].name])
    errors, differs = np.zeros(steps), np.zeros(steps, bool)
    for spec in specs:
        wanted, got = expected[spec.name], actual[spec.name]
        if spec.dtype == "float32":
            errors = np.maximum(errors, relative_error(wanted, got, spaces[spec.path]))
        else:
            differs |= _any_per_step(wanted != got)
    return errors, differs


def relative_error(expected: np.ndarray, actual: np.ndarray, leaf: Leaf | None = None) -> np.ndarray:
    """Return each step's largest error as a share of the scale. NaN or infinity makes it infinite."""
    expected, actual = expected.astype(float), actual.astype(float)
    finite = np.isfinite(expected) & np.isfinite(actual)
    expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
    errors = np.where(finite, np.abs(actual - expected) / scale(expected, leaf), np.inf)
    return errors.reshape(len(errors), -1).max(axis=1)


def scale(expected: np.ndarray, leaf: Leaf | None) -> np.ndarray:
    """Return what errors are measured against: half the action's range, or its size where that says more."""
    largest = np.abs(expected).reshape(len(expected), -1).max(axis=1)
    size = np.maximum(largest, max(float(np.median(largest)), _SMALLEST_SCALE))
    size = size.reshape(-1, *(1,) * (expected.ndim - 1))
    if leaf is None:
        return size
    reach = np.maximum(np.abs(leaf.low), np.abs(leaf.high))
    bounded = has_range(leaf)
    half_range = np.where(bounded, leaf.high, 1) / 2 - np.where(bounded, leaf.low, 0) / 2
    # Generous bounds must not excuse errors in small actions, yet float32 rounds in proportion to them.
    within = np.maximum(np.minimum(half_range, np.maximum(size, 1)), _SMALLEST_SCALE * reach)
    return np.where(bounded, within, size)


def saturation_slack(manifest: Manifest, trace: Trace) -> np.ndarray:
    """Bound how far a squashed action's last bits move its log-probability, through log(1 - action²)."""
    slack = np.zeros(len(trace))
    if any(stage.name == "clip" for stage in manifest.built_in):  # then a bound is no sign of a tanh
        return slack
    for spec in manifest.signature.having(Role.ACTION):
        if spec.dtype == "float32":
            leaf = leaves(manifest.action_space)[spec.path]
            low, high = np.where(has_range(leaf), leaf.low, -1), np.where(has_range(leaf), leaf.high, 1)
            headroom = 1 - np.square(2 * (trace.outputs[spec.name].astype(float) - low) / (high - low) - 1)
            slack += (
                np.log1p(2 * _LAST_BITS / (np.abs(headroom) + 2.0**-23)).reshape(len(trace), -1).sum(axis=1)
            )
    return slack


def has_near_ties(scores: np.ndarray, tolerance: float) -> bool:
    best = np.sort(scores, axis=-1)[..., -2:]
    return best.shape[-1] == 2 and bool((_relative_gap(best, scores) <= _tie_gap(tolerance)).any())


def _gaps(
    scores: np.ndarray | None, expected: np.ndarray, actual: np.ndarray, leaf: Leaf | None
) -> np.ndarray:
    """Measure how far apart the original scores its own choice and the export's."""
    if scores is None or leaf is None:
        return np.full(expected.shape, np.inf)
    choices = np.stack([expected, actual], axis=-1).astype(int) - np.asarray(leaf.low, int)[..., np.newaxis]
    exists = ((choices >= 0) & (choices < scores.shape[-1])).all(axis=-1)
    pair = np.take_along_axis(scores, np.clip(choices, 0, scores.shape[-1] - 1), axis=-1)
    return np.where(exists, _relative_gap(pair, scores), np.inf)


def _relative_gap(pair: np.ndarray, scores: np.ndarray) -> np.ndarray:
    # The best score sets the rounding. The lowest may be a mask's fill value, and would excuse anything.
    size = np.maximum(np.abs(scores.max(axis=-1)), np.finfo(np.float32).tiny)
    with np.errstate(invalid="ignore"):
        return np.abs(pair[..., 0].astype(float) - pair[..., 1]) / size


def _tie_gap(tolerance: float) -> float:
    return max(_TIE * tolerance, _LAST_BITS)


def _any_per_step(flags: np.ndarray) -> np.ndarray:
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))
