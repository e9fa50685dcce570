"""Running a copy of one wrapper apart from its environment, on given observations and actions."""

from __future__ import annotations

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np

from policyport.contract.errors import as_input_error
from policyport.environments.classes import kinds
from policyport.environments.wrappers import is_vectorised, wrapped
from policyport.frontends import trees
from policyport.frontends.numpy.array import UntraceableError
from policyport.frontends.purity.values import GENERATORS
from policyport.frontends.purity.watching import is_library

Path = tuple[Any, ...]  # from a wrapper through its attributes and their items
# Stands in for something that an export does not have, from words for it and an example of its value.
Unknown = Callable[[str, Any], Any]

_SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")
_BOOKKEEPING = ("_saved_kwargs", "_cached_spec", "class_attributes")  # of Gymnasium and Stable-Baselines3
_METHODS = {
    "observation": {"ObservationWrapper", "VectorObservationWrapper"},
    "action": {"ActionWrapper", "VectorActionWrapper"},
}
_MOST_REPEATS = 1000


@dataclass(frozen=True)
class Isolated:
    """A copy of a wrapper with all that it remembers. It takes and gives rows, without a batch axis."""

    wrapper: Any
    feed: Feed
    methods_only: bool  # whether to call just `observation` and `action`, and not `step` and `reset`

    @classmethod
    def of(cls, wrapper: Any, methods_only: bool) -> Isolated:
        rows = (1 if methods_only else wrapper.num_envs) if is_vectorised(wrapper) else None
        feed = Feed(wrapped(wrapper), rows)
        return cls(detached(wrapper, feed), feed, methods_only)

    @property
    def methods(self) -> list[str]:
        return [method for method, bases in _METHODS.items() if bases & kinds(self.wrapper)]

    def copy(self) -> Isolated:
        """Copy what it remembers. Generators are shared, so that each copy draws anew."""
        shared = [leaf for leaf in self.attributes().values() if isinstance(leaf, GENERATORS)]
        return Isolated(detached(self.wrapper, self.feed, shared), self.feed, self.methods_only)

    def reset(self, observation: Any, unknown: Unknown | None = None) -> Any:
        with self.feed.giving(observation, unknown, None):
            if self.methods_only:
                return self._by_method("observation", observation)
            result = self.wrapper.reset()
        return self.feed.row(result if "VecEnv" in kinds(self.wrapper) else result[0])

    def step(
        self, action: Any, observation: Any, unknown: Unknown | None = None, repeats: int = 1
    ) -> tuple[list[Any], Any]:
        """Give the actions that the environment takes, and what becomes of the `observation` after them."""
        with self.feed.giving(observation, unknown, repeats):
            if self.methods_only:
                return [self._by_method("action", action)], self._by_method("observation", observation)
            result = self.wrapper.step(self.feed.batch(action))
            return self.feed.taken, self.feed.row(result[0])

    def attributes(self) -> dict[Path, Any]:
        """Find all that it holds, however deep in containers and objects of the user's own."""
        found: dict[Path, Any] = {}
        self.change_attributes(found.setdefault)
        return found

    def change_attributes(self, change: Callable[[Path, Any], Any]) -> None:
        seen = {id(self.wrapper), id(self.feed)}

        def visit(path: Path, value: Any) -> Any:
            if type(value) is tuple:
                return tuple(visit((*path, index), item) for index, item in enumerate(value))
            if (holder := _holder(value)) is None or id(value) in seen:
                return change(path, value)
            seen.add(id(value))
            for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
                holder[key] = visit((*path, key), holder[key])
            return value

        own = vars(self.wrapper)
        own.update({name: visit((name,), x) for name, x in own.items() if name not in _BOOKKEEPING})

    def functions(self) -> Iterator[Any]:
        """List its methods, and the functions that it was given."""
        members = (x for base in type(self.wrapper).__mro__ for x in vars(base).values())
        return filter(inspect.isfunction, (*members, *self.attributes().values()))

    def _by_method(self, method: str, row: Any) -> Any:
        if method not in self.methods:
            return row
        name = f"{method}s" if is_vectorised(self.wrapper) else method
        return self.feed.row(getattr(self.wrapper, name)(self.feed.batch(row)))


def _holder(value: Any) -> Any:
    """Give the container in which `value` keeps its parts, or None for a leaf."""
    if isinstance(value, (dict, list, deque)):
        return value
    is_opaque = is_library(type(value).__module__) or "Space" in kinds(value) or isinstance(value, type)
    return None if is_opaque else getattr(value, "__dict__", None)


def detached(wrapper: Any, beneath: Any, shared: Any = ()) -> Any:
    """Copy `wrapper` with all that it remembers, and put the copy over `beneath`."""
    own = vars(wrapper)
    shared = [*shared, *(x for name, x in own.items() if name in _BOOKKEEPING or "Space" in kinds(x))]
    fix = "Keep files, locks and connections out of its attributes, or pass --wrappers leave."
    with as_input_error(f"The wrapper {type(wrapper).__name__} cannot be copied", fix):
        duplicate = object.__new__(type(wrapper))
        known = {id(x): x for x in shared} | {id(wrapped(wrapper)): beneath, id(wrapper): duplicate}
        vars(duplicate).update(copy.deepcopy(own, known))
    return duplicate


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

    def batch(self, row: Any) -> Any:
        rows = self.num_envs
        return copy.deepcopy(row) if rows is None else trees.map_arrays(lambda x: np.stack([x] * rows), row)

    def row(self, batch: Any) -> Any:
        return batch if self.num_envs is None else trees.map_arrays(itemgetter(0), batch)

    @property
    def unwrapped(self) -> Feed:
        return self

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
        self.taken.append(copy.deepcopy(self.row(action)))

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

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        words, value = f"the environment's `{name}`", getattr(self._env.unwrapped, name, None)
        if not isinstance(value, (int, float, np.number, np.ndarray)):
            raise UntraceableError(f"it reads {words}, which an export does not have")
        vars(self)["was_read"] = True
        return self._unknown(words, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "np_random":
            vars(self)[name] = value
        elif self._repeats:  # in a reset it only sets up the episode, as domain randomisation does
            raise UntraceableError(f"it writes the environment's `{name}`, which an export cannot do")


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


def as_arrays(value: Any) -> Any:
    """Turn the numbers and lists that a wrapper may return into numpy's."""
    if isinstance(value, dict):
        return {key: as_arrays(part) for key, part in value.items()}
    return tuple(map(as_arrays, value)) if isinstance(value, tuple) else np.array(value)[()]
