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
}
# Every other use of a builtin is version 1.
_VERSIONS: dict[str, Callable[[Node], int]] = {
    "BROADCAST_TO": lambda node: 2,  # there is no version 1
    "CONV_2D": lambda node: (
        5 if _is_int8(node) else 1 if node.inputs[0].shape[3] == node.inputs[1].shape[3] else 6
    ),
    "DEQUANTIZE": lambda node: 3 if node.inputs[0].dtype == np.float16 else 1,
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
        self.tensors: list[Any] = []
        self.buffers: list[Any] = [_table("Buffer")]  # by convention the first is empty
        self.codes: dict[tuple[str, int], int] = {}
        self._indices: dict[Value, int] = {}

    def buffer(self, data: np.ndarray) -> int:
        self.buffers.append(_Buffer(data))
        return len(self.buffers) - 1

    def tensor(self, x: Value, name: str = "") -> int:
        """Return the index of the tensor for `x`, which the first call adds."""
        if x not in self._indices:
            index = self._indices[x] = len(self.tensors)
            origin = f"{x.node.layer}/{x.node.op.lower()}".lstrip("/") if x.node else x.name or "constant"
            tensor = _table(
                "Tensor",
                name=name or f"{origin}:{index}",
                shape=list(x.shape),
                hasRank=True,
                type=getattr(schema.TensorType, x.dtype.name.upper()),
                buffer=0 if x.const is None else self.buffer(x.const),
            )
            if x.dtype == BYTE:
                tensor.quantization = _table("QuantizationParameters", scale=[1.0], zeroPoint=[0])
            elif isinstance(x, Int8Weights):
                zeros = [0] * len(x.scales)
                tensor.quantization = _table("QuantizationParameters", scale=x.scales, zeroPoint=zeros)
            self.tensors.append(tensor)
        return self._indices[x]

    def operator(self, node: Node) -> Any:
        op, inputs = node.op.upper(), list(node.inputs)
        if op == "RESHAPE":
            inputs.append(constant(node.output.shape, INT))
        version = _VERSIONS[op](node) if op in _VERSIONS else 1
        operator = _table(
            "Operator",
            opcodeIndex=self.codes.setdefault((op, version), len(self.codes)),
            inputs=[self.tensor(x) for x in inputs],
            outputs=[self.tensor(node.output)],
        )
        if op in _OPTIONS:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, _OPTIONS[op])
            operator.builtinOptions = _table(_OPTIONS[op], **node.attrs)
        return operator


def _operator_code(op: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, op)
    # Old readers see only the short code.
    short_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return _table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=short_code, version=version)


def _with_own_outputs(program: Program) -> Program:
    """Give each output a tensor of its own, written by an op, to carry its name."""
    outputs: dict[str, Value] = {}
    for name, x in program.outputs.items():
        shared = x.node is None or x in outputs.values()
        outputs[name] = record("reshape", (x,), {}, x.shape, x.dtype) if shared else x
    return replace(program, outputs=outputs)


def serialize(program: Program, metadata: Mapping[str, bytes]) -> memoryview:
    program, model = _with_own_outputs(program), _Model()
    inputs, outputs = (
        [_table("TensorMap", name=name, tensorIndex=model.tensor(x, name)) for name, x in side.items()]
        for side in (program.inputs, program.outputs)
    )
    subgraph = _table(
        "SubGraph",
        name="main",
        inputs=[entry.tensorIndex for entry in inputs],
        outputs=[entry.tensorIndex for entry in outputs],
        operators=[model.operator(node) for node in program.nodes],
        tensors=model.tensors,
    )
    signature = _table("SignatureDef", signatureKey="serving_default", inputs=inputs, outputs=outputs)
    root = _table(
        "Model",
        version=3,
        description="policyport",
        subgraphs=[subgraph],
        signatureDefs=[signature],
        metadata=[
            _table("Metadata", name=name, buffer=model.buffer(np.frombuffer(data, np.uint8)))
            for name, data in metadata.items()
        ],
        operatorCodes=[_operator_code(*key) for key in model.codes],
        buffers=model.buffers,
    )
    size = sum(len(buffer.data) for buffer in model.buffers[1:]) + 512 * len(model.tensors)
    if size > MAX_MODEL_BYTES:
        raise InputError(f"The weights take {size / 2**30:.1f} GiB, and a .tflite file holds under 2 GiB.")
    builder = flatbuffers.Builder(size // _ALIGNMENT * _ALIGNMENT + 4096)
    builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
    return memoryview(builder.Bytes)[builder.Head() :]
