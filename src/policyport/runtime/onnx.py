"""Runs ONNX files in onnxruntime."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.manifest import METADATA_KEY, Manifest
from policyport.contract.targets import ONNX
from policyport.files.reading import check_file, parse_json
from policyport.runtime.batching import any_rows
from policyport.runtime.hardware import ONE_CORE, Hardware, ProviderShare
from policyport.runtime.runners import Runner
from policyport.shell import command_line

_FATAL_ONLY = 4
_CPU, _ENDING = "CPUExecutionProvider", "ExecutionProvider"
_CHECK_PROVIDER = "Check its device and its libraries, or leave out --provider."


def open_policy(folder: Path, manifest: Manifest, hardware: Hardware) -> Runner:
    return _policy_runner(_session(folder / ONNX.path, hardware), manifest, hardware)


def open_program(folder: Path, name: str) -> Runner:
    return _runner(_session(folder / f"{name}.onnx"))


def open_model(serialized: bytes) -> Runner:
    return _runner(_session(serialized))


def open_alone(path: Path, hardware: Hardware = ONE_CORE) -> tuple[Manifest, Runner]:
    """Open a policy.onnx away from its bundle, with the manifest that it carries."""
    check_file(path)
    with as_input_error(f"{path} is neither a bundle nor an ONNX file", "Pass the folder that export wrote."):
        session = _session(path, hardware)
    metadata = session.get_modelmeta().custom_metadata_map
    if METADATA_KEY not in metadata:
        command = command_line("policyport", "export", path, "-o", "DIR")
        raise InputError(f"{path} carries no manifest. Convert it first: {command}")
    origin = f"The manifest in {path}"
    manifest = Manifest.from_json(parse_json(metadata[METADATA_KEY], origin), origin)
    return manifest, _policy_runner(session, manifest, hardware)


def _session(model: Path | bytes, hardware: Hardware = ONE_CORE) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, hardware.threads
    if hardware.provider is None:
        return onnxruntime.InferenceSession(model, options, providers=[_CPU])
    provider = _installed(hardware.provider)
    if not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"):
        raise InputError(
            "--provider needs onnxruntime 1.24 or later, which says what a provider took. Upgrade it."
        )
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # Unless told, CUDA multiplies float32 with 10 bits, and OpenVINO takes every core.
    settings = {
        "CUDAExecutionProvider": {"use_tf32": "0"},
        "OpenVINOExecutionProvider": {"num_of_threads": str(hardware.threads)},
    }
    with as_input_error(f"{provider} cannot load this policy", _CHECK_PROVIDER):
        return onnxruntime.InferenceSession(
            model, options, [provider], [settings.get(provider, {})], enable_fallback=False
        )


def _installed(name: str) -> str:
    """Find the provider that is called `name`, in any case and with or without its ending."""
    installed = onnxruntime.get_available_providers()
    for provider in installed:
        if str(name).lower() in (provider.lower(), provider.removesuffix(_ENDING).lower()):
            return provider
    names = ", ".join(provider.removesuffix(_ENDING) for provider in installed)
    raise InputError(
        f"This onnxruntime has no provider {name!r}, only {names}. In its place, install a build that has "
        "it, such as onnxruntime-gpu or onnxruntime-openvino."
    )


@dataclass(frozen=True)
class _OnProvider:
    run: Runner
    provider_share: ProviderShare

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self.run(inputs)


def _policy_runner(session: onnxruntime.InferenceSession, manifest: Manifest, hardware: Hardware) -> Runner:
    run = any_rows(_runner(session), manifest.targets["onnx"].batch)
    if hardware.provider is None:
        return run
    provider, nodes = _installed(hardware.provider), Counter[str]()
    for part in session.get_provider_graph_assignment_info():
        nodes[part.ep_name] += len(part.get_nodes())
    if not nodes[provider]:
        raise InputError(
            f"{provider} took none of this policy, so it would run on the CPU. {_CHECK_PROVIDER}"
        )
    return _OnProvider(run, ProviderShare(provider, nodes[provider], nodes.total()))


def _runner(session: onnxruntime.InferenceSession) -> Runner:
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))
