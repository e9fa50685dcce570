"""Leaving out made-up inputs on which the original does not agree with itself.

Far from the data a network can magnify float32 rounding past the tolerance. No correct export could pass
there, and only the original can show where that is: no export excuses a step.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.reference import InputStatistics
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.contract.trace import Arrays, Trace
from policyport.runtime.runners import Runner
from policyport.verification.compare import differences
from policyport.verification.oracle import Oracle
from policyport.verification.replay import EngineFault, one_by_one, play_back

LAST_BIT = 2.0**-23
SAFETY = 5  # the original must stay this many times within the tolerance
_MOST_LEFT_OUT = 0.5
JUMP = 0.05  # an error this large is a step in the function, not magnified rounding


def stable_steps(
    oracle: Oracle,
    trace: Trace,
    statistics: Mapping[str, InputStatistics],
    tolerance: float,
    rng: np.random.Generator,
    onnx: Runner,
    *,
    are_exact: bool = False,
) -> np.ndarray:
    """Find the steps whose outputs hold when the last bit of the inputs changes. All of them, if too few do.

    Inputs that `are_exact` may stand on a step in the function, and an export must take the same side.
    """
    unstable = unstable_steps(oracle, trace, statistics, tolerance, rng, onnx, are_exact=are_exact)
    is_excuse = unstable.mean() > _MOST_LEFT_OUT and not are_exact
    return np.arange(len(trace)) if is_excuse else np.flatnonzero(~unstable)


def unstable_steps(
    oracle: Oracle,
    trace: Trace,
    statistics: Mapping[str, InputStatistics],
    tolerance: float,
    rng: np.random.Generator,
    onnx: Runner,
    *,
    are_exact: bool = False,
) -> np.ndarray:
    """Flag the steps on which the original's outputs move with the last bit of its inputs."""
    signature = oracle.manifest.signature
    observed = [spec for spec in signature.having(Role.OBSERVATION) if not spec.mask_groups]
    perturbed = replace(trace, inputs=trace.inputs | perturb(observed, trace.inputs, statistics, rng))
    doubtful, unstable = _doubtful(oracle.manifest, perturbed, tolerance, onnx), np.zeros(len(trace), bool)
    unstable[doubtful] = True
    again = oracle.answer(perturbed.take(doubtful))
    if again.kept:
        steps = doubtful[again.kept]
        after = trace.take(np.arange(len(trace))).outputs
        for name, values in Trace.join(again.steps).outputs.items():
            after[name][steps] = values
        found = differences(oracle.manifest, trace, after, tolerance / SAFETY)
        is_drift = (found.errors > tolerance / SAFETY) & (found.errors < JUMP)
        unstable[steps] = (is_drift if are_exact else found.differs)[steps]
    return with_what_follows(unstable, trace, signature)


def _doubtful(manifest: Manifest, perturbed: Trace, tolerance: float, onnx: Runner) -> np.ndarray:
    """Find the steps to ask the original about again. It is slow, and the export clears most of them."""
    try:
        outputs = play_back(onnx, manifest, perturbed, one_by_one(perturbed))
    except EngineFault:
        return np.arange(len(perturbed))
    moved = differences(manifest, replace(perturbed, scores={}), outputs, tolerance / SAFETY).differs
    if manifest.signature.state_pairs:  # the original must be led there from the start of the episode
        moved = np.concatenate([np.logical_or.accumulate(moved[x][::-1])[::-1] for x in perturbed.episodes()])
    return np.flatnonzero(moved)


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
