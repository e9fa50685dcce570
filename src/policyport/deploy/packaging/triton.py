"""A model in a Triton model repository, for the ONNX Runtime backend."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from textwrap import indent

from policyport.deploy.packaging.base import Package, PackageOptions, copy_file, write_file
from policyport.deploy.packaging.folder import whole_folder
from policyport.spec.bundle import TARGET_PATHS, Bundle
from policyport.spec.signature import Role, Signature, TensorSpec

MAX_BATCH = 256
MAX_EPISODES = 1024  # under way at once; more wait for a place
IDLE_SECONDS = 300  # Triton's default would forget an episode after one second without a step

_TYPES = {"float32": "TYPE_FP32", "int32": "TYPE_INT32", "uint8": "TYPE_UINT8", "bool": "TYPE_BOOL"}
_ANY = -1


def write(bundle: Bundle, out: Path, options: PackageOptions) -> Package:
    bundle.require_target("onnx")
    signature = bundle.manifest.signature
    own_batch = _own_batch_axis(signature, bundle.manifest.targets["onnx"].batch)
    with whole_folder(out / options.name) as folder:
        write_file(folder / "config.pbtxt", _config(options.name, signature, own_batch))
        copy_file(bundle, TARGET_PATHS["onnx"], folder / "1" / "model.onnx")
    notes = [f"Run: tritonserver --model-repository={shlex.quote(str(out.absolute()))}"]
    if signature.state_pairs:
        notes.append("Triton keeps the state: give each episode a sequence_id, and sequence_start at first.")
    if own_batch:
        notes.append(f"Triton cannot batch this policy, so each request holds {abs(own_batch)} row(s).")
    if noise := signature.having(Role.NOISE):
        notes.append(f"Clients must draw {', '.join(f'{spec.name} ({spec.noise})' for spec in noise)}.")
    return Package(options.name, out / options.name, notes)


def _own_batch_axis(signature: Signature, fixed_batch: int | None) -> int | None:
    """The length of the batch axis where the configuration must spell it out, since Triton cannot batch.

    That is so for a fixed batch, and for a scalar state: state has no `reshape`, and needs a dimension.
    """
    return fixed_batch or (_ANY if any(not spec.shape for spec in signature.having(Role.STATE)) else None)


def _config(name: str, signature: Signature, own_batch: int | None) -> str:
    parts = [
        f"name: {_quoted(name)}",
        'platform: "onnxruntime_onnx"',
        f"max_batch_size: {0 if own_batch else MAX_BATCH}",
        *(_block("input", _tensor(spec, own_batch)) for spec in signature.step_inputs),
        *(_block("output", _tensor(spec, own_batch)) for spec in signature.step_outputs),
    ]
    if signature.state_pairs:
        scheduling = [
            f"max_sequence_idle_microseconds: {IDLE_SECONDS * 10**6}",
            _block("oldest", [f"max_candidate_sequences: {MAX_EPISODES}"]),
            *(_block("state", _state(*pair, own_batch)) for pair in signature.state_pairs),
        ]
        parts.append(_block("sequence_batching", scheduling))
    elif not own_batch:
        parts.append("dynamic_batching { }")
    parts.append("# The file was verified on a CPU. A GPU rounds differently.")
    return "\n".join([*parts, _block("instance_group", ["kind: KIND_CPU"]), ""])


def _tensor(spec: TensorSpec, own_batch: int | None) -> list[str]:
    dims = _dims(spec, own_batch)
    shape = [f"dims: {dims}"] if dims else ["dims: [1]", "reshape { }"]  # Triton has no empty dims
    return [f"name: {_quoted(spec.name)}", f"data_type: {_TYPES[spec.dtype]}", *shape]


def _state(before: TensorSpec, after: TensorSpec, own_batch: int | None) -> list[str]:
    data_type = f"data_type: {_TYPES[before.dtype]}"
    initial_dims = _dims(before, 1 if own_batch == _ANY else own_batch)
    return [
        f"input_name: {_quoted(before.name)}",
        f"output_name: {_quoted(after.name)}",
        data_type,
        f"dims: {_dims(before, own_batch)}",
        _block("initial_state", ['name: "zeros"', data_type, f"dims: {initial_dims}", "zero_data: true"]),
    ]


def _dims(spec: TensorSpec, own_batch: int | None) -> Sequence[int]:
    return [own_batch, *spec.shape] if own_batch else list(spec.shape)


def _block(name: str, fields: Iterable[str]) -> str:
    return "\n".join([f"{name} {{", *(indent(field, "  ") for field in fields), "}"])


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(plain)}"'
