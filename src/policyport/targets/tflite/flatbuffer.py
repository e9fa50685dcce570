"""Packs a program of builtins into a .tflite file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_MODEL_BYTES
from policyport.contract.targets import TFLITE
from policyport.extras import require
from policyport.graph.primitives import BOOL, BYTE, INT
from policyport.graph.program import Node, Program, Value, constant, record
from policyport.graph.weights import Int8Weights

schema = require("ai_edge_litert.schema_py_generated", TFLITE.extra)
flatbuffers = require("flatbuffers", TFLITE.extra)

_ALIGNMENT = 16  # the schema asks this of every buffer, and microcontrollers fault without it
# The builtins that need their options table, even where every field has its default.
_OPTIONS = {
    "ADD": "AddOptions",
    "SUB": "SubOptions",
    "MUL": "MulOptions",
    "DIV": "DivOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "CONCATENATION": "ConcatenationOptions",
    "STRIDED_SLICE": "StridedSliceOptions",
    "GATHER": "GatherOptions",
    "SUM": "ReducerOptions",
    "REDUCE_MAX": "ReducerOptions",
    "ARG_MAX": "ArgMaxOptions",
    "SOFTMAX": "SoftmaxOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "IF": "IfOptions",
    "WHILE": "WhileOptions",
}
_SUBGRAPHS = {
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "WHILE": ("bodySubgraphIndex", "condSubgraphIndex"),
}
# Every other use of a builtin is version 1.
_VERSIONS: dict[str, Callable[[Node], int]] = {
    "BROADCAST_TO": lambda node: 2,  # there is no version 1
    "CONV_2D": lambda node: (
        5 if _is_int8(node) else 1 if node.inputs[0].shape[3] == node.inputs[1].shape[3] else 6
    ),
    "DEQUANTIZE": lambda node: {"float16": 3, "int8": 5}.get(node.inputs[0].dtype.name, 1),
    "FULLY_CONNECTED": lambda node: 12 if _is_int8(node) else 1,
    "DEPTHWISE_CONV_2D": lambda node: 1 + (node.attrs["dilationHFactor"] * node.attrs["dilationWFactor"] > 1),
    "STRIDED_SLICE": lambda node: 3 if node.output.dtype == BOOL else 1,
}


def _is_int8(layer: Node) -> bool:
    return isinstance(layer.inputs[1], Int8Weights)


def _table(kind: str, **fields: Any) -> Any:
    table = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        getattr(table, name)  # a misspelt field would otherwise be dropped in silence
        setattr(table, name, value)
    return table


class _Buffer:
    """A stand-in for the schema's BufferT, which does not align its data."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data.reshape(-1).view(np.uint8)

    def Pack(self, builder: Any) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        vector = builder.CreateNumpyVector(self.data)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


class _Model:
    def __init__(self) -> None:
        self.subgraphs: list[Any] = []
        self.buffers: list[Any] = [_table("Buffer")]  # by convention the first is empty
        self.codes: dict[tuple[str, int], int] = {}
        self._buffer_of: dict[Value, int] = {}  # subgraphs have their own tensors, but share the data

    def buffer(self, x: Value) -> int:
        if x.const is not None and x not in self._buffer_of:
            self._buffer_of[x] = len(self.buffers)
            self.buffers.append(_Buffer(x.const))
        return self._buffer_of.get(x, 0)

    def subgraph(self, program: Program, name: str) -> int:
        """Add a subgraph, and return its index. The ends of the first keep their names."""
        index, tensors = len(self.subgraphs), _Tensors(self)
        program = _with_own_outputs(program, is_body=index > 0)
        self.subgraphs.append(table := _table("SubGraph", name=name, tensors=tensors.tables))
        table.inputs, table.outputs = (
            [tensors.tensor(x, "" if index else key) for key, x in side.items()]
            for side in (program.inputs, program.outputs)
        )
        table.operators = [tensors.operator(node) for node in program.nodes]
        return index


