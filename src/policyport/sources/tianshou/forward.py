"""Calling a policy's own forward pass on torch tensors, so that it can be traced."""

import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tianshou.data import Batch

from policyport.contract import spaces
from policyport.contract.errors import InputError, first_line, raise_if_ours
from policyport.contract.spaces import KeyPath
from policyport.environments.classes import kinds
from policyport.environments.spaces import read_space
from policyport.frontends import trees
from policyport.frontends.patches import Patch, own_randomness
from policyport.frontends.purity.values import contents
from policyport.frontends.pytorch.calling import Tensors, as_tensors, repeat
from policyport.frontends.pytorch.copies import traceable_copy
from policyport.frontends.pytorch.network import either
from policyport.frontends.pytorch.numpy_calls import TENSORS_AS_ARRAYS
from policyport.frontends.pytorch.substitutes import traceable_pytorch
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import Options
from policyport.sources.tianshou.agent import set_deterministic
from policyport.sources.tianshou.info import InfoSpy, mask_key_in_info
from policyport.sources.tianshou.reference import bcq_allowed, other_outputs
from policyport.steps.preprocessing import Preprocessing


@dataclass(frozen=True)
class Forward:
    """The step of a policy. Its `state` is laid out like one that the policy returned, or is None."""

    wanted: Collection[str]
    all_floats: bool  # many networks convert an observation only when it is not a tensor yet
    state: Any = None
    mask_key: str | None = None  # under which the network reads the action mask from `info`

    @property
    def state_names(self) -> dict[KeyPath, str]:
        return trees.state_names(state_tensors(self.state), partial(trees.path_name, lone="hidden"))

    def __call__(self, parts: Any, inputs: StepInput) -> StepOutput:
        set_deterministic(parts["policy"], not inputs.sample)
        later = self._step(parts, inputs, inputs.state)
        if inputs.started is None:
            return later
        return either(inputs.started, later, self._step(parts, inputs, {}))

    def call(self, policy: Any, observation: Any, state: Any, mask: Any = None) -> tuple[Batch, Any]:
        """Run the forward pass, and return the batch that it was given and its result."""
        batch = self._batch(observation, info={self.mask_key: mask} if self.mask_key else {})
        result = policy(batch, state)
        if has_bcq_fault(policy):
            result.act = bcq_allowed(policy, result).int().argmax(dim=-1)
        return batch, result

    def results_with(self, policy: Any, observation: Any, info: InfoSpy) -> Any:
        """Give the contents of two steps' results, or the error that they meet. `policy` stays as it is."""
        batch, state, found = self._batch(observation), None, []
        vars(batch)["info"] = info
        policy = traceable_copy(policy)  # which may keep what it finds
        try:
            with own_randomness(0), redirect_stdout(None):
                for _ in range(2):
                    result = policy(batch, state)
                    state = result.get("state")
                    found += [contents(x) for x in state_tensors(result).values()]
        except Exception as error:
            return error
        return found

    def _step(self, parts: Any, inputs: StepInput, state: Mapping[str, torch.Tensor]) -> StepOutput:
        names = self.state_names
        held = state_like(self.state, {path: state[name] for path, name in names.items()}) if state else None
        batch, result = self.call(parts["policy"], inputs.observation, held, inputs.action_mask)
        next_state = {names[path]: x for path, x in state_tensors(result.get("state")).items()}
        return StepOutput(result.act, next_state, **other_outputs(parts, batch.obs, result, self.wanted))

    def _batch(self, observation: Any, **others: Any) -> Batch:
        return Batch(obs=_stacked(trees.map_arrays(self._cast, observation)), **others)

    def _cast(self, x: torch.Tensor) -> torch.Tensor:
        if self.all_floats:
            return x.float()
        return x.long() if x.dtype == torch.int32 else x


class DryRun(NamedTuple):
    forward: Forward
    output: StepOutput  # of two rows
    starts_at_zero: bool  # whether a state of zeros stands for having none


