"""The inputs of a policy's graph: the observation, the mask, state, noise and scalars."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.names import identifiers
from policyport.contract.noise import NEUTRAL_GUMBEL
from policyport.contract.signature import Role, TensorSpec, specs_of
from policyport.contract.spaces import KeyPath, Space
from policyport.graph import stages
from policyport.graph.builder import Builder, Tensor
from policyport.steps.base import State, Tree

_WORD = 2**32


class PolicyInputs:
    """Declares each input in the graph and in the signature at once. It is also the frontends' `Noise`."""

    def __init__(self, wide: Collection[str] = ()) -> None:
        """`wide` names the integer states that outgrow 32 bits, and so get a second tensor."""
        self._wide = wide
        self._high_words: dict[TensorSpec, TensorSpec] = {}
        self.builder = Builder()
        self.scalars: dict[Role, Tensor] = {}
        self._tensors: dict[TensorSpec, Tensor] = {}
        self._states: dict[TensorSpec, tuple[State, np.ndarray]] = {}  # each with its initial value
        self._started: Tensor | None = None
        self._flag: State | None = None

    @property
    def by_spec(self) -> dict[TensorSpec, Tensor]:
        """Give the inputs in the order of the signature, in which the flag `started` is the last state."""

        def place(spec: TensorSpec) -> tuple[int, bool]:
            return list(Role).index(spec.role), spec in self._states and self._states[spec][0] is self._flag

        return {spec: self._tensors[spec] for spec in sorted(self._tensors, key=place)}

    def next_state(self) -> dict[TensorSpec, Tensor]:
        """Give the output that goes with each state input, as the steps have left it."""
        stored = {}
        for spec, (state, initial) in self._states.items():
            stored[spec] = x = _shifted(state[str(spec.path[0])], initial, -1)
            if spec in self._high_words:
                stored[spec] = x.astype(np.int32)
                stored[self._high_words[spec]] = (x - stored[spec].astype(np.int64)) / _WORD
        following = ((x, replace(x, name=f"next_{x.name}", role=Role.NEXT_STATE)) for x in self.by_spec)
        return {after: stored[before] for before, after in following if before in stored}

    def observation(self, space: Space, masks: Mapping[KeyPath, Sequence[int]]) -> Tree:
        specs = specs_of(space, "obs", Role.OBSERVATION)
        if not specs:
            raise InputError("The observation holds no numbers. Pass an example with at least one array.")
        parts = {x.path: self._declare(replace(x, mask_groups=tuple(masks.get(x.path, ())))) for x in specs}
        return spaces.nest(space, parts)

    def action_mask(self, groups: Sequence[int]) -> Tensor:
        spec = TensorSpec("action_mask", Role.ACTION_MASK, "bool", (sum(groups),), mask_groups=tuple(groups))
        return self._declare(spec)

    def add_scalar(self, role: Role) -> None:
        self.scalars[role] = self._declare(TensorSpec(role.value, role, "float32", ()))

    def state(self, initial: Mapping[str, np.ndarray]) -> State:
        """Declare state. What is stored is the distance from `initial`, so that zeros start an episode."""
        state = State()
        state.started, state.scalars = self.started, self.scalars
        for name, start in initial.items():
            dtype = spaces.contract_dtype(start.dtype)
            spec = TensorSpec(self._free(f"state_{name}"), Role.STATE, dtype, start.shape, (name,))
            stored = self._declare(spec)
            if spec.name in self._wide or (dtype == "int32" and (start != start.astype(dtype)).any()):
                high = replace(spec, name=self._free(f"{spec.name}_high"), path=(f"{name}_high",))
                self._high_words[spec] = high
                stored = self._declare(high).astype(np.int64) * _WORD + stored.astype(np.int64)
            state[name], self._states[spec] = _shifted(stored, start, 1), (state, start)
        return state

    def started(self) -> Tensor:
        """Give a flag that is false at an episode's first step, and true after it."""
        if self._started is None:
            self._flag = self.state({"started": np.zeros((), np.float32)})
            self._started = self._flag.raise_flag("started")
        return self._started

    def normal(self, name: str, shape: Sequence[int]) -> Tensor:
        return self._noise(name, shape, "normal", 0.0)

    def uniform(self, name: str, shape: Sequence[int], neutral: float = 0.5) -> Tensor:
        return self._noise(name, shape, "uniform", neutral)

    def gumbel(self, name: str, shape: Sequence[int]) -> Tensor:
        return stages.gumbel(self.uniform(name, shape, NEUTRAL_GUMBEL))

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
    return (numbers + sign * initial.astype(np.int64 if initial.dtype.kind in "iu" else float)).astype(
        x.dtype
    )
