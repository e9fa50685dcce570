"""Adding targets to a bundle with no framework: its ONNX file is the source, its trace the proof."""

from __future__ import annotations

import shutil
from dataclasses import replace

from policyport.sources.captured import SourceOptions, flags
from policyport.spec.bundle import TARGET_PATHS, PathLike, open_bundle
from policyport.spec.errors import InputError, as_input_error
from policyport.spec.limits import read_json
from policyport.spec.staging import Staging
from policyport.spec.trace import TRACE_FILE, Trace
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.onnx import read_graph
from policyport.verify.report import REPORT_FILE, Report
from policyport.workflows.checking import CheckOptions
from policyport.workflows.publish import publish, write_targets
from policyport.workflows.training import add_training
from policyport.workflows.training_checks import check_training


def extend(
    source: PathLike,
    staging: Staging,
    names: list[str],
    options: SourceOptions,
    target_options: TargetOptions,
    checks: CheckOptions,
) -> Report:
    if others := [name for name in options.given() if name not in ("env", "trust")]:
        raise InputError(f"{flags(others)} cannot change a bundle. Export again from the original policy.")
    new_opset = target_options.opset != TargetOptions.opset
    rewritten = [name for name in names if name != "onnx" or new_opset]
    with open_bundle(source) as bundle:
        bundle.check()
        bundle.check(TARGET_PATHS["onnx"], TRACE_FILE, REPORT_FILE)
        replaced = bundle.files_under(*(TARGET_PATHS[name] for name in rewritten)) if rewritten else []
        for name in set(bundle.manifest.files) - set(replaced):
            (staging.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(bundle.folder / name, staging.folder / name)
        graph = read_graph(bundle.folder / TARGET_PATHS["onnx"])
    manifest = bundle.manifest
    trace = Trace.load(staging.folder / TRACE_FILE, manifest.signature)
    with as_input_error(f"{REPORT_FILE} in {source} is not a report", "Export the policy again."):
        earlier = Report.from_json(read_json(staging.folder / REPORT_FILE))
    policy = PolicyGraph(graph, manifest, manifest.targets["onnx"].batch)
    manifest = write_targets(policy, rewritten, staging.folder, target_options)
    if manifest.training is not None:
        changed = [
            name for name, info in manifest.targets.items() if info != bundle.manifest.targets.get(name)
        ]
        add_training(manifest, staging.folder, [name for name in changed if name != "onnx"])
    verifier = checks.verifier(manifest, staging.folder, names)
    verifier.against_trace(trace)
    check_training(manifest, staging.folder, names, trace, verifier.report)
    report = _merged(earlier, verifier.report, rewritten)
    publish(staging, manifest, trace, report)
    return report


def _merged(earlier: Report, new: Report, rewritten: list[str]) -> Report:
    """The new results, and the earlier ones that still hold because their files are unchanged."""
    repeated = {(check.target, check.name) for check in new.checks}
    kept = [c for c in earlier.checks if c.target not in rewritten and (c.target, c.name) not in repeated]
    returns = {name: values for name, values in earlier.returns.items() if name not in rewritten}
    added = [f"{', '.join(rewritten)}: checked against the bundle's trace, not the live original."] * bool(
        rewritten
    )
    return replace(
        new,
        checks=new.checks + kept,
        env=new.env or earlier.env,
        returns=new.returns or returns,
        notes=list(dict.fromkeys(earlier.notes)),
        warnings=earlier.warnings,
        not_checked=list(dict.fromkeys(earlier.not_checked + added)),
    )
