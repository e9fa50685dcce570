"""The inputs of a policy's graph: the observation, the mask, state, noise and scalars."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.names import identifiers
from policyport.contract.signature import Role, TensorSpec, specs_of
from policyport.contract.spaces import KeyPath, Space
from policyport.graph import stages
from policyport.graph.builder import Builder, Tensor, op


class PolicyInputs:
    """Declares each input in the graph and in the signature at once. It is also the frontends' `Noise`."""

    def __init__(self) -> None:
        self.builder = Builder()
        self._tensors: dict[TensorSpec, Tensor] = {}
        self._next_state: dict[TensorSpec, Tensor] = {}

    @property
    def by_spec(self) -> dict[TensorSpec, Tensor]:
        """The inputs in the order of the signature."""
        return dict(sorted(self._tensors.items(), key=lambda item: list(Role).index(item[0].role)))

    @property
    def next_state(self) -> dict[TensorSpec, Tensor]:
        """The output that goes with each state input."""
        return {
            replace(spec, name=f"next_{spec.name}", role=Role.NEXT_STATE): self._next_state[spec]
            for spec in self._tensors
            if spec.role is Role.STATE
        }

    def observation(self, space: Space, masks: Mapping[KeyPath, Sequence[int]]) -> dict[KeyPath, Tensor]:
        specs = specs_of(space, "obs", Role.OBSERVATION)
        if not specs:
            raise InputError("The observation holds no numbers. Pass an example with at least one array.")
        return {x.path: self._declare(replace(x, mask_groups=tuple(masks.get(x.path, ())))) for x in specs}

    def action_mask(self, groups: Sequence[int]) -> Tensor:
        spec = TensorSpec("action_mask", Role.ACTION_MASK, "bool", (sum(groups),), mask_groups=tuple(groups))
        return self._declare(spec)

    def scalar(self, role: Role) -> Tensor:
        return self._declare(TensorSpec(role.value, role, "float32", ()))

    def state(self, initial: Mapping[str, np.ndarray]) -> tuple[dict[str, Tensor], Callable[[Any], None]]:
        """Declare state. Returns its values, and a function that takes the next ones by the same names.

        What is stored is the distance from `initial`, so that zeros start an episode.
        """
        specs, values = {}, {}
        for name, start in initial.items():
            dtype = spaces.contract_dtype(start.dtype)
            specs[name] = TensorSpec(self._free(f"state_{name}"), Role.STATE, dtype, start.shape, (name,))
            values[name] = _shifted(self._declare(specs[name]), start, 1)

        def carry(next_values: Mapping[str, Tensor]) -> None:
            for name, spec in specs.items():
                self._next_state[spec] = _shifted(next_values[name], initial[name], -1)

        return values, carry

    def started(self) -> Tensor:
        """Declare a flag that is false at an episode's first step, and true after it."""
        state, carry = self.state({"started": np.zeros((), np.float32)})
        carry({"started": op("Max", state["started"], np.float32(1))})
        return state["started"] > 0

    def normal(self, name: str, shape: Sequence[int]) -> Tensor:
        return self._noise(name, shape, "normal", 0.0)

    def uniform(self, name: str, shape: Sequence[int], neutral: float = 0.5) -> Tensor:
        return self._noise(name, shape, "uniform", neutral)

    def gumbel(self, name: str, shape: Sequence[int]) -> Tensor:
        return stages.gumbel(self.uniform(name, shape, stages.NEUTRAL_GUMBEL))

    def _noise(self, name: str, shape: Sequence[int], kind: str, neutral: float) -> Tensor:
        spec = TensorSpec(self._free(f"noise_{name}"), Role.NOISE, "float32", tuple(shape), (name,))
        return self._declare(replace(spec, noise=kind, neutral=neutral))

    def _declare(self, spec: TensorSpec) -> Tensor:
        self._tensors[spec] = self.builder.input(spec.name, spec.dtype, spec.shape)
        return self._tensors[spec]

    def _free(self, name: str) -> str:
        return identifiers([name], reserved=(spec.name for spec in self._tensors))[0]


def _shifted(x: Tensor, initial: np.ndarray, sign: int) -> Tensor:
    if not initial.any():
        return x
    numbers = x.astype(np.int32) if x.dtype == bool else x
    return (numbers + sign * initial.astype(float)).astype(x.dtype)
