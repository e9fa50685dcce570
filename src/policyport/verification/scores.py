"""Comparing the scores behind a discrete action."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import TensorSpec
from policyport.contract.trace import Trace
from policyport.runtime.runners import Runner
from policyport.verification.judge import Judge
from policyport.verification.replay import one_by_one, play_back
from policyport.verification.report import Check

_MASKED = -1e7  # frameworks give a forbidden choice a score of -1e8 or less


def check_scores(
    target: str,
    runner: Runner,
    manifest: Manifest,
    scores: Mapping[str, TensorSpec],
    trace: Trace,
    tolerance: float,
) -> Check:
    """Compare the runner's outputs `scores` with the trace's, each for the action that it is listed under."""
    outputs = play_back(runner, manifest, trace, one_by_one(trace))
    expected, actual = {}, {}
    for action, spec in scores.items():
        forbidden = trace.scores[action] < _MASKED
        expected[spec.name] = np.where(forbidden, 0, trace.scores[action])
        actual[spec.name] = np.where(forbidden, 0, outputs[spec.name])
    scored = replace(trace, outputs=expected, scores={})
    return Judge(manifest, tolerance).check(target, "scores", scored, actual)
