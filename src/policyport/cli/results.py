"""A verification report as a short table."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from policyport.cli.terminal import print_json, print_lines, print_table
from policyport.contract.findings import LABELS, Finding, Level, lines
from policyport.contract.walks import command_text
from policyport.verification.display import branch_table, precision_table

if TYPE_CHECKING:
    from policyport.verification.report import Report


def print_report(report: Report, as_json: bool, verdict: str) -> None:
    if as_json:
        print_json(report.to_json())
        return
    returns = {name: f"{mean:.1f}" for name, mean in report.mean_returns.items() if not report.walks}
    rows = [("original", "", "", "", "", returns["original"])] if "original" in returns else []
    for target in dict.fromkeys(check.target for check in report.checks):
        checks = [check for check in report.checks if check.target == target]
        errors = [check.max_error for check in checks if check.max_error is not None]
        steps, ties = sum(check.steps for check in checks), sum(check.near_ties for check in checks)
        error = f"{max(errors):.1e}" if errors else "equal"
        rows.append((target, "passed", str(steps), error, str(ties), returns.get(target, "")))
    headings = ["target", "result", "steps", "max error", "near-ties", "mean return"]
    shown = len(headings) if returns else -1
    print_table(headings[:shown], (row[:shown] for row in rows))
    if report.walks:
        others = {f"onnx, at {command_text(x['command'])}": x for x in report.other_walks}
        print_walks(report.walks | others, "walk")
    if report.branches:
        headings, *cells = branch_table(report.branches)
        print_table(headings, cells)
    if report.precision:
        headings, *cells = precision_table(report.precision)
        print_table(headings, cells)
    has_note = any(finding.code == "normalizer-built-in" for finding in report.findings)
    print_lines("Fact: ", (str(x) for x in report.facts if not (has_note and x.name == "normalizer")))
    print_findings(report.findings, [Level.NOTE, Level.WARNING, Level.NOT_CHECKED])
    print_lines("", [f"{verdict}. {report.coverage}"])  # which ends with what is left to the user


def print_findings(findings: Sequence[Finding], levels: Iterable[Level]) -> None:
    for level in levels:
        print_lines(LABELS[level], lines(findings, level))


def print_walks(summaries: Mapping[str, Mapping[str, Any]], heading: str) -> None:
    """Show each summary of walks as a row, with the mean over its episodes."""
    columns = {
        "seconds": "seconds",
        "forward": "forward (m)",
        "sideways": "sideways (m)",
        "tracking_error": "tracking error (m/s)",
    }
    rows = (
        (name, walks["falls"], *(f"{statistics.fmean(walks[key]):.2f}" for key in columns))
        for name, walks in summaries.items()
    )
    print_table((heading, "falls", *columns.values()), rows)
