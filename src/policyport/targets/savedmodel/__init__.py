"""Writes SavedModels: a frozen graph of plain TensorFlow ops, with one signature."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_MODEL_BYTES
from policyport.contract.manifest import MANIFEST_FILE, TargetInfo
from policyport.contract.names import identifiers
from policyport.contract.targets import SAVEDMODEL
from policyport.extras import require
from policyport.graph.legalize import guard_operands, limit_rank
from policyport.graph.program import Node, Program, Value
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
    program = (stack_rows if dynamic_batch else guard_operands)(limit_rank(program))
    constants = {x for node in program.all_nodes() for x in node.inputs}
    if sum(x.const.nbytes for x in constants if x.const is not None) > MAX_MODEL_BYTES:
        raise InputError("The weights exceed 2 GiB, the most that a SavedModel's graph holds.")
    with tf.Graph().as_default() as graph:
        inputs, outputs = _build(program, dynamic_batch)
    protos = require("tensorflow.core.protobuf.saved_model_pb2", SAVEDMODEL.extra)
    saved = protos.SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add()
    meta_graph.graph_def.CopyFrom(graph.as_graph_def())
    _strip_defaults(meta_graph.graph_def)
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
    writer = _Writer(dynamic_batch)
    # Only the nodes' own names are restricted, not the signature's.
    names = map(_node_name, identifiers([*program.inputs, *program.outputs]))
    inputs = {
        name: tf.raw_ops.Placeholder(dtype=x.dtype, shape=writer.shape_of(x), name=next(names))
        for name, x in program.inputs.items()
    }
    known = {program.inputs[name]: placeholder for name, placeholder in inputs.items()}
    if program.readers[ROW]:
        known[ROW] = tf.range(tf.shape(next(iter(inputs.values())))[0])
    results = zip(program.outputs, writer.write(program, known), strict=True)
    return inputs, {name: tf.identity(y, next(names)) for name, y in results}


class _Writer:
    def __init__(self, dynamic_batch: bool) -> None:
        self._dynamic_batch, self._root = dynamic_batch, tf.compat.v1.get_default_graph()
        self._constants: dict[Value, Any] = {}  # all in the root, so that bodies share their weights

    def shape_of(self, x: Value) -> list[int | None]:
        return [None, *x.shape[1:]] if self._dynamic_batch else list(x.shape)

    def write(self, program: Program, known: dict[Value, Any]) -> list[Any]:
        def tensor(x: Value) -> Any:
            if x.const is not None and x not in self._constants:
                with self._root.as_default():
                    self._constants[x] = tf.constant(x.const, name="inner/constant")
            return known[x] if x.const is None else self._constants[x]

        for node in program.nodes:
            with tf.name_scope(f"inner/{identifiers([node.layer or node.op])[0]}/"):
                attrs, inputs = dict(node.attrs), list(map(tensor, node.inputs))
                if "shape" in attrs:
                    attrs["shape"] = self.shape_of(node.output)
                results = self._control(node, inputs) if node.bodies else [KERNELS[node.op](*inputs, **attrs)]
                for x, y in zip(node.outputs, results, strict=True):
                    known[x] = y
                    y.set_shape(self.shape_of(x))
        return list(map(tensor, program.outputs.values()))

    def _control(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        def call(body: Program, given: Sequence[Any]) -> list[Any]:
            return self.write(body, dict(zip(body.inputs.values(), given, strict=True)))

        if node.op == "cond":
            then, otherwise = (partial(call, body, inputs) for body in node.bodies)
            return tf.nest.flatten(tf.cond(tf.reduce_any(inputs[0]), then, otherwise))

        def goes_on(iteration: Any, *carried: Any) -> Any:
            is_within = iteration < node.attrs["bound"]
            return is_within & tf.reduce_any(carried[0]) if node.attrs["stops_early"] else is_within

        def iterate(iteration: Any, *carried: Any) -> list[Any]:
            return [iteration + 1, *call(node.bodies[0], [*carried, *inputs[len(carried) :], iteration])]

        shapes = [tf.TensorShape(shape) for shape in ((), *map(self.shape_of, node.outputs))]
        initial = [tf.constant(0), *inputs[: len(node.outputs)]]
        return list(tf.while_loop(goes_on, iterate, initial, shapes))[1:]


def _node_name(identifier: str) -> str:
    return f"t{identifier}" if identifier.startswith("_") else identifier


def _strip_defaults(graph_def: Any) -> None:
    """Drop attributes at their defaults, since an older TensorFlow refuses those that it does not know."""
    registry = require("tensorflow.python.framework.op_def_registry", SAVEDMODEL.extra)
    for node in itertools.chain(graph_def.node, *(x.node_def for x in graph_def.library.function)):
        for attribute in registry.get(node.op).attr:
            is_default = node.attr.get(attribute.name) == attribute.default_value
            if attribute.HasField("default_value") and is_default:
                del node.attr[attribute.name]
