"""numpy's functions for traced arrays: as a graph op, as a move of elements, or in terms of one another."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from policyport.frontends.numpy.array import (
    Traced,
    UntraceableError,
    all_traced,
    find_traced,
    graph_type,
    moved,
    wrapping_around,
)
from policyport.graph.builder import Tensor, op

_ARITHMETIC = {
    **{name: name.title() for name in ("add", "exp", "log", "sqrt", "sign", "floor", "ceil", "reciprocal")},
    **{name: name.title() for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "true_divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "absolute": "Abs",
    "fabs": "Abs",
    "rint": "Round",
    "positive": "Identity",
    "maximum": "Max",
    "minimum": "Min",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not"}
_BITWISE = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
_MOVE_ONE = (
    *("ravel", "squeeze", "expand_dims", "flip", "fliplr", "flipud", "roll", "rot90", "tile", "repeat"),
    *("delete", "broadcast_to", "atleast_1d", "atleast_2d", "atleast_3d", "diagonal", "reshape"),
)
_MOVE_SEVERAL = ("concatenate", "stack", "hstack", "vstack", "dstack", "column_stack")
_MOST_SORTED = 256


def _type_stand_in(value: Any) -> Any:
    """Python's numbers stay, since numpy lets them take the type of the array that they meet."""
    return value if isinstance(value, (int, float)) else np.ones(1, value.dtype)


def _arrays(values: tuple[Any, ...]) -> list[Any]:
    def as_array(value: Any) -> Any:
        if isinstance(value, (int, float)):
            return value
        return np.asarray(value) if find_traced(value) is None else all_traced([value])[0]

    return [as_array(value) for value in values]


def _aligned(values: list[Any], dtypes: list[Any]) -> list[Any]:
    """Give each operand its type, and the traced ones one rank, so that their batch axes meet."""
    rank = max(len(getattr(value, "shape", ())) for value in values)
    return [
        value.tensor.astype(graph_type(dtype)).reshape((1,) * (rank - value.ndim) + value.shape)
        if isinstance(value, Traced)
        else np.asarray(value).astype(graph_type(dtype))
        for value, dtype in zip(values, dtypes, strict=True)
    ]


def _arithmetic(name: str, op_type: str, *operands: Any, dtype: Any = None) -> Traced:
    values = _arrays(operands)
    stand_ins = list(map(_type_stand_in, values))
    result = getattr(np, name)(*stand_ins, dtype=dtype).dtype
    common = np.result_type(*stand_ins) if result.kind == "b" else result
    if op_type in ("Floor", "Ceil") and common.kind != "f":
        return values[0].copy()
    tensor = op(op_type, *_aligned(values, [np.int32 if common.kind == "b" else common] * len(values)))
    return Traced(tensor, result) if op_type in ("Max", "Min") else wrapping_around(tensor, result)


def _logic(op_type: str, *operands: Any) -> Traced:
    return Traced(op(op_type, *_aligned(_arrays(operands), [bool] * len(operands))), bool)


def _bitwise(op_type: str, *operands: Any) -> Traced:
    if np.result_type(*map(_type_stand_in, _arrays(operands))).kind != "b":
        raise UntraceableError("a graph has no operations on the bits of integers")
    return _logic(op_type, *operands)


def _where(condition: Any, chosen: Any, other: Any) -> Traced:
    values = _arrays((condition, chosen, other))
    dtype = np.result_type(*map(_type_stand_in, values[1:]))
    held = np.int32 if dtype.kind == "b" else dtype  # onnxruntime selects no booleans
    return Traced(op("Where", *_aligned(values, [bool, held, held])), dtype)


def _floor_divide(dividend: Any, divisor: Any) -> Any:
    values = _arrays((dividend, divisor))
    dtype = np.result_type(*map(_type_stand_in, values))
    if dtype.kind == "f":
        return np.floor(np.divide(*values))
    top, bottom = _aligned(values, [dtype, dtype])
    return Traced(op("Div", op("Sub", top, op("Mod", top, bottom)), bottom), dtype)


