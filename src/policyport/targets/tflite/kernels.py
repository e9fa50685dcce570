"""The table from primitives to TFLite's builtin ops.

The result is a program again. Its nodes are builtins, named as in the schema, whose attributes are the
fields of their options. Only `reshape` is left as it is, so that the builder keeps merging it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from policyport.graph import ops
from policyport.graph.legalize import clip_sigmoids, guard_operands, limit_rank
from policyport.graph.primitives import (
    BYTE,
    FLOAT,
    INT,
    NO_PADS,
    Pads,
    Shape,
    nhwc_pads,
    padded_shape,
)
from policyport.graph.program import Node, Program, Value, constant, in_every_body, record, record_control
from policyport.graph.simplify import simplify
from policyport.graph.weights import Float16Weights, Int8Weights
from policyport.targets.tflite.fusion import fuse
from policyport.targets.tflite.micro import suit_micro

_SAME, _VALID = 0, 1
_INT32 = 2
_reduced: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()  # so that shared weights are written once


def _builtin(op: str, like: Value, *inputs: Value, **options: Any) -> Value:
    """Apply a builtin whose result has the type of `like`."""
    return record(op, inputs, options, like.shape, like.dtype)


def _ints(numbers: Any) -> Value:
    return constant(numbers, INT)


def _direct(op: str, **options: Any) -> Callable[..., Value]:
    return lambda y, *inputs, **attrs: _builtin(op, y, *inputs, **options, **attrs)


def _cast(y: Value, x: Value, dtype: np.dtype) -> Value:
    if x.dtype == BYTE:  # TFLite Micro reads uint8 only this way. Its scale is 1 and its zero point 0.
        x = _builtin("DEQUANTIZE", Value(x.shape, FLOAT), x)
    return x if x.dtype == dtype else _builtin("CAST", y, x)


def _slice(y: Value, x: Value, starts: Shape, steps: Shape, shape: Shape) -> Value:
    if max(steps) == 1:
        return _builtin("SLICE", y, x, _ints(starts), _ints(shape))
    ends = np.add(starts, np.multiply(np.subtract(shape, 1), steps)) + 1
    return _builtin("STRIDED_SLICE", y, x, _ints(starts), _ints(ends), _ints(steps))


def _pad(x: Value, pads: Pads, value: float) -> Value:
    y = Value(padded_shape(x.shape, pads), x.dtype)
    if value == 0:
        return _builtin("PAD", y, x, _ints(pads))
    return _builtin("PADV2", y, x, _ints(pads), constant(value, x.dtype))


def _reduction(op: str) -> Callable[..., Value]:
    return lambda y, x, axes: _builtin(op, y, x, _ints(axes), keepDims=True)


def _transpose(x: Value, perm: Shape) -> Value:
    if x.const is not None:
        return ops.transpose(x, perm)
    if x.node is not None and x.node.op == "TRANSPOSE":
        source, earlier = x.node.inputs
        assert earlier.const is not None
        x, perm = source, tuple(earlier.const[list(perm)].tolist())
    y = Value(tuple(x.shape[axis] for axis in perm), x.dtype)
    return x if list(perm) == sorted(perm) else _builtin("TRANSPOSE", y, x, _ints(perm))


def _weights(x: Value, perm: Shape | None = None) -> Value:
    """Return the tensor that stores `x` in its own precision, with its axes in the order `perm`."""
    if not isinstance(x, Float16Weights | Int8Weights):
        return _transpose(x, perm) if perm else x
    if x not in _reduced:
        _reduced[x] = _reduced_weights(x, perm or tuple(range(x.rank)))
    return _reduced[x]


def _reduced_weights(x: Value, perm: Shape) -> Value:
    if isinstance(x, Int8Weights):  # a builtin that is given these, channels first, rounds its input itself
        data = np.ascontiguousarray(x.integers).reshape([x.shape[axis] for axis in perm])
        integers = Int8Weights(data.shape, data.dtype, data, x.name, integers=data, scales=x.scales)
        return _builtin("DEQUANTIZE", Value(data.shape, FLOAT), integers) if x.wide_inputs else integers
    assert x.const is not None
    data = np.ascontiguousarray(x.const.transpose(perm), np.float16)
    return _builtin("DEQUANTIZE", Value(data.shape, FLOAT), Value(data.shape, data.dtype, data, x.name))


def _no_bias(y: Value) -> Value:
    """Return a bias of zeros, since leaving it out would take a later version of the op."""
    return ops.full(y.shape[-1:], 0)


def _matmul(y: Value, a: Value, b: Value) -> Value:
    if b.rank > 2:
        return _builtin("BATCH_MATMUL", y, a, _weights(b))
    rows = ops.reshape(a, (-1, a.shape[-1]))
    product = Value((rows.shape[0], b.shape[1]), FLOAT)
    if b.const is None and rows.shape[0] > 1:  # as in training; FULLY_CONNECTED is fast only on constants
        is_swapped = b.node is not None and b.node.op == "TRANSPOSE"
        operands = (ops.expand_rank(x, 3) for x in (rows, _transpose(b, (1, 0)) if is_swapped else b))
        stacked = _builtin("BATCH_MATMUL", ops.expand_rank(product, 3), *operands, adjY=is_swapped)
        return ops.reshape(stacked, y.shape)
    weights = _weights(b, (1, 0))
    options = {"asymmetricQuantizeInputs": True} if isinstance(weights, Int8Weights) else {}
    layer = _builtin("FULLY_CONNECTED", product, rows, weights, _no_bias(y), **options)
    return ops.reshape(layer, y.shape)


def _windowed(
    y: Value, x: Value, extents: Sequence[int], strides: Shape, pads: Pads, fill: float
) -> tuple[Value, dict[str, int]]:
    """Return the input and options that give these pads: one of TFLite's two modes, or a PAD in front."""
    found, same, valid = [], [], []
    axes = zip(x.shape[1:3], y.shape[1:3], extents, strides, pads, strict=True)
    for size, count, extent, stride, pair in axes:
        found.append((count, pair[0]))
        valid.append(((size - extent) // stride + 1, 0))
        same.append((math.ceil(size / stride), max((count - 1) * stride + extent - size, 0) // 2))
    if found not in (valid, same):
        x = _pad(x, nhwc_pads(pads), fill)
    mode = _SAME if found == same and found != valid else _VALID
    return x, {"padding": mode, "strideH": strides[0], "strideW": strides[1]}


def _conv(
    y: Value, x: Value, filters: Value, strides: Shape, dilations: Shape, pads: Pads, groups: int
) -> Value:
    extents = [(size - 1) * step + 1 for size, step in zip(filters.shape[1:3], dilations, strict=True)]
    x, options = _windowed(y, x, extents, strides, pads, 0)
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    if groups == 1 or filters.shape[3] > 1:
        return _builtin("CONV_2D", y, x, _weights(filters), _no_bias(y), **options)
    options["depthMultiplier"] = filters.shape[0] // groups
    return _builtin("DEPTHWISE_CONV_2D", y, x, _weights(filters, (3, 1, 2, 0)), _no_bias(y), **options)


def _pool(op: str) -> Callable[..., Value]:
    def lower(y: Value, x: Value, window: Shape, strides: Shape, pads: Pads = NO_PADS) -> Value:
        x, options = _windowed(y, x, window, strides, pads, -np.inf)
        return _builtin(op, y, x, filterHeight=window[0], filterWidth=window[1], **options)

    return lower


_SAME_NAME = (
    *("exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "round", "relu", "elu", "leaky_relu"),
    *("pow", "neg", "add", "sub", "mul", "div", "maximum", "minimum", "less", "less_equal", "equal"),
    *("logical_and", "logical_or", "logical_not", "abs"),
)
# Each takes the primitive's result (for its type), its inputs and its attributes.
KERNELS: dict[str, Callable[..., Value]] = {
    **{op: _direct(op.upper()) for op in _SAME_NAME},
    "mod": _direct("FLOOR_MOD"),
    "sigmoid": _direct("LOGISTIC"),
    "select": _direct("SELECT_V2"),
    "cast": _cast,
    "reshape": lambda y, x, shape: ops.reshape(x, shape),
    "transpose": lambda y, x, perm: _transpose(x, perm),
    "broadcast_to": lambda y, x, shape: _builtin("BROADCAST_TO", y, x, _ints(shape)),
    "concat": _direct("CONCATENATION"),
    "slice": _slice,
    "pad": lambda y, x, pads, value: _pad(x, pads, value),
    "gather": lambda y, x, indices, axis: _builtin("GATHER", y, _weights(x), indices, axis=axis),
    "reduce_sum": _reduction("SUM"),
    "reduce_max": _reduction("REDUCE_MAX"),
    "argmax": lambda y, x, axis: _builtin("ARG_MAX", y, x, _ints(axis), outputType=_INT32),
    "softmax": _direct("SOFTMAX", beta=1.0),
    "matmul": _matmul,
    "conv2d": _conv,
    "max_pool": _pool("MAX_POOL_2D"),
    "avg_pool": _pool("AVERAGE_POOL_2D"),
}


def _as_while(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """Give a loop the form of WHILE: a test and a body, which both take the iteration and all else."""
    if node.op == "cond":
        return record_control("IF", inputs, {}, node.bodies)
    (body,) = node.bodies
    *given, iteration = parameters = list(body.inputs.values())
    results = [*body.outputs.values(), *given[len(node.outputs) :], iteration + 1]
    going = iteration < node.attrs["bound"]
    if node.attrs["stops_early"]:
        going &= ops.reshape(given[0], ())
    bodies = [Program.of(parameters, results), Program.of(parameters, [going])]
    return record_control("WHILE", [*inputs, constant(0)], {}, bodies)[: len(node.outputs)]


@in_every_body
def _with_builtin_control(program: Program) -> Program:
    return program.rewrite(control=_as_while) if program.has_bodies else program


@in_every_body
def _with_builtins(program: Program) -> Program:
    return program.rewrite(lambda node, inputs: KERNELS[node.op](node.output, *inputs, **node.attrs))


def to_builtins(program: Program) -> Program:
    program = simplify(suit_micro(clip_sigmoids(guard_operands(limit_rank(program)))))
    return fuse(_with_builtins(_with_builtin_control(program)))
