"""Verifying a stored bundle again, on any machine."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from policyport.spec.bundle import Bundle, PathLike, open_bundle
from policyport.spec.manifest import MANIFEST_FILE
from policyport.spec.trace import TRACE_FILE, Trace
from policyport.verify.closed_loop import ClosedLoop
from policyport.verify.compare import DEFAULT_TOLERANCE
from policyport.verify.report import Check, Mismatch, Report
from policyport.verify.verifier import Verifier
from policyport.workflows.checking import DEFAULT_EPISODES, CheckOptions, optional_environment, require_passed
from policyport.workflows.isolation import quiet
from policyport.workflows.training_checks import check_training


def reverify(
    path: PathLike,
    *,
    trace: PathLike | None = None,
    env: Any = None,
    targets: list[str] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    episodes: int = DEFAULT_EPISODES,
    target_return: float | None = None,
) -> Report:
    """Check every file's hash, and replay a trace: by default the bundle's own, in every target."""
    with quiet(), optional_environment(env) as environment:
        checks = CheckOptions(environment, tolerance, episodes, target_return)
        with open_bundle(path) as bundle:
            manifest = bundle.manifest
            _require_intact(bundle, tolerance)
            chosen = list(manifest.targets) if targets is None else targets
            for target in dict.fromkeys(["onnx", *chosen]):
                bundle.require_target(target)
            steps = Trace.load(Path(trace or bundle.folder / TRACE_FILE), manifest.signature)
            verifier = checks.verifier(manifest, bundle.folder, chosen)
            check_training(manifest, bundle.folder, chosen, None, trained := Report(tolerance))
            verifier.against_trace(steps)
            if trace and not steps.scores and not verifier.report.passed:
                verifier = _allowing_for_ties(bundle, verifier, steps)
    verifier.report.checks += trained.checks
    verifier.report.not_checked += [
        f"{name}: left out by --target." for name in manifest.targets if name not in chosen
    ]
    require_passed(verifier.report, manifest)
    return verifier.report


def _allowing_for_ties(bundle: Bundle, failed: Verifier, steps: Trace) -> Verifier:
    from policyport.workflows.ties import with_exported_scores

    def again(trace: Trace, loop: ClosedLoop | None) -> Verifier:
        verifier = replace(
            failed, report=Report(failed.report.tolerance, notes=failed.report.notes), loop=loop
        )
        verifier.against_trace(trace)
        return verifier

    if not again(Trace.load(bundle.folder / TRACE_FILE, bundle.manifest.signature), None).report.passed:
        return failed
    verifier = again(with_exported_scores(bundle, steps), failed.loop)
    verifier.report.notes.append(
        "That trace holds no scores, so near-ties were judged by those of policy.onnx."
    )
    return verifier if verifier.report.passed else failed


def _require_intact(bundle: Bundle, tolerance: float) -> None:
    cause = f"it was changed or removed since it was verified: its sha256 is not that in {MANIFEST_FILE}."
    checks = [
        Check(name, "sha256", 0, mismatch=Mismatch(0, "its content", "the verified one", "another", cause))
        for name in bundle.damaged()
    ]
    if checks:
        require_passed(Report(tolerance, checks), bundle.manifest)
