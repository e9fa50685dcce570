"""Guessing why an export differs, from where and how it does."""

from dataclasses import dataclass

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import leaves
from policyport.contract.trace import Trace


@dataclass(frozen=True)
class Failure:
    """One output on which an export differs from a trace."""

    manifest: Manifest
    trace: Trace
    output: TensorSpec
    expected: np.ndarray
    actual: np.ndarray
    wrong: np.ndarray  # by step

    def likely_cause(self, is_slight: bool) -> str:
        """Name the first cause that fits. `is_slight` says that the error is not far above the tolerance."""
        if not np.isfinite(self.expected).all():
            return (
                "the original itself gives NaN or infinity on a real input. Check its weights, and that it "
                "clamps any infinite reading."
            )
        if not self.trace.is_finite()[self.wrong].any():
            return (
                "only steps with an infinite reading differ. Clamp it before the policy does anything else "
                "with it."
            )
        if not np.isfinite(self.actual).all():
            return "the export gives NaN or infinity."
        if self._only_large_integers():
            return (
                "only large integers differ: arithmetic on them overflows or rounds. Take a remainder first "
                "or, if they never get so large, say so with --set observation_bounds=LOW,HIGH."
            )
        if (self.actual == self.actual[0]).all() and (self.expected != self.expected[0]).any():
            return "the output is frozen into a constant: part of the forward pass left the traced tensors."
        if self._breaks_mask():
            return "the export ignores the mask."
        if self._leaves_bounds():
            return "the action is not clipped to its bounds."
        if self._is_rescaled():
            return "the action is scaled or shifted differently, as when rescaling to the bounds is missing."
        if self.manifest.signature.state_pairs and not self.wrong[self.trace.episode_start].any():
            return "every episode starts right, so the state is carried differently from step to step."
        if self.output.dtype == "float32" and is_slight:
            return (
                "the error is small: a misplaced epsilon, or a network that magnifies float32 rounding. "
                "If an error of this size is harmless, say so with --tolerance."
            )
        if self._only_far_out():
            return "only unusually large inputs differ, as when a normaliser's clip is missing."
        return (
            "the observation is prepared differently (normaliser, order of keys, image layout), the weights "
            "differ, or the original keeps memory or randomness that is not among its inputs."
        )

    def _only_large_integers(self) -> bool:
        integers = [x for x in self.trace.inputs.values() if x.dtype == np.int32]
        largest = [np.abs(x.astype(float)).reshape(len(x), -1).max(axis=1) for x in integers]
        return bool(largest and np.max(largest, axis=0)[self.wrong].min() > 1000 and not self.wrong.all())

    def _breaks_mask(self) -> bool:
        masks = [spec for spec in self.manifest.signature.inputs if len(spec.mask_groups) == 1]
        if not masks or self.output.shape or self.output.role is not Role.ACTION:
            return False
        allowed = self.trace.inputs[masks[0].name].reshape(len(self.trace), -1) != 0
        start = int(leaves(self.manifest.action_space)[self.output.path].low)
        chosen = np.clip(self.actual.astype(int) - start, 0, allowed.shape[1] - 1)
        return not allowed[np.arange(len(chosen)), chosen].all()

    def _leaves_bounds(self) -> bool:
        """Say whether the export is wrong exactly where the original stands on a bound."""
        if self.output.role is not Role.ACTION or self.output.dtype != "float32":
            return False
        leaf = leaves(self.manifest.action_space)[self.output.path]
        is_right_clipped = np.allclose(np.clip(self.actual, leaf.low, leaf.high), self.expected, 1e-3, 1e-3)
        return is_right_clipped and not np.allclose(self.actual, self.expected, 1e-3, 1e-3)

    def _is_rescaled(self) -> bool:
        if self.output.dtype != "float32" or len(self.trace) < 8:
            return False
        got, wanted = (side.reshape(len(side), -1).astype(float) for side in (self.actual, self.expected))
        got, wanted = got - got.mean(axis=0), wanted - wanted.mean(axis=0)
        slope = (got * wanted).sum(axis=0) / np.maximum((got * got).sum(axis=0), 1e-30)
        residual, error = np.abs(wanted - slope * got).max(), np.abs(self.actual - self.expected).max()
        return bool(residual < 0.01 * error)

    def _only_far_out(self) -> bool:
        """Say whether every wrong step has an input that is larger than most."""
        reach = np.zeros(len(self.trace))
        for spec in self.manifest.signature.having(Role.OBSERVATION):
            values = np.nan_to_num(self.trace.inputs[spec.name]).reshape(len(reach), -1).astype(float)
            distance = np.abs(values - np.median(values, axis=0))
            reach = np.maximum(reach, (distance / (np.median(distance, axis=0) + 1e-12)).max(axis=1))
        return bool(reach[self.wrong].min() > np.median(reach))
