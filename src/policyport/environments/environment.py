"""Opening an environment from an id, a factory or an object, and playing episodes in it."""

import copy
import importlib.util
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import Finding
from policyport.contract.manifest import LeftWrapper
from policyport.contract.signature import Role, Signature
from policyport.contract.spaces import Dict, KeyPath, Space, leaves, pick
from policyport.contract.walks import Walk
from policyport.environments.classes import kinds
from policyport.environments.drivers import Transition, driver_for
from policyport.environments.overwriting import KeptArrays
from policyport.environments.spaces import EnvironmentSpec, read_space
from policyport.environments.torchrl import is_torchrl
from policyport.environments.unwrapping import as_before_wrapping
from policyport.environments.wrappers import frozen_statistics, is_vectorised

# Packages that register their environments only when they are imported.
_REGISTRIES = ("ale_py", "gymnasium_robotics", "gym_pusht", "gym_aloha")


class Environment:
    """Plays an environment as it is wrapped."""

    def __init__(
        self, wrapped: Any, name: str, removed: Sequence[Any] = (), repeating: Sequence[LeftWrapper] = ()
    ) -> None:
        """`removed` are the wrappers that were taken out of it, and `repeating` those to stand in for."""
        self.wrapped, self.name, self._removed = wrapped, name, removed
        self._repeats, self._pools = math.prod(x.repeats for x in repeating), any(x.pools for x in repeating)
        self._driver, self.kept = driver_for(wrapped), KeptArrays()

    @cached_property
    def spec(self) -> EnvironmentSpec:
        observed = as_before_wrapping(self._driver.attribute("observation_space"), self._removed)
        return EnvironmentSpec(self.name, read_space(observed), self.action_space)

    @cached_property
    def action_space(self) -> Space:
        return read_space(self._driver.attribute("action_space"))

    def reset(self, seed: int) -> Any:
        with as_input_error(f"Resetting {self.name} failed", "It must follow Gymnasium's API."):
            observation = self._driver.reset(seed)
        self.kept.note("observation", observation)
        return observation

    def step(self, action: Any) -> Transition:
        action = copy.deepcopy(action)  # which an environment may scale in place
        self.kept.note("action", action)
        with as_input_error(f"Stepping {self.name} failed", "Check that it is this policy's environment."):
            (observation, total, is_over), earlier = self._driver.step(action), None
            for _ in range(self._repeats - 1):
                if is_over:
                    break
                earlier = np.copy(observation) if self._pools else None
                observation, reward, is_over = self._driver.step(action)
                total += reward
        self.kept.require_unchanged()
        self.kept.note("observation", observation)
        return observation if earlier is None else np.maximum(earlier, observation), total, is_over

    @property
    def was_cut_off(self) -> bool:
        """Whether the last step met a time limit, rather than the end of the task."""
        return self._driver.was_cut_off

    @property
    def info(self) -> Any:
        return self._driver.info

    @property
    def is_scene(self) -> bool:
        return "Scene" in kinds(self.wrapped)

    @property
    def findings(self) -> list[Finding]:
        return list(self.wrapped.findings) if self.is_scene else []

    @property
    def frames_per_second(self) -> float:
        return float(getattr(self._driver.env, "metadata", {}).get("render_fps") or 30)

    def render(self) -> np.ndarray:
        if not isinstance(picture := self._driver.env.render(), np.ndarray):
            raise TypeError(f"render() returns {type(picture).__name__}")
        return picture

    def stated_mask(self) -> np.ndarray | None:
        """Read the mask from `action_masks()` or from `info`, if there is one."""
        mask = self._driver.action_mask()
        return None if mask is None else np.concatenate([np.ravel(part) for part in mask]).astype(bool)

    def action_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Give the stated mask. Without one, every action is allowed."""
        mask = self.stated_mask()
        return np.ones(shape, bool) if mask is None else mask


class Rekeyed(Environment):
    """Plays `env`, and gives the parts of its observation at `places` as a dict with those keys."""

    def __init__(self, env: Environment, places: Mapping[str, KeyPath]) -> None:
        vars(self).update(vars(env))
        self._places, parts = places, leaves(env.spec.observation_space)
        self.spec = replace(env.spec, observation_space=Dict({key: parts[at] for key, at in places.items()}))

    def reset(self, seed: int) -> Any:
        return self._rekeyed(super().reset(seed))

    def step(self, action: Any) -> Transition:
        observation, reward, is_over = super().step(action)
        return self._rekeyed(observation), reward, is_over

    def _rekeyed(self, observation: Any) -> dict[str, Any]:
        return {key: pick(observation, path) for key, path in self._places.items()}


@contextmanager
def open_environment(env: Any, name: str = "", renders: bool = False) -> Iterator[Environment]:
    """Open a Gymnasium id, a factory, or an environment, which then stays open."""
    is_ours = isinstance(env, (str, type)) or not (is_vectorised(env) or hasattr(env, "step"))
    made = _make(env, renders) if is_ours else env
    if not (is_vectorised(made) or is_torchrl(made) or hasattr(made, "observation_space")):
        raise InputError(
            f"env gave a {type(made).__name__}. Pass a Gymnasium id, a factory or an environment."
        )
    try:
        with frozen_statistics(made):
            yield Environment(made, name or _name_of(made))
    finally:
        if is_ours:
            made.close()


def _name_of(env: Any) -> str:
    spec = None if is_vectorised(env) or is_torchrl(env) else getattr(env, "spec", None)
    return getattr(spec, "id", None) or "the environment"


def _make(env: Any, renders: bool) -> Any:
    if isinstance(env, str):
        return make_registered(env, {"render_mode": "rgb_array"} if renders else {})
    if not callable(env):
        return env
    with as_input_error("The environment's factory failed", "It must work with no arguments."):
        return env()


def make_registered(env_id: str, options: dict[str, Any]) -> Any:
    import gymnasium

    if env_id not in gymnasium.registry:
        for package in filter(importlib.util.find_spec, _REGISTRIES):
            importlib.import_module(package)
    fix = "Check the id and install what it needs; module:Id imports the module that registers it."
    with as_input_error(f"Gymnasium cannot make {env_id}", fix), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as that a newer version exists
        return gymnasium.make(env_id, **options)


@dataclass(frozen=True)
class Episode:
    seed: int
    total_reward: float
    steps: int
    finished: bool  # false where it was cut off at the step limit
    walk: Walk | None = None  # of a robot in a scene, unless it was cut off


def play(
    env: Environment,
    signature: Signature,
    act: Callable[..., Any],
    seed: int,
    max_steps: int,
    watch: Callable[[], None] | None = None,
) -> Episode:
    """One episode. `act` is called as `Policy.act`, and has been reset. `watch` comes before each step."""
    masks = signature.having(Role.ACTION_MASK)
    observation, reward, total = env.reset(seed), 0.0, 0.0
    for step in range(1, max_steps + 1):
        if watch:
            watch()
        mask = env.action_mask(masks[0].shape) if masks else None
        observation, reward, done = env.step(act(observation, action_mask=mask, reward=reward))
        total += reward
        if done:
            walk = env.info.get("walk") if isinstance(env.info, dict) else None
            return Episode(seed, total, step, True, walk if isinstance(walk, Walk) else None)
    return Episode(seed, total, max_steps, finished=False)
