"""A new version of a model in TensorFlow Serving's layout, with made-up requests to warm it up."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.findings import left_to_user, note
from policyport.contract.signature import Role
from policyport.contract.targets import SAVEDMODEL
from policyport.contract.trace import Arrays
from policyport.extras import require
from policyport.packaging.base import Package, PackageOptions, copy_file, write_file
from policyport.packaging.folder import whole_folder
from policyport.packaging.made_up import made_up_steps
from policyport.shell import command_line

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"

_WARM_UP_ROWS = (1, 1, 1, 1, 8, 32)
# Field numbers in tensorflow_serving/apis. The package that holds them would pin TensorFlow's version.
_LOG_PREDICT, _PREDICT_REQUEST = 6, 1
_REQUEST_MODEL_SPEC, _REQUEST_INPUTS = 1, 2
_SPEC_NAME, _SPEC_SIGNATURE = 1, 3
_MAP_KEY, _MAP_VALUE = 1, 2


def write(bundle: Bundle, out: Path, options: PackageOptions) -> Package:
    bundle.require_target("savedmodel")
    tf, root, base = require("tensorflow", SAVEDMODEL.extra), SAVEDMODEL.path, out / options.name
    version = base / str(1 + max(_versions(base), default=0))
    with whole_folder(version) as folder:
        for name in bundle.files_under(root):
            copy_file(bundle, name, folder / PurePosixPath(name).relative_to(root))
        write_file(folder / WARM_UP_FILE, b"")
        with tf.io.TFRecordWriter(str(folder / WARM_UP_FILE)) as writer:
            for inputs in _warm_up_inputs(bundle):
                tensors = {name: tf.make_tensor_proto(x).SerializeToString() for name, x in inputs.items()}
                writer.write(_prediction_log(options.name, tensors))
    flags = [f"--model_name={options.name}", f"--model_base_path={base.absolute()}", "--rest_api_port=8501"]
    findings = [note("run-server", f"Run: {command_line('tensorflow_model_server', *flags)}")]
    if own := ", ".join(spec.name for spec in bundle.manifest.signature.having(Role.STATE, Role.NOISE)):
        job = f"send {own} too, as TensorFlow Serving fills nothing in"
        findings.append(left_to_user("send-every-input", job))
    job = (
        "check each reading before you send it, as TensorFlow Serving only runs the model. "
        "`policyport serve` answers the same REST API, and refuses a bad one"
    )
    findings.append(left_to_user("check-readings", job))
    return Package(options.name, version, findings)


def _versions(base: Path) -> list[int]:
    return [int(path.name) for path in base.glob("*") if path.name.isascii() and path.name.isdigit()]


def _warm_up_inputs(bundle: Bundle) -> Iterator[Arrays]:
    trace = made_up_steps(bundle, sum(_WARM_UP_ROWS))
    fixed_batch, first = bundle.manifest.targets["savedmodel"].batch, 0
    for wanted in _WARM_UP_ROWS:
        rows = fixed_batch or wanted
        steps = np.arange(first, first + rows) % len(trace)
        yield trace.take(steps).inputs | bundle.manifest.signature.initial_state(rows)
        first += rows


def _prediction_log(model: str, tensors: dict[str, bytes]) -> bytes:
    spec = _field(_SPEC_NAME, model.encode()) + _field(_SPEC_SIGNATURE, b"serving_default")
    request = _field(_REQUEST_MODEL_SPEC, spec) + b"".join(
        _field(_REQUEST_INPUTS, _field(_MAP_KEY, name.encode()) + _field(_MAP_VALUE, tensor))
        for name, tensor in tensors.items()
    )
    return _field(_LOG_PREDICT, _field(_PREDICT_REQUEST, request))


def _field(number: int, content: bytes) -> bytes:
    """Encode a length-delimited protobuf field."""
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
