"""The closed table of primitives: each one's result type, and its meaning in numpy.

Element-wise, with numpy broadcasting. Operands share one dtype; nothing is promoted. A number is a float32,
an int32 or an int64, and integers wrap around.

    exp log sqrt tanh sigmoid sin cos floor     float32
    round                                       float32; halves go to the even neighbour
    relu elu leaky_relu(alpha)                  float32; elu is exp(x) - 1 below zero
    pow                                         float32
    neg abs add sub mul maximum minimum         numbers
    div                                         numbers; integers round towards zero
    mod                                         integers; the result takes the divisor's sign
    less less_equal equal                       numbers, giving bool
    logical_and logical_or logical_not          bool
    select: condition, then, otherwise          numbers to choose between
    cast(dtype)                                 floats round towards zero; non-zero is true

Layout, on any dtype.

    reshape(shape)  transpose(perm)  broadcast_to(shape)  concat(axis)
    slice(starts, steps, shape)     out[i] = x[start + i * step] on every axis; steps are positive
    pad(pads, value)                a (before, after) pair per axis; numbers
    gather(axis): x, indices        numpy's take, with int32 indices clamped into the axis

Reductions. Axes are never negative.

    reduce_sum(axes) reduce_max(axes)   numbers; the sorted axes stay, with size 1
    argmax(axis)                        float32; the first largest, as int32; the axis goes
    softmax                             float32, over the last axis

Linear algebra, on float32. Images are NHWC and `pads` is ((top, bottom), (left, right)).

    matmul: a, b                        [..., M, K] by [K, N], or by [..., K, N] with the same leading axes
    conv2d(strides, dilations, pads, groups): x, filters [O, H, W, C / groups]
    max_pool(window, strides, pads)     padding never wins
    avg_pool(window, strides)

The two primitives that hold programs of their own, `cond` and `loop`, are in `control.py`.

Markers stand in a program only until its branches are formed, so no target meets one.

    choose: condition, then, otherwise  a select on one condition, whose other side need not be computed
    decision(name, sides)               its input: a value on which the original's own code branches
    no_action                           its input, on a way through the policy that gives no action
    entered                             its input, as the first value of what a loop carries
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Shape = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]
Type = tuple[Shape, np.dtype]

FLOAT, INT, LONG, BOOL, BYTE = (np.dtype(name) for name in ("float32", "int32", "int64", "bool", "uint8"))
INTEGERS = (INT, LONG)
NUMBERS = (FLOAT, *INTEGERS)
DTYPES = (*NUMBERS, BOOL, BYTE)
NO_PADS = ((0, 0), (0, 0))


class Typed(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


@dataclass(frozen=True)
class Primitive:
    """An op's result type and its meaning. Both functions take inputs by position, attributes by keyword."""

    infer: Callable[..., Type]
    evaluate: Callable[..., Any]
    elementwise: bool = False


def padded_shape(shape: Shape, pads: Pads) -> Shape:
    return tuple(size + sum(pair) for size, pair in zip(shape, pads, strict=True))


def nhwc_pads(pads: Pads) -> Pads:
    return ((0, 0), *pads, (0, 0))


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _dtype(allowed: tuple[np.dtype, ...], *inputs: Typed) -> np.dtype:
    found = {x.dtype for x in inputs}
    _check(len(found) == 1 and found <= set(allowed), f"cannot take {' with '.join(sorted(map(str, found)))}")
    return inputs[0].dtype


def _map(function: Callable[..., Any], *allowed: np.dtype, result: np.dtype | None = None) -> Primitive:
    def infer(*inputs: Typed, **_: Any) -> Type:
        dtype = _dtype(allowed, *inputs)
        return np.broadcast_shapes(*(x.shape for x in inputs)), dtype if result is None else result

    return Primitive(infer, function, elementwise=True)


def _select_type(condition: Typed, then: Typed, otherwise: Typed) -> Type:
    _dtype((BOOL,), condition)
    return np.broadcast_shapes(condition.shape, then.shape, otherwise.shape), _dtype(NUMBERS, then, otherwise)


def _choose_type(condition: Typed, then: Typed, otherwise: Typed) -> Type:
    _dtype((BOOL,), condition)
    _check(math.prod(condition.shape) == 1, f"cannot branch on a condition of shape {condition.shape}")
    _check(then.shape == otherwise.shape, f"its sides differ in shape: {then.shape} and {otherwise.shape}")
    return then.shape, _dtype(DTYPES, then, otherwise)


