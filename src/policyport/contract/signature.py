"""The named tensors that a policy takes and returns, the same in every format."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_TENSOR_ELEMENTS
from policyport.contract.names import identifiers
from policyport.contract.records import Integer, Length, to_plain
from policyport.contract.spaces import Box, KeyPath, Space, leaves

DTYPES = ("float32", "int32", "uint8", "bool")
CHUNK = "chunk"
STANDARD_EXTRAS = ("q_values", "logits", "value", "log_prob", CHUNK)
QUEUE_POSITION = "queue_position"  # the state that counts a chunk's played actions. At zero, a step plans.
DISTRIBUTIONS = {"uniform": "uniform noise in [0, 1)", "normal": "standard normal noise"}
EPISODE_START = "episode_start"
DYNAMIC = -1  # a length that the caller chooses; only models have them, never policies


class Role(str, Enum):
    """What a tensor means, in the order in which tensors stand in a signature."""

    OBSERVATION = "observation"
    ACTION_MASK = "action_mask"
    STATE = "state"
    NOISE = "noise"
    REWARD = "reward"
    TARGET_RETURN = "target_return"
    NEXT_STATE = "next_state"
    ACTION = "action"
    EXTRA = "extra"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    role: Role
    dtype: str
    shape: tuple[Integer, ...]  # of one row: the batch axis comes before it
    path: KeyPath = ()  # where it stands in its space; for state, noise and extras, their own name
    mask_groups: tuple[Length, ...] = ()  # of a mask: the lengths of the runs that each need a legal action
    noise: str = ""  # for noise: "uniform" in [0, 1), or standard "normal"
    neutral: float = 0.0  # for noise: the value that gives the deterministic action

    @property
    def shape_text(self) -> str:
        return f"[{', '.join(['batch', *('any' if n == DYNAMIC else str(n) for n in self.shape)])}]"

    def zeros(self, rows: int) -> np.ndarray:
        return np.zeros((rows, *self.shape), self.dtype)

    def to_json(self) -> dict[str, Any]:
        is_used = {"noise": self.noise, "neutral": self.noise, "mask_groups": self.mask_groups}
        return {key: value for key, value in to_plain(self).items() if is_used.get(key, True)}

    def is_possible(self) -> bool:
        size = abs(math.prod(self.shape))
        dtypes = (*DTYPES, "int64") if DYNAMIC in self.shape else DTYPES  # a model keeps its own types
        return (
            self.dtype in dtypes
            and self.noise in (DISTRIBUTIONS if self.role is Role.NOISE else ("",))
            and all(length > 0 or length == DYNAMIC for length in self.shape)
            and size <= MAX_TENSOR_ELEMENTS
            and sum(self.mask_groups) in (0, size)
        )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def having(self, *roles: Role) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in (*self.inputs, *self.outputs) if spec.role in roles)

    @property
    def step_inputs(self) -> tuple[TensorSpec, ...]:
        """Every input but the state."""
        return tuple(spec for spec in self.inputs if spec.role is not Role.STATE)

    @property
    def step_outputs(self) -> tuple[TensorSpec, ...]:
        """Every output but the next state."""
        return self.having(Role.ACTION, Role.EXTRA)

    @property
    def state_pairs(self) -> tuple[tuple[TensorSpec, TensorSpec], ...]:
        return tuple(zip(self.having(Role.STATE), self.having(Role.NEXT_STATE), strict=True))

    def initial_state(self, rows: int) -> dict[str, np.ndarray]:
        return {spec.name: spec.zeros(rows) for spec in self.having(Role.STATE)}

    def renamed(self, names: Mapping[str, str]) -> Signature:
        renamable = [spec.name for spec in (*self.step_inputs, *self.step_outputs)]
        for old, new in names.items():
            if old not in renamable:
                is_state = any(spec.name == old for spec in self.having(Role.STATE, Role.NEXT_STATE))
                reason = "state cannot be renamed" if is_state else "there is no such tensor"
                raise InputError(f"Cannot rename {old!r}: {reason}. Choose from: {', '.join(renamable)}.")
            if not isinstance(new, str) or not new.strip() or not new.isprintable():
                raise InputError(f"Cannot rename {old!r} to {new!r}. Give a name of printable characters.")
        inputs, outputs = (
            tuple(replace(spec, name=names.get(spec.name, spec.name)) for spec in side)
            for side in (self.inputs, self.outputs)
        )
        taken = [EPISODE_START, *(spec.name for spec in (*inputs, *outputs))]
        for new in names.values():
            if taken.count(new) > 1:
                raise InputError(f"Cannot rename a tensor to {new!r}: that name is taken. Choose another.")
        return Signature(inputs, outputs)

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
        }

    def check(self) -> None:
        """Raise ValueError for a signature that no export gives."""
        specs = self.inputs + self.outputs
        if wrong := [spec.name for spec in specs if not spec.is_possible()]:
            raise ValueError(f"the tensor {wrong[0]!r} has an impossible type or shape")
        returned = self.having(Role.NEXT_STATE, Role.ACTION, Role.EXTRA)
        if not self.inputs or not self.step_outputs or self.outputs != returned:
            raise ValueError("the signature's inputs and outputs are missing or mixed up")
        if len({spec.name for spec in specs}) < len(specs):
            raise ValueError("two tensors share a name")
        if any(before.shape != after.shape for before, after in self.state_pairs):
            raise ValueError("a state and its next state differ in shape")


def specs_of(space: Space, prefix: str, role: Role) -> list[TensorSpec]:
    """One tensor per leaf of `space`, named by its path: `obs`, `obs_0`, `obs_state_pos`."""
    parts = leaves(space)
    names = default_names(prefix, parts)
    return [
        TensorSpec(name, role, leaf.dtype, leaf.shape, path)
        for name, (path, leaf) in zip(names, parts.items(), strict=True)
    ]


def index_ranges(signature: Signature, observation_space: Space) -> dict[str, tuple[int, int]]:
    """Bound the discrete parts of the observation, by name. Unlike a Box, they cannot leave their space."""
    parts = leaves(observation_space)
    discrete = ((x.name, parts[x.path]) for x in signature.having(Role.OBSERVATION))
    return {name: (int(np.min(x.low)), int(np.max(x.high))) for name, x in discrete if not isinstance(x, Box)}


def default_names(prefix: str, paths: Iterable[KeyPath]) -> list[str]:
    return identifiers("_".join(map(str, (prefix, *path))) for path in paths)