def _arctan2(y: Any, x: Any) -> Any:
    angle = np.arctan(np.divide(y, np.where(np.equal(x, 0), 1, x)))
    turned = np.where(np.less(x, 0), angle + np.where(np.less(y, 0), -np.pi, np.pi), angle)
    return np.where(np.equal(x, 0), np.sign(y) * np.pi / 2, turned)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> Any:
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    raised = x if low is None else np.maximum(x, low, **bounds)
    return np.minimum(raised, raised if high is None else high, out=out)


def _nan_to_num(
    x: Traced, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind != "f":
        return x
    largest, result = float(np.finfo(np.float32).max), np.where(np.isnan(x), nan, x)
    result = np.where(x > largest, largest if posinf is None else posinf, result)
    result = np.where(x < -largest, -largest if neginf is None else neginf, result)
    return result if copy else np.positive(result, out=x)  # type: ignore[call-overload]


def _axes(x: Traced, axis: Any) -> list[int]:
    return list(range(x.ndim)) if axis is None else [int(one) % x.ndim for one in np.atleast_1d(axis)]


def _reduce(
    name: str, op_type: str, x: Traced, axis: Any = None, *, keepdims: bool = False, **more: Any
) -> Any:
    dtype = getattr(np, name)(np.ones(1, x.dtype), **more).dtype
    tensor: Tensor = x.tensor.astype(np.int32 if dtype.kind == "b" else graph_type(dtype))
    if axes := [one + 1 for one in _axes(x, axis)]:
        tensor = op(op_type, tensor, axes, keepdims=int(keepdims))
    return Traced(tensor, dtype)


def _variance(x: Traced, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    count = math.prod(x.shape[one] for one in _axes(x, axis))
    return ((x - x.mean(axis, keepdims=True)) ** 2).sum(axis, keepdims=keepdims) / (count - ddof)


def _norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord not in (1, 2) or len(_axes(x, axis)) != 1):
        raise UntraceableError(f"the norm of order {ord} cannot be traced")
    sizes = abs(x.astype(np.result_type(x.dtype, np.float32)))
    return (
        sizes.sum(axis, keepdims=keepdims)
        if ord == 1
        else np.sqrt((sizes * sizes).sum(axis, keepdims=keepdims))
    )


def _average(x: Any, axis: int | None = None, weights: Any = None) -> Any:
    if weights is None:
        return x.mean(axis)
    along = np.moveaxis(x, axis, -1) if axis is not None else x.ravel()
    return (along * np.ravel(weights)).sum(-1) / np.sum(weights)


def _position(op_type: str, x: Traced, axis: int | None = None) -> Traced:
    tensor = (x.ravel() if axis is None else x).tensor.astype(np.float32)
    return Traced(op(op_type, tensor, axis=1 if axis is None else 1 + axis % x.ndim, keepdims=0), np.int64)


def _cumsum(x: Traced, axis: int | None = None) -> Traced:
    dtype, along = np.cumsum(np.ones(1, x.dtype)).dtype, 1 if axis is None else 1 + axis % x.ndim
    return Traced(op("CumSum", (x.ravel() if axis is None else x).astype(dtype).tensor, along), dtype)


def _sort(x: Any, axis: int | None = -1) -> Any:
    """Give each number the place that is the count of those before it."""
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    if (count := x.shape[axis]) > _MOST_SORTED:
        raise UntraceableError(f"a sort of more than {_MOST_SORTED} numbers cannot be traced")
    others = np.moveaxis(x, axis, -1)[..., np.newaxis, :]
    keys = np.where(np.isnan(others), np.inf, others) if x.dtype.kind == "f" else others  # NaN comes last
    each = np.swapaxes(keys, -1, -2)
    ranks = ((keys < each) | ((keys == each) & np.tri(count, k=-1, dtype=bool))).sum(-1)
    is_there = ranks[..., np.newaxis, :] == np.arange(count)[:, np.newaxis]
    return np.moveaxis(np.where(is_there, others, 0).sum(-1).astype(x.dtype), -1, axis)


def _median(x: Any, axis: int | None = None) -> Any:
    ordered: Any = np.sort(x.ravel() if axis is None else np.moveaxis(x, axis, 0), 0)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1].mean(0)
    return np.where(np.isnan(_inexact(ordered)).any(0), np.nan, middle)


