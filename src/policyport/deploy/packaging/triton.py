"""A model in a Triton model repository, for the ONNX Runtime backend."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from policyport.bundle.reading import Bundle
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.contract.targets import ONNX
from policyport.deploy.packaging.base import Package, PackageOptions, copy_file, write_file
from policyport.deploy.packaging.folder import whole_folder
from policyport.templating import render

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
        copy_file(bundle, ONNX.path, folder / "1" / "model.onnx")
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
    limits = {"max_batch": MAX_BATCH, "max_episodes": MAX_EPISODES, "idle_seconds": IDLE_SECONDS}
    helpers = {"types": _TYPES, "dims": _dims, "quoted": _quoted}
    return render(
        __package__, "config.pbtxt", name=name, signature=signature, own_batch=own_batch, **limits, **helpers
    )


def _dims(spec: TensorSpec, own_batch: int | None) -> Sequence[int]:
    return [own_batch, *spec.shape] if own_batch else list(spec.shape)


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(plain)}"'
