"""Turning the memory of a network that takes one row into the contract's state."""

from __future__ import annotations

import numpy as np

from policyport.graph.builder import Tensor, op
from policyport.sources.pipeline import Pipeline


def row_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape` without its batch axis of length one, which recurrent layers keep in second place."""
    if len(shape) == 3 and shape[1] == 1:
        return (shape[0], shape[2])
    return shape[1:] if shape[:1] == (1,) else shape


def has_started(pipeline: Pipeline) -> Tensor:
    """False at an episode's first step, and true after it."""
    flag = pipeline.state("started", ())
    pipeline.carry(flag, op("Max", flag, np.float32(1)))
    return flag > 0
