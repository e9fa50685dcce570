"""Arithmetic, comparisons, logic and casts."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.graph import ops
from policyport.graph.lower.registry import rule, rules
from policyport.graph.primitives import FLOAT, INT, NUMBERS
from policyport.graph.program import Value

Binary = Callable[[Value, Value], Value]


def as_number(x: Value) -> Value:
    """Cast bool and uint8 to int32, since the primitives compute on neither."""
    return x if x.dtype in NUMBERS else ops.cast(x, INT)


def _arithmetic(combine: Binary) -> Callable[..., Value]:
    return lambda *operands: ops.cast(reduce(combine, map(as_number, operands)), operands[0].dtype)


def _comparison(compare: Binary) -> Binary:
    return lambda a, b: compare(as_number(a), as_number(b))


def _sign(x: Value) -> Value:
    number = as_number(x)
    return ops.cast(ops.cast(number > 0, number.dtype) - ops.cast(number < 0, number.dtype), x.dtype)


rules(
    Add=_arithmetic(operator.add),
    Sum=_arithmetic(operator.add),
    Sub=_arithmetic(operator.sub),
    Mul=_arithmetic(operator.mul),
    Div=_arithmetic(operator.truediv),
    Max=_arithmetic(ops.maximum),
    Min=_arithmetic(ops.minimum),
    Mean=lambda *operands: reduce(operator.add, operands) / len(operands),
    Neg=lambda x: x * -1,  # XNNPACK negates by subtracting from zero, which loses the sign of a zero
    Abs=lambda x: ops.absolute(x) if x.dtype in NUMBERS else x,
    Sign=_sign,
    Reciprocal=lambda x: 1 / x,
    Floor=ops.floor,
    Ceil=lambda x: -ops.floor(-x),
    Round=ops.rint,
    Less=_comparison(operator.lt),
    LessOrEqual=_comparison(operator.le),
    Greater=_comparison(operator.gt),
    GreaterOrEqual=_comparison(operator.ge),
    Equal=_comparison(ops.equal),
    And=operator.and_,
    Or=operator.or_,
    Xor=lambda a, b: (a | b) & ~(a & b),
    Not=operator.invert,
    Where=ops.select,
    IsNaN=lambda x: ~ops.equal(x, x),
)


@rule("IsInf")
def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    largest = np.finfo(FLOAT).max
    return (x < (-largest if detect_negative else -np.inf)) | (x > (largest if detect_positive else np.inf))


@rule("Clip")
def _clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    y = as_number(x)
    for bound, limit in ((min, ops.maximum), (max, ops.minimum)):
        if bound is not None:
            y = limit(y, as_number(bound) if isinstance(bound, Value) else bound)
    return ops.cast(y, x.dtype)


@rule("Mod", "The quotient of floats must stay below 2²⁴.")
def _mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    dtype, a, b = a.dtype, as_number(a), as_number(b)
    if dtype == FLOAT:
        size, step = ops.absolute(a), ops.absolute(b)
        rest = size - ops.floor(size / step) * step
        rest = ops.select(rest < 0, rest + step, rest)  # the quotient was rounded up to a whole number
        rest = ops.select(size < step, a, rest * _sign(a))
    elif not fmod:
        return ops.cast(ops.mod(a, b), dtype)
    else:
        rest = a - a / b * b
    if not fmod:  # the result takes the divisor's sign
        rest = ops.select(_sign(rest) * _sign(b) < 0, rest + b, rest)
    return ops.cast(rest, dtype)


# Cheaper and more exact than a general power, which TFLite Micro lacks.
_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: ops.sqrt,
    -0.5: lambda x: 1 / ops.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rule("Pow")
def _pow(x: Value, exponent: Value) -> Value:
    if x.dtype in NUMBERS and exponent.const is not None and exponent.size == 1:
        power = exponent.const.item()
        if (shortcut := _POWERS.get(power)) and (x.dtype == FLOAT or power >= 1):
            return ops.expand_rank(shortcut(x), exponent.rank)
    y = ops.power(ops.cast(x, FLOAT), ops.cast(exponent, FLOAT))
    return ops.cast(y if FLOAT in (x.dtype, exponent.dtype) else ops.rint(y), x.dtype)


@rule("CastLike", "As Cast.")
def _cast_like(x: Value, like: Value, **_: Any) -> Value:
    return ops.cast(x, like.dtype)


@rule("Cast", "Every float type becomes float32, and every integer type but uint8 becomes int32 or int64.")
def _cast(x: Value, *, to: int, **_: Any) -> Value:
    return ops.cast(x, ir.DataType(to).numpy())
