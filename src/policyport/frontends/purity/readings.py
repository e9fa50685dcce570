"""Stand in for what gives a policy another value at each call: clocks, random generators and iterators."""

import builtins
import datetime
import inspect
import io
import itertools
import math
import os
import random
import secrets
import sys
import threading
import time
import timeit
import uuid
from collections import namedtuple
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from policyport.frontends.patches import Patch
from policyport.frontends.purity.tracking import Bounds, Decision, Decisions, Origin, applied, plain, tracked
from policyport.frontends.purity.values import GENERATORS, NUMBERS, contents, with_numbers
from policyport.frontends.purity.watching import is_the_policys

CLOCK, CHANCE = "the clock", "random numbers from"  # how the names of these sources begin

_MODULES = (time, timeit, datetime, random, secrets, uuid, os, math, np, np.random)
_COUNTING_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CALENDARS = ("localtime", "gmtime", "ctime", "asctime", "strftime")
_FROM_THE_SYSTEM = (os.urandom, uuid.uuid4, secrets.randbelow, secrets.token_bytes, secrets.token_hex)
_MAKERS = (np.random.default_rng, np.random.RandomState, random.Random, random.SystemRandom)
_SHARED = {
    id(vars(module)["random"].__self__): name
    for module, name in ((random, "Python's `random`"), (np.random, "`numpy.random`"))
}
_NO_DRAWS = ("seed", "getstate", "setstate", "get_state", "set_state", "spawn")
_LATER = (0.01, 0.3, 1, 7, 61, 601, *(3600 * 5**n for n in range(7)))  # seconds
_HOURS = (*range(1, 24), *range(24, 24 * 32, 24), *range(24 * 30, 24 * 366, 24 * 30))  # for untracked times
_REDRAWS, _LARGE, _MOST_CLOCK_READS = 8, 10**6, 32
_UNIT = (sys.float_info.min, 1 - sys.float_info.epsilon)
_CALENDAR_FIELDS = "tm_year tm_mon tm_mday tm_hour tm_min tm_sec tm_wday tm_yday tm_isdst"
_Calendar = namedtuple("_Calendar", _CALENDAR_FIELDS)  # type: ignore[misc]  # struct_time has no subclasses


