"""An environment's transforms as steps. Most are traced as they are.

Between two steps, the observation is a flat dict by the keys of a TensorDict.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl import envs

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.manifest import Stage
from policyport.contract.spaces import Space
from policyport.environments.classes import kinds
from policyport.environments.torchrl import BaseEnv, Key, as_key, base_of, transforms_of
from policyport.frontends import trees
from policyport.frontends.pytorch.copies import private_copy, traceable_copy
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.torchrl.acting import PATCHES, as_entries, as_tensordict, decoded
from policyport.steps.base import Memory, State, Step, Tree
from policyport.steps.history import History
from policyport.steps.preprocessing import row_within

# These drive the environment itself, which an export cannot do.
_DRIVING = {"FrameSkipTransform", "NoopResetEnv", "RandomTruncationTransform", "AutoResetTransform"}
# These change nothing that a policy observes.
_ASIDE = {
    "EndOfLifeTransform",
    "VideoRecorder",
    "TensorDictRecorder",
    "FiniteTensorDictCheck",
    "DeviceCastTransform",
}
# A step has no need of these. A policy that reads what only they write is refused.
_UNTRACED = {
    *("InitTracker", "TensorDictPrimer", "RewardSum", "TrajCounter", "TargetReturn", "DoubleToFloat"),
    *("SelectTransform", "ActionMask"),
}


class _Specs(envs.EnvBase):
    """Has the specs of an environment and nothing else, for transforms that ask their parent."""

    def __init__(self, env: Any) -> None:
        super().__init__(device=env.device and "cpu")
        for part in ("observation", "action", "state", "reward", "done"):
            setattr(self, f"full_{part}_spec", getattr(env, f"full_{part}_spec").clone().cpu())

    def _reset(self, *arguments: Any, **keywords: Any) -> Any:
        raise RuntimeError("it drives the environment")

    _step = _set_seed = _reset


def private_env(env: Any) -> Any:
    """Give copies of the transforms, with their statistics frozen, on a stand-in for the environment."""
    private = envs.TransformedEnv(_Specs(base_of(env)), envs.Compose()).eval()
    for transform in (x for x in transforms_of(env) if not kinds(x) & (_DRIVING | _ASIDE)):
        with _blaming(transform):
            if hasattr(transform, "frozen_copy"):
                transform = transform.frozen_copy()
            private.append_transform(private_copy(transform.clone()))
            private.fake_tensordict()  # from which it learns its keys and bounds
    return private


def _blaming(transform: Any) -> Any:
    fix = "Initialise it or load its statistics. Else pass the environment without it, and apply it yourself."
    return as_input_error(f"The transform {type(transform).__name__} cannot be built in", fix)


def traceable_parts(env: Any, reads: list[Key]) -> list[Any]:
    """Give a step for each transform that remembers, and for each other that matters a copy to trace."""
    parts: list[Any] = []
    for transform in transforms_of(env):
        with _blaming(transform):
            for part in _parts_of(transform, reads, env):
                is_later = isinstance(part, _Frames) and any(isinstance(x, (_Frames, _Count)) for x in parts)
                parts.append(replace(part, name=f"{part.name}_{len(parts)}") if is_later else part)
    return parts


def _parts_of(transform: Any, reads: list[Key], env: Any) -> Iterator[Any]:
    kind, spec = type(transform).__name__, transform.parent.full_observation_spec
    pairs = zip(transform.in_keys or (), transform.out_keys or (), strict=False)
    observed = [(as_key(key), as_key(to)) for key, to in pairs if key in spec.keys(True)]
    if kind in ("VecNorm", "VecNormV2"):
        for key, to in observed:
            scale = transform.scale[key].clamp_min(transform.eps)
            if not scale.isfinite().all():
                raise ValueError("it has seen no observation")
            yield envs.ObservationNorm(transform.loc[key], scale, [key], [to], standard_normal=True)
    elif kind == "CatFrames":
        for key, to in observed:
            yield _Frames(
                name="_".join(("frames", *to)),
                length=transform.N,
                axes={(): transform.dim},
                started=lambda state: state.started(),
                fill=None if transform.padding == "same" else transform.padding_value,
                holds_oldest=True,
                key=key,
                to=to,
            )
    elif kind == "StepCounter":
        others = (x for x in transforms_of(env) if x is not transform)
        read = {*reads, *(as_key(key) for x in others for key in x.in_keys or ())}
        for key in read & set(map(as_key, transform.step_count_keys)):
            yield _Count(key, tuple(env.observation_spec[key].shape))
    elif kind not in _UNTRACED and (observed or transform.in_keys_inv or not transform.in_keys):
        _check_stateless(transform)
        yield transform.clone()


def as_steps(parts: Sequence[Any], base: BaseEnv) -> list[Step]:
    """Join each run of stateless transforms into one step, so that it is traced at once."""
    steps: list[Any] = []
    for is_stateless, run in itertools.groupby(parts, lambda part: isinstance(part, torch.nn.Module)):
        members = list(run)
        steps += [Transforms(torch.nn.ModuleList(members))] if is_stateless else members
    if steps and not isinstance(steps[0], Transforms):
        steps.insert(0, Transforms(torch.nn.ModuleList()))
    return [replace(steps[0], base=base), *steps[1:]] if steps else []


def _applied(transform: Any, data: Any) -> Any:
    transform.set_missing_tolerance(True)  # as at a reset, there is no reward
    return transform._step(data.empty(), data)


def _check_stateless(transform: Any) -> None:
    """An observation must come out the same at a reset, after other ones, and without the environment."""
    parent, alone = transform.parent, private_copy(transform.clone())
    first, *others = (parent.full_observation_spec.rand() for _ in range(4))
    expected = transform._reset(TensorDict(), first.clone())
    for data in (*others, first):
        actual = _applied(alone, data.clone().update(parent.full_reward_spec.rand()))
    pairs = ((x.double(), actual[key].double()) for key, x in expected.items(True, True))
    if not all(x.shape == y.shape and x.allclose(y, equal_nan=True) for x, y in pairs):
        raise InputError(
            f"The transform {type(transform).__name__} cannot be built in: it remembers earlier steps, reads "
            "rewards, draws at random, or acts otherwise at a reset. Pass the environment without it, and "
            "apply it yourself."
        )


@dataclass(frozen=True)
class Transforms(Step):
    """Transforms that remember nothing. A source's reference is TorchRL's own rollout, with all of them."""

    transforms: torch.nn.ModuleList
    base: BaseEnv | None = None  # for the outermost step, which meets that environment's own spaces
    inverts: bool = False  # whether the network's action is a TensorDict's entries, which need the inverses

    @property
    def stages_in(self) -> Sequence[Stage]:
        return [
            Stage("transforms", ", ".join(type(x).__name__ for x in self.transforms) or "to a TensorDict")
        ]

    def observation_space(self, outer: Space) -> Space:
        return trees.space_of(
            trees.map_arrays(lambda x: x[0], self.original_observe(row_within(outer), Memory()))
        )

    def observe(self, observation: Tree, state: State) -> Tree:
        return self._traced(self._forward, observation, state)

    def act(self, action: Tree, state: State) -> Tree:
        return self._traced(self._inverse, action, state) if self.inverts else action

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        tensors = trees.map_arrays(torch.tensor, observation)
        return trees.map_arrays(trees.as_numpy, self._forward(traceable_copy(self.transforms), tensors))

    def original_act(self, action: Tree, memory: Memory) -> Tree:
        return self._inverse(traceable_copy(self.transforms), action) if self.inverts else action

    def _forward(self, transforms: Any, observation: Tree) -> Tree:
        data = as_tensordict(observation, self.base.observed if self.base else None)
        return as_entries(reduce(lambda data, transform: _applied(transform, data), transforms, data))

    def _inverse(self, transforms: Any, action: Tree) -> Tree:
        data = inverted(transforms, as_tensordict(action))
        return decoded(data, self.base.acted) if self.base else as_entries(data)

    def _traced(self, function: Callable[[Any, Tree], Tree], tensors: Tree, state: State) -> Tree:
        def step(parts: Any, inputs: StepInput) -> StepOutput:
            return StepOutput(function(parts["transforms"], inputs.observation))

        network = TorchNetwork(torch.nn.ModuleDict({"transforms": self.transforms}), step, PATCHES)
        example = StepInput(row_within(trees.space_of(tensors)))
        traced = network.trace(StepInput(tensors), example, None, _refuse_loop)
        state.one_row_only |= traced.one_row_only
        return traced.output.action


def _refuse_loop(place: str) -> int:
    raise InputError(f"A transform's loop at {place} has no bound. Write it as `for ... in range(n)`.")


def inverted(transforms: Sequence[Any], data: Any) -> Any:
    return reduce(lambda data, transform: transform._inv_call(data), reversed(transforms), data)


@dataclass(frozen=True, kw_only=True)
class _Frames(History):
    """CatFrames, which reads the entry `key` and writes the entry `to`."""

    key: Key
    to: Key
    stages_in = (Stage("transforms", "CatFrames"),)

    def observation_space(self, outer: Any) -> Space:
        frame = outer.spaces[self.key]
        stacked = spaces.leaves(super().observation_space(frame))[()]
        return spaces.Dict(outer.spaces | {self.to: spaces.box(stacked.shape, frame.dtype)})

    def initial_state(self, observed: Any) -> Mapping[str, np.ndarray]:
        return super().initial_state(observed.spaces[self.key])

    def observe(self, observation: Tree, state: State) -> Tree:
        frame = observation[self.key]
        return {**observation, self.to: super().observe(frame, state).astype(frame.dtype)}


@dataclass(frozen=True)
class _Count(Step):
    """StepCounter, for a policy that reads the count."""

    key: Key
    shape: tuple[int, ...]
    stages_in = (Stage("transforms", "StepCounter"),)

    def observation_space(self, outer: Any) -> Space:
        return spaces.Dict(outer.spaces | {self.key: spaces.box(self.shape, "int32")})

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        return {self.key[-1]: np.zeros(self.shape, np.float32)}

    def observe(self, observation: Tree, state: State) -> Tree:
        count = state[self.key[-1]]
        state[self.key[-1]] = count + 1
        return {**observation, self.key: count.astype(np.int64)}
