"""Naming what is wrong in a log from the field."""

import logging

import numpy as np
import onnx_ir as ir

from policyport.bundle.reading import Bundle, open_bundle
from policyport.contract.errors import as_input_error
from policyport.contract.reference import Witness
from policyport.contract.targets import ONNX
from policyport.field import page
from policyport.field.agreement import Referee
from policyport.field.disagreement import NONE_FOUND, Disagreement
from policyport.field.findings import Diagnosis, LogFinding
from policyport.field.log import ACTION, Log, read_log
from policyport.field.player import Player
from policyport.field.readings import Readings, judge_readings, known_readings
from policyport.field.search import search_around
from policyport.field.search_inside import search_inside
from policyport.field.window import BudgetSpent, Trial
from policyport.files.columns import POLICY_ID, ColumnMap, Columns
from policyport.files.reading import PathLike, as_path
from policyport.files.tables import read_table
from policyport.runtime.policy import require_policy
from policyport.targets.onnx import read_graph
from policyport.workflows.checking import CheckOptions, open_target, stored_report

_log = logging.getLogger(__name__)
_PATIENCE = 5000  # steps that are replayed after the first difference


def diagnose(
    bundle: PathLike,
    log: PathLike,
    *,
    columns: ColumnMap | None = None,
    tolerance: float | None = None,
    html: PathLike | None = None,
) -> Diagnosis:
    """Hold a log's readings against those of training, and its actions against the policy's.

    Args:
        bundle: The folder that `export` wrote.
        log: An .npz, CSV or Parquet file, with a row for each step.
        columns: For a tensor that the log names otherwise: its columns, or a pattern such as "q_{}".
        tolerance: How far an action may be off, beyond the log's rounding. By default, as far as any of the
            bundle's files may be.
        html: A file in which to write a page that plots each finding.

    Returns:
        The findings, the likeliest first.

    Raises:
        InputError: The bundle or the log cannot be read, or they do not fit each other.
    """
    with open_bundle(bundle) as stored, np.errstate(all="ignore"):
        manifest = stored.manifest
        require_policy(manifest)
        stored.require_target(ONNX.name)
        _log.info("Reading the log")
        steps = read_log(Columns(read_table(as_path(log)), manifest, columns or {}))
        model = read_graph(stored.folder / ONNX.path)
        readings = readings_of(stored, model, steps)
        explained, unexplained, compared, notes = _judge_actions(stored, model, steps, readings, tolerance)
    if steps.policy_id and manifest.id and steps.policy_id != manifest.id:
        text = f"The log is of the policy {steps.policy_id}, and this bundle holds {manifest.id}."
        explained.insert(0, LogFinding(POLICY_ID, "another policy", text, (0, len(steps) - 1), []))
    known = {(x.input, x.cause) for x in explained}
    findings = [*explained, *(x for x in readings.findings if (x.input, x.cause) not in known), *unexplained]
    diagnosis = Diagnosis(findings, len(steps), compared, [*readings.notes, *notes])
    if html:
        with as_input_error(f"{html} cannot be written", "Check that its folder exists and is writable."):
            as_path(html).write_text(
                page.render(diagnosis, manifest, as_path(log).name), "utf-8", newline="\n"
            )
    return diagnosis


def readings_of(bundle: Bundle, model: ir.Model, log: Log) -> Readings:
    _log.info("Judging the readings")
    report, trace, real = stored_report(bundle), bundle.trace(), None
    if len(trace) == len(log) and all(
        np.array_equal(x.ravel(), log.values[name].ravel()) for name, x in trace.inputs.items()
    ):
        return Readings(
            log, notes=["Not checked: the readings of the bundle's own trace, many of which are made up."]
        )
    if not report.readings and (report.env or Witness.RECORDING in report.first_witnesses):
        real = trace.take(np.arange(len(trace) // 3))  # its real steps come first
    return judge_readings(bundle.manifest, log, known_readings(bundle.manifest, model, report.readings, real))


def _judge_actions(
    bundle: Bundle, model: ir.Model, log: Log, readings: Readings, tolerance: float | None
) -> tuple[list[LogFinding], list[LogFinding], int, list[str]]:
    """Give the causes that were found, the differences without one, the steps compared, and notes."""
    manifest, notes = bundle.manifest, []
    reduced = (
        max((rule.max_error for rule in manifest.reduced.values()), default=0.0) if tolerance is None else 0.0
    )
    limit = CheckOptions(
        tolerance=max(stored_report(bundle).tolerance, reduced) if tolerance is None else tolerance
    ).tolerance
    if ACTION not in log.values:
        return [], [], 0, ["Not checked: the actions, of which the log has no column."]
    _log.info("Replaying the log")
    referee = Referee(Player(manifest, open_target(ONNX.name, bundle.folder, manifest)), limit, reduced)
    found = referee.judge(log, _PATIENCE)
    if reduced:
        notes.append(
            f"Actions may be off by {reduced:g}, as the bundle's lower precision may. --tolerance narrows "
            "that."
        )
    if log.rounding:
        notes.append(f"The log is rounded to {log.rounding}, which the comparison of actions allows for.")
    if vague := int((~found.is_judged).sum()):
        notes.append(f"Gaps, rounding or an unknown state leave {vague:,} of the actions too open to judge.")
    findings = [] if found.holds else _causes(Disagreement(referee, log, found), model, readings.fixes)
    explained = [x for x in findings if x.cause != NONE_FOUND]
    if log.lacks_noise and findings and not explained:
        return (
            [],
            [],
            0,
            ["Not checked: the actions, since the policy draws them and the log lacks its noise."],
        )
    return explained, [] if explained else findings, int(found.is_judged.sum()), notes


def _causes(case: Disagreement, model: ir.Model, hints: Trial) -> list[LogFinding]:
    _log.info("Searching for the cause")
    if inside := next(search_inside(case, model), None):
        return [inside]
    try:
        return search_around(case, hints) or [case.unexplained(is_out_of_time=False)]
    except BudgetSpent:
        return [case.unexplained(is_out_of_time=True)]
