"""The table from primitives to TensorFlow ops. In a `shape`, None is the free size of a dynamic batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from policyport.contract.targets import SAVEDMODEL
from policyport.extras import require
from policyport.graph.primitives import NO_PADS, Pads, Shape, nhwc_pads
from policyport.runtime.silence import native_silence

with native_silence():
    tf = require("tensorflow", SAVEDMODEL.extra)

Tensor = Any
FreeShape = Sequence[int | None]


def _as_written(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep TensorFlow from regrouping `(x - a) - b` as `x - (a + b)`, which undoes a careful normaliser."""

    def guarded(a: Tensor, b: Tensor) -> Tensor:
        if "Const" in (a.op.type, b.op.type):  # its optimiser does not look through a shape check
            a, b = (tf.ensure_shape(x, x.shape) if x.op.type in ("AddV2", "Sub") else x for x in (a, b))
        return kernel(a, b)

    return guarded


def _broadcast_to(x: Tensor, shape: FreeShape) -> Tensor:
    return tf.broadcast_to(x, [tf.shape(x)[0] if size is None else size for size in shape])


def _slice(x: Tensor, starts: Shape, steps: Shape, shape: FreeShape) -> Tensor:
    ends = [a + step * ((count or 1) - 1) + 1 for a, step, count in zip(starts, steps, shape, strict=True)]
    return tf.strided_slice(x, list(starts), ends, list(steps), end_mask=int(shape[0] is None))


def _pad_image(x: Tensor, pads: Pads, value: float) -> Tensor:
    return x if pads == NO_PADS else tf.pad(x, nhwc_pads(pads), constant_values=value)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if len(b.shape) > 2 or len(a.shape) == 2:
        return tf.matmul(a, b)
    product = tf.matmul(tf.reshape(a, (-1, a.shape[-1])), b)  # one large product beats many small ones
    return tf.reshape(product, (-1, *a.shape[1:-1], b.shape[1]))


def _conv(x: Tensor, filters: Tensor, strides: Shape, dilations: Shape, pads: Pads, groups: int) -> Tensor:
    x, filters = _pad_image(x, pads, 0), tf.transpose(filters, (1, 2, 3, 0))
    options = {"strides": [1, *strides, 1], "dilations": [1, *dilations, 1], "padding": "VALID"}
    if groups == 1:
        return tf.raw_ops.Conv2D(input=x, filter=filters, **options)
    if filters.shape[2] == 1 and dilations == (1, 1) and strides[0] == strides[1]:
        per_channel = tf.reshape(filters, (*filters.shape[:2], groups, -1))
        return tf.raw_ops.DepthwiseConv2dNative(input=x, filter=per_channel, **options)
    pairs = zip(tf.split(x, groups, 3), tf.split(filters, groups, 3), strict=True)
    return tf.concat([tf.raw_ops.Conv2D(input=part, filter=own, **options) for part, own in pairs], 3)


KERNELS: dict[str, Callable[..., Tensor]] = {
    "exp": tf.exp,
    "log": tf.math.log,
    "sqrt": tf.sqrt,
    "tanh": tf.tanh,
    "sigmoid": tf.sigmoid,
    "sin": tf.sin,
    "cos": tf.cos,
    "floor": tf.floor,
    "round": tf.math.rint,
    "relu": tf.nn.relu,
    "elu": tf.nn.elu,
    "leaky_relu": tf.nn.leaky_relu,
    "pow": tf.pow,
    "neg": tf.negative,
    "abs": tf.abs,
    "add": _as_written(tf.add),
    "sub": _as_written(tf.subtract),
    "mul": tf.multiply,
    "div": lambda a, b: tf.realdiv(a, b) if a.dtype.is_floating else tf.truncatediv(a, b),
    "mod": tf.math.floormod,
    "maximum": tf.maximum,
    "minimum": tf.minimum,
    "less": tf.less,
    "less_equal": tf.less_equal,
    "equal": tf.equal,
    "logical_and": tf.logical_and,
    "logical_or": tf.logical_or,
    "logical_not": tf.logical_not,
    "select": tf.where,
    "cast": tf.cast,
    "reshape": lambda x, shape: tf.reshape(x, np.array([size or -1 for size in shape], np.int32)),
    "transpose": tf.transpose,
    "broadcast_to": _broadcast_to,
    "concat": lambda *parts, axis: tf.concat(parts, axis),
    "slice": _slice,
    "pad": lambda x, pads, value: tf.pad(x, pads, constant_values=x.dtype.as_numpy_dtype(value)),
    "gather": lambda x, indices, axis: tf.raw_ops.GatherV2(params=x, indices=indices, axis=axis),
    "reduce_sum": lambda x, axes: tf.reduce_sum(x, axes, keepdims=True),
    "reduce_max": lambda x, axes: tf.reduce_max(x, axes, keepdims=True),
    "argmax": lambda x, axis: tf.argmax(x, axis, output_type=tf.int32),
    "softmax": tf.nn.softmax,
    "matmul": _matmul,
    "conv2d": _conv,
    "max_pool": lambda x, window, strides, pads: tf.nn.max_pool2d(
        _pad_image(x, pads, -np.inf), window, strides, "VALID"
    ),
    "avg_pool": lambda x, window, strides: tf.nn.avg_pool2d(x, window, strides, "VALID"),
}
