"""Verifying a stored bundle again, on any machine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from policyport.bundle.reading import CONVERTED_LINE_ENDS, Bundle, open_bundle
from policyport.contract.errors import InputError
from policyport.contract.findings import Level, not_checked, note, warning
from policyport.contract.manifest import MANIFEST_FILE
from policyport.contract.precision import steps_file
from policyport.contract.reference import DEFAULT_TOLERANCE, Witness
from policyport.contract.targets import target_names
from policyport.contract.trace import Trace
from policyport.files.arrays import read_trace
from policyport.files.reading import PathLike, as_path
from policyport.frontends.patches import quiet
from policyport.runtime.runners import Runner
from policyport.verification.acceptance import apply_rule, note_outcome
from policyport.verification.closed_loop import ClosedLoop
from policyport.verification.report import Check, Mismatch, Report
from policyport.verification.returns import ReturnTrial
from policyport.verification.verifier import Verifier
from policyport.workflows.checking import (
    DEFAULT_EPISODES,
    CheckOptions,
    check_training,
    open_target,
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

    A file in lower precision is held to the rule by which it was accepted instead.

    Args:
        bundle: The folder that `export` wrote.
        trace: Recorded steps to replay, instead of the bundle's own.
        env: A Gymnasium id, a factory or an environment, in which to play `episodes` with each target.
        target: One target or several, instead of all that this machine can run.
        tolerance: Instead of the one that the bundle was verified with.

    Returns:
        The report of the checks.

    Raises:
        InputError: The bundle or the trace cannot be read, or a target that was named cannot be run.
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
        runners, not_run = _open_targets(stored, chosen, must_run=bool(target))
        reduced = {name: runners.pop(name) for name in manifest.reduced if name in runners}
        verifier = checks.verifier(manifest, runners)
        if runners:
            verifier.against_trace(steps)
        if runners and trace and not steps.scores and not verifier.report.passed:
            verifier = _allowing_for_ties(stored, verifier, steps)
        _apply_rules(stored, verifier, reduced, steps if trace else None)
        check_training(verifier, [*runners, *reduced], stored.folder, stored.trace() if trace else steps)
    witness = [Witness.RECORDING.value] if trace else earlier.witness
    report = replace(verifier.report, witness=witness)
    for name in manifest.targets:
        if name not in chosen:
            report.add(not_checked("target-not-asked", "left out by --target.", target=name))
    report.add(*earlier.having(Level.LEFT_TO_USER))
    report.add(
        *(warning("target-not-run", f"{name} was not verified. {why}") for name, why in not_run.items())
    )
    require_passed(report, manifest)
    return report


def _open_targets(
    bundle: Bundle, names: list[str], must_run: bool
) -> tuple[dict[str, Runner], dict[str, str]]:
    """Open each target that this machine can run, and say why it cannot run the others."""
    runners, not_run = {}, {}
    for name in names:
        try:
            runners[name] = open_target(name, bundle.folder, bundle.manifest)
        except InputError as error:
            if must_run or name == "onnx":
                raise
            not_run[name] = str(error)
    return runners, not_run


def _apply_rules(bundle: Bundle, verifier: Verifier, reduced: dict[str, Runner], given: Trace | None) -> None:
    manifest, trial = bundle.manifest, None
    for name, runner in reduced.items():
        rule = manifest.reduced[name]
        if rule.max_loss and verifier.loop and trial is None:
            trial = ReturnTrial(verifier.loop, open_target("onnx", bundle.folder, manifest))
        # Beside a limit on the return, the bound was measured on the stored steps, and holds only there.
        steps = given if given and not rule.max_loss else bundle.trace(steps_file(name))
        if given and steps is not given:
            verifier.report.add(
                not_checked("rule-is-return", "that trace, since its rule is the return.", target=name)
            )
        note_outcome(verifier, name, runner, apply_rule(rule, manifest, name, runner, steps, trial), steps)


def _allowing_for_ties(bundle: Bundle, failed: Verifier, steps: Trace) -> Verifier:
    from policyport.workflows.scores import with_exported_scores

    def again(trace: Trace, loop: ClosedLoop | None) -> Verifier:
        verifier = replace(
            failed, report=Report(failed.report.tolerance, findings=list(failed.manifest.findings)), loop=loop
        )
        verifier.against_trace(trace)
        return verifier

    if not again(bundle.trace(), None).report.passed:
        return failed
    verifier = again(with_exported_scores(bundle, steps), failed.loop)
    verifier.report.add(
        note("ties-by-onnx", "That trace holds no scores, so near-ties were judged by those of policy.onnx.")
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