def _interp(x: Any, xp: Any, fp: Any) -> Any:
    """Add up each segment's rise from zero to `x`. Starting at a far point would cost precision."""
    if find_traced([xp, fp]) is not None or not (
        np.isfinite(xp).all() and (np.diff(np.float64(xp)) > 0).all()
    ):
        raise UntraceableError("interp can be traced only between constant points that increase")
    xp, fp = np.asarray(xp, float), np.asarray(fp, float)
    runs = np.clip(x[..., np.newaxis], xp[:-1], xp[1:]) - np.clip(0, xp[:-1], xp[1:])
    return np.interp(0, xp, fp) + (runs * (np.diff(fp) / np.diff(xp))).sum(-1)


def _cross(a: Any, b: Any) -> Any:
    a, b = _arrays((a, b))
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise UntraceableError("only a cross product of vectors of three numbers can be traced")
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


def _pad(x: Traced, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Traced:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _move_one("pad", x, pad_width, mode)
    if mode != "constant":
        raise UntraceableError(f"padding in the mode {mode} cannot be traced")
    filler = x.like(constant_values).astype(x.dtype)
    return moved(lambda parts: np.pad(parts[0], pad_width, constant_values=parts[1]), [x, filler])


def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Traced:
    array, added = all_traced([arr, values])
    return moved(lambda parts: np.insert(parts[0], obj, parts[1], axis), [array, added.astype(array.dtype)])


def _matmul(left: Any, right: Any) -> Any:
    left, right = _arrays((left, right))
    if right.ndim > 2:
        raise UntraceableError("a product with a stack of matrices cannot be traced")
    if right.ndim == 1:
        return (left * right).sum(-1)
    return (left[..., np.newaxis] * right).sum(-2)


class _Transposed(Traced):
    """A view of `array` with its axes in another order."""

    def __init__(self, array: Traced, axes: Any = None) -> None:
        self._array, self._order = array, range(array.ndim)[::-1] if axes is None else _axes(array, axes)
        self._source = array.tensor
        super().__init__(self._reordered(), array.dtype)

    def _reordered(self) -> Tensor:
        return op("Transpose", self._source, perm=[0, *(axis + 1 for axis in self._order)])

    @property
    def tensor(self) -> Tensor:
        if (source := self._array.tensor) is not self._source:
            self._source = source
            self._tensor = self._reordered()
        return self._tensor

    def overwrite(self, value: Traced) -> None:
        self._array.overwrite(_Transposed(value, np.argsort(self._order)))


def _reordered(name: str, x: Traced, *args: Any, **kwargs: Any) -> Traced:
    # Each length of this empty array names its axis.
    return _Transposed(x, getattr(np, name)(np.empty(range(x.ndim)), *args, **kwargs).shape)


def take(x: Any, indices: Any, axis: int | None = None) -> Traced:
    if isinstance(x, Traced):
        x, along = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
        places = np.arange(x.shape[along])[indices].astype(np.int32)
        return Traced(op("Gather", x.tensor, places, axis=along + 1), x.dtype)
    if axis not in (None, 0):
        raise UntraceableError("a table can be looked up only along its first axis")
    table = np.ravel(x) if axis is None else np.asarray(x)
    held = table if table.dtype == np.uint8 else table.astype(graph_type(table.dtype))
    return Traced(op("Gather", held, indices.tensor, axis=0), table.dtype)


def _move_one(name: str, x: Traced, *args: Any, **kwargs: Any) -> Traced:
    return moved(lambda parts: getattr(np, name)(parts[0], *args, **kwargs), [x])


def _move_several(name: str, arrays: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Traced:
    joined = moved(lambda parts: getattr(np, name)(parts, *args, **kwargs), list(arrays))
    return joined if dtype is None else joined.astype(dtype)


def _split(name: str, x: Traced, sections: Any, axis: int = 0) -> list[Traced]:
    return [take(x, part, axis) for part in getattr(np, name)(np.arange(x.shape[axis]), sections)]


def _filled(x: Traced, fill_value: Any, dtype: Any = None) -> Traced:
    return x.like(np.full(x.shape, fill_value, dtype or x.dtype))


def _inexact(x: Traced) -> Traced:
    return x if x.dtype.kind == "f" else x.astype(float)


_COMPOSED: dict[str, Callable[..., Any]] = {
    "not_equal": lambda a, b: ~np.equal(a, b),
    "square": lambda x: x * x,
    "trunc": lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    "remainder": lambda a, b: a - np.floor_divide(a, b) * b,
    "log1p": lambda x: np.log(_inexact(x) + 1),
    "expm1": lambda x: np.exp(x) - 1,
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "hypot": lambda a, b: np.sqrt(np.square(a * 1.0) + np.square(b * 1.0)),
    "isfinite": lambda x: abs(_inexact(x)) <= float(np.finfo(np.float32).max),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    **dict.fromkeys(("round", "around"), lambda x, decimals=0: np.rint(x * 10.0**decimals) / 10.0**decimals),
    "std": lambda x, *args, **kwargs: np.sqrt(_variance(x, *args, **kwargs)),
    "any": lambda x, *args, **kwargs: x.astype(bool).max(*args, **kwargs),
    "all": lambda x, *args, **kwargs: x.astype(bool).min(*args, **kwargs),
    "diff": lambda x: x[..., 1:] - x[..., :-1],
    "digitize": lambda x, bins: (x[..., np.newaxis] >= np.asarray(bins)).sum(-1),
    "append": lambda arr, values, axis=None: moved(
        lambda parts: np.append(parts[0], parts[1], axis), [arr, values]
    ),
    "outer": lambda a, b: np.ravel(a)[:, np.newaxis] * np.ravel(b),
    "zeros_like": lambda x, dtype=None: _filled(x, 0, dtype),
    "empty_like": lambda x, dtype=None: _filled(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _filled(x, 1, dtype),
    **{name: lambda x, name=name: getattr(x, name) for name in ("shape", "ndim", "size")},
}

Traced.functions.update(
    {
        **_COMPOSED,
        **{name: partial(_arithmetic, name, op_type) for name, op_type in _ARITHMETIC.items()},
        **{name: partial(_logic, op_type) for name, op_type in _LOGIC.items()},
        **{name: partial(_bitwise, op_type) for name, op_type in _BITWISE.items()},
        **{name: partial(_move_one, name) for name in _MOVE_ONE},
        **{name: partial(_move_several, name) for name in _MOVE_SEVERAL},
        **{name: partial(_reordered, name) for name in ("moveaxis", "swapaxes", "rollaxis")},
        **{name: partial(_split, name) for name in ("split", "array_split")},
        **{
            name: partial(_reduce, name, f"Reduce{name.title()}")
            for name in ("sum", "prod", "mean", "max", "min")
        },
        "amax": partial(_reduce, "max", "ReduceMax"),
        "amin": partial(_reduce, "min", "ReduceMin"),
        "argmax": partial(_position, "ArgMax"),
        "argmin": partial(_position, "ArgMin"),
        "where": _where,
        "floor_divide": _floor_divide,
        "arctan2": _arctan2,
        "clip": _clip,
        "take": take,
        "nan_to_num": _nan_to_num,
        "var": _variance,
        "average": _average,
        "copyto": lambda target, value: target.fill(value),
        "norm": _norm,
        "cumsum": _cumsum,
        "copy": Traced.copy,
        "sort": _sort,
        "median": _median,
        "interp": _interp,
        "cross": _cross,
        "pad": _pad,
        "insert": _insert,
        "matmul": _matmul,
        "dot": _matmul,
        "transpose": _Transposed,
        "full_like": _filled,
    }
)
