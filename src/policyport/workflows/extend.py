"""Adding targets to a bundle with no framework: its ONNX file is the source, and its trace the witness."""

from pathlib import Path

from policyport.bundle.reading import open_bundle
from policyport.contract.errors import as_input_error
from policyport.contract.manifest import REPORT_FILE
from policyport.contract.targets import ONNX
from policyport.contract.trace import Trace
from policyport.contract.training import ACT, STEP, TRAIN_FOLDER
from policyport.files.reading import PathLike
from policyport.graph.lower import lower
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.onnx import read_graph
from policyport.verification.report import Report
from policyport.verification.verifier import Verifier
from policyport.workflows.publish import Draft


def draft_from_bundle(source: PathLike, folder: Path, names: list[str], options: TargetOptions) -> Draft:
    """Copy what stays of the bundle `source` into `folder`, and plan the targets `names`."""
    written = [name for name in names if name != "onnx" or options.opset != TargetOptions.opset]
    with open_bundle(source) as bundle:
        bundle.check()
        bundle.require_target("onnx")
        manifest, trace = bundle.manifest, bundle.trace()
        with as_input_error(f"{REPORT_FILE} in {source} is not a report", "Export the policy again."):
            earlier = Report.from_json(bundle.report())
        replaced = {file for name in written for file in bundle.files_of(name)}
        bundle.copy(manifest.files.keys() - replaced, folder)
        policy = PolicyGraph(read_graph(bundle.folder / ONNX.path), manifest, manifest.targets["onnx"].batch)
        programs = {
            name: lower(read_graph(bundle.folder / TRAIN_FOLDER / f"{name}.onnx"), None)
            for name in ((ACT, STEP) if manifest.training and written else ())
        }

    def compare(verifier: Verifier) -> Trace:
        verifier.against_trace(trace)
        return trace

    return Draft(policy, options, written, names, compare, programs, earlier)
