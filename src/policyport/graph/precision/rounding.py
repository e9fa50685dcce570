"""Rounding a layer's weights so that the errors cancel on the inputs that the layer really meets.

Each input's weights are rounded in turn, and the error is taken up by those of the inputs still to come,
as far as they vary together. This is GPTQ (Frantar and others, 2022).
"""

from collections.abc import Callable

import numpy as np

from policyport.graph.primitives import FLOAT
from policyport.graph.weights import MOST_FOR_NEIGHBOURS

_MOST_TOGETHER = 1024  # inputs that compensate each other, so that a wide layer takes linear time
_BLOCK = 32  # inputs whose errors are passed on in one product
_DAMPING = 0.01  # keeps the weights near their own values along directions that calibration never saw
_LARGEST_INT8 = 127
_SMALLEST_HALF = float(np.finfo(np.float16).smallest_normal)
LARGEST_HALF = float(np.finfo(np.float16).max)

# Given the wanted weights of one input, its number, and all that is rounded so far: the nearest allowed ones.
Nearest = Callable[[np.ndarray, int, np.ndarray], np.ndarray]


def to_float16(weights: np.ndarray, inputs: np.ndarray | None) -> np.ndarray:
    """Round `weights` [channels, depth], compensating on `inputs` [rows, depth] where there are any."""
    if inputs is None:
        return _nearest_half(weights)
    return _compensated(weights, inputs, lambda wanted, *_: _nearest_half(wanted))


def to_int8(
    weights: np.ndarray, inputs: np.ndarray, wide_inputs: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Give the whole numbers for `weights` [channels, depth], and each channel's scale."""
    scales = np.abs(weights).max(axis=1) / _LARGEST_INT8
    if not wide_inputs:
        pairs = np.abs(weights[:, 1:] + weights[:, :-1]).max(axis=1, initial=0)
        scales = np.maximum(scales, pairs / MOST_FOR_NEIGHBOURS)
    scales = np.where(scales >= np.finfo(FLOAT).smallest_normal, scales, 1).astype(FLOAT)
    nearest = _nearest_int8 if wide_inputs else _nearest_beside_neighbours
    return _compensated(weights / scales[:, np.newaxis], inputs, nearest).astype(np.int8), scales


def _nearest_half(wanted: np.ndarray) -> np.ndarray:
    tiny = np.round(wanted / _SMALLEST_HALF) * _SMALLEST_HALF
    normal = np.where(np.abs(wanted) < _SMALLEST_HALF, tiny, wanted.clip(-LARGEST_HALF, LARGEST_HALF))
    return normal.astype(np.float16).astype(FLOAT)


def _nearest_int8(wanted: np.ndarray, *_: object) -> np.ndarray:
    return np.round(wanted).clip(-_LARGEST_INT8, _LARGEST_INT8)


def _nearest_beside_neighbours(wanted: np.ndarray, position: int, rounded: np.ndarray) -> np.ndarray:
    neighbours = rounded[max(position - 1, 0) : position + 2]  # zero where they are still to come
    low = np.maximum(-MOST_FOR_NEIGHBOURS - neighbours.min(axis=0), -_LARGEST_INT8)
    high = np.minimum(MOST_FOR_NEIGHBOURS - neighbours.max(axis=0), _LARGEST_INT8)
    return np.round(wanted).clip(low, high)


def _compensated(weights: np.ndarray, inputs: np.ndarray, nearest: Nearest) -> np.ndarray:
    depth = weights.shape[1]
    rounded = np.zeros(weights.shape[::-1], FLOAT)
    for together in np.array_split(np.arange(depth), -(-depth // _MOST_TOGETHER)):
        order, shares = _error_shares(inputs[:, together])
        positions = together[order]
        wanted = weights.T[positions].astype(float)
        errors = np.zeros_like(wanted)
        for start in range(0, len(positions), _BLOCK):
            block = slice(start, start + _BLOCK)
            wanted[block] -= shares[:start, block].T @ errors[:start]
            for at, position in enumerate(positions[block], start):
                wanted[at] -= shares[start:at, at] @ errors[start:at]
                rounded[position] = nearest(wanted[at], position, rounded)
                errors[at] = wanted[at] - rounded[position]
    return rounded.T


def _error_shares(inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order the inputs, largest first. Also gives how much of each one's error each later one takes up."""
    scaled = inputs / (np.abs(inputs).max() or 1)  # so that float32 holds the squares
    moments = (scaled.T @ scaled).astype(float)
    order = np.argsort(-moments.diagonal(), kind="stable")
    damped = moments[np.ix_(order, order)] + (_DAMPING * moments.diagonal().mean() or 1) * np.eye(len(order))
    factor = np.linalg.cholesky(np.linalg.inv(damped)).T
    return order, factor / factor.diagonal()[:, np.newaxis]
