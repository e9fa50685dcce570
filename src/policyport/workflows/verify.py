"""Verifying a stored bundle again, on any machine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from policyport.bundle.reading import CONVERTED_LINE_ENDS, Bundle, open_bundle
from policyport.contract.manifest import MANIFEST_FILE
from policyport.contract.reference import DEFAULT_TOLERANCE, Witness
from policyport.contract.targets import target_names
from policyport.contract.trace import Trace
from policyport.files.arrays import read_trace
from policyport.files.reading import PathLike, as_path
from policyport.frontends.patches import quiet
from policyport.verification.closed_loop import ClosedLoop
from policyport.verification.report import Check, Mismatch, Report
from policyport.verification.verifier import Verifier
from policyport.workflows.checking import (
    DEFAULT_EPISODES,
    CheckOptions,
    check_training,
    opened,
    require_passed,
    stored_report,
)


def verify(
    bundle: PathLike,
    *,
    trace: PathLike | None = None,
    env: Any = None,
    target: str | Sequence[str] | None = None,
    tolerance: float | None = None,
    episodes: int = DEFAULT_EPISODES,
    target_return: float | None = None,
) -> Report:
    """Check the hash of each file of a bundle, and replay a trace in its targets.

    Args:
        bundle: The folder that `export` wrote.
        trace: Recorded steps to replay, instead of the bundle's own.
        env: A Gymnasium id, a factory or an environment, in which to play `episodes` with each target.
        target: One target or several, instead of all.
        tolerance: Instead of the one that the bundle was verified with.

    Returns:
        The report of the checks.

    Raises:
        InputError: The bundle or the trace cannot be read, or an engine is not installed.
        VerificationError: A file was changed, or does not take the trace's actions.
    """
    with quiet(), open_bundle(bundle) as stored, opened(env, stored.manifest) as environment:
        _require_intact(stored, tolerance or DEFAULT_TOLERANCE)
        manifest, earlier = stored.manifest, stored_report(stored)
        tolerance = earlier.tolerance if tolerance is None else tolerance
        checks = CheckOptions(environment, tolerance, episodes, target_return)
        chosen = target_names(target) if target else list(manifest.targets)
        for name in dict.fromkeys(["onnx", *chosen]):
            stored.require_target(name)
        steps = read_trace(as_path(trace), manifest.signature) if trace else stored.trace()
        verifier = checks.verifier(manifest, stored.folder, chosen)
        verifier.against_trace(steps)
        if trace and not steps.scores and not verifier.report.passed:
            verifier = _allowing_for_ties(stored, verifier, steps)
        check_training(verifier, stored.folder, stored.trace() if trace else steps)
    witness = [Witness.RECORDING.value] if trace else earlier.witness
    report = replace(verifier.report, witness=witness, left_to_user=earlier.left_to_user)
    report.not_checked += [
        f"{name}: left out by --target." for name in manifest.targets if name not in chosen
    ]
    require_passed(report, manifest)
    return report


def _allowing_for_ties(bundle: Bundle, failed: Verifier, steps: Trace) -> Verifier:
    from policyport.workflows.scores import with_exported_scores

    def again(trace: Trace, loop: ClosedLoop | None) -> Verifier:
        verifier = replace(
            failed, report=Report(failed.report.tolerance, notes=failed.report.notes), loop=loop
        )
        verifier.against_trace(trace)
        return verifier

    if not again(bundle.trace(), None).report.passed:
        return failed
    verifier = again(with_exported_scores(bundle, steps), failed.loop)
    verifier.report.notes.append(
        "That trace holds no scores, so near-ties were judged by those of policy.onnx."
    )
    return verifier if verifier.report.passed else failed


def _require_intact(bundle: Bundle, tolerance: float) -> None:
    changed = f"it was changed or removed since it was verified: its sha256 is not that in {MANIFEST_FILE}."
    checks = []
    for name in bundle.damaged():
        cause = CONVERTED_LINE_ENDS if bundle.has_converted_line_ends(name) else changed
        mismatch = Mismatch(0, "its content", "the verified one", "another", cause)
        checks.append(Check(name, "sha256", 0, mismatch=mismatch))
    if checks:
        require_passed(Report(tolerance, checks), bundle.manifest)
