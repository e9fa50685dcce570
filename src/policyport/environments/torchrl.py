"""TorchRL's environments, beneath their transforms, with spaces and values as Gymnasium has them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.spaces import KeyPath, Leaf, Space
from policyport.environments.classes import comes_from, kinds
from policyport.environments.wrappers import frozen_statistics
from policyport.extras import require

Key = tuple[str, ...]  # of an entry in a TensorDict


def is_torchrl(env: Any) -> bool:
    return comes_from(env, "torchrl") and "EnvBase" in kinds(env)


def base_of(env: Any) -> Any:
    return base_of(env.base_env) if "TransformedEnv" in kinds(env) else env


def transforms_of(thing: Any) -> list[Any]:
    """List the transforms of an environment, in the order in which an observation meets them."""
    if "TransformedEnv" in kinds(thing):
        return transforms_of(thing.base_env) + transforms_of(thing.transform)
    if "Compose" in kinds(thing):
        return [part for transform in thing.transforms for part in transforms_of(transform)]
    return [thing] if "Transform" in kinds(thing) else []


def driving_transforms(env: Any) -> list[Any]:
    """List the transforms that step the environment themselves, which an export cannot do."""
    return [x for x in transforms_of(env) if kinds(x) & {"FrameSkipTransform", "NoopResetEnv"}]


def as_key(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(name for part in key for name in as_key(part))


@dataclass(frozen=True)
class Entry:
    """How one leaf of a space is held in a TensorDict."""

    key: Key
    leaf: Leaf
    dtype: Any = None  # PyTorch's; None for the leaf's own
    is_one_hot: bool = False

    @classmethod
    def of(cls, key: Any, spec: Any) -> "Entry":
        kind, shape = kinds(spec), tuple(spec.shape)
        leaf: Leaf
        if "NonTensor" in kind or min(shape, default=1) < 1:
            raise InputError(f"{key} in the environment is no tensor of a fixed shape. Leave it out there.")
        dtype = str(spec.dtype).removeprefix("torch.")
        if "MultiOneHot" in kind:
            leaf = spaces.choices(np.broadcast_to(spec.nvec, (*shape[:-1], len(spec.nvec))))
        elif "OneHot" in kind:
            leaf = spaces.choices(np.full(shape[:-1], shape[-1]))
        elif "Binary" in kind or dtype == "bool":
            leaf = spaces.box(shape, "bool") if dtype == "bool" else spaces.MultiBinary(shape)
        elif "Categorical" in kind:
            counts = spec.nvec.cpu() if "MultiCategorical" in kind else spec.space.n
            leaf = spaces.choices(np.broadcast_to(counts, shape))
        else:
            bounds = [x.cpu().numpy() for x in (spec.space.low, spec.space.high)] if "Bounded" in kind else []
            leaf = spaces.box(shape, dtype, *bounds)
        return cls(as_key(key), leaf, spec.dtype, "OneHot" in kind)

    @property
    def counts(self) -> list[int]:
        """The lengths of the one-hot runs along the last axis."""
        counts = np.atleast_1d(self.leaf.high - self.leaf.low + 1)
        return counts.reshape(-1, counts.shape[-1])[0].tolist()

    def encoded(self, rows: Any) -> Any:
        """Turn a batch of the space's values into TorchRL's."""
        torch = require("torch", "torchrl")
        if self.is_one_hot:
            parts = rows.reshape(-1, *self.leaf.shape[:-1], len(self.counts))
            runs = [parts[..., i, None] == torch.arange(count) for i, count in enumerate(self.counts)]
            rows = torch.cat(runs, -1).long()
        return rows if self.dtype is None else rows.to(self.dtype)

    def decoded(self, rows: Any) -> Any:
        torch = require("torch", "torchrl")
        if self.is_one_hot:
            rows = torch.stack([run.argmax(-1) for run in rows.float().split(self.counts, -1)], -1)
        return rows.reshape(rows.shape[0], *self.leaf.shape)


def by_path(entries: list[Entry]) -> dict[KeyPath, Entry]:
    """A lone entry is a plain array, and several are a dict."""
    return {(): entries[0]} if len(entries) == 1 else {entry.key: entry for entry in entries}


def space_of(entries: Mapping[KeyPath, Entry]) -> Space:
    if () in entries:
        return entries[()].leaf
    below = {at[0]: {path[1:]: x for path, x in entries.items() if path[0] == at[0]} for at in entries}
    return spaces.Dict({name: space_of(part) for name, part in below.items()})


class BaseEnv:
    """Follows Gymnasium's API."""

    def __init__(self, env: Any) -> None:
        self.base = base_of(env)
        if self.base.batch_size:
            raise InputError(
                f"The {type(self.base).__name__} runs a batch of environments. Pass a single one, with the "
                "same transforms and their statistics."
            )
        self.observed, self.acted = (
            by_path([Entry.of(*item) for item in spec.items(True, True)])
            for spec in (self.base.full_observation_spec, self.base.full_action_spec)
        )
        self.observation_space, self.action_space = space_of(self.observed), space_of(self.acted)
        limits = (x.max_steps for x in transforms_of(env) if "StepCounter" in kinds(x) and x.max_steps)
        self._limit = min(limits, default=np.inf)
        self.gymnasium_env = vars(self.base).get("_env") if "GymWrapper" in kinds(self.base) else None
        if driving := [transform.clone() for transform in driving_transforms(env)]:
            envs = require("torchrl.envs", "torchrl")
            self.base = envs.TransformedEnv(self.base, envs.Compose(*driving))

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        with self._frozen():
            self.base.set_seed(seed)
            self._data, self._steps = self.base.reset(), 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        torch, envs = require("torch", "torchrl"), require("torchrl.envs", "torchrl")
        for path, entry in self.acted.items():
            rows = torch.tensor(np.asarray(spaces.pick(action, path))[np.newaxis])
            self._data[entry.key] = entry.encoded(rows).reshape(self.base.full_action_spec[entry.key].shape)
        with self._frozen():
            result = self.base.step(self._data)
        reward = sum(float(result["next"][key].sum()) for key in self.base.reward_keys)
        ends = {as_key(key)[-1] for key in self.base.done_keys if result["next"][key].all()}
        self._data, self._steps = envs.step_mdp(result), self._steps + 1
        return self._observation(), reward, "terminated" in ends, bool(ends) or self._steps >= self._limit, {}

    def render(self) -> Any:
        return self.base.render()

    def _frozen(self) -> AbstractContextManager[None]:
        return frozen_statistics(self.gymnasium_env)

    def _observation(self) -> Any:
        rows = {path: x.decoded(self._data[x.key][None].cpu()) for path, x in self.observed.items()}
        return spaces.nest(self.observation_space, {path: x[0].numpy() for path, x in rows.items()})
