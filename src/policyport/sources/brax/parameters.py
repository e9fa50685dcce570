"""Brax's saved parameters as plain dicts of arrays, read with no JAX and none of their code run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from policyport.contract.errors import InputError, as_input_error
from policyport.files import orbax
from policyport.files.pickles import MAX_PICKLE_BYTES, read_inert
from policyport.files.reading import head
from policyport.files.unpickling import NotAllowed, revive

_RECORDS = (
    "brax.training.acme.running_statistics.RunningStatisticsState",
    "brax.training.agents.ppo.losses.PPONetworkParams",
    "brax.training.types.UInt64",
)
_ARRAYS = ("jax._src.array._reconstruct_array", "jax._src.device_array.reconstruct_device_array")


def _array(value: Any, inner: Callable[[Any], Any]) -> Any:
    """JAX pickles an array as numpy's function, its arguments and its state."""
    function, arguments, state, _ = value.arguments
    array = function(*arguments)
    array.state = state
    return inner(array)


_PLAIN = {
    **dict.fromkeys(_RECORDS, lambda value, inner: inner(value.state)),
    **dict.fromkeys(_ARRAYS, _array),
    "flax.core.frozen_dict.FrozenDict": lambda value, inner: inner(value.arguments[0]),
    "brax.training.acme.running_statistics.NormalizationMode": lambda value, inner: None,
}


def read_parameters(path: Path) -> tuple[Any, Any, Any]:
    """Give the normaliser's state, the policy's parameters, and the critic's or None."""
    with as_input_error(f"{path} is truncated, damaged or not Brax's parameters", "Copy or save it again."):
        normalizer, policy, *others = orbax.read_tree(path).values() if path.is_dir() else _unpickled(path)
        policy, value = (
            (policy["policy"], policy.get("value"))
            if isinstance(policy, dict) and "policy" in policy
            else (policy, *others, None)[:2]
        )
        return {name: normalizer[name] for name in ("mean", "std")}, policy, value


def _unpickled(path: Path) -> Any:
    try:
        return revive(read_inert(head(path, MAX_PICKLE_BYTES + 1)), str(path), _PLAIN)
    except NotAllowed as error:
        raise InputError(
            f"{path} is a pickle that would run code when loaded: it names {error.names}. Brax's parameters "
            "need none, so it is not run, even with --trust. Export the inference function as a live object."
        ) from None


def as_tensors(tree: Any) -> Any:
    """Name and lay out Flax's parameters as PyTorch does."""
    if not isinstance(tree, dict):
        return None if tree is None else torch.from_numpy(np.array(tree))
    renamed = {
        "weight" if key in ("kernel", "scale") else key: part
        for key, part in sorted(tree.items(), key=_by_number)
    }
    return {key: as_tensors(part.T if key == "weight" else part) for key, part in renamed.items()}


def _by_number(entry: tuple[str, Any]) -> tuple[bool, int, str]:
    """JAX sorts keys as text. The layers ran in the order of their numbers, with any head last."""
    return entry[0].startswith("Dense_"), len(entry[0]), entry[0]
