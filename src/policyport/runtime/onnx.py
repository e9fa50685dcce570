"""Runs ONNX files in onnxruntime."""

from pathlib import Path

import onnxruntime

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.manifest import METADATA_KEY, Manifest
from policyport.contract.targets import ONNX
from policyport.files.reading import check_file, parse_json
from policyport.runtime.batching import any_rows
from policyport.runtime.runners import Runner
from policyport.shell import command_line

_FATAL_ONLY = 4


def open_policy(folder: Path, manifest: Manifest) -> Runner:
    return any_rows(_runner(_session(folder / ONNX.path)), manifest.targets["onnx"].batch)


def open_program(folder: Path, name: str) -> Runner:
    return _runner(_session(folder / f"{name}.onnx"))


def open_alone(path: Path) -> tuple[Manifest, Runner]:
    """Open a policy.onnx away from its bundle, with the manifest that it carries."""
    check_file(path)
    with as_input_error(f"{path} is neither a bundle nor an ONNX file", "Pass the folder that export wrote."):
        session = _session(path)
    metadata = session.get_modelmeta().custom_metadata_map
    if METADATA_KEY not in metadata:
        command = command_line("policyport", "export", path, "-o", "DIR")
        raise InputError(f"{path} carries no manifest. Convert it first: {command}")
    origin = f"The manifest in {path}"
    manifest = Manifest.from_json(parse_json(metadata[METADATA_KEY], origin), origin)
    return manifest, any_rows(_runner(session), manifest.targets["onnx"].batch)


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # One step of a policy is too small to share out, and idle workers spin on cores that the caller needs.
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _runner(session: onnxruntime.InferenceSession) -> Runner:
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))
