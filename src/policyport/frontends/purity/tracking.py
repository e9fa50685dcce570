"""Make values that note each decision that rests on them, so that a trial can take it the other way.

A tracked number is a real int or float, so any library takes it. Comparing it is a decision, and so is
turning it into something that cannot be tracked. A threshold or a window thus shows, though no value hits it.
"""

import datetime
import math
import operator
import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from policyport.frontends.purity.values import NUMBERS, is_array, mapped
from policyport.frontends.purity.watching import is_the_policys, place_of

Sources = frozenset[str]  # the names of slots, clocks and generators
Bounds = tuple[float, float] | None

_TIMES_PER_PLACE = 4  # a loop's later iterations decide as they would
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "rshift")
_TIMES = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_SIZED = (list, deque, dict, set)


@dataclass(frozen=True)
class Decision:
    sources: Sources
    others: Sequence[Any]  # how else it could have gone
    is_branch: bool = False


@dataclass
class Decisions:
    """The decisions of one call are keyed by their place in the policy's code, and the visit to it."""

    forced: Mapping[Hashable, Any] = field(default_factory=dict)
    numbers: Sequence[float] = ()  # worth trying, where any number could stand
    met: dict[Hashable, Decision] = field(default_factory=dict)
    looked_up: set[str] = field(default_factory=set)  # the sources that served as keys
    is_over: bool = False  # a tracked value may outlive the call, in a log
    _visits: Counter[Hashable] = field(default_factory=Counter)

    def here(self) -> Hashable | None:
        """Count a visit to the policy's current instruction. Return its key, for the first few."""
        frame: Any = sys._getframe(1)
        while frame is not None and not is_the_policys(frame):
            frame = frame.f_back
        if frame is None or self.is_over:
            return None
        place = place_of(frame)
        self._visits[place] += 1
        return (*place, self._visits[place]) if self._visits[place] <= _TIMES_PER_PLACE else None

    def decide(self, key: Hashable | None, natural: Any, decision: Decision) -> Any:
        if key is None or not decision.others:
            return natural
        self.met[key] = decision
        return self.forced.get(key, natural)

    def branch(self, sources: Sources, natural: Any) -> Any:
        opposite = not natural if isinstance(natural, bool) else ~natural
        return self.decide(self.here(), natural, Decision(sources, [opposite], is_branch=True))

    def number(self, sources: Sources, natural: Any, low: float = -math.inf, high: float = math.inf) -> Any:
        """Decide on a number of the type of `natural`, from `low` up to but not including `high`."""
        others = dict.fromkeys(type(natural)(x) for x in self.numbers if low <= x < high)
        return self.decide(self.here(), natural, Decision(sources, [x for x in others if x != natural]))


@dataclass(frozen=True)
class Origin:
    decisions: Decisions
    sources: Sources
    bounds: Bounds = None  # of all the values that it can have, where those are known


class _Tracked:
    _origin: Origin
    _plain: Any


def tracked(value: Any, origin: Origin) -> Any:
    """Copy `value`, with each part of it that can be tracked from `origin`."""

    def track(leaf: Any) -> Any:
        leaf = plain(leaf)
        leaf = leaf.item() if isinstance(leaf, np.number) else leaf
        kind: Any = type(leaf)
        if kind is np.ndarray:
            twin = leaf.view(_tracking(kind))
        elif kind in (int, float, str):
            twin = _tracking(kind)(leaf)
        elif kind in _TIMES:
            twin = _tracking(kind)(*leaf.__reduce__()[1])
        elif isinstance(leaf, datetime.datetime):  # as of pandas
            twin = _tracking(datetime.datetime).combine(leaf.date(), leaf.timetz())
        else:
            return leaf
        twin._origin, twin._plain = origin, leaf
        return twin

    result = mapped(value, track)
    container: Any = type(result)
    if container in _SIZED:
        result = _counting(container)(result, *([result.maxlen] if isinstance(result, deque) else []))
        result._origin = origin
    return result


def plain(value: Any) -> Any:
    if isinstance(value, _Tracked):  # numpy makes views of a tracked array without telling us
        return value.view(np.ndarray) if isinstance(value, np.ndarray) else value._plain
    return value


