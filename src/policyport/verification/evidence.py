"""Whether one reading of a policy takes the actions of a recording, as evidence for the facts behind it."""

from dataclasses import replace

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.reference import Reference
from policyport.contract.trace import Trace
from policyport.verification.compare import differences
from policyport.verification.oracle import Oracle

# Most wrong readings fail on the first few steps, so those are tried first.
_LENGTHS = (8, 2000)
_FEWEST_TELLING_STEPS = 8
_FEWEST_TELLING_CHOICES = 64  # a wrong reading often makes the same choice


def takes_recorded_actions(
    manifest: Manifest, reference: Reference, recording: Trace, tolerance: float
) -> bool:
    """Replay `recording` in the original. One whose action hardly ever changes agrees with no reading."""
    oracle, recording = Oracle(manifest, reference), recording.take(np.arange(len(recording))[: _LENGTHS[-1]])
    has_floats = any(x.dtype.kind == "f" for x in recording.outputs.values())
    if _telling_steps(recording) < (_FEWEST_TELLING_STEPS if has_floats else _FEWEST_TELLING_CHOICES):
        return False
    for length in _LENGTHS:
        steps = recording.take(np.arange(len(recording))[:length])
        answers = oracle.answer(steps)
        if len(answers.kept) < len(steps):
            return False
        answered = Trace.join(answers.steps)
        if differences(
            manifest, replace(steps, scores=answered.scores), answered.outputs, tolerance
        ).differs.any():
            return False
    return True


def _telling_steps(recording: Trace) -> int:
    """Count the steps that take another action than the commonest, which a constant would get right."""
    actions = np.hstack([x.reshape(len(recording), -1) for x in recording.outputs.values()])
    return len(recording) - int(np.unique(actions, axis=0, return_counts=True)[1].max())
