"""Comparing scores, for a policy whose actions alone prove little."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from policyport.runtime.runners import open_policy
from policyport.sources.captured import Captured
from policyport.spec.signature import Signature
from policyport.spec.trace import Trace
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.verify.report import Report
from policyport.verify.scores import check_scores
from policyport.workflows.publish import write_targets


def compare_scores(
    captured: Captured, names: list[str], options: TargetOptions, trace: Trace, report: Report
) -> None:
    """Write each target again with its scores as outputs, and compare those with the original's."""
    scores = {action: spec for action, spec in captured.scores.items() if action in trace.scores}
    if not scores:
        report.warnings.append(
            "The check was weak: the original took the same action on every input, and has no scores to "
            "compare. Is it trained? With --env it is also checked on real observations."
        )
        return
    signature = captured.manifest.signature
    with_scores = Signature(signature.inputs, (*signature.outputs, *captured.scores.values()))
    policy = PolicyGraph(
        captured.graph, replace(captured.manifest, signature=with_scores), captured.fixed_batch
    )
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_targets(policy, names, Path(folder), options)
        for name in names:
            runner = open_policy(name, Path(folder), manifest)
            report.checks.append(check_scores(name, runner, manifest, scores, trace, report.tolerance))
    report.notes.append(
        "The original's actions say little, since they never vary or its scores often tie, "
        "so the scores were compared as well."
    )
