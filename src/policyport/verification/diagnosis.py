"""Guessing why an export differs, from where and how it does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import leaves
from policyport.contract.trace import Trace


@dataclass(frozen=True)
class Evidence:
    manifest: Manifest
    trace: Trace
    output: TensorSpec
    actual: np.ndarray
    wrong: np.ndarray  # by step
    errors: np.ndarray
    tolerance: float

    @property
    def expected(self) -> np.ndarray:
        return self.trace.outputs[self.output.name]


def likely_cause(evidence: Evidence) -> str:
    return next(cause for applies, cause in _CAUSES if applies(evidence))


def _breaks_mask(evidence: Evidence) -> bool:
    masks = [spec for spec in evidence.manifest.signature.inputs if len(spec.mask_groups) == 1]
    if not masks or evidence.output.shape or evidence.output.role is not Role.ACTION:
        return False
    allowed = evidence.trace.inputs[masks[0].name].reshape(len(evidence.trace), -1) != 0
    start = int(leaves(evidence.manifest.action_space)[evidence.output.path].low)
    chosen = np.clip(evidence.actual.astype(int) - start, 0, allowed.shape[1] - 1)
    return not allowed[np.arange(len(chosen)), chosen].all()


def _is_frozen(evidence: Evidence) -> bool:
    return bool(
        (evidence.actual == evidence.actual[0]).all() and (evidence.expected != evidence.expected[0]).any()
    )


def _leaves_bounds(evidence: Evidence) -> bool:
    """Whether the export is wrong exactly where the original stands on a bound."""
    if evidence.output.role is not Role.ACTION or evidence.output.dtype != "float32":
        return False
    leaf = leaves(evidence.manifest.action_space)[evidence.output.path]
    return np.allclose(np.clip(evidence.actual, leaf.low, leaf.high), evidence.expected, 1e-3, 1e-3) and not (
        np.allclose(evidence.actual, evidence.expected, 1e-3, 1e-3)
    )


def _is_rescaled(evidence: Evidence) -> bool:
    if evidence.output.dtype != "float32" or len(evidence.trace) < 8:
        return False
    got, wanted = (side.reshape(len(side), -1).astype(float) for side in (evidence.actual, evidence.expected))
    got, wanted = got - got.mean(axis=0), wanted - wanted.mean(axis=0)
    slope = (got * wanted).sum(axis=0) / np.maximum((got * got).sum(axis=0), 1e-30)
    residual, error = np.abs(wanted - slope * got).max(), np.abs(evidence.actual - evidence.expected).max()
    return bool(residual < 0.01 * error)


def _starts_right(evidence: Evidence) -> bool:
    return (
        bool(evidence.manifest.signature.state_pairs)
        and not evidence.wrong[evidence.trace.episode_start].any()
    )


def _is_slight(evidence: Evidence) -> bool:
    return evidence.output.dtype == "float32" and bool(evidence.errors.max() < 30 * evidence.tolerance)


def _only_far_out(evidence: Evidence) -> bool:
    """Whether every wrong step has an input that is larger than most."""
    reach = np.zeros(len(evidence.trace))
    for spec in evidence.manifest.signature.having(Role.OBSERVATION):
        values = np.nan_to_num(evidence.trace.inputs[spec.name]).reshape(len(reach), -1).astype(float)
        distance = np.abs(values - np.median(values, axis=0))
        reach = np.maximum(reach, (distance / (np.median(distance, axis=0) + 1e-12)).max(axis=1))
    return bool(reach[evidence.wrong].min() > np.median(reach))


def _only_large_integers(evidence: Evidence) -> bool:
    integers = [x for x in evidence.trace.inputs.values() if x.dtype == np.int32]
    largest = [np.abs(x.astype(float)).reshape(len(x), -1).max(axis=1) for x in integers]
    return (
        bool(largest)
        and bool(np.max(largest, axis=0)[evidence.wrong].min() > 1000)
        and not evidence.wrong.all()
    )


_CAUSES: tuple[tuple[Callable[[Evidence], bool], str], ...] = (
    (
        lambda evidence: not np.isfinite(evidence.expected).all(),
        "the original itself gives NaN or infinity on a real input. Check its weights, and that it clamps "
        "any infinite reading.",
    ),
    (
        lambda evidence: not evidence.trace.is_finite()[evidence.wrong].any(),
        "only steps with an infinite reading differ. Clamp it before the policy does anything else with it.",
    ),
    (lambda evidence: not np.isfinite(evidence.actual).all(), "the export gives NaN or infinity."),
    (
        _only_large_integers,
        "only large integers differ: outside ONNX, whole numbers have 32 bits, and arithmetic on these "
        "overflows. Take a remainder before multiplying or, if they never get so large, say so with "
        "--set observation_bounds=LOW,HIGH.",
    ),
    (_is_frozen, "the output is frozen into a constant: part of the forward pass left the traced tensors."),
    (_breaks_mask, "the export ignores the mask."),
    (_leaves_bounds, "the action is not clipped to its bounds."),
    (
        _is_rescaled,
        "the action is scaled or shifted differently, as when rescaling to the bounds is missing.",
    ),
    (_starts_right, "every episode starts right, so the state is carried differently from step to step."),
    (
        _is_slight,
        "the error is small: a misplaced epsilon, or a network that magnifies float32 rounding. "
        "If an error of this size is harmless, say so with --tolerance.",
    ),
    (_only_far_out, "only unusually large inputs differ, as when a normaliser's clip is missing."),
    (
        lambda _: True,
        "the observation is prepared differently (normaliser, order of keys, image layout), the weights "
        "differ, or the original keeps memory or randomness that is not among its inputs.",
    ),
)
