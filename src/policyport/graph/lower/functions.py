"""Activations and elementary functions, each accurate over the whole range of float32."""

import math
from collections.abc import Sequence

from policyport.graph import ops
from policyport.graph.lower.registry import rule, rules
from policyport.graph.primitives import FLOAT
from policyport.graph.program import Value, apply

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
# Minimax fits of x * P(x²), each with a relative error of 1e-7 in the function that uses it.
_ATANH_OF_ERF = (  # on [0, 4], beyond which erf is 1 in float32
    1.12837927, 0.102769056, -1.91830914e-4, -6.19784569e-4, 8.76372952e-5, -5.6684706e-6, 1.41851949e-7,
)  # fmt: skip
_ATAN = (  # on [0, 1]
    0.999999901, -0.333319907, 0.199697225, -0.140194712, 0.0991426194, -0.0594858946, 0.0242520074,
    -0.0046931535,
)  # fmt: skip


def _odd_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    square = x * x
    total = square * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * square
    return (total + coefficients[0]) * x


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return ops.select(x < 0, -magnitude, magnitude)


def _erf(x: Value) -> Value:
    near = ops.clip(x, -4, 4)
    # The excess pushes the result to exactly ±1, or GELU would multiply a rounding error by a large input.
    return ops.clip(ops.tanh(_odd_polynomial(near, _ATANH_OF_ERF)) + (x - near), -1, 1)


def _atan(x: Value) -> Value:
    size = ops.absolute(x)
    angle = _odd_polynomial(ops.minimum(size, 1) / ops.maximum(size, 1), _ATAN)
    return _with_sign_of(x, ops.select(size > 1, math.pi / 2 - angle, angle))


def _log1p(x: Value) -> Value:
    """Compute log(1 + x). Near zero, where adding 1 rounds x away, use the series of 2 atanh(x / (2 + x))."""
    series = _odd_polynomial(x / (x + 2), (2, 2 / 3, 2 / 5, 2 / 7))
    return ops.select(ops.absolute(x) < 0.25, series, ops.log(x + 1))


def _softplus(x: Value) -> Value:
    return ops.maximum(x, _log1p(ops.exp(ops.minimum(x, 20))))  # from 20 on, softplus(x) rounds to x


def _mish(x: Value) -> Value:
    """Compute x tanh(log(1 + e^x)), in which the logarithm cancels."""
    power = ops.exp(ops.minimum(x, 20))
    excess = power * (power + 2)
    return x * (excess / (excess + 2))


def _cosh(x: Value) -> Value:
    root = ops.exp(ops.absolute(x) * 0.5)  # exp(x) itself overflows before cosh does
    return root * 0.5 * root + 0.5 / root / root


def _asinh(x: Value) -> Value:
    size = ops.absolute(x)
    near = ops.minimum(size, 1e8)  # further out, the square would overflow and only the logarithm grows
    core = _log1p(near + near * near / (1 + ops.sqrt(1 + near * near)))
    return _with_sign_of(x, core + ops.log(ops.maximum(size * 1e-8, 1)))


def _atanh(x: Value) -> Value:
    return (_log1p(x) - _log1p(-x)) * 0.5


def _hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clip(x * alpha + beta, 0, 1)


def _elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.elu(x) if alpha == 1 else ops.relu(x) + ops.elu(ops.minimum(x, 0)) * alpha


rules(
    Exp=ops.exp,
    Log=ops.log,
    Sqrt=ops.sqrt,
    Erf=_erf,
    Sin=ops.sin,
    Cos=ops.cos,
    Tan=lambda x: ops.sin(x) / ops.cos(x),
    Asin=lambda x: 2 * _atan(x / (1 + ops.sqrt((1 - x) * (1 + x)))),
    Acos=lambda x: 2 * _atan(ops.sqrt(1 - x) / ops.sqrt(1 + x)),
    Atan=_atan,
    Sinh=lambda x: ops.tanh(x) * _cosh(x),
    Cosh=_cosh,
    Tanh=ops.tanh,
    Asinh=_asinh,
    Acosh=lambda x: _asinh(ops.sqrt(x - 1) * ops.sqrt(x + 1)),
    Atanh=_atanh,
    Relu=lambda x: ops.relu(x) if x.dtype == FLOAT else ops.maximum(x, 0),
    LeakyRelu=lambda x, *, alpha=0.01: apply("leaky_relu", x, alpha=alpha),
    PRelu=lambda x, slope: ops.maximum(x, 0) + ops.minimum(x, 0) * slope,
    ThresholdedRelu=lambda x, *, alpha=1.0: ops.select(x > alpha, x, 0),
    Elu=_elu,
    Selu=lambda x, *, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: _elu(x, alpha=alpha) * gamma,
    Sigmoid=ops.sigmoid,
    HardSigmoid=_hard_sigmoid,
    HardSwish=lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    Swish=lambda x, *, alpha=1.0: x * ops.sigmoid(x * alpha),
    Softplus=_softplus,
    Softsign=lambda x: x / (ops.absolute(x) + 1),
    Mish=_mish,
    Shrink=lambda x, *, bias=0.0, lambd=0.5: ops.select(
        x < -lambd, x + bias, ops.select(x > lambd, x - bias, 0)
    ),
)


@rule("Celu")
def _celu(x: Value, *, alpha: float = 1.0) -> Value:
    if alpha > 0:
        return ops.elu(x / alpha) * alpha
    return ops.relu(x) + (ops.exp(ops.minimum(x, 0) / alpha) - 1) * alpha


@rule("Gelu")
def _gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        return x * 0.5 * (ops.tanh(_odd_polynomial(x, (scale, scale * 0.044715))) + 1)
    return x * 0.5 * (_erf(x * math.sqrt(0.5)) + 1)
