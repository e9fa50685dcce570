"""policy.onnx: one file that carries its manifest."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from policyport._version import __version__
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_MODEL_BYTES
from policyport.contract.manifest import METADATA_KEY, TargetInfo
from policyport.contract.targets import ONNX
from policyport.graph.builder import IR_VERSION, OPSET
from policyport.graph.older_opsets import OLDEST_OPSET, downgrade
from policyport.graph.program import Program
from policyport.graph.to_onnx import to_onnx
from policyport.targets.base import PolicyGraph, TargetOptions


def write(policy: PolicyGraph, folder: Path, options: TargetOptions) -> TargetInfo:
    info = TargetInfo(policy.fixed_batch, {"opset": str(options.opset)})
    metadata = {**policy.manifest.metadata, METADATA_KEY: policy.manifest.embedded("onnx", info)}
    (folder / ONNX.path).write_bytes(to_bytes(policy.onnx, options.opset, metadata))
    return info


def to_bytes(model: ir.Model, opset: int, metadata: dict[str, str]) -> bytes:
    proto = _at_opset(_serialize(model), opset)
    onnx.helper.set_model_props(proto, metadata)
    return proto.SerializeToString()


def write_program(program: Program, folder: Path, name: str) -> None:
    (folder / f"{name}.onnx").write_bytes(_serialize(to_onnx(program)).SerializeToString())


def read_graph(path: Path) -> ir.Model:
    """Read a bundle's policy.onnx as the other targets take it, whatever opset it was written at."""
    with as_input_error(f"{path} is not an ONNX file", "Export the policy again."):
        proto = onnx.load_model_from_string(path.read_bytes())
        if any(map(onnx.external_data_helper.uses_external_data, proto.graph.initializer)):
            raise ValueError("it refers to external data")
        return ir.from_proto(_at_opset(proto, OPSET))


def _serialize(model: ir.Model) -> onnx.ModelProto:
    weights = (weight.const_value for weight in model.graph.initializers.values())
    if sum(weight.nbytes for weight in weights if weight is not None) > MAX_MODEL_BYTES:
        raise InputError(
            "The weights exceed 2 GiB, the most that one ONNX file holds. Use a smaller network."
        )
    proto = ir.to_proto(model)
    proto.ir_version = IR_VERSION
    proto.producer_name, proto.producer_version = "policyport", __version__
    return proto


def _at_opset(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if any(entry.domain == "" and entry.version == opset for entry in proto.opset_import):
        return proto
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise InputError(f"Cannot write opset {opset}. Choose from {OLDEST_OPSET} to {newest}.")
    with as_input_error(f"This policy cannot be written at opset {opset}", f"Use the default, {OPSET}."):
        if opset < OPSET:
            model = ir.from_proto(proto)
            downgrade(model, opset)
            converted = ir.to_proto(RemoveUnusedNodesPass()(model).model)
        else:
            converted = onnx.version_converter.convert_version(proto, opset)
        converted.ir_version = max(IR_VERSION, onnx.helper.find_min_ir_version_for(converted.opset_import))
        onnx.checker.check_model(converted)  # the converter can leave attributes that the opset lacks
    return converted