def dry_run(original: Any, preprocessing: Preprocessing, options: Options) -> DryRun:
    """Find out how to call the policy, and what it returns."""
    parts, errors = traceable_copy(original), []
    policy = parts["policy"]
    rows = {path: repeat(x, 2) for path, x in as_tensors(preprocessing.network_row()).items()}
    observation = spaces.nest(preprocessing.network_space, rows)
    for all_floats in (False, True):
        forward = Forward(options.request.wanted, all_floats)
        try:
            with traceable_pytorch(*tensor_patches(policy)):
                act = partial(forward.results_with, policy, observation)
                mask_key = mask_key_in_info(act, partial(_open_mask, policy), options)
                forward, mask = replace(forward, mask_key=mask_key), _open_mask(policy) if mask_key else None
                first_call = partial(forward.call, policy, observation, None, mask)
                _settle_action_type(first_call, policy, original["policy"])
                forward = replace(forward, state=first_call()[1].get("state"))
                first = forward(parts, StepInput(observation, action_mask=mask))
                zeros = trees.map_arrays(torch.zeros_like, first.next_state)
                again = forward(parts, StepInput(observation, zeros, action_mask=mask)).next_state
        except Exception as error:
            raise_if_ours(error)
            errors.append(error)
        else:
            is_same = (torch.allclose(x, again[name], equal_nan=True) for name, x in first.next_state.items())
            return DryRun(forward, first, all(is_same))
    raise InputError(
        f"The policy fails on observations of {spaces.describe(preprocessing.network_space)} "
        f"({first_line(errors[0])}). Check --env or --obs-shape. Its network must run on the CPU, and also "
        "take torch tensors where it takes numpy arrays, as it does with torch.as_tensor."
    ) from errors[0]


def _open_mask(policy: Any) -> torch.Tensor:
    return torch.ones(2, sum(mask_groups(policy)), dtype=torch.bool)


def mask_groups(policy: Any) -> list[int]:
    space = policy.action_space and read_space(policy.action_space)
    if not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        raise InputError(
            "The network reads a mask from `info`, but the policy has no discrete action_space to give its "
            "size. Build the policy with one, or move the mask into the observation."
        )
    return list(map(int, np.ravel(space.high - space.low + 1)))


def has_bcq_fault(policy: Any) -> bool:
    """Say whether this is 0.5's discrete BCQ, whose argmax takes the first NaN of infinity times zero."""
    own = next((base for base in type(policy).__mro__ if base.__name__ == "DiscreteBCQPolicy"), None)
    return own is not None and not hasattr(sys.modules[own.__module__], "INF")


def _settle_action_type(call: Callable[[], tuple[Batch, Any]], policy: Any, original: Any) -> None:
    """Find the kind of action from a draw, since Tianshou 0.5 acts deterministically only if it knows it."""
    if getattr(policy, "action_type", None) == "" and "PGPolicy" in kinds(policy):
        set_deterministic(policy, False)
        is_continuous = call()[1].act.is_floating_point()
        policy.action_type = original.action_type = "continuous" if is_continuous else "discrete"


def state_tensors(state: Any, path: KeyPath = ()) -> Tensors:
    if isinstance(state, (Batch, Mapping)):
        return {at: x for key, part in state.items() for at, x in state_tensors(part, (*path, key)).items()}
    return {path: state} if isinstance(state, torch.Tensor) else {}


def state_like(template: Any, tensors: Tensors, path: KeyPath = ()) -> Any:
    """Lay `tensors` out as a Collector hands a state back, with Batches for mappings."""
    if isinstance(template, (Batch, Mapping)):
        return Batch({key: state_like(part, tensors, (*path, key)) for key, part in template.items()})
    return tensors.get(path, template)


def _stacked(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _stacked(part) for key, part in observation.items()}
    return torch.stack(observation, dim=1) if isinstance(observation, tuple) else observation


def tensor_patches(policy: Any) -> list[Patch]:
    """List what must be replaced for the forward pass to keep its tensors, and its rows apart."""
    bases = type(policy).__mro__
    modules = {sys.modules.get(base.__module__) for base in bases}
    patches = [Patch(module, "to_numpy", lambda x: x) for module in modules if hasattr(module, "to_numpy")]
    # Before 2.1, masking took the minimum and maximum of the whole batch, so rows affected each other.
    if owner := next((base for base in reversed(bases) if "compute_q_value" in vars(base)), None):
        patches.append(Patch(owner, "compute_q_value", _mask_each_row))
    return [*TENSORS_AS_ARRAYS, *patches]


def _mask_each_row(policy: Any, logits: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    return logits if mask is None else torch.where(mask != 0, logits, torch.finfo(torch.float32).min)
