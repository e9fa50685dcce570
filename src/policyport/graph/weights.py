"""Constants that are stored in fewer bits. `const` holds the float32 numbers that they stand for.

A pass that computes with one gives a plain constant, so they are put into a program last.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from policyport.graph.primitives import FLOAT
from policyport.graph.program import Value

# AVX2 adds two products of a weight and an input of up to 255 in 16 bits. Where no two neighbours along the
# depth add up to more than this, that sum is exact, so every instruction set gets the same whole numbers.
MOST_FOR_NEIGHBOURS = 128
INPUT_STEPS = 254  # into which the range of an input's row is cut; the 255th lets zero be exact


class Float16Weights(Value):
    """Weights that are each zero or a normal float16, which any processor widens in a few steps."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Int8Weights(Value):
    """A matrix or filters, as whole numbers with a scale for each output channel.

    The product rounds its input to 8 bits as well: each row, or each image, within its own range. With
    `wide_inputs`, it keeps at least 14 bits of them, and neighbouring weights have no bound.
    """

    integers: np.ndarray = field(repr=False)  # [channels, depth]
    scales: np.ndarray = field(repr=False)
    wide_inputs: bool = False


def by_channel(weights: np.ndarray) -> np.ndarray:
    """View a matrix [depth, channels] or filters [channels, ...] as [channels, depth]."""
    return weights.T if weights.ndim == 2 else weights.reshape(len(weights), -1)


def shaped_like(original: Value, channels: np.ndarray) -> np.ndarray:
    """Undo `by_channel`."""
    return np.ascontiguousarray(channels.T if original.rank == 2 else channels.reshape(original.shape), FLOAT)