class _Tensors:
    """The tensors of one subgraph."""

    def __init__(self, model: _Model) -> None:
        self.tables: list[Any] = []
        self._model = model
        self._indices: dict[Value, int] = {}

    def tensor(self, x: Value, name: str = "") -> int:
        """Return the index of the tensor for `x`, which the first call adds."""
        if x not in self._indices:
            index = self._indices[x] = len(self.tables)
            origin = f"{x.node.layer}/{x.node.op.lower()}".lstrip("/") if x.node else x.name or "constant"
            tensor = _table(
                "Tensor",
                name=name or f"{origin}:{index}",
                shape=list(x.shape),
                hasRank=True,
                type=getattr(schema.TensorType, x.dtype.name.upper()),
                buffer=self._model.buffer(x),
            )
            if x.dtype == BYTE:
                tensor.quantization = _table("QuantizationParameters", scale=[1.0], zeroPoint=[0])
            elif isinstance(x, Int8Weights):
                zeros = [0] * len(x.scales)
                tensor.quantization = _table("QuantizationParameters", scale=x.scales, zeroPoint=zeros)
            self.tables.append(tensor)
        return self._indices[x]

    def operator(self, node: Node) -> Any:
        op, inputs = node.op.upper(), list(node.inputs)
        if op == "RESHAPE":
            inputs.append(constant(node.output.shape, INT))
        if op == "IF":  # whose first input is only the condition
            inputs.insert(0, inputs[0])
        bodies = zip(_SUBGRAPHS.get(op, ()), node.bodies, strict=True)
        options = {field: self._model.subgraph(body, node.layer or op.lower()) for field, body in bodies}
        version = _VERSIONS[op](node) if op in _VERSIONS else 1
        operator = _table(
            "Operator",
            opcodeIndex=self._model.codes.setdefault((op, version), len(self._model.codes)),
            inputs=[self.tensor(x) for x in inputs],
            outputs=[self.tensor(x) for x in node.outputs],
        )
        if op in _OPTIONS:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, _OPTIONS[op])
            operator.builtinOptions = _table(_OPTIONS[op], **node.attrs, **options)
        return operator


def _operator_code(op: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, op)
    # Old readers see only the short code.
    short_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return _table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=short_code, version=version)


def _with_own_outputs(program: Program, is_body: bool) -> Program:
    """Give each output a tensor of its own, written by an op, to carry its name."""
    outputs: dict[str, Value] = {}
    for name, x in program.outputs.items():
        if is_body and x.const is not None:
            # LiteRT folds a RESHAPE of a constant, and IF then frees memory that it does not own.
            x = record("SELECT_V2", (constant(True), x, x), {}, x.shape, x.dtype)
        elif x.node is None or x in outputs.values():
            x = record("reshape", (x,), {}, x.shape, x.dtype)
        outputs[name] = x
    return replace(program, outputs=outputs)


def serialize(program: Program, metadata: Mapping[str, bytes]) -> memoryview:
    model = _Model()
    main = model.subgraphs[model.subgraph(program, "main")]
    inputs, outputs = (
        [
            _table("TensorMap", name=name, tensorIndex=index)
            for name, index in zip(names, indices, strict=True)
        ]
        for names, indices in ((program.inputs, main.inputs), (program.outputs, main.outputs))
    )
    signature = _table("SignatureDef", signatureKey="serving_default", inputs=inputs, outputs=outputs)
    root = _table(
        "Model",
        version=3,
        description="policyport",
        subgraphs=model.subgraphs,
        signatureDefs=[signature],
        metadata=[
            _table("Metadata", name=name, buffer=model.buffer(constant(np.frombuffer(data, np.uint8))))
            for name, data in metadata.items()
        ],
        operatorCodes=[_operator_code(*key) for key in model.codes],
        buffers=model.buffers,
    )
    size = sum(len(buffer.data) for buffer in model.buffers[1:])
    size += 512 * sum(len(subgraph.tensors) for subgraph in model.subgraphs)
    if size > MAX_MODEL_BYTES:
        raise InputError(f"The weights take {size / 2**30:.1f} GiB, and a .tflite file holds under 2 GiB.")
    builder = flatbuffers.Builder(size // _ALIGNMENT * _ALIGNMENT + 4096)
    builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
    return memoryview(builder.Bytes)[builder.Head() :]
