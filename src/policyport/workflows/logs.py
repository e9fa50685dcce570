"""`verify --trace` on a log that is no exact trace: it is rounded, has gaps, or starts in mid-episode."""

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, not_checked, note, warning
from policyport.contract.signature import Role
from policyport.contract.targets import ONNX
from policyport.field.agreement import Referee
from policyport.field.log import ACTION, Log
from policyport.field.player import Player
from policyport.runtime.runners import Runner
from policyport.targets.onnx import read_graph
from policyport.verification.judge import show
from policyport.verification.report import Check, Mismatch, Report
from policyport.workflows.diagnose import readings_of

_DIAGNOSE = "`policyport diagnose` searches for the cause."


def is_inexact(log: Log, has_state: bool) -> bool:
    return bool(log.rounding or log.gaps or not log.states_first_start or (has_state and not log.starts[0]))


def check_log(bundle: Bundle, log: Log, runners: dict[str, Runner], report: Report) -> None:
    """Replay the log in each target, which may differ by as much as the log leaves open."""
    manifest = bundle.manifest
    for target, runner in runners.items():
        reduced = manifest.reduced[target].max_error if target in manifest.reduced else 0.0
        with np.errstate(all="ignore"):
            found = Referee(Player(manifest, runner), reduced or report.tolerance, reduced).judge(log)
        mismatch, judged = None, int(found.is_judged.sum())
        if not found.holds:
            step = int(found.differs.argmax())
            cause = f"more than the log's rounding and gaps explain. {_DIAGNOSE}"
            name = ", ".join(spec.name for spec in manifest.signature.having(Role.ACTION))
            mismatch = Mismatch(step, name, show(log.values[ACTION][step]), show(found.actions[step]), cause)
        elif 2 * judged < len(log):
            raise InputError(
                f"The log leaves the action too open to judge in {len(log) - judged:,} of its {len(log):,} "
                "steps. Write more digits, and start it with an episode, in a column episode_start."
            )
        error = float(found.errors[found.is_judged].max(initial=0))
        report.checks.append(Check(target, "log", judged, error, int(found.differs.sum()), mismatch=mismatch))
        if judged < len(log) and not mismatch:
            text = f"{len(log) - judged:,} steps of the log, which its gaps, rounding or start leave open."
            report.add(not_checked("open-steps", text))
    if log.rounding:
        report.add(
            note("log-rounded", f"The log is rounded to {log.rounding}, which the comparison allowed for.")
        )


def unusual_readings(bundle: Bundle, log: Log) -> list[Finding]:
    """A policy takes any readings, so agreeing on a log says nothing of their units."""
    with np.errstate(all="ignore"):
        found = readings_of(bundle, read_graph(bundle.folder / ONNX.path), log).findings
    return [
        warning("unusual-readings", f"In the log, {x.text}", "`policyport diagnose` plots that.")
        for x in found
    ]
