"""Spaces as they are stored in the manifest."""

from collections.abc import Callable
from typing import Any

import numpy as np

from policyport.contract.records import Length, from_plain
from policyport.contract.spaces import (
    Constant,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Space,
    Tuple,
    box,
    plain_key,
)


def to_json(space: Space) -> dict[str, Any]:
    data: dict[str, Any]
    if isinstance(space, Dict):  # pairs, because a JSON object has neither order nor integer keys
        data = {"spaces": [[key, to_json(child)] for key, child in space.spaces.items()]}
    elif isinstance(space, Tuple):
        data = {"spaces": [to_json(child) for child in space.spaces]}
    elif isinstance(space, Constant):
        data = {"value": space.value}
    elif isinstance(space, Discrete):
        data = {"n": space.n, "start": space.start}
    elif isinstance(space, MultiDiscrete):
        data = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    elif isinstance(space, MultiBinary):
        data = {"shape": list(space.shape)}
    else:
        data = {"shape": list(space.shape), "dtype": space.dtype}
        data |= {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    return {"type": type(space).__name__, **data}


def from_json(data: Any) -> Space:
    return _READERS[data["type"]](data)


def _bound_to_json(bound: np.ndarray) -> Any:
    """One number where all elements agree. JSON has no infinity, so that is "inf" or "-inf"."""
    if (bound == bound.flat[0]).all():
        bound = np.asarray(bound.flat[0])
    return np.where(np.isfinite(bound), bound.astype(object), np.where(bound > 0, "inf", "-inf")).tolist()


def _multi_discrete(data: dict[str, Any]) -> Space:
    nvec = np.asarray(data["nvec"], np.int32).astype(int)
    return MultiDiscrete(nvec, np.asarray(data["start"], np.int32).astype(int).reshape(nvec.shape))


_READERS: dict[str, Callable[[dict[str, Any]], Space]] = {
    "Dict": lambda data: Dict({plain_key(key): from_json(child) for key, child in data["spaces"]}),
    "Tuple": lambda data: Tuple(tuple(map(from_json, data["spaces"]))),
    "Constant": lambda data: from_plain(data, Constant),
    "Discrete": lambda data: from_plain(data, Discrete),
    "MultiDiscrete": _multi_discrete,
    "MultiBinary": lambda data: from_plain(data, MultiBinary),
    "Box": lambda data: box(
        from_plain(data["shape"], tuple[Length, ...]), data["dtype"], data["low"], data["high"]
    ),
}
