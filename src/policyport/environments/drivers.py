"""One episode at a time from each kind of environment. A vectorised one is read through its first member."""

from typing import Any

import numpy as np

from policyport.environments.classes import kinds
from policyport.environments.wrappers import first_member

Transition = tuple[Any, float, bool]  # observation, reward, and whether the episode is over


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
                return self.info.get("action_mask")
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
        return self.info.get("action_mask")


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
        return self.info["action_mask"][0] if "action_mask" in self.info else None


_DRIVERS = {"VecEnv": StableBaselines, "BaseVectorEnv": Tianshou, "VectorEnv": GymnasiumVector}


def driver_for(env: Any) -> Single:
    if (member := first_member(env)) is not None:
        return Single(member)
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
