"""One episode at a time from each kind of environment. A vectorised one is read through its first member."""

from typing import Any

import numpy as np

from policyport.environments.classes import kinds
from policyport.environments.torchrl import BaseEnv, is_torchrl
from policyport.environments.wrappers import first_member

Transition = tuple[Any, float, bool]  # observation, reward, and whether the episode is over
MASK_KEYS = ("action_mask", "action_masks", "mask")  # under which `info` may hold the mask


class Single:
    def __init__(self, env: Any) -> None:
        self.env = env
        self.info: Any = {}
        self.was_cut_off = False  # stays so where the observation at a time limit is not handed on

    def attribute(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, seed: int) -> Any:
        observation, self.info = self.env.reset(seed=seed)
        return observation

    def step(self, action: Any) -> Transition:
        observation, reward, terminated, truncated, self.info = self.env.step(action)
        self.was_cut_off = bool(truncated and not terminated)
        return observation, float(reward), bool(terminated or truncated)

    def action_mask(self) -> Any | None:
        layer = self.env
        while not hasattr(type(layer), "action_masks") and "action_masks" not in vars(layer):
            if "env" not in vars(layer):
                return _mask_in(self.info)
            layer = layer.env
        return layer.action_masks()


class StableBaselines(Single):
    def reset(self, seed: int) -> Any:
        self.env.seed(seed)
        return _first(self.env.reset())

    def step(self, action: Any) -> Transition:
        observations, rewards, dones, _ = self.env.step(_repeated(action, self.env.num_envs))
        return _first(observations), float(rewards[0]), bool(dones[0])

    def action_mask(self) -> Any | None:
        return (
            self.env.env_method("action_masks", indices=0)[0] if self.env.has_attr("action_masks") else None
        )


class Tianshou(Single):
    def attribute(self, name: str) -> Any:
        return self.env.get_env_attr(name, 0)[0]

    def reset(self, seed: int) -> Any:
        observations, infos = self.env.reset([0], seed=seed)
        self.info = infos[0]
        return observations[0]

    def step(self, action: Any) -> Transition:
        observations, rewards, terminated, truncated, infos = self.env.step([action], [0])
        self.info = infos[0]
        return observations[0], float(rewards[0]), bool(terminated[0] or truncated[0])

    def action_mask(self) -> Any | None:
        return _mask_in(self.info)


class GymnasiumVector(Single):
    def attribute(self, name: str) -> Any:
        return getattr(self.env, f"single_{name}")

    def reset(self, seed: int) -> Any:
        return _first(super().reset(seed))

    def step(self, action: Any) -> Transition:
        observations, rewards, terminated, truncated, self.info = self.env.step(
            _repeated(action, self.env.num_envs)
        )
        return _first(observations), float(rewards[0]), bool(terminated[0] or truncated[0])

    def action_mask(self) -> Any | None:
        masks = _mask_in(self.info)
        return None if masks is None else masks[0]


class TianshouPettingZoo(Single):
    """One policy takes every agent's turn. The reward is the first agent's."""

    def attribute(self, name: str) -> Any:
        space = super().attribute(name)
        return as_tianshou_hands_it(space) if name == "observation_space" else space

    def step(self, action: Any) -> Transition:
        observation, rewards, terminated, truncated, self.info = self.env.step(action)
        return observation, float(rewards[0]), bool(terminated or truncated)


def as_tianshou_hands_it(declared: Any) -> Any:
    """Tianshou's PettingZooEnv declares {observation, action_mask}, and gives the policy {obs, mask}."""
    from gymnasium import spaces

    if not is_pettingzoo_space(declared):
        return spaces.Dict(obs=declared)
    return spaces.Dict([("obs", declared["observation"]), ("mask", declared["action_mask"])])


def is_pettingzoo_space(space: Any) -> bool:
    return "Dict" in kinds(space) and space.spaces.keys() == {"observation", "action_mask"}


def _mask_in(info: Any) -> Any | None:
    return next((info[key] for key in MASK_KEYS if key in info), None)


_DRIVERS = {
    "PettingZooEnv": TianshouPettingZoo,
    "VecEnv": StableBaselines,
    "BaseVectorEnv": Tianshou,
    "VectorEnv": GymnasiumVector,
}


def driver_for(env: Any) -> Single:
    if is_torchrl(env):
        return Single(BaseEnv(env))
    if (member := first_member(env)) is not None:
        return (TianshouPettingZoo if "PettingZooEnv" in kinds(member) else Single)(member)
    return next((driver for kind, driver in _DRIVERS.items() if kind in kinds(env)), Single)(env)


def _first(rows: Any) -> Any:
    if isinstance(rows, dict):
        return {key: _first(part) for key, part in rows.items()}
    return tuple(map(_first, rows)) if isinstance(rows, tuple) else rows[0]


def _repeated(action: Any, count: int) -> Any:
    if isinstance(action, dict):
        return {key: _repeated(part, count) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(_repeated(part, count) for part in action)
    return np.stack([action] * count)
