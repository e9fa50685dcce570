"""Find the places in which a policy's code can keep something between calls."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType, MemberDescriptorType
from typing import Any

from policyport.frontends.purity.values import GENERATORS, SEQUENCES, is_array, is_torch, mark_of
from policyport.frontends.purity.watching import OPAQUE_PACKAGES, is_library, package_of

ABSENT: Any = object()  # setting it removes the attribute
_DEEPEST, _MOST_ITEMS = 4, 256  # past plain objects; in a container
_Held = Iterator[tuple[Any, Any, Callable[[Any], None]]]


@dataclass(frozen=True)
class Slot:
    value: Any  # as it was found
    mark: Any  # which differs once anything has been written to it
    set: Callable[[Any], None]

    def renewed(self) -> "Slot":
        return Slot(self.value, mark_of(self.value), self.set)


def slots_of(root: Any, others: Iterable[Any], ran: Mapping[CodeType, dict[str, Any]]) -> dict[str, Slot]:
    """Find, by name, all that `root` and the `others` hold, and the globals of the code that `ran`."""
    search = _Search({name for code in ran for name in code.co_names})
    search.enter("", root, 0)
    for code, names in ran.items():
        for name in filter(names.__contains__, code.co_names):
            search.add_global(name, names)
    for other in others:
        search.enter(search.free(getattr(other, "__name__", type(other).__name__)), other, 1)
    return search.found


class _Search:
    def __init__(self, named: set[str]) -> None:
        self.found: dict[str, Slot] = {}
        self._named = named  # by the code that ran, which can reach no other attribute of a Python module
        self._seen: set[Any] = set()
        self._taken: set[str] = set()

    def free(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name

    def add_global(self, name: str, names: dict[str, Any]) -> None:
        if (id(names), name) not in self._seen:
            self._seen.add((id(names), name))
            self.add(self.free(f"the global {name}"), names[name], partial(_store, names, name), _DEEPEST - 2)

    def add(self, name: str, value: Any, setter: Callable[[Any], None], depth: int) -> None:
        self.found[name] = Slot(value, mark_of(value), setter)
        self.enter(name, value, depth)

    def enter(self, name: str, owner: Any, depth: int) -> None:
        if id(owner) in self._seen or depth > _DEEPEST or _is_closed(owner):
            return
        self._seen.add(id(owner))
        for key, value, setter in self._held_by(owner):
            is_layer = is_torch(value, "Module")
            self.add(f"{name}.{key}".removeprefix("."), value, setter, depth if is_layer else depth + 1)
        items = _items_of(owner)
        for index, item in enumerate(items if len(items) <= _MOST_ITEMS else ()):
            self.enter(f"{name}[{index}]", item, depth + 1)
        for base in (owner if inspect.isclass(owner) else type(owner)).__mro__:
            if id(base) not in self._seen and not is_library(base.__module__):
                self.enter(self.free(base.__name__), base, _DEEPEST - 2)

    def _held_by(self, owner: Any) -> _Held:
        if inspect.ismodule(owner):
            yield from _entries(vars(owner), sorted(self._named & vars(owner).keys()))
        elif inspect.isclass(owner):
            own = dict(vars(owner))
            named = (key for key, x in own.items() if not key.startswith("__") or inspect.isfunction(x))
            yield from ((key, own[key], partial(_assign, owner, key)) for key in named)
        elif is_torch(owner, "Module"):
            for holder in (vars(owner), owner._buffers, owner._parameters, owner._modules):
                yield from _entries(holder, [key for key in holder if key not in _of_every_module()])
        else:
            yield from _of_function(owner) if inspect.isfunction(owner) else _declared_in(owner)
            holder = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
            if isinstance(holder, dict) and len(holder) <= _MOST_ITEMS:
                yield from _entries(holder, list(holder))


def _is_closed(owner: Any) -> bool:
    if inspect.ismodule(owner):
        return is_library(owner.__name__)
    if inspect.isclass(owner) or inspect.isfunction(owner):
        return is_library(owner.__module__)
    if isinstance(owner, (dict, *SEQUENCES)):
        return False
    is_opaque = package_of(type(owner).__module__) in OPAQUE_PACKAGES
    return is_opaque or is_array(owner) or isinstance(owner, GENERATORS) or is_torch(owner, "ScriptModule")


def _items_of(owner: Any) -> Any:
    if isinstance(owner, partial):
        return (*owner.args, owner.keywords, owner.func)
    if inspect.ismethod(owner):
        return (owner.__self__, owner.__func__)
    return owner if isinstance(owner, SEQUENCES) else ()


def _of_function(function: Any) -> _Held:
    code, defaults = function.__code__, function.__defaults__ or ()
    for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            yield key, cell.cell_contents, partial(setattr, cell, "cell_contents")

    def set_default(index: int, value: Any) -> None:
        function.__defaults__ = (*function.__defaults__[:index], value, *function.__defaults__[index + 1 :])

    keys = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    for index, (key, value) in enumerate(zip(keys, defaults, strict=False)):
        if value is not None:
            yield key, value, partial(set_default, index)
    yield from _entries(function.__kwdefaults__, list(function.__kwdefaults__ or ()))


def _declared_in(owner: Any) -> _Held:
    """List the attributes that the classes of `owner` declare in `__slots__`."""
    for base in type(owner).__mro__:
        for key, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):  # it is not set
                    yield key, member.__get__(owner), partial(member.__set__, owner)


def _entries(holder: Any, keys: Iterable[Any]) -> _Held:
    return ((key, holder[key], partial(_store, holder, key)) for key in keys)


def _store(holder: Any, key: Any, value: Any) -> None:
    if value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


def _assign(owner: type, key: str, value: Any) -> None:
    if value is ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)


@cache
def _of_every_module() -> frozenset[str]:
    import torch

    return frozenset(vars(torch.nn.Module()))


def changed_slots(before: Mapping[str, Slot], after: Mapping[str, Slot]) -> list[str]:
    return [name for name in after if name in before and before[name].mark != after[name].mark]


def created_slots(before: Mapping[str, Slot], after: Mapping[str, Slot]) -> list[str]:
    new = [name for name in after if name not in before]
    return [name for name in new if not is_inside(name, [*new, *changed_slots(before, after)])]


def is_inside(name: str, owners: Iterable[str]) -> bool:
    return any(name.startswith((f"{owner}.", f"{owner}[")) for owner in owners)
