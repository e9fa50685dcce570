"""From a program back to ONNX, at opset 18: for a training step, or to free a batch size that was fixed."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.graph.builder import BATCH, IR_VERSION, OPSET, add_initializer, name_inputs_and_outputs
from policyport.graph.legalize import clamp_indices
from policyport.graph.primitives import NO_PADS, Pads, Shape, nhwc_pads
from policyport.graph.program import Program, Value
from policyport.graph.rows import ROW, stack_rows

_TO_THE_END = np.iinfo(np.int64).max


class _Writer:
    """A graph being written, to which each call appends a node. Plain integers become int64 constants."""

    def __init__(self, dynamic_batch: bool) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="program")
        self.dynamic_batch = dynamic_batch
        self.layer = ""

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.constant(np.asarray(x, np.int64)) for x in inputs]
        metadata = {"namespace": self.layer} if self.layer else {}
        node = ir.node(op_type, values, attributes, metadata_props=metadata)
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, array: np.ndarray, name: str = "") -> ir.Value:
        while not name or name in self.graph.initializers:
            name = f"{name or 'constant'}/{len(self.graph.initializers)}"
        return add_initializer(self.graph, array, name)

    def typed(self, value: ir.Value, like: Value) -> ir.Value:
        rows = BATCH if like.shape[:1] == (1,) else None
        value.shape = ir.Shape([rows, *like.shape[1:]] if self.dynamic_batch else like.shape)
        value.dtype = ir.DataType.from_numpy(like.dtype)
        return value

    def first_size(self, shape: Shape, free: int) -> list[int]:
        """Return `shape`, starting with `free` if the batch is dynamic."""
        return [free, *shape[1:]] if self.dynamic_batch else list(shape)


def _flat(pads: Pads) -> list[int]:
    return list(itertools.chain(*zip(*pads, strict=True)))


def _slice(op: _Writer, x: ir.Value, starts: Shape, steps: Shape, shape: Shape) -> ir.Value:
    ends = tuple(start + step * count for start, step, count in zip(starts, steps, shape, strict=True))
    return op("Slice", x, starts, op.first_size(ends, _TO_THE_END), range(len(shape)), steps)


def _pad(op: _Writer, x: ir.Value, pads: Pads, value: float) -> ir.Value:
    assert x.dtype is not None
    return op("Pad", x, _flat(pads), op.constant(np.array(value, x.dtype.numpy())))


def _in_nchw(op: _Writer, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
    """Apply an image op between two transposes, which onnxruntime cancels between such layers."""
    y = op(op_type, *(op("Transpose", x, perm=[0, 3, 1, 2]) for x in inputs), **attributes)
    return op("Transpose", y, perm=[0, 2, 3, 1])


def _max_pool(op: _Writer, x: ir.Value, window: Shape, strides: Shape, pads: Pads) -> ir.Value:
    if any(max(pair) >= size for pair, size in zip(pads, window, strict=True)):  # more than ONNX allows
        x, pads = _pad(op, x, nhwc_pads(pads), -np.inf), NO_PADS
    return _in_nchw(op, "MaxPool", x, kernel_shape=window, strides=strides, pads=_flat(pads))


def _direct(op_type: str) -> Callable[..., ir.Value]:
    return lambda op, *inputs, **attributes: op(op_type, *inputs, **attributes)


_SAME_NAME = (
    *("exp", "log", "sqrt", "tanh", "sigmoid", "sin", "cos", "floor", "round", "relu", "elu", "pow", "neg"),
    *("abs", "add", "sub", "mul", "div", "less", "equal", "transpose", "concat", "gather", "softmax"),
)
KERNELS: dict[str, Callable[..., ir.Value]] = {
    **{name: _direct(name.title()) for name in _SAME_NAME},
    "leaky_relu": lambda op, x, alpha: op("LeakyRelu", x, alpha=float(alpha)),
    "maximum": _direct("Max"),
    "minimum": _direct("Min"),
    "less_equal": _direct("LessOrEqual"),
    "logical_and": _direct("And"),
    "logical_or": _direct("Or"),
    "logical_not": _direct("Not"),
    "select": _direct("Where"),
    "cast": lambda op, x, dtype: op("Cast", x, to=ir.DataType.from_numpy(dtype)),
    "reshape": lambda op, x, shape: op("Reshape", x, op.first_size(shape, -1)),
    "broadcast_to": lambda op, x, shape: op("Expand", x, op.first_size(shape, 1)),
    "slice": _slice,
    "pad": _pad,
    "reduce_sum": lambda op, x, axes: op("ReduceSum", x, axes),
    "reduce_max": lambda op, x, axes: op("ReduceMax", x, axes),
    "argmax": lambda op, x, axis: op("Cast", op("ArgMax", x, axis=axis, keepdims=0), to=ir.DataType.INT32),
    "matmul": _direct("MatMul"),
    "conv2d": lambda op, x, filters, pads, groups, **geometry: _in_nchw(
        op, "Conv", x, filters, pads=_flat(pads), group=groups, **geometry
    ),
    "max_pool": _max_pool,
    "avg_pool": lambda op, x, window, strides: _in_nchw(
        op, "AveragePool", x, kernel_shape=window, strides=strides
    ),
}


def to_onnx(program: Program, dynamic_batch: bool = False) -> ir.Model:
    """Convert `program`. With `dynamic_batch`, it is for one row and the model takes any number of them."""
    program = (stack_rows if dynamic_batch else clamp_indices)(program)
    op = _Writer(dynamic_batch)
    known = {x: op.typed(ir.Value(name=f"input/{name}"), x) for name, x in program.inputs.items()}
    op.graph.inputs.extend(known.values())
    if program.readers[ROW]:
        rows = op("Range", 0, op("Gather", op("Shape", op.graph.inputs[0]), 0), 1)
        known[ROW] = op("Cast", rows, to=ir.DataType.INT32)

    def read(x: Value) -> ir.Value:
        if x not in known and x.const is not None:
            known[x] = op.constant(x.const, x.name)
        return known[x]

    for node in program.nodes:
        op.layer = node.layer
        result = KERNELS[node.op](op, *map(read, node.inputs), **node.attrs)
        known[node.output] = op.typed(result, node.output)
    op.graph.outputs.extend([op.typed(op("Identity", read(x)), x) for x in program.outputs.values()])
    model = ir.Model(op.graph, ir_version=IR_VERSION, producer_name="policyport")
    name_inputs_and_outputs(model, [*program.inputs, *program.outputs])
    return model