def applied(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` on plain values. Its result is tracked if one of them was, or is a branch."""
    origins = [x._origin for x in args if isinstance(x, _Tracked)]
    result = function(*map(plain, args), **kwargs)
    if not origins:
        return result
    decisions, sources = origins[0].decisions, Sources().union(*(x.sources for x in origins))
    extremes = _at_bounds(function, args) if len(origins) == 1 else []
    if isinstance(result, (bool, np.bool_)) or (isinstance(result, np.ndarray) and result.dtype == bool):
        is_settled = bool(extremes) and all(np.all(result == extreme) for extreme in extremes)
        return result if is_settled else decisions.branch(sources, result)
    if function is operator.mod and all(isinstance(x, NUMBERS) for x in (result, *args)):
        result = decisions.number(sources, result, 0, plain(args[1]))  # it may index a table unseen
    is_bounded = bool(extremes) and all(np.ndim(extreme) == 0 for extreme in extremes)
    return tracked(result, Origin(decisions, sources, (min(extremes), max(extremes)) if is_bounded else None))


def _at_bounds(function: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    """Give the results for the least and the greatest value, where all others lie between them."""
    (bounds,) = (x._origin.bounds for x in args if isinstance(x, _Tracked))
    is_monotonic = function in _MONOTONIC or (function is operator.truediv and isinstance(args[0], _Tracked))
    if bounds is None or not is_monotonic or not all(isinstance(x, (_Tracked, *NUMBERS)) for x in args):
        return []
    return [function(*(bound if isinstance(x, _Tracked) else x for x in args)) for bound in bounds]


_MONOTONIC = (
    *(getattr(operator, name) for name in ("lt", "le", "gt", "ge", "add", "sub", "mul")),
    *(np.less, np.less_equal, np.greater, np.greater_equal),
)


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Any, other: Any) -> Any:
        if is_array(other) and not isinstance(other, np.ndarray):  # the tensor library takes over
            self = plain(self)
        return applied(function, other, self) if is_reflected else applied(function, self, other)

    return method


def _converter(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda self: self._origin.decisions.number(self._origin.sources, function(plain(self)))


def _ufunc(self: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    if "out" in kwargs:
        kwargs["out"] = tuple(map(plain, kwargs["out"]))
    return applied(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)


def _attribute(self: Any, name: str) -> Any:
    """Track the fields of a date, and what its methods and those of a text return."""
    if name.startswith("_"):
        return object.__getattribute__(self, name)
    found = getattr(self._plain, name)
    if callable(found):
        return lambda *args, **kwargs: applied(lambda _, *rest: found(*rest, **kwargs), self, *args)
    return tracked(found, self._origin)


@cache
def _tracking(kind: type) -> Any:
    methods: dict[str, Any] = {
        "__array_ufunc__": _ufunc,
        "__reduce_ex__": lambda self, protocol: (_same, (plain(self),)),
        "__repr__": lambda self: repr(plain(self)),
        "__str__": lambda self: str(plain(self)),
        "__format__": lambda self, spec: format(plain(self), spec),
        "__bool__": lambda self: applied(bool, self),
        "__int__": _converter(int),
        "__float__": _converter(float),
    }
    if kind is np.ndarray:
        methods["__array_finalize__"] = lambda self, base: self.__dict__.update(getattr(base, "__dict__", {}))
        methods["__getitem__"] = lambda self, index: applied(operator.getitem, self, index)
        methods["item"] = lambda self, *index: applied(np.ndarray.item, self, *index)
        return type(kind.__name__, (_Tracked, kind), methods)
    methods |= {f"__{name}__": _operator(name) for name in (*_COMPARISONS, *_ARITHMETIC)}
    methods |= {f"__r{name}__": _operator(name, is_reflected=True) for name in _ARITHMETIC}
    unary = {"neg": operator.neg, "abs": abs, "round": round, "floor": math.floor, "ceil": math.ceil}
    for name, function in (unary | {"divmod": divmod}).items():
        methods[f"__{name}__"] = lambda *args, function=function: applied(function, *args)
    methods["__hash__"] = _hash
    if kind not in (int, float):
        methods["__getattribute__"] = _attribute
    if kind is str:
        methods["__len__"] = lambda self: _length(self, len(plain(self)))
    return type(kind.__name__, (_Tracked, kind), methods)


@cache
def _counting(kind: Any) -> Any:
    """Make a container whose length is a decision, since a log that grows is a counter too."""
    methods = {
        "__len__": lambda self: _length(self, kind.__len__(self)),
        "__reduce_ex__": lambda self, protocol: (kind, (kind.copy(self) if kind is dict else list(self),)),
    }
    return type(kind.__name__, (kind,), methods)


def _hash(self: Any) -> int:
    """Hash a number. Looking it up in a dict or a set is a decision, which goes on with comparing it."""
    decisions, sources = self._origin.decisions, self._origin.sources
    decisions.looked_up.update(sources)
    return int(decisions.number(sources, hash(plain(self))))


def _length(sized: Any, natural: int) -> int:
    with suppress(AttributeError):  # a deque copies itself without our attribute
        if is_the_policys(sys._getframe(2)):
            return int(sized._origin.decisions.number(sized._origin.sources, natural, low=0))
    return natural


def _same(value: Any) -> Any:
    return value


def numbers_in(values: Iterable[Any]) -> list[float]:
    """List the numbers among `values` and in their containers, with the neighbours of whole ones."""
    found: list[float] = []
    for value in values:
        if isinstance(value, (tuple, list, set, frozenset, dict)):
            found += numbers_in(x for x in list(value)[:16] if isinstance(x, NUMBERS))
        elif type(value) is int:
            found += [value, value - 1, value + 1]
        elif type(value) is float and math.isfinite(value):
            found.append(value)
    return found
