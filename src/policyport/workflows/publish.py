"""The path that exporting, adding targets and tuning share: transform, write, check and commit."""

import itertools
import json
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from policyport import targets
from policyport.bundle.staging import Staging
from policyport.contract.errors import InputError
from policyport.contract.findings import Level, not_checked, warning
from policyport.contract.manifest import REPORT_FILE, Manifest
from policyport.contract.reference import Witness
from policyport.contract.targets import TARGETS
from policyport.contract.trace import TRACE_FILE, Trace
from policyport.contract.training import ACT, TRAIN_FOLDER
from policyport.files.arrays import write_trace
from policyport.files.paths import record_without_folders
from policyport.graph.program import Program
from policyport.steps.wrappers.stepping import IN_FLOAT32
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.c.checks import Checks
from policyport.verification.html import PAGE_FILE, render
from policyport.verification.report import Check, Mismatch, Report
from policyport.verification.verifier import Verifier, for_storage
from policyport.workflows.checking import CheckOptions, check_training, failure, open_target, require_passed
from policyport.workflows.identity import with_id
from policyport.workflows.precision import PrecisionOptions, Reduction, taking_precision

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """A bundle that is yet to be written. Files that it takes from another are in the staging folder."""

    policy: PolicyGraph
    options: TargetOptions
    written: Sequence[str]  # the targets to write
    checked: Sequence[str]
    compare: Callable[[Verifier], Trace]  # checks them against a witness, and returns the steps compared
    programs: Mapping[str, Program] = field(default_factory=dict)  # for train/, in each written target
    earlier: Report | None = None  # of the bundle that it extends


def publish(
    draft: Draft, staging: Staging, checks: CheckOptions, precision: PrecisionOptions | None = None
) -> Report:
    """Write and check the draft's files, and commit them. Raises VerificationError unless all passed.

    A target in lower precision is first proved in float32, so that only its rounding is left to judge.
    """
    folder, reduced = staging.folder, taking_precision(draft.written) if precision else []
    if not draft.earlier:
        draft = replace(draft, policy=with_id(draft.policy))
    manifest = write_targets(draft.policy, draft.written, folder, draft.options)
    _write_programs(draft, manifest, folder / TRAIN_FOLDER)
    runners = {name: open_target(name, folder, manifest) for name in draft.checked}
    verifier = checks.verifier(manifest, runners)
    if draft.earlier:
        verifier.report.infinity = _unchanged(draft.earlier.infinity, set(draft.written) - {"onnx"})
    trace = verifier.with_real_noise(draft.compare(verifier))
    if not checks.expect_fall:
        _require_no_fall(verifier.report, manifest)
    verifier.walk_other_commands()
    if set(draft.written) - {"onnx"}:
        verifier.probe_integer_state(trace, draft.policy.integer_states())
    verifier.limit_infinity(trace, reduced)
    if precision and verifier.report.passed:
        manifest = Reduction(precision, verifier, folder).write(draft.policy, reduced, draft.options)
    if verifier.report.passed:
        check_training(verifier, draft.checked, folder, trace)
    for name, rule in draft.policy.manifest.reduced.items():
        if name not in manifest.reduced:
            text = f"it was in {rule.name}, and is now in float32."
            way_on = "To reduce it again, export with --precision."
            verifier.report.add(warning("float32-again", text, way_on, target=name))
    report = _merged(draft.earlier, verifier.report, draft.written) if draft.earlier else verifier.report
    require_passed(
        report, manifest, IN_FLOAT32 if manifest.wrappers and manifest.signature.state_pairs else ""
    )

    _log.info("Saving the bundle")
    report = replace(report, findings=record_without_folders(report.findings))
    write_trace(folder / TRACE_FILE, for_storage(trace, report.tolerance))
    (folder / REPORT_FILE).write_text(json.dumps(report.to_json(), indent=2) + "\n", "utf-8", newline="\n")
    (folder / PAGE_FILE).write_text(render(report, manifest), "utf-8", newline="\n")
    report.add(*staging.keep_earlier_work())
    staging.commit(manifest)
    return report


def _require_no_fall(report: Report, manifest: Manifest) -> None:
    if report.passed and (fell := next((x for x in report.findings if x.code == "robot-fell"), None)):
        cause = "misread settings, which the export and its reference would share."
        mismatch = Mismatch(None, "the walk", "a walk forward", "a fall", cause)
        report.checks.append(Check("onnx", "walk", 0, mismatch=mismatch))
        raise failure(
            f"{fell} If this policy is not meant to walk there, pass --expect-fall.", report, manifest
        )


def write_targets(
    policy: PolicyGraph, names: Iterable[str], folder: Path, options: TargetOptions
) -> Manifest:
    """Write the targets `names` into `folder`. Returns the manifest with them added."""
    written = dict(policy.manifest.targets)
    for name in names:
        if name != "onnx" and policy.manifest.kind == "model":
            raise InputError(
                f"This is a model of any length, not a policy, so it goes to onnx and not to {name}. "
                "Leave out --to, or export the policy with --task step."
            )
        _log.info(f"Writing {name}")
        written[name] = targets.write(name, policy, folder, options)
    return replace(policy.manifest, targets={name: written[name] for name in TARGETS if name in written})


def _write_programs(draft: Draft, manifest: Manifest, folder: Path) -> None:
    for target, (name, program) in itertools.product(draft.written, draft.programs.items()):
        _log.info("Writing %s for %s", name, target)
        prefix = manifest.targets[target].settings.get("prefix", TargetOptions.prefix)
        settings: dict[str, object] = {} if prefix == TargetOptions.prefix else {"prefix": f"{prefix}_{name}"}
        if name == ACT and target in ("c", "wasm"):
            settings["checks"] = Checks.of_training_act(manifest)
        targets.write_program(target, program, folder, name, **settings)


def _merged(earlier: Report, new: Report, written: Sequence[str]) -> Report:
    """Join the new results with the earlier ones that still hold because their files are unchanged."""
    repeated = {(check.target, check.name) for check in new.checks}
    kept = [c for c in earlier.checks if c.target not in written and (c.target, c.name) not in repeated]
    about_written = tuple(f"{name}: " for name in written)  # a stored line names its target only so
    findings = [x for x in earlier.findings if not str(x).startswith(about_written)]
    findings += [x for x in new.findings if x.target in written or x.level is Level.WARNING]
    text = "against the live original. The bundle's trace stood in for it."
    findings += [not_checked("checked-by-trace", text, target=name) for name in written]
    return replace(
        earlier,
        tolerance=new.tolerance,
        checks=new.checks + kept,
        witness=[Witness.STORED.value, *new.witness],
        trace_origin=earlier.first_witnesses,
        env=new.env or earlier.env,
        returns=new.returns or _unchanged(earlier.returns, written),
        walks=new.walks or _unchanged(earlier.walks, written),
        other_walks=new.other_walks or earlier.other_walks,
        precision=_unchanged(earlier.precision, written) | new.precision,
        infinity=new.infinity,
        findings=list(dict.fromkeys(findings)),
    )


def _unchanged(by_target: dict[str, Any], written: Collection[str]) -> dict[str, Any]:
    return {name: figures for name, figures in by_target.items() if name not in written}
