"""The steps around a network, written once for every source."""

import numpy as np
from numpy.typing import ArrayLike

from policyport.graph.builder import Tensor, op

_LOWEST = np.finfo(np.float32).min
_NEGLIGIBLE = 1e-7  # in units of std: less than float32 resolves


def normalize(x: Tensor, mean: np.ndarray, std: np.ndarray, limit: float | None) -> Tensor:
    """Compute `clip((x - mean) / std, ±limit)`, for a float64 mean."""
    leading = mean.astype(np.float32)
    centred = x.astype(np.float32) - leading
    # A feature of almost no variance magnifies what float32 drops from its mean, so subtract that too.
    if np.max(np.abs(mean - leading) / std) > _NEGLIGIBLE:
        centred = centred - (mean - leading)
    scaled = centred / std
    return scaled if limit is None else clip(scaled, -limit, limit)


def clip(x: Tensor, low: ArrayLike, high: ArrayLike) -> Tensor:
    low, high = np.asarray(low, x.dtype), np.asarray(high, x.dtype)
    if (low == low.flat[0]).all() and (high == high.flat[0]).all():
        return op("Clip", x, low.flat[0], high.flat[0])
    return op("Min", op("Max", x, low), high)


def rescale(x: Tensor, low: np.ndarray, high: np.ndarray) -> Tensor:
    """Map [-1, 1] onto [low, high]."""
    half_range, middle = (high - low) / 2, (high + low) / 2
    scaled = x if (half_range == 1).all() else x * half_range
    return scaled if (middle == 0).all() else scaled + middle


def squash(x: Tensor) -> Tensor:
    return op("Tanh", x)


def mask(scores: Tensor, allowed: Tensor) -> Tensor:
    """Put forbidden choices below all others, with a finite score."""
    return op("Where", allowed.astype(bool), scores, _LOWEST)


def argmax(scores: Tensor) -> Tensor:
    return op("ArgMax", scores, axis=len(scores.shape), keepdims=0).astype(np.int32)


def gumbel(uniform: Tensor) -> Tensor:
    """Make noise whose argmax, added to logits, is a draw from their softmax. It is finite for any input."""
    inside = clip(uniform, 1e-30, 1 - 2**-24)
    return op("Neg", op("Log", op("Neg", op("Log", inside))))


def epsilon_greedy(
    greedy: Tensor, epsilon: float, explore: Tensor, choice: Tensor, allowed: Tensor | None = None
) -> Tensor:
    """Take any allowed action with probability `epsilon`. `explore` and `choice` (per action) are uniform."""
    any_action = argmax(choice if allowed is None else mask(choice, allowed))
    return op("Where", explore < epsilon, any_action, greedy.astype(np.int32))


def channels_first(image: Tensor) -> Tensor:
    return op("Transpose", image, perm=[0, 3, 1, 2])


def window(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """Take `x[start:stop]` along `axis`, which counts the batch axis."""
    return op("Slice", x, [start], [stop], [axis])
