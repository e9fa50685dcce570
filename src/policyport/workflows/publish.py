"""Writing a policy's files, and committing them with their evidence."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from policyport import targets
from policyport.spec.bundle import TARGET_PATHS
from policyport.spec.errors import InputError
from policyport.spec.manifest import Manifest
from policyport.spec.staging import Staging
from policyport.spec.trace import TRACE_FILE, Trace
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.verify.html import PAGE_FILE, render
from policyport.verify.report import REPORT_FILE, Report
from policyport.verify.verifier import for_storage
from policyport.workflows.checking import require_passed
from policyport.workflows.progress import announce


def target_names(to: str | Iterable[str]) -> list[str]:
    """The targets to write, in a fixed order. ONNX is always one of them."""
    names = {name.strip().lower() for name in (to.split(",") if isinstance(to, str) else to)} - {""}
    if unknown := sorted(names - TARGET_PATHS.keys()):
        raise InputError(f"Unknown target {', '.join(unknown)}. Choose from: {', '.join(TARGET_PATHS)}.")
    return [name for name in TARGET_PATHS if name in names or name == "onnx"]


def write_targets(
    policy: PolicyGraph, names: Iterable[str], folder: Path, options: TargetOptions
) -> Manifest:
    """Returns the manifest with those targets added."""
    written = dict(policy.manifest.targets)
    for name in names:
        if name != "onnx" and policy.manifest.kind == "model":
            raise InputError(
                f"This is a model of any length, not a policy, so it goes to onnx and not to {name}. "
                "Leave out --to, or export the policy with --task step."
            )
        announce(f"Writing {name}")
        written[name] = targets.write(name, policy, folder, options)
    return replace(policy.manifest, targets={name: written[name] for name in TARGET_PATHS if name in written})


def publish(staging: Staging, manifest: Manifest, trace: Trace, report: Report) -> None:
    """Commit the bundle, but only if it passed."""
    require_passed(report, manifest)
    announce("Saving the bundle")
    for_storage(trace, report.tolerance).save(staging.folder / TRACE_FILE)
    (staging.folder / REPORT_FILE).write_text(json.dumps(report.to_json(), indent=2) + "\n", encoding="utf-8")
    (staging.folder / PAGE_FILE).write_text(render(report, manifest), encoding="utf-8")
    staging.commit(manifest)
