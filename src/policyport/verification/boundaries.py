"""Probes on both sides of the places where the original changes its discrete action.

A small fault rarely flips an argmax on a random input, but it moves these boundaries.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from policyport.contract.signature import Role, Signature
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.verification.budget import Budget
from policyport.verification.oracle import Oracle, OutsideDomain

_PAIRS = 16
_ATTEMPTS = 96
_HALVINGS = 11


def boundary_probes(oracle: Oracle, trace: Trace, rng: np.random.Generator) -> Trace | None:
    """Make one-step episodes near boundaries, found by halving the line between two steps of `trace`."""
    signature = oracle.manifest.signature
    discrete = [spec.name for spec in signature.having(Role.ACTION) if spec.dtype != "float32"]
    movable = movable_inputs(signature)
    if not discrete or not movable:
        return None

    def choice(inputs: Arrays) -> bytes:
        with suppress(OutsideDomain):  # whose edge is a boundary too
            outputs = oracle.step(inputs)[0].outputs
            return b"".join(outputs[name].tobytes() for name in discrete)
        return b""

    found: list[Arrays] = []
    for first, second in _pairs(trace, discrete, rng):
        start = {name: array[first : first + 1] for name, array in trace.inputs.items()}
        end = {name: trace.inputs[name][second : second + 1] for name in movable}
        found += either_side(start, end, choice)
        if len(found) >= 2 * Budget.of(oracle.manifest).some(_PAIRS):
            break
    return Trace(concatenate(found), np.ones(len(found), bool)) if found else None


def movable_inputs(signature: Signature) -> list[str]:
    parts = signature.having(Role.OBSERVATION)
    return [spec.name for spec in parts if spec.dtype in ("float32", "uint8") and not spec.mask_groups]


def either_side(start: Arrays, end: Arrays, outcome: Callable[[Arrays], object]) -> list[Arrays]:
    """Move the inputs in `end` from `start` towards there, and give a probe on each side of a change."""
    at_start = outcome(start)
    if outcome(start | end) == at_start:
        return []
    near, far = 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        near, far = (middle, far) if outcome(_between(start, end, middle)) == at_start else (near, middle)
    margin = far - near  # stepping back keeps both probes clear of a tie
    return [_between(start, end, share) for share in (max(near - margin, 0), min(far + margin, 1))]


def _pairs(trace: Trace, discrete: list[str], rng: np.random.Generator) -> list[tuple[int, int]]:
    """Draw pairs of steps with different actions, so that also a rare action gets its boundary."""
    actions = np.hstack([trace.outputs[name].reshape(len(trace), -1) for name in discrete])
    pairs = []
    for first in rng.integers(len(trace), size=_ATTEMPTS):
        others = np.flatnonzero((actions != actions[first]).any(axis=1))
        if len(others):
            pairs.append((int(first), int(rng.choice(others))))
    return pairs


def _between(start: Arrays, end: Arrays, share: float) -> Arrays:
    inputs = dict(start)
    for name in end:
        with np.errstate(invalid="ignore"):
            mixed = (1 - share) * start[name].astype(float) + share * end[name].astype(float)
        mixed = np.where(np.isnan(mixed), start[name], mixed)  # infinities do not mix
        inputs[name] = (np.rint(mixed) if start[name].dtype == np.uint8 else mixed).astype(start[name].dtype)
    return inputs
