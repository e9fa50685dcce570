"""Adding targets to a bundle with no framework: its ONNX file is the source, and its trace the witness."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from policyport.bundle.folders import free_of_folders
from policyport.bundle.reading import Bundle, open_bundle
from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.targets import ONNX, TARGETS, target_names
from policyport.contract.trace import Trace
from policyport.contract.training import ACT, STEP, TRAIN_FOLDER
from policyport.files.paths import record_without_folders
from policyport.files.reading import PathLike
from policyport.graph.lower import lower
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.onnx import read_graph
from policyport.verification.verifier import Verifier
from policyport.workflows.checking import stored_report
from policyport.workflows.publish import Draft
from policyport.workflows.scores import with_exported_scores

_TARGET_OF = {"opset": "onnx", "batch": "tflite", "unroll": "tflite", "prefix": "c"}


def draft_from_bundle(
    source: PathLike, folder: Path, names: list[str], chosen: Mapping[str, Any], reduces: bool
) -> Draft:
    """Copy what stays of the bundle `source` into `folder`, and plan the targets `names`.

    `chosen` holds the target options that the user gave. The others stay as the bundle has them. A lower
    precision that none of `names` takes is meant for the targets that the bundle has.
    """
    with open_bundle(source) as stored, free_of_folders(stored) as bundle:
        bundle.check()
        stored.require_target("onnx")
        manifest, trace = bundle.manifest, bundle.trace()
        earlier = record_without_folders(stored_report(bundle))
        if reduces and not any(TARGETS[name].takes_precision for name in names):
            names = names + [name for name in target_names(manifest.targets) if TARGETS[name].takes_precision]
        written = _to_write(manifest, names, chosen)
        replaced = {file for name in written for file in bundle.files_of(name)}
        bundle.copy(manifest.files.keys() - replaced, folder)
        policy = PolicyGraph(read_graph(bundle.folder / ONNX.path), manifest, manifest.targets["onnx"].batch)
        programs = {
            name: lower(read_graph(bundle.folder / TRAIN_FOLDER / f"{name}.onnx"), None)
            for name in ((ACT, STEP) if manifest.training and written else ())
        }

    def compare(verifier: Verifier) -> Trace:
        verifier.against_trace(trace)
        if verifier.recording and verifier.report.passed:
            verifier.against_recording(with_exported_scores(Bundle(folder, manifest), verifier.recording))
        return trace

    options = replace(TargetOptions.of(manifest), **chosen)
    return Draft(policy, options, written, target_names([*names, *written]), compare, programs, earlier)


def _to_write(manifest: Manifest, names: list[str], chosen: Mapping[str, Any]) -> list[str]:
    """List the targets that were asked for, and those whose option changes."""
    stored = vars(TargetOptions.of(manifest))
    changed = {option: _TARGET_OF[option] for option, value in chosen.items() if value != stored[option]}
    for option, target in changed.items():
        if target not in (*manifest.targets, *names):
            raise InputError(
                f"--{option} is for {target}, which the bundle lacks. Add --to {target}, or leave it out."
            )
    return target_names([*(name for name in names if name != "onnx"), *changed.values()])
