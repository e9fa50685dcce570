"""Running a copy of one wrapper apart from its environment, on given observations and actions."""

from __future__ import annotations

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from types import CellType, FunctionType
from typing import Any

import numpy as np

from policyport.contract.errors import as_input_error
from policyport.environments.classes import kinds
from policyport.environments.wrappers import is_vectorised, outer_wrappers, wrapped
from policyport.frontends.purity.values import GENERATORS, PLAIN, SEQUENCES
from policyport.frontends.purity.watching import is_library
from policyport.steps.wrappers.feed import Borrowed, Feed, Unknown

Path = tuple[Any, ...]  # from a wrapper through its attributes and their items

_BOOKKEEPING = ("_saved_kwargs", "_cached_spec", "class_attributes")  # of Gymnasium and Stable-Baselines3
_METHODS = {
    "observation": {"ObservationWrapper", "VectorObservationWrapper"},
    "action": {"ActionWrapper", "VectorActionWrapper"},
}


@dataclass(frozen=True)
class Isolated:
    """A copy of a wrapper with all that it remembers. It takes and gives rows, without a batch axis."""

    wrapper: Any
    feed: Feed
    methods_only: bool  # whether to call just `observation` and `action`, and not `step` and `reset`

    @classmethod
    def of(cls, wrapper: Any, methods_only: bool, kind: type[Feed] = Feed) -> Isolated:
        rows = (1 if methods_only else wrapper.num_envs) if is_vectorised(wrapper) else None
        feed = kind(wrapped(wrapper), rows)
        borrowed = {id(x): Borrowed(x, feed) for x in borrowed_by(wrapper)}
        return cls(detached(wrapper, feed, borrowed), feed, methods_only)

    @property
    def methods(self) -> list[str]:
        return [method for method, bases in _METHODS.items() if bases & kinds(self.wrapper)]

    def copy(self) -> Isolated:
        """Copy what it remembers. Generators are shared, so that each copy draws anew."""
        shared = {id(leaf): leaf for leaf in self.attributes().values() if isinstance(leaf, GENERATORS)}
        return Isolated(detached(self.wrapper, self.feed, shared), self.feed, self.methods_only)

    def reset(self, observation: Any, unknown: Unknown | None = None) -> Any:
        with self._fed(observation, unknown, None):
            if self.methods_only:
                return self._by_method("observation", observation)
            result = self.wrapper.reset()
        return self.feed.row(result if "VecEnv" in kinds(self.wrapper) else result[0])

    def step(
        self, action: Any, observation: Any, unknown: Unknown | None = None, repeats: int = 1
    ) -> tuple[list[Any], Any]:
        """Give the actions that the environment takes, and what becomes of the `observation` after them."""
        with self._fed(observation, unknown, repeats):
            if self.methods_only:
                return [self._by_method("action", action)], self._by_method("observation", observation)
            result = self.wrapper.step(self.feed.batch(action, "action"))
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
            if (holder := holder_of(value)) is None or id(value) in seen:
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

    @contextmanager
    def _fed(self, observation: Any, unknown: Unknown | None, repeats: int | None) -> Iterator[None]:
        """For the length of a call, the arrays that it borrows are readings of the environment too."""
        own = vars(self.wrapper)
        borrowed = {
            name: x
            for name, x in own.items()
            if isinstance(x, Borrowed) and isinstance(x._borrowed, np.ndarray)
        }
        with self.feed.giving(observation, unknown, repeats):
            own.update(lent := {name: self.feed.stand_in(name, x._borrowed) for name, x in borrowed.items()})
            try:
                yield
            finally:
                own.update({name: x for name, x in borrowed.items() if own.get(name) is lent[name]})

    def _by_method(self, method: str, row: Any) -> Any:
        if method not in self.methods:
            return row
        name = f"{method}s" if is_vectorised(self.wrapper) else method
        return self.feed.row(getattr(self.wrapper, name)(self.feed.batch(row, method)), method)


def holder_of(value: Any) -> Any:
    """Give the container in which `value` keeps its parts, or None for a leaf."""
    if isinstance(value, (dict, list, deque)):
        return value
    is_opaque = is_library(type(value).__module__) or "Space" in kinds(value) or isinstance(value, type)
    return None if is_opaque else getattr(value, "__dict__", None)


def borrowed_by(wrapper: Any) -> list[Any]:
    """List what belongs to the environments beneath `wrapper`, and may change as they step."""
    envs = [wrapped(x) for x in outer_wrappers(wrapper)]
    held = [x for env in envs for name, x in vars(env).items() if name not in _BOOKKEEPING]
    bounds = {id(getattr(x, side, None)) for x in held if "Space" in kinds(x) for side in ("low", "high")}
    objects = [x for x in held if _may_change(x) and id(x) not in bounds]
    arrays = [x for x in objects if isinstance(x, np.ndarray)]
    arrays += [
        x for holder in objects for x in getattr(holder, "__dict__", {}).values() if isinstance(x, np.ndarray)
    ]

    def is_a_view(array: np.ndarray) -> bool:
        """A capsule holds the memory of a simulator, such as MuJoCo's."""
        root = array
        while isinstance(root, np.ndarray) and root.base is not None:
            root = root.base
        return type(root).__name__ == "PyCapsule" or any(np.may_share_memory(array, x) for x in arrays)

    own = (x for x in vars(wrapper).values() if isinstance(x, np.ndarray) and id(x) not in bounds)
    return [*envs[1:], *objects, *filter(is_a_view, own)]


def _may_change(value: Any) -> bool:
    """A container is copied as settings are, apart from the arrays and objects in it."""
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    is_plain = value is None or isinstance(
        value, (*PLAIN, *SEQUENCES, *GENERATORS, dict, set, np.dtype, PurePath)
    )
    return not (is_plain or is_frozen or callable(value) or "Space" in kinds(value))


def detached(wrapper: Any, beneath: Any, replacements: Mapping[int, Any]) -> Any:
    """Copy `wrapper` with all that it remembers, and put the copy over `beneath`.

    `replacements` has, by their ids, what stands for the objects that are not to be copied.
    """
    own = vars(wrapper)
    known = {id(x): x for name, x in own.items() if name in _BOOKKEEPING or "Space" in kinds(x)}
    fix = "Keep files, locks and connections out of its attributes, or pass --wrappers leave."
    with as_input_error(f"The wrapper {type(wrapper).__name__} cannot be copied", fix):
        duplicate = object.__new__(type(wrapper))
        known |= {id(x): _about(duplicate, x, wrapper) for x in own.values() if inspect.isfunction(x)}
        known |= {**replacements, id(wrapped(wrapper)): beneath, id(wrapper): duplicate}
        vars(duplicate).update(copy.deepcopy(own, known))
    return duplicate


def _about(duplicate: Any, function: FunctionType, wrapper: Any) -> FunctionType:
    """Make a function that closes over `wrapper`, such as a lambda of its own, use the `duplicate`."""
    cells = function.__closure__ or ()
    is_wrapper = [cell != CellType() and cell.cell_contents is wrapper for cell in cells]
    if not any(is_wrapper):
        return function
    closure = tuple(CellType(duplicate) if is_it else x for x, is_it in zip(cells, is_wrapper, strict=True))
    made = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def as_arrays(value: Any) -> Any:
    """Turn the numbers and lists that a wrapper may return into numpy's."""
    if isinstance(value, dict):
        return {key: as_arrays(part) for key, part in value.items()}
    return tuple(map(as_arrays, value)) if isinstance(value, tuple) else np.array(value)[()]