@dataclass
class Readings:
    """Each reading of one call is a decision, and else repeats what an earlier call read at that place."""

    decisions: Decisions | None = None  # None lets every reading through as it is
    earlier: dict[Hashable, tuple[Any, Sequence[Any]]] = field(default_factory=dict)
    tracks: bool = True
    sources: dict[str, None] = field(default_factory=dict)  # that were read, in order
    _seeded: set[str] = field(default_factory=set)
    _clock_reads: int = 0
    _thread: int = field(default_factory=threading.get_ident)

    def stand_in(self, value: Any, name: str) -> Any:
        """Give what takes the place of `value`, which the policy holds as `name`. Most values stay."""
        if value is np.datetime64:
            return _Proxy(value, name, lambda value, _: value, self._numpy_time)
        is_pandas = inspect.ismodule(value) and value.__name__ == "pandas"
        if _among(value, _MODULES) or _is_date_class(value) or is_pandas:
            return _Proxy(value, name, self.stand_in)
        if isinstance(value, GENERATORS):
            return _Proxy(value, name, partial(self._method_of, value, name))
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return map(partial(self._next, name), itertools.repeat(value))
        if isinstance(value, partial) and (inner := self.stand_in(value.func, name)) is not value.func:
            return partial(inner, *value.args, **value.keywords)
        return self._function(value, name) if inspect.isroutine(value) or _among(value, _MAKERS) else value

    @property
    def imports(self) -> Patch:
        """Patch `import`, since a function may import its clock for itself."""
        real = builtins.__import__

        def importing(*args: Any, **kwargs: Any) -> Any:
            module, frame = real(*args, **kwargs), sys._getframe(1)
            is_local = frame.f_locals is not frame.f_globals and threading.get_ident() == self._thread
            return self.stand_in(module, "") if is_local and is_the_policys(frame) else module

        return Patch(builtins, "__import__", importing)

    def _function(self, function: Any, name: str) -> Any:
        owner, called = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if isinstance(owner, GENERATORS):
            return self._method_of(owner, _SHARED.get(id(owner), name), function)
        if _among(function, _MAKERS):
            return _Proxy(function, name, lambda value, _: value, partial(self._generator, function))
        if _among(function, (np.random.seed, *_FROM_THE_SYSTEM)):
            return self._method_of(None, "`numpy.random`" if called == "seed" else f"`{called}`", function)
        if function is time.sleep:
            return lambda seconds: None if threading.get_ident() == self._thread else function(seconds)
        if owner is math:
            return partial(applied, function)
        is_time = owner is time and called.removesuffix("_ns") in (*_COUNTING_CLOCKS, *_CALENDARS)
        if is_time or (_is_date_class(owner) and called in ("now", "utcnow", "today")):
            return partial(self._clock, function, f"{CLOCK} ({owner.__name__}.{called})")  # type: ignore[union-attr]
        return function

    def _next(self, name: str, iterator: Iterator[Any]) -> Any:
        """Read the next item. What an iterator will give is unknown, so any number may come."""
        return self._read(name, iterator.__next__, (-_LARGE, 0, 1, _LARGE))

    def _generator(self, make: Any, *args: Any, **kwargs: Any) -> Any:
        is_seeded = any(x is not None for x in (*args, *kwargs.values())) and make is not random.SystemRandom
        made = make(*args, **kwargs)
        return made if is_seeded else self.stand_in(made, "a generator without a seed")

    def _method_of(self, generator: Any, name: str, method: Any, _: str = "") -> Any:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if method.__name__ == "seed" and any(x is not None for x in (*args, *kwargs.values())):
                self._seeded.add(name)  # so its draws are the same at each call
            if method.__name__ in _NO_DRAWS or name in self._seeded:
                return method(*args, **kwargs)
            given = [plain(x) for x in args]
            call = partial(method, *given, **kwargs)
            possible = _possible(method.__name__, generator, given, kwargs)
            return self._read(f"{CHANCE} {name}", call, possible)

        return draw if callable(method) else method

    def _clock(self, function: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        called = function.__name__
        times = args[1:] if called == "strftime" else args  # which takes a format first
        if called in _CALENDARS and times:  # so it converts a time, and reads none
            return applied(partial(_convert, function), *args)
        if called in _CALENDARS:
            later = [_calendar_at(function, args, time.time() + seconds) for seconds in _LATER]
            return self._read(source, partial(_convert, function, *args), others=later)
        now = function(*args, **kwargs)
        if isinstance(now, datetime.date):
            return self._read(source, lambda: now, others=[now + datetime.timedelta(0, x) for x in _LATER])
        unit = 10**9 if called.endswith("_ns") else 1
        self._clock_reads += 1
        if self.decisions and self._clock_reads > _MOST_CLOCK_READS:  # it waits in a loop, so let time fly
            now += type(now)(unit * 4 ** min(self._clock_reads - _MOST_CLOCK_READS, 20))
        later = [now + type(now)(seconds * unit) for seconds in _LATER]
        return self._read(source, lambda: now, others=later, bounds=(_UNIT[0], sys.float_info.max))

    def _numpy_time(self, *args: Any) -> Any:
        now = np.datetime64(*args)
        if not (args and isinstance(args[0], str) and args[0].lower() in ("now", "today")):
            return now
        later = [(now + np.timedelta64(hours, "h")).astype(now.dtype) for hours in _HOURS]
        return self._read(f"{CLOCK} (numpy.datetime64)", lambda: now, others=later)

    def _read(
        self,
        source: str,
        read: Callable[[], Any],
        possible: Sequence[Any] = (),
        others: Sequence[Any] | None = None,
        bounds: Bounds = None,
    ) -> Any:
        """Take a reading. `possible` holds a draw's rarest values, with the least and the greatest."""
        if threading.get_ident() != self._thread:
            return read()
        self.sources[source] = None
        if self.decisions is None:
            return read()
        key = self.decisions.here()
        value, others = self.earlier.get(key) or (read(), others)
        if others is None:
            others = _other_draws(value, read, possible)
        if key is not None:
            self.earlier[key] = value, others
        sources = frozenset([source])
        value = with_numbers(self.decisions.decide(key, value, Decision(sources, others)))
        if source.startswith(CHANCE) and possible and all(isinstance(x, NUMBERS) for x in possible):
            bounds = min(possible), max(possible)
        return tracked(value, Origin(self.decisions, sources, bounds)) if self.tracks else value


class _Proxy:
    """A proxy is a module, class or generator whose attributes have their stand-ins."""

    def __init__(self, real: Any, name: str, stand_in: Callable[[Any, str], Any], call: Any = None) -> None:
        vars(self).update(_real=real, _name=name, _stand_in=stand_in, _call=call or real)

    def __getattr__(self, key: str) -> Any:
        return self._stand_in(getattr(self._real, key), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._real)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)


