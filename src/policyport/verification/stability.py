"""Leaving out made-up inputs on which the original does not agree with itself.

Far from the data a network can magnify float32 rounding past the tolerance. No correct export could pass
there, and the original alone decides where that is: the export plays no part.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from policyport.contract.reference import InputStatistics
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.contract.trace import Arrays, Trace
from policyport.verification.compare import differences
from policyport.verification.oracle import Oracle

LAST_BIT = 2.0**-23
SAFETY = 5  # the original must stay this many times within the tolerance
_MOST_LEFT_OUT = 0.5
_JUMP = 0.05  # an error this large is a step in the function, not magnified rounding


def stable_steps(
    oracle: Oracle,
    trace: Trace,
    statistics: Mapping[str, InputStatistics],
    tolerance: float,
    rng: np.random.Generator,
    *,
    are_exact: bool = False,
) -> np.ndarray:
    """Find the steps whose outputs hold when the last bit of the inputs changes. All of them, if too few do.

    Inputs that `are_exact` may stand on a step in the function, and an export must take the same side.
    """
    signature = oracle.manifest.signature
    observed = [spec for spec in signature.having(Role.OBSERVATION) if not spec.mask_groups]
    perturbed = trace.inputs | perturb(observed, trace.inputs, statistics, rng)
    again, unstable = oracle.answer(Trace(perturbed, trace.episode_start)), np.ones(len(trace), bool)
    if again.kept:
        before, after = trace.take(np.array(again.kept)), Trace.join(again.steps)
        found = differences(oracle.manifest, before, after.outputs, tolerance / SAFETY)
        is_drift = (found.errors > tolerance / SAFETY) & (found.errors < _JUMP)
        unstable[again.kept] = is_drift if are_exact else found.differs
    unstable = with_what_follows(unstable, trace, signature)
    is_excuse = unstable.mean() > _MOST_LEFT_OUT and not are_exact
    return np.arange(len(trace)) if is_excuse else np.flatnonzero(~unstable)


def perturb(
    specs: Iterable[TensorSpec],
    inputs: Arrays,
    statistics: Mapping[str, InputStatistics],
    rng: np.random.Generator,
) -> Arrays:
    """Change the last bit of each float among these inputs."""
    perturbed = {}
    for spec in specs:
        if spec.dtype == "float32":
            values = inputs[spec.name]
            # Subtracting a normaliser's mean is exact, so rounding acts on what remains.
            size = values - statistics[spec.name].mean if spec.name in statistics else values
            change = np.where(np.isinf(values), 0, size) * LAST_BIT * rng.choice([-1, 1], values.shape)
            perturbed[spec.name] = (values + change).astype(np.float32)
    return perturbed


def with_what_follows(flags: np.ndarray, trace: Trace, signature: Signature) -> np.ndarray:
    """Flag the later steps of each episode as well, if they inherit a state."""
    if not signature.state_pairs:
        return flags
    return np.concatenate([np.logical_or.accumulate(flags[steps]) for steps in trace.episodes()])
