"""From a network's choice to an action of the environment's discrete space."""

from __future__ import annotations

import numpy as np

from policyport.graph.builder import Tensor
from policyport.sources.pipeline import Pipeline
from policyport.spec.spaces import Leaf, describe


def from_zero_based(pipeline: Pipeline, choice: Tensor, space: Leaf, framework: str) -> Tensor:
    """For frameworks that count choices from zero, whatever the space says."""
    choice = choice.astype(np.int32)
    if not np.any(space.low):
        return choice
    pipeline.stage("offset", f"the start of {describe(space)}")
    pipeline.warnings.append(
        f"{framework} counts actions from 0 and ignores the start of {describe(space)}. The export adds the "
        "start, so that its actions are in the space. If the environment relies on the uncorrected numbers, "
        "subtract it again."
    )
    return choice + space.low
