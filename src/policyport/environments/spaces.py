"""Reading the spaces of Gymnasium, and of the old `gym` package, into those of the contract."""

from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_NESTING
from policyport.contract.spaces import (
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Space,
    Tuple,
    box,
    plain_key,
)
from policyport.environments.classes import kinds


def read_space(space: Any, depth: int = 0) -> Space:
    """Convert a Gymnasium space. Raises InputError for one that has no fixed shape."""
    if depth > MAX_NESTING:
        raise InputError(f"A space is nested deeper than the limit of {MAX_NESTING} levels.")
    if isinstance(space, Space):
        return space
    kind = kinds(space)
    if "Box" in kind:
        return box(np.shape(space.low), space.dtype, space.low, space.high)
    if "Discrete" in kind:
        return Discrete(int(space.n), int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kind:
        nvec = np.asarray(space.nvec, int)
        return MultiDiscrete(nvec, np.zeros_like(nvec) + np.asarray(getattr(space, "start", 0), int))
    if "MultiBinary" in kind:
        return MultiBinary(tuple(int(size) for size in np.atleast_1d(space.n)))
    if "Dict" in kind:
        return Dict({plain_key(key): read_space(part, depth + 1) for key, part in space.spaces.items()})
    if "Tuple" in kind:
        return Tuple(tuple(read_space(part, depth + 1) for part in space.spaces))
    raise InputError(
        f"A {type(space).__name__} space has no fixed shape, so it cannot be exported. "
        "Use Box, Discrete, MultiDiscrete and MultiBinary spaces, nested in Dict and Tuple."
    )
