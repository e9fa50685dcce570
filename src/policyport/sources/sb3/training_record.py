"""What a model keeps of its training, which is all that shows how its observations were prepared."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.frontends import trees

ATTRIBUTES = ("num_timesteps", "buffer_size", "observation_space", "_last_obs", "_last_original_obs")


@dataclass(frozen=True)
class TrainingRecord:
    was_normalized: bool | None = None  # under VecNormalize; None where it does not show
    last_seen: Any = None  # the last observation, as the policy saw it
    last_raw: Any = (
        None  # of an off-policy model: the same before VecNormalize, or without one the step before
    )

    @classmethod
    def of(cls, model: Mapping[str, Any], zoo_normalizes: bool | None = None) -> TrainingRecord:
        """Read the ATTRIBUTES that a model has, live or saved."""
        seen, raw = (model.get(name) for name in ("_last_obs", "_last_original_obs"))
        seen = seen if trees.arrays(seen) else None
        if "buffer_size" in model:
            shown = True if _left_its_space(model, raw, seen) else None
            return cls(shown or zoo_normalizes, seen, raw)
        # On-policy, the raw one is kept only under VecNormalize, and is the first of training.
        has_trained = model.get("num_timesteps") != 0 or seen is not None
        shown = raw is not None if has_trained and "_last_original_obs" in model else None
        return cls(zoo_normalizes if shown is None else shown or bool(zoo_normalizes), seen)


def _left_its_space(model: Mapping[str, Any], raw: Any, seen: Any) -> bool:
    """Whether the raw observation is within the space's bounds, and the one that the policy saw is not."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # no such pair, or no Box
        space = model["observation_space"]
        is_raw_out, is_seen_out = (
            np.any((x < space.low - 0.1) | (x > space.high + 0.1)) for x in (raw, seen)
        )
        return bool(is_seen_out and not is_raw_out)
    return False
