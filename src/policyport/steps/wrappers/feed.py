"""What stands in for the environment beneath an isolated wrapper, and for what it borrows from there."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np

from policyport.environments.classes import kinds
from policyport.frontends import trees
from policyport.frontends.numpy.array import UntraceableError

# Stands in for something that an export does not have, from words for it and an example of its value.
Unknown = Callable[[str, Any], Any]

_SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")
_MOST_REPEATS = 1000


class Feed:
    """Stands beneath a wrapper in the place of its environment, which is vectorised if it has `rows`."""

    def __init__(self, env: Any, rows: int | None) -> None:
        vars(self).update({name: getattr(env, name) for name in _SPACES if hasattr(env, name)})
        vars(self).update(_env=env, num_envs=rows, np_random=np.random.default_rng(0), was_read=False)
        self._hold(None, None, None)

    @contextmanager
    def giving(self, observation: Any, unknown: Unknown | None, repeats: int | None) -> Iterator[None]:
        """Have the last of `repeats` steps return `observation`, or with None a reset."""
        self._hold(observation, unknown, repeats)
        try:
            yield
        finally:
            self._hold(None, None, None)  # what it kept would look like the wrapper's own memory

    def _hold(self, observation: Any, unknown: Unknown | None, repeats: int | None) -> None:
        unknown = unknown or (lambda words, example: copy.deepcopy(example))
        vars(self).update(_observation=observation, _unknown=unknown, _repeats=repeats, taken=[])

    def batch(self, row: Any, side: str = "observation") -> Any:
        """Make what the wrapper is handed, which is an observation or an action."""
        rows = self.num_envs
        return copy.deepcopy(row) if rows is None else trees.map_arrays(lambda x: np.stack([x] * rows), row)

    def row(self, batch: Any, side: str = "observation") -> Any:
        """Take what the wrapper hands on."""
        return batch if self.num_envs is None else trees.map_arrays(itemgetter(0), batch)

    @property
    def unwrapped(self) -> Borrowed:
        return Borrowed(self._env.unwrapped, self)

    def reset(self, *arguments: Any, **options: Any) -> Any:
        if self._repeats:
            raise UntraceableError("it resets the environment within a step")
        observation = self.batch(self._observation)
        return observation if "VecEnv" in kinds(self._env) else (observation, _Info(self._unknown))

    def step(self, action: Any, *arguments: Any) -> tuple[Any, ...]:
        self.step_async(action)
        observation, reward, is_over, infos = self.step_wait()
        return (
            (observation, reward, is_over, infos)
            if "VecEnv" in kinds(self._env)
            else (observation, reward, is_over, is_over, infos[0])
        )

    def step_async(self, action: Any) -> None:
        if not self._repeats or len(self.taken) == _MOST_REPEATS:
            raise UntraceableError("it steps the environment within a reset, or until something happens")
        self.taken.append(copy.deepcopy(self.row(action, "action")))

    def step_wait(self) -> tuple[Any, Any, Any, list[Any]]:
        observation, rows = self._observation, self.num_envs
        if len(self.taken) < self._repeats:
            observation = trees.map_arrays(lambda x: self._unknown("a skipped observation", x), observation)
        reward, is_over = (0.0, False) if rows is None else (np.zeros(rows), np.zeros(rows, bool))
        infos = [_Info(self._unknown) for _ in range(rows or 1)]
        return self.batch(observation), self._unknown("the reward", reward), is_over, infos

    def getattr_depth_check(self, name: str, already_found: bool) -> None:
        """With the next method, this is how Stable-Baselines3's wrappers look for an attribute."""

    def getattr_recursive(self, name: str) -> Any:
        return getattr(self, name)

    def stand_in(self, name: str, value: Any) -> Any:
        """Stand in for the `value` that the environment has under `name`."""
        words = f"the environment's `{name}`"
        if not isinstance(value, (int, float, np.number, np.ndarray)):
            raise UntraceableError(f"it reads {words}, which an export does not have")
        vars(self)["was_read"] = True
        return self._unknown(words, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.stand_in(name, getattr(self._env.unwrapped, name, None))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "np_random":
            vars(self)[name] = value
        elif self._repeats:  # in a reset it only sets up the episode, as domain randomisation does
            raise UntraceableError(f"it writes the environment's `{name}`, which an export cannot do")


class Borrowed:
    """Stands in for an environment further beneath, or for an object or an array that belongs to one."""

    def __init__(self, real: Any, feed: Feed) -> None:
        vars(self).update(_borrowed=real, _feed=feed)

    def __deepcopy__(self, memo: Any) -> Borrowed:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("unwrapped", "np_random"):
            return getattr(self._feed, name)
        value = getattr(self._borrowed, name, None)
        return value if "Space" in kinds(value) else self._feed.stand_in(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._feed, name, value)


class _Info(dict[str, Any]):
    """An `info` that may hold anything under any key, besides what the wrapper puts there."""

    def __init__(self, unknown: Unknown) -> None:
        self._unknown = unknown

    def __missing__(self, key: str) -> Any:
        return self._unknown(f"info[{key!r}]", 0.0)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or bool(self._unknown(f"info[{key!r}]", False))

    def __bool__(self) -> bool:
        return True

    def get(self, key: str, default: Any = None) -> Any:
        is_there = key in self
        return self[key] if is_there else default

    pop = setdefault = get

    def copy(self) -> _Info:
        return self

    def __iter__(self) -> NoReturn:
        raise UntraceableError("it goes through all of `info`, which an export does not have")

    keys = values = items = __iter__
