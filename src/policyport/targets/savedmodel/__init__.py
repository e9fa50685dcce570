"""Writes SavedModels: a frozen graph of plain TensorFlow ops, with one signature."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_MODEL_BYTES
from policyport.contract.manifest import MANIFEST_FILE, TargetInfo
from policyport.contract.names import identifiers
from policyport.contract.targets import SAVEDMODEL
from policyport.extras import require
from policyport.graph.legalize import clamp_indices, limit_rank
from policyport.graph.program import Program, Value
from policyport.graph.rows import ROW, stack_rows
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.savedmodel.kernels import KERNELS, tf


def write(policy: PolicyGraph, folder: Path, options: TargetOptions) -> TargetInfo:
    rows = policy.fixed_batch or 1
    info = TargetInfo(None if rows == 1 else rows)
    destination = folder / SAVEDMODEL.path
    _save(policy.program(rows), destination, dynamic_batch=rows == 1)
    (destination / "assets.extra").mkdir()
    manifest = policy.manifest.embedded("savedmodel", info)
    (destination / "assets.extra" / MANIFEST_FILE).write_text(manifest, encoding="utf-8", newline="\n")
    return info


def write_program(program: Program, folder: Path, name: str, dynamic_batch: bool = False) -> None:
    _save(program, folder / name, dynamic_batch)


def _save(program: Program, folder: Path, dynamic_batch: bool) -> None:
    program = (stack_rows if dynamic_batch else clamp_indices)(limit_rank(program))
    if sum(x.const.nbytes for x in program.readers if x.const is not None) > MAX_MODEL_BYTES:
        raise InputError("The weights exceed 2 GiB, the most that a SavedModel's graph holds.")
    with tf.Graph().as_default() as graph:
        inputs, outputs = _build(program, dynamic_batch)
    protos = require("tensorflow.core.protobuf.saved_model_pb2", SAVEDMODEL.extra)
    saved = protos.SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add()
    meta_graph.graph_def.CopyFrom(graph.as_graph_def())
    _strip_defaults(meta_graph.graph_def, graph)
    meta_graph.meta_info_def.tags.append("serve")
    meta_graph.meta_info_def.tensorflow_version = tf.__version__
    meta_graph.meta_info_def.stripped_default_attrs = True
    signature = meta_graph.signature_def["serving_default"]
    signature.method_name = "tensorflow/serving/predict"
    for infos, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
        for name, tensor in tensors.items():
            infos[name].name, infos[name].dtype = tensor.name, tensor.dtype.as_datatype_enum
            infos[name].tensor_shape.CopyFrom(tensor.shape.as_proto())
    folder.mkdir()
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString(deterministic=True))


def _build(program: Program, dynamic_batch: bool) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Build the program in the default graph, and return the signature's inputs and outputs by name."""

    def shape_of(x: Value) -> list[int | None]:
        return [None, *x.shape[1:]] if dynamic_batch else list(x.shape)

    def tensor(x: Value) -> Any:
        if x is ROW and x not in known:
            known[x] = tf.range(tf.shape(next(iter(inputs.values())))[0])
        elif x not in known:
            known[x] = tf.constant(x.const, name="inner/constant")
        return known[x]

    # Only the nodes' own names are restricted, not the signature's.
    names = map(_node_name, identifiers([*program.inputs, *program.outputs]))
    inputs = {
        name: tf.raw_ops.Placeholder(dtype=x.dtype, shape=shape_of(x), name=next(names))
        for name, x in program.inputs.items()
    }
    known = {program.inputs[name]: placeholder for name, placeholder in inputs.items()}
    for node in program.nodes:
        with tf.name_scope(f"inner/{identifiers([node.layer or node.op])[0]}/"):
            attrs = dict(node.attrs)
            if "shape" in attrs:
                attrs["shape"] = shape_of(node.output)
            y = known[node.output] = KERNELS[node.op](*map(tensor, node.inputs), **attrs)
            y.set_shape(shape_of(node.output))
    return inputs, {name: tf.identity(tensor(x), next(names)) for name, x in program.outputs.items()}


def _node_name(identifier: str) -> str:
    return f"t{identifier}" if identifier.startswith("_") else identifier


def _strip_defaults(graph_def: Any, graph: Any) -> None:
    """Drop attributes at their defaults, since an older TensorFlow refuses those that it does not know."""
    for node in graph_def.node:
        for attribute in graph.get_operation_by_name(node.name).op_def.attr:
            is_default = node.attr.get(attribute.name) == attribute.default_value
            if attribute.HasField("default_value") and is_default:
                del node.attr[attribute.name]
