"""Find what a plain Python function holds: in its closure, its globals, its defaults and its object."""

import dis
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any

from policyport.frontends.purity.values import is_array, is_torch
from policyport.frontends.purity.watching import OPAQUE_PACKAGES, is_library, package_of

_MOST_ITEMS, _DEEPEST = 1024, 24  # a larger container is a log or a replay buffer
_INSTALLED = sysconfig.get_paths()["purelib"]
_STORES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")


@dataclass(frozen=True)
class Place:
    """A variable, an attribute or an item."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], None]


@dataclass
class Holdings:
    values: dict[int, Any] = field(default_factory=dict)  # all that the function can reach, by id
    places: dict[tuple[int, Any], Place] = field(default_factory=dict)  # by their holder's id, and key
    assigned: set[str] = field(default_factory=set)  # the names that its code assigns to

    @property
    def packages(self) -> set[str]:
        """Name the packages that its values, or their classes, come from."""
        found = {package_of(base.__module__) for x in self.values.values() for base in type(x).__mro__}
        return found | {package_of(_home(x)) for x in self.values.values()}

    @property
    def has_pytorch_weights(self) -> bool:
        return any(is_torch(x, "Module") or is_torch(x, "Tensor") for x in self.values.values())


def holdings_of(function: Any) -> Holdings:
    """Follow the names that the code of `function` uses, and those of the user's code that it can call."""
    names = {"__call__"}
    while True:  # a method that is found late may name more of an object that was met early
        search = _Search(function, set(names))
        search.visit(function, 0)
        if search.names == names:
            return search.found
        names = search.names


def fixed_parts(value: Any) -> list[Any] | None:
    """List the parts of a tuple, a partial or a bound method, which cannot be replaced. Else give None."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    return list(value) if isinstance(value, tuple) else None


class _Search:
    def __init__(self, function: Any, names: set[str]) -> None:
        self.found, self.names = Holdings(), names
        self._package = package_of(_home(function.func if isinstance(function, partial) else function))

    def visit(self, value: Any, depth: int) -> None:
        if id(value) in self.found.values or depth > _DEEPEST:
            return
        self.found.values[id(value)] = value
        for part in self._parts(value):
            self.visit(part, depth + 1)

    def _parts(self, value: Any) -> Iterator[Any]:
        if (fixed := fixed_parts(value)) is not None:
            yield from fixed
        elif isinstance(value, (dict, list)):
            keys = list(value) if isinstance(value, dict) else list(range(len(value)))
            yield from self._items(value, keys if len(keys) <= _MOST_ITEMS else [])
        elif inspect.isfunction(value):
            yield from self._of_function(value)
        elif isinstance(value, (property, staticmethod, classmethod)):
            yield value.fget if isinstance(value, property) else value.__func__
        elif inspect.isclass(value):
            yield from self._of_class(value)
        elif inspect.ismodule(value):
            yield from self._named(vars(value)) if self._is_followed(value) else ()
        elif not is_torch(value, "Module") and package_of(type(value).__module__) not in OPAQUE_PACKAGES:
            yield type(value)
            with suppress(TypeError):  # it has no attributes of its own
                attributes = vars(value)
                yield from () if is_array(value) else self._named(attributes)

    def _of_function(self, function: Any) -> Iterator[Any]:
        yield getattr(function, "__wrapped__", None)  # beneath a decorator such as torch.no_grad()
        if not self._is_followed(function):
            return
        used = set()
        for code in _with_inner(function.__code__):
            used |= {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
            self.names |= {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}  # for getattr
            self.found.assigned |= {x.argval for x in dis.get_instructions(code) if x.opname in _STORES}
        yield from self._items(function.__globals__, sorted(used & function.__globals__.keys()))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                yield self._attribute(cell, "cell_contents", name)
        yield self._attribute(function, "__defaults__", "defaults")
        yield function.__kwdefaults__

    def _of_class(self, kind: type) -> Iterator[Any]:
        for base in filter(self._is_followed, kind.__mro__):
            for name in sorted(self.names & vars(base).keys()):
                place = Place(name, partial(vars(base).__getitem__, name), partial(setattr, base, name))
                yield self._add(base, name, place)

    def _named(self, holder: Any) -> Iterator[Any]:
        return self._items(holder, sorted(self.names & holder.keys()))

    def _items(self, holder: Any, keys: list[Any]) -> Iterator[Any]:
        for key in keys:
            place = Place(str(key), partial(holder.__getitem__, key), partial(holder.__setitem__, key))
            yield self._add(holder, key, place)

    def _attribute(self, owner: Any, key: str, name: str) -> Any:
        return self._add(owner, key, Place(name, partial(getattr, owner, key), partial(setattr, owner, key)))

    def _add(self, holder: Any, key: Any, place: Place) -> Any:
        value = place.get()
        self.found.places[id(holder), key] = place
        return value

    def _is_followed(self, code: Any) -> bool:
        """Tell whether a function, class or Python module is the user's, or of the function's own package."""
        home = _home(code)
        is_installed = str(getattr(sys.modules.get(home), "__file__", "")).startswith(_INSTALLED)
        return not is_library(home) and (not is_installed or package_of(home) == self._package)


def _home(value: Any) -> str:
    """Name the Python module that defines `value`, or else its class."""
    if inspect.ismodule(value):
        return value.__name__
    if inspect.isfunction(value):  # a decorator gives its wrapper the `__module__` of what it wraps
        return str(value.__globals__.get("__name__"))
    has_own = inspect.isclass(value) or inspect.isroutine(value)
    return str(getattr(value if has_own else type(value), "__module__", None) or "builtins")


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
