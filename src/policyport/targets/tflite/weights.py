"""Weights of lower precision, in the forms that XNNPACK takes."""

from weakref import WeakKeyDictionary

import numpy as np

from policyport.graph.primitives import FLOAT, Shape
from policyport.graph.program import Value, record
from policyport.graph.weights import Float16Weights, Int8Weights

_stored: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()  # so that shared weights are written once


def is_reduced(weights: Value) -> bool:
    return isinstance(weights, Float16Weights | Int8Weights)


def stored(weights: Value, perm: Shape) -> Value:
    """Give the tensor for reduced `weights`, with its axes in the order `perm`."""
    if weights not in _stored:
        _stored[weights] = (
            _integers(weights, perm) if isinstance(weights, Int8Weights) else _halves(weights, perm)
        )
    return _stored[weights]


def _integers(weights: Int8Weights, perm: Shape) -> Value:
    """A builtin that is given these, channels first, rounds its float input to 8 bits itself."""
    data = np.ascontiguousarray(weights.integers).reshape([weights.shape[axis] for axis in perm])
    return Int8Weights(data.shape, data.dtype, data, weights.name, integers=data, scales=weights.scales)


def _halves(weights: Value, perm: Shape) -> Value:
    assert weights.const is not None
    data = np.ascontiguousarray(weights.const.transpose(perm), np.float16)
    return record("DEQUANTIZE", (Value(data.shape, data.dtype, data, weights.name),), {}, data.shape, FLOAT)
