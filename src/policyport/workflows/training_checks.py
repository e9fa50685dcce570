"""Replaying a bundle's stored training steps, which needs only each target's engine."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from policyport.runtime.runners import open_program
from policyport.spec.manifest import Manifest
from policyport.spec.trace import TRACE_FILE, Trace
from policyport.spec.training import ACT, CHECKS_FILE, STEP, TRAIN_FOLDER, training_of
from policyport.verify.judge import Judge
from policyport.verify.report import Report
from policyport.verify.training import Lessons, check_act, check_readings, check_step
from policyport.workflows.progress import announce


def check_training(
    manifest: Manifest, folder: Path, targets: Iterable[str], trace: Trace | None, report: Report
) -> None:
    """Add the checks of train/ to `report`, if the bundle in `folder` has one.

    `trace` stands in for the bundle's own, while that is not written yet.
    """
    if manifest.training is None:
        return
    training, judge = training_of(manifest), Judge(manifest, report.tolerance)
    weights, lessons = training.read_weights(folder), Lessons.load(folder / CHECKS_FILE, training)
    trace = trace or Trace.load(folder / TRACE_FILE, manifest.signature)
    for target in targets:
        announce(f"Checking the training step in {target}")
        act, step = (open_program(target, folder / TRAIN_FOLDER, name) for name in (ACT, STEP))
        report.checks += [
            check_act(judge, target, act, training, weights, trace),
            check_readings(target, act, training, lessons, report.tolerance),
            check_step(target, step, training, lessons, report.tolerance),
        ]
