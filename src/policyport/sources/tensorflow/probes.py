"""The inputs on which a graph is traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from policyport.sources.tensorflow.values import Value, placeholder
from policyport.spec.spaces import Leaf


def batch_sizes(saved_rows: int | None) -> tuple[int, ...]:
    """Two sizes would show what follows the batch. The third confirms it."""
    return (saved_rows,) if saved_rows else (1, 3, 7)


def probe(name: str, leaf: Leaf, dtype: Any, batches: Sequence[int], rng: np.random.Generator) -> Value:
    """An input whose samples are small numbers within the bounds of `leaf`."""

    def draw(rows: int) -> np.ndarray:
        shape = (rows, *leaf.shape)
        numbers = rng.standard_normal(shape) if leaf.dtype == "float32" else rng.integers(2, size=shape)
        return np.clip(numbers, leaf.low, leaf.high).astype(dtype)

    return placeholder(name, map(draw, batches))