def _reshape_type(x: Typed, shape: Shape) -> Type:
    _check(math.prod(shape) == math.prod(x.shape), f"cannot reshape {x.shape} to {shape}")
    return shape, x.dtype


def _transpose_type(x: Typed, perm: Shape) -> Type:
    _check(sorted(perm) == list(range(len(x.shape))), f"{perm} is no order of the axes of {x.shape}")
    return tuple(x.shape[axis] for axis in perm), x.dtype


def _broadcast_type(x: Typed, shape: Shape) -> Type:
    _check(np.broadcast_shapes(x.shape, shape) == shape, f"cannot broadcast {x.shape} to {shape}")
    return shape, x.dtype


def _concat_type(*inputs: Typed, axis: int) -> Type:
    others = {(x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}
    _check(len(others) == 1, f"cannot join {[x.shape for x in inputs]} along axis {axis}")
    before, after = others.pop()
    return (*before, sum(x.shape[axis] for x in inputs), *after), _dtype(DTYPES, *inputs)


def _slice_type(x: Typed, starts: Shape, steps: Shape, shape: Shape) -> Type:
    for size, start, step, count in zip(x.shape, starts, steps, shape, strict=True):
        inside = start >= 0 and step > 0 and start + (count - 1) * step < size
        _check(inside or count == 0, f"the slice leaves {x.shape}")
    return shape, x.dtype


def _pad_type(x: Typed, pads: Pads, value: float) -> Type:
    _check(all(min(pair) >= 0 for pair in pads), "padding cannot be negative")
    return padded_shape(x.shape, pads), _dtype(NUMBERS, x)


def _gather_type(x: Typed, indices: Typed, axis: int) -> Type:
    _dtype((INT,), indices)
    return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype


def _reduce_type(x: Typed, axes: Shape) -> Type:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), _dtype(NUMBERS, x)


def _argmax_type(x: Typed, axis: int) -> Type:
    _dtype((FLOAT,), x)
    return x.shape[:axis] + x.shape[axis + 1 :], INT


def _matmul_type(a: Typed, b: Typed) -> Type:
    fits = min(len(a.shape), len(b.shape)) >= 2 and a.shape[-1] == b.shape[-2]
    _check(fits and b.shape[:-2] in ((), a.shape[:-2]), f"cannot multiply {a.shape} by {b.shape}")
    return (*a.shape[:-1], b.shape[-1]), _dtype((FLOAT,), a, b)


def _pool_type(
    x: Typed, window: Shape, strides: Shape, pads: Pads = NO_PADS, dilations: Shape = (1, 1)
) -> Type:
    rows, *image, channels = x.shape
    sizes = [
        (size + sum(pair) - (extent - 1) * dilation - 1) // stride + 1
        for size, extent, stride, pair, dilation in zip(image, window, strides, pads, dilations, strict=True)
    ]
    _check(min(sizes) > 0, f"a window of {window} does not fit {x.shape}")
    return (rows, *sizes, channels), _dtype((FLOAT,), x)


def _conv_type(x: Typed, filters: Typed, groups: int, **geometry: Any) -> Type:
    count, height, width, depth = filters.shape
    _check(depth * groups == x.shape[3] and count % groups == 0, f"{filters.shape} cannot filter {x.shape}")
    shape, _ = _pool_type(x, (height, width), **geometry)
    return (*shape[:3], count), _dtype((FLOAT,), x, filters)


def windows(
    x: np.ndarray, window: Shape, strides: Shape, pads: Pads, fill: float, dilations: Shape = (1, 1)
) -> np.ndarray:
    """Return a view [N, OH, OW, C, KH, KW] of every window."""
    padded = np.pad(x, nhwc_pads(pads), constant_values=fill)
    extents = tuple((size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True))
    view = sliding_window_view(padded, extents, axis=(1, 2))
    return view[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]


def _conv(x: np.ndarray, filters: np.ndarray, groups: int, **geometry: Any) -> np.ndarray:
    every = windows(x, filters.shape[1:3], fill=0, **geometry)
    pairs = zip(np.split(every, groups, axis=3), np.split(filters, groups), strict=True)
    return np.concatenate([np.tensordot(w, f, axes=((4, 5, 3), (1, 2, 3))) for w, f in pairs], axis=3)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _slice(x: np.ndarray, starts: Shape, steps: Shape, shape: Shape) -> np.ndarray:
    return x[tuple(slice(a, a + n * step, step) for a, step, n in zip(starts, steps, shape, strict=True))]


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


