"""Calling a policy's own forward pass on torch tensors, so that it can be traced."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from tianshou.data import Batch

from policyport.sources.tianshou import readings
from policyport.sources.tianshou.agent import set_deterministic
from policyport.sources.tianshou.numpy_calls import tensors_as_arrays
from policyport.spec import spaces
from policyport.spec.reflection import kinds
from policyport.spec.spaces import KeyPath, Space

Tensors = dict[KeyPath, torch.Tensor]


@dataclass(frozen=True)
class Forward:
    policy: Any
    space: Space
    all_floats: bool  # many networks convert an observation only when it is not a tensor yet

    def batch(self, observation: Tensors) -> Batch:
        cast = {
            path: x.float() if self.all_floats else x.long() if x.dtype == torch.int32 else x
            for path, x in observation.items()
        }
        return Batch(obs=_stacked(spaces.nest(self.space, cast)), info={})

    def __call__(self, batch: Batch, state: Any) -> Any:
        with _tensors_stay_tensors(self.policy):
            result = self.policy(batch, state)
        if has_bcq_fault(self.policy):
            result.act = readings.bcq_allowed(self.policy, result).int().argmax(dim=-1)
        return result


def has_bcq_fault(policy: Any) -> bool:
    """Tianshou 0.5 multiplies infinity by zero, and its argmax then takes the first NaN."""
    own = next((base for base in type(policy).__mro__ if base.__name__ == "DiscreteBCQPolicy"), None)
    return own is not None and not hasattr(sys.modules[own.__module__], "INF")


def settle_action_type(forward: Forward, batch: Batch) -> None:
    """Tianshou 0.5 acts deterministically only if it knows the kind of action. A draw shows it."""
    policy = forward.policy
    if getattr(policy, "action_type", None) == "" and "PGPolicy" in kinds(policy):
        deterministic = policy._deterministic_eval
        set_deterministic(policy, False)
        policy.action_type = "continuous" if forward(batch, None).act.is_floating_point() else "discrete"
        set_deterministic(policy, deterministic)


def state_tensors(state: Any, path: KeyPath = ()) -> Tensors:
    if isinstance(state, (Batch, Mapping)):
        return {at: x for key, part in state.items() for at, x in state_tensors(part, (*path, key)).items()}
    return {path: state} if isinstance(state, torch.Tensor) else {}


def state_like(template: Any, tensors: Tensors, path: KeyPath = ()) -> Any:
    """As a Collector hands a state back: mappings have become Batches."""
    if isinstance(template, (Batch, Mapping)):
        return Batch({key: state_like(part, tensors, (*path, key)) for key, part in template.items()})
    return tensors.get(path, template)


def _stacked(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _stacked(part) for key, part in observation.items()}
    return torch.stack(observation, dim=1) if isinstance(observation, tuple) else observation


@contextmanager
def _tensors_stay_tensors(policy: Any) -> Iterator[None]:
    bases = type(policy).__mro__
    modules = {sys.modules.get(base.__module__) for base in bases}
    with tensors_as_arrays(), ExitStack() as patches:
        for module in modules:
            if hasattr(module, "to_numpy"):
                patches.enter_context(mock.patch.object(module, "to_numpy", lambda x: x))
        # Before 2.1, masking took the minimum and maximum of the whole batch, so rows affected each other.
        if owner := next((base for base in reversed(bases) if "compute_q_value" in vars(base)), None):
            patches.enter_context(mock.patch.object(owner, "compute_q_value", _mask_each_row))
        yield


def _mask_each_row(policy: Any, logits: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    return logits if mask is None else readings.masked(logits, mask)
