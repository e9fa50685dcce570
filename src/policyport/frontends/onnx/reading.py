"""Read an ONNX file whole, with external data from its own folder only."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import Message
from onnx_ir.passes import common

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_MODEL_BYTES
from policyport.contract.manifest import METADATA_KEY
from policyport.files.reading import check_file
from policyport.graph.origins import strip_origins
from policyport.graph.quantised import QUANTISED, is_quantised_op

Model = ir.Model

_OLDEST_OPSET = 7
_STANDARD = ("", "ai.onnx")


def facts(path: Path) -> dict[str, str]:
    proto = _parse(path)
    weights = {weight.name for weight in proto.graph.initializer}
    sides = {"in": [x for x in proto.graph.input if x.name not in weights], "out": proto.graph.output}
    producer = f"{proto.producer_name} {proto.producer_version}"
    if any(entry.key == METADATA_KEY for entry in proto.metadata_props):
        producer += ", with its manifest"
    return {
        "producer": producer.strip(),
        "opset": ", ".join(str(entry.version) for entry in proto.opset_import if entry.domain in _STANDARD),
        **{f"{side} {x.name}": onnx.helper.printable_type(x.type) for side in sides for x in sides[side]},
        **{f"metadata {x.key}": x.value for x in proto.metadata_props if x.key != METADATA_KEY},
    }


def metadata_of(path: Path) -> dict[str, str]:
    return {entry.key: entry.value for entry in _parse(path).metadata_props if entry.key != METADATA_KEY}


def external_files(path: Path) -> set[str]:
    """Name the files that hold the model's external data, relative to its folder."""
    entries = (entry for tensor in _tensors(_parse(path)) for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def read_model(source: Path | onnx.ModelProto, origin: str) -> ir.Model:
    """Read a private model of standard ops, with no functions, whose inputs are those that need feeding."""
    proto = _parse(source) if isinstance(source, Path) else onnx.load_from_string(source.SerializeToString())
    size = proto.ByteSize()
    for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors(proto)):
        if not isinstance(source, Path):
            raise InputError("The model's weights are in external data that was not loaded. Pass its file.")
        tensor.raw_data = _external_data(tensor, source, MAX_MODEL_BYTES - size)
        size += len(tensor.raw_data)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    with as_input_error(f"{origin} is not a valid ONNX model", "Export it again."):
        model = ir.from_proto(proto)
        ir.passes.Sequential(
            common.InlinePass(), common.RemoveInitializersFromInputsPass(), common.TopologicalSortPass()
        )(model)
    model.ir_version = max(model.ir_version, 4)  # before that, weights had to be inputs too
    _check_ops(model, origin)
    strip_origins(model)
    return model


def _parse(path: Path) -> onnx.ModelProto:
    check_file(path)
    with as_input_error(f"{path} is truncated, damaged or not an ONNX file", "Copy or download it again."):
        proto = onnx.load_from_string(path.read_bytes())
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it holds no graph")
    return proto


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield every tensor of a proto, also those in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors(part)


def _external_data(tensor: onnx.TensorProto, model: Path, most_bytes: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"{model} keeps weights in the external data file {location!r}"
    with as_input_error(f"{where}, which cannot be read", "Export the model again."):
        file = (model.parent / location).resolve()
        # In a download cache, the model and its data are both links into one other folder.
        inside = file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent
        if not inside or Path(location).is_absolute() or ".." in Path(location).parts:
            raise InputError(
                f"{where}, which is outside its folder or a link that leads there, and is not read. "
                "Pass a model whose data is a plain file beside it."
            )
        if not file.is_file():
            raise InputError(f"{where}, which is missing. Copy that file into the same folder.")
        check_file(file)
        offset, size = int(entries.get("offset", 0)), file.stat().st_size
        length = int(entries.get("length", 0)) or size - offset
        if min(offset, length) < 0 or offset + length > size:
            raise InputError(f"{where}, which is truncated or another model's. Copy or download it again.")
        if length > most_bytes:
            raise InputError(f"{where}. They exceed 2 GiB, the most that one ONNX file holds.")
        with file.open("rb") as data:
            data.seek(offset)
            return data.read(length)


def _check_ops(model: ir.Model, origin: str) -> None:
    nodes = list(ir.traversal.RecursiveGraphIterator(model.graph))
    if custom := sorted({f"{node.domain}.{node.op_type}" for node in nodes if node.domain not in _STANDARD}):
        if quantised := ", ".join(filter(is_quantised_op, custom)):
            raise InputError(f"{origin} has ops outside standard ONNX: {quantised}. {QUANTISED}")
        raise InputError(
            f"{origin} has ops outside standard ONNX, which need an extension or call Python: "
            f"{', '.join(custom)}. Pass the model as it was first exported, with standard ops only."
        )
    opset = max(model.opset_imports.get(domain, 0) for domain in _STANDARD)
    if not _OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(
            f"{origin} is at opset {opset}, and opsets {_OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} "
            "are read. Export it again at one of those, or for a newer one upgrade onnx."
        )
    model.opset_imports.clear()
    model.opset_imports[""] = opset