PRIMITIVES: dict[str, Primitive] = {
    "exp": _map(np.exp, FLOAT),
    "log": _map(np.log, FLOAT),
    "sqrt": _map(np.sqrt, FLOAT),
    "tanh": _map(np.tanh, FLOAT),
    "sigmoid": _map(lambda x: 1 / (1 + np.exp(-x)), FLOAT),
    "sin": _map(np.sin, FLOAT),
    "cos": _map(np.cos, FLOAT),
    "floor": _map(np.floor, FLOAT),
    "round": _map(np.rint, FLOAT),
    "relu": _map(lambda x: np.maximum(x, 0), FLOAT),
    "elu": _map(lambda x: np.where(x > 0, x, np.expm1(x)), FLOAT),
    "leaky_relu": _map(lambda x, alpha: np.where(x > 0, x, x * alpha), FLOAT),
    "pow": _map(np.power, FLOAT),
    "neg": _map(np.negative, *NUMBERS),
    "abs": _map(np.abs, *NUMBERS),
    "add": _map(np.add, *NUMBERS),
    "sub": _map(np.subtract, *NUMBERS),
    "mul": _map(np.multiply, *NUMBERS),
    "div": _map(_divide, *NUMBERS),
    "mod": _map(np.mod, *INTEGERS),
    "maximum": _map(np.maximum, *NUMBERS),
    "minimum": _map(np.minimum, *NUMBERS),
    "less": _map(np.less, *NUMBERS, result=BOOL),
    "less_equal": _map(np.less_equal, *NUMBERS, result=BOOL),
    "equal": _map(np.equal, *NUMBERS, result=BOOL),
    "logical_and": _map(np.logical_and, BOOL),
    "logical_or": _map(np.logical_or, BOOL),
    "logical_not": _map(np.logical_not, BOOL),
    "select": Primitive(_select_type, np.where, elementwise=True),
    "cast": Primitive(lambda x, dtype: (x.shape, dtype), lambda x, dtype: x.astype(dtype), elementwise=True),
    "reshape": Primitive(_reshape_type, lambda x, shape: x.reshape(shape)),
    "transpose": Primitive(_transpose_type, lambda x, perm: x.transpose(perm)),
    "broadcast_to": Primitive(_broadcast_type, lambda x, shape: np.broadcast_to(x, shape)),
    "concat": Primitive(_concat_type, lambda *inputs, axis: np.concatenate(inputs, axis)),
    "slice": Primitive(_slice_type, _slice),
    "pad": Primitive(_pad_type, lambda x, pads, value: np.pad(x, pads, constant_values=value)),
    "gather": Primitive(_gather_type, lambda x, indices, axis: np.take(x, indices, axis, mode="clip")),
    "reduce_sum": Primitive(_reduce_type, lambda x, axes: x.sum(axes, keepdims=True)),
    "reduce_max": Primitive(_reduce_type, lambda x, axes: x.max(axes, keepdims=True)),
    "argmax": Primitive(_argmax_type, lambda x, axis: x.argmax(axis)),
    "softmax": Primitive(lambda x: (x.shape, _dtype((FLOAT,), x)), _softmax),
    "matmul": Primitive(_matmul_type, np.matmul),
    "conv2d": Primitive(_conv_type, _conv),
    "max_pool": Primitive(_pool_type, lambda x, **at: windows(x, fill=-np.inf, **at).max(axis=(4, 5))),
    "avg_pool": Primitive(_pool_type, lambda x, **at: windows(x, pads=NO_PADS, fill=0, **at).mean((4, 5))),
}
ELEMENTWISE = tuple(op for op, primitive in PRIMITIVES.items() if primitive.elementwise)


MARKERS: dict[str, Primitive] = {
    "choose": Primitive(_choose_type, lambda condition, then, otherwise: then if condition else otherwise),
    **dict.fromkeys(
        ("decision", "no_action", "entered"), Primitive(lambda x, **_: (x.shape, x.dtype), lambda x, **_: x)
    ),
}
OPS = PRIMITIVES | MARKERS
