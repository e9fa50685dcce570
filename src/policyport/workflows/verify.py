"""Verifying a stored bundle again, on any machine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from policyport.bundle.reading import CONVERTED_LINE_ENDS, Bundle, open_bundle
from policyport.contract.errors import InputError
from policyport.contract.findings import Level, not_checked, note
from policyport.contract.manifest import MANIFEST_FILE
from policyport.contract.precision import steps_file
from policyport.contract.reference import DEFAULT_TOLERANCE, Witness
from policyport.contract.signature import Role
from policyport.contract.targets import target_names
from policyport.contract.trace import Trace
from policyport.field.log import ACTION, Log, read_log
from policyport.files.arrays import Recording
from policyport.files.columns import ColumnMap, Columns
from policyport.files.reading import PathLike, as_path
from policyport.files.tables import read_table
from policyport.frontends.patches import quiet
from policyport.runtime.hardware import Hardware, share_of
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
    new_report,
    open_target,
    require_passed,
    stored_report,
)
from policyport.workflows.environments import opened
from policyport.workflows.logs import check_log, is_inexact, unusual_readings
from policyport.workflows.trust import require_trusted

_TIES_BY_ONNX = note(
    "ties-by-onnx", "That trace holds no scores, so near-ties were judged by those of policy.onnx."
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
    trust: bool = False,
    provider: str | None = None,
    columns: ColumnMap | None = None,
) -> Report:
    """Check the hash of each file of a bundle, and replay a trace in its targets.

    A file in lower precision is held to the rule by which it was accepted instead.

    Args:
        bundle: The folder that `export` wrote.
        trace: Steps to replay instead of the bundle's own, as .npz, CSV or Parquet. They may be rounded.
        columns: For a tensor that `trace` names otherwise: its columns, or a pattern such as "q_{}".
        env: A Gymnasium id, a factory or an environment, in which to play `episodes` with each target.
        target: One target or several, instead of all that the bundle has.
        tolerance: Instead of the one that the bundle was verified with.
        trust: Compile and run the bundle's C even if this machine did not write it.
        provider: One of onnxruntime's execution providers, such as "cuda", on which to run the ONNX file.

    Returns:
        The report of the checks.

    Raises:
        InputError: The bundle or the trace cannot be read, or a target cannot be run or trusted.
        VerificationError: A file was changed, or does not take the trace's actions.
    """
    with quiet(), open_bundle(bundle) as stored, opened(env, stored.manifest) as environment:
        _require_intact(stored, tolerance or DEFAULT_TOLERANCE)
        manifest, earlier = stored.manifest, stored_report(stored)
        tolerance = earlier.tolerance if tolerance is None else tolerance
        is_log = trace and manifest.kind == "policy"
        table = Columns(read_table(as_path(trace)), manifest, columns or {}) if trace and is_log else None
        given, log = _read(table) if table else (Recording.read(as_path(trace)) if trace else None, None)
        checks = CheckOptions(environment, tolerance, episodes, target_return, given)
        chosen = target_names(target) if target else list(manifest.targets)
        for name in dict.fromkeys(["onnx", *chosen]):
            stored.require_target(name)
        require_trusted(stored, chosen, trust)
        hardware = Hardware(provider=provider)
        hardware.require_fits(chosen)
        runners = {name: _open(stored, name, chosen, hardware.of(name)) for name in chosen}
        share = share_of(runners.get("onnx"))
        report = None if log and not given else _replayed(stored, checks, runners)
        if (
            table
            and log
            and not (report and report.passed)
            and is_inexact(log, bool(manifest.signature.state_pairs))
        ):
            report = _replayed(stored, replace(checks, recording=None), runners)
            check_log(table, runners, report)
        assert report is not None  # a log is either exact or not
        report.add(*(unusual_readings(stored, log) if log else ()))
    if trace:
        report.witness = [Witness.RECORDING.value]
    else:
        report.witness, report.trace_origin = [Witness.STORED.value], earlier.first_witnesses
    for name in manifest.targets:
        if name not in chosen:
            report.add(not_checked("target-not-asked", "left out by --target.", target=name))
    if share:
        report.add(share.finding)
    report.add(*earlier.having(Level.LEFT_TO_USER))
    require_passed(report, manifest)
    return report


def _read(columns: Columns) -> tuple[Recording | None, Log]:
    """Read a table as a log, and also as a trace unless it has gaps or no start."""
    log, manifest, path = read_log(columns), columns.manifest, columns.table.path
    if ACTION not in log.values:
        raise InputError(
            f"{columns.lacking(manifest.signature.having(Role.ACTION)[0])} To judge readings alone, use "
            "diagnose."
        )
    is_whole = (
        not log.gaps and log.states_first_start and (log.starts[0] or not manifest.signature.state_pairs)
    )
    return Recording(path, columns.table.arrays | columns.tensors()) if is_whole else None, log


def _replayed(bundle: Bundle, checks: CheckOptions, runners: dict[str, Runner]) -> Report:
    """Replay the recording of `checks`, or else the bundle's own steps."""
    manifest = bundle.manifest
    reduced = {name: runner for name, runner in runners.items() if name in manifest.reduced}
    verifier = checks.verifier(manifest, {name: x for name, x in runners.items() if name not in reduced})
    recording = verifier.recording
    if verifier.runners:
        verifier.against_trace(recording or bundle.trace())
        if recording and not recording.scores and not verifier.report.passed:
            verifier = _allowing_for_ties(bundle, verifier, recording)
    _apply_rules(bundle, verifier, reduced, recording)
    if manifest.training:
        check_training(verifier, runners, bundle.folder, bundle.trace())
    return verifier.report


def _open(bundle: Bundle, name: str, chosen: Sequence[str], hardware: Hardware) -> Runner:
    try:
        return open_target(name, bundle.folder, bundle.manifest, hardware)
    except InputError as error:
        others = " ".join(f"--target {other}" for other in chosen if other != name)
        way_on = f" To verify only the others, pass {others}." if others else ""
        raise InputError(f"{name} cannot be verified on this machine. {error}{way_on}") from error


def _apply_rules(
    bundle: Bundle, verifier: Verifier, reduced: dict[str, Runner], recording: Trace | None
) -> None:
    manifest, trial = bundle.manifest, None
    for name, runner in reduced.items():
        rule = manifest.reduced[name]
        if rule.max_loss and verifier.loop and trial is None:
            trial = ReturnTrial(verifier.loop, open_target("onnx", bundle.folder, manifest))
        steps = recording or bundle.trace(steps_file(name))
        traces = [steps, steps.drawn] if steps.drawn else [steps]
        note_outcome(verifier, name, runner, apply_rule(rule, manifest, name, runner, traces, trial), steps)


def _allowing_for_ties(bundle: Bundle, failed: Verifier, steps: Trace) -> Verifier:
    from policyport.workflows.scores import with_exported_scores

    def again(trace: Trace, loop: ClosedLoop | None) -> Verifier:
        verifier = replace(failed, report=new_report(failed.manifest, failed.report.tolerance), loop=loop)
        verifier.against_trace(trace)
        return verifier

    if not again(bundle.trace(), None).report.passed:
        return failed
    verifier = again(with_exported_scores(bundle, steps), failed.loop)
    verifier.report.add(_TIES_BY_ONNX)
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
