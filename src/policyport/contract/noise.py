"""Handing the original the noise that an export was given, in the place of its own random draws."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from policyport.contract.signature import TensorSpec

NEUTRAL_GUMBEL = 1 / math.e  # the uniform noise at which the Gumbel transform gives zero


class GivenNoise:
    """One step's noise inputs. Each draw takes the first that is left of its kind and size."""

    def __init__(self, inputs: Sequence[tuple[TensorSpec, np.ndarray]]) -> None:
        self.left = list(inputs)
        self.lacked_some = False  # whether the original drew something that no input stands for

    def take(self, shape: Sequence[int], *kinds: str) -> tuple[str, np.ndarray] | None:
        """Give the kind and the numbers for a draw: "normal", "uniform", or "gumbel" as uniform numbers."""
        for at, (spec, values) in enumerate(self.left):
            kind = "gumbel" if math.isclose(spec.neutral, NEUTRAL_GUMBEL) else spec.noise
            if kind in kinds and values.size == math.prod(shape):
                del self.left[at]
                return kind, values.reshape(shape)
        self.lacked_some = True
        return None


Drawing = Callable[[GivenNoise], AbstractContextManager[object]]  # inside which the original draws from that