def _among(value: Any, candidates: Sequence[Any]) -> bool:
    return any(value is candidate for candidate in candidates)


def _is_date_class(value: Any) -> bool:
    """Tell whether `value` is a class of dates, as pandas' Timestamp is too."""
    return type(value) is not _Proxy and inspect.isclass(value) and issubclass(value, datetime.date)


def _convert(function: Any, *args: Any) -> Any:
    result = function(*(tuple(map(plain, x)) if isinstance(x, tuple) else x for x in args))
    return _Calendar._make(result) if isinstance(result, time.struct_time) else result


def _calendar_at(function: Any, args: Sequence[Any], moment: float) -> Any:
    takes_fields = function.__name__ in ("strftime", "asctime")
    return _convert(function, *args, time.localtime(moment) if takes_fields else moment)


def _other_draws(value: Any, draw: Callable[[], Any], possible: Sequence[Any]) -> list[Any]:
    is_numeric = isinstance(value, (np.ndarray, list, *NUMBERS))
    rare = [with_numbers(value, float(x)) if is_numeric and isinstance(x, NUMBERS) else x for x in possible]
    others = {contents(x): x for x in (*rare, *(draw() for _ in range(_REDRAWS)))}
    others.pop(contents(value), None)
    return list(others.values())


def _possible(method: str, generator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """List the least and the greatest value of a draw, or all of its choices, where that is plain to see."""
    if method in ("random", "rand", "random_sample"):
        return _UNIT
    if method in ("choice", "choices") and args:
        population = range(args[0]) if isinstance(args[0], int) else args[0]
        is_python = isinstance(generator, random.Random)
        weights = kwargs.get("weights" if is_python else "p", next(iter(args[1 if is_python else 3 :]), None))
        chosen = [x for at, x in enumerate(population) if weights is None or weights[at] > 0]
        return chosen if len(chosen) <= 32 else [*chosen[:16], *chosen[-16:]]
    named = [kwargs[key] for key in ("low", "high", "n", "p") if key in kwargs]
    limits = [*args, *named][:2]
    if not all(isinstance(x, NUMBERS) for x in limits):
        return ()
    if method == "uniform":
        low, high = limits if len(limits) == 2 else (limits[0] if args else 0, kwargs.get("high", 1))
        return [low + share * (high - low) for share in _UNIT]
    if method == "binomial" and len(limits) == 2:
        return [limits[0] if limits[1] == 1 else 0, limits[0] if limits[1] > 0 else 0]
    if method in ("randint", "randrange", "integers") and limits:
        low, high = limits if len(limits) == 2 else (0, limits[0])
        is_closed = kwargs.get("endpoint") or (method == "randint" and isinstance(generator, random.Random))
        return [low, high if is_closed else high - 1]
    return ()
