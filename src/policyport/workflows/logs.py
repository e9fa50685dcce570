"""`verify --trace` on a log that is no exact trace: it is rounded, has gaps, or starts in mid-episode."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, not_checked, note, warning
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.targets import ONNX
from policyport.field.agreement import Agreement, Referee
from policyport.field.log import ACTION, Log, read_log
from policyport.field.player import Player
from policyport.files.arrays import DRAWN
from policyport.files.columns import Columns
from policyport.files.tables import Table
from policyport.runtime.runners import Runner
from policyport.targets.onnx import read_graph
from policyport.verification.judge import show
from policyport.verification.report import Check, Mismatch, Report
from policyport.workflows.diagnose import readings_of

_MOST_LOST = 0.02  # of the steps, as a logger drops them


def is_inexact(log: Log, has_state: bool) -> bool:
    has_start = log.states_first_start and (log.starts[0] or not has_state)
    return bool(log.rounding or log.gaps or log.is_open.any() or not has_start)


def check_log(columns: Columns, runners: dict[str, Runner], report: Report) -> None:
    """Replay a log in each target, which may differ by as much as the log leaves open."""
    manifest, arrays = columns.manifest, columns.table.arrays
    drawn = {name.removeprefix(DRAWN): x for name, x in arrays.items() if name.startswith(DRAWN)}
    parts = {"log": columns} | (
        {"log with real noise": Columns(Table(columns.table.path, drawn), manifest)} if drawn else {}
    )
    for (name, part), (target, runner) in itertools.product(parts.items(), runners.items()):
        reduced = manifest.reduced[target].max_error if target in manifest.reduced else 0.0
        held = part.tensors()  # no rule of lower precision covers the extra outputs
        extras = [x for x in manifest.signature.having(Role.EXTRA) if x.name in held and not reduced]
        log, referee = (
            read_log(part, extras),
            Referee(Player(manifest, runner, extras), reduced or report.tolerance, reduced),
        )
        with np.errstate(all="ignore"):
            found = referee.judge(log)
        error, judged = float(found.errors[found.is_judged].max(initial=0)), int(found.is_judged.sum())
        mismatch = (
            None if found.holds else _mismatch(log, found, [*manifest.signature.having(Role.ACTION), *extras])
        )
        report.checks.append(Check(target, name, judged, error, int(found.differs.sum()), mismatch=mismatch))
        report.add(*(() if mismatch else _allowances(log, judged)))


def _mismatch(log: Log, found: Agreement, outputs: Sequence[TensorSpec]) -> Mismatch:
    step = int(found.differs.argmax())
    owners = np.repeat([x.name for x in outputs], [math.prod(x.shape) for x in outputs])
    name = str(owners[found.errors[step].argmax()])
    expected, actual = (show(x[step, owners == name]) for x in (log.values[ACTION], found.actions))
    cause = "more than the log's rounding and gaps explain. `policyport diagnose` searches for the cause."
    return Mismatch(step, name, expected, actual, cause)


def _allowances(log: Log, judged: int) -> Iterator[Finding]:
    """Say what a passed log did not show. Raises InputError if that is too much."""
    lost = np.isnan(log.values[ACTION]).any(axis=1) & ~log.is_open
    if lost.mean() > _MOST_LOST:
        raise InputError(
            f"The log's action is NaN or empty in {lost.sum():,} steps whose readings are sound, first at "
            f"step {lost.argmax()}. The policy gives none such. Check how the actions are logged."
        )
    for name, gaps in log.gaps.items():
        if 2 * (steps := gaps.any(axis=1)).sum() > len(log):
            raise InputError(
                f"{name} is NaN, empty or an infinity outside its space in {steps.sum():,} of the log's "
                f"{len(log):,} steps, first at step {steps.argmax()}. Check how it is read and logged."
            )
    if 2 * judged < len(log):
        raise InputError(
            f"The log leaves the action too open to judge in {len(log) - judged:,} of its {len(log):,} "
            "steps. Write more digits, and start it with an episode, in a column episode_start."
        )
    if judged < len(log):
        yield not_checked(
            "open-steps",
            f"{len(log) - judged:,} steps of the log, which its gaps, rounding or start leave open.",
        )
    if log.rounding:
        yield note("log-rounded", f"The log is rounded to {log.rounding}, which the comparison allowed for.")


def unusual_readings(bundle: Bundle, log: Log) -> list[Finding]:
    """A policy takes any readings, so agreeing on a log says nothing of their units."""
    with np.errstate(all="ignore"):
        found = readings_of(bundle, read_graph(bundle.folder / ONNX.path), log).findings
    return [
        warning("unusual-readings", f"In the log, {x.text}", "`policyport diagnose` plots that.")
        for x in found
    ]
