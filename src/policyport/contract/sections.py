"""One mapping of a settings file, read key by key, with errors that name the key as the file spells it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from policyport.contract import settings
from policyport.contract.errors import InputError, as_input_error

T = TypeVar("T")
D = TypeVar("D")
Numbers = tuple[float, ...]
Ranges = tuple[tuple[float, float], ...]
REQUIRED: Any = object()
LARGEST = float(np.finfo(np.float32).max)  # stands for no bound, since JSON has no infinity
_DESCRIPTIVE = re.compile(
    r"(^|_)(paths?|files?|topics?|name|comments?|description|notes?|author|version|date)$"
)


class Located(dict[Any, Any]):
    """A mapping as a person wrote it, which knows the line of each key."""

    def __init__(self, entries: Any = (), lines: Mapping[str, int] | None = None) -> None:
        super().__init__(entries)
        self.lines = dict(lines or {})


def line_of(data: Any, key: str) -> str:
    """Say where `key` stands in `data`, in words that can follow a file's name."""
    return f", line {data.lines[key]}," if isinstance(data, Located) and key in data.lines else ""


class Section:
    def __init__(self, data: Any, origin: str, path: str = "") -> None:
        self.origin, self.path, self._read = origin, path, set[str]()
        if not isinstance(data, dict):
            raise InputError(
                f"{path or 'The top'} of {origin} must be a mapping of keys to values. Correct it."
            )
        self.is_typed = isinstance(data, Located)  # by a person, and not stored in a bundle
        self.data = Located(((str(key), x) for key, x in data.items()), getattr(data, "lines", None))

    def __contains__(self, key: str) -> bool:
        return self.data.get(key) not in (None, [], {})

    def error(self, key: str, problem: str, fix: str = "Correct it.") -> InputError:
        return InputError(f"{self._name(key)} in {self.origin}{line_of(self.data, key)} {problem}. {fix}")

    def get(self, key: str, parse: Callable[[Any], T], default: D = REQUIRED) -> T | D:
        self._read.add(key)
        if key not in self:
            if default is REQUIRED:
                raise self.error(key, "is missing", "Add it.")
            return default
        place = f"{self._name(key)} in {self.origin}{line_of(self.data, key)}"
        with as_input_error(f"{place} cannot be read", "Correct it."):
            return parse(self.data[key])

    def section(self, key: str) -> Section:
        return Section(self.get(key, lambda value: value, {}), self.origin, self._name(key))

    def sections(self, key: str) -> list[Section]:
        """Read a list of mappings."""
        return [
            Section(x, self.origin, f"{self._name(key)}[{i}]") for i, x in enumerate(self.get(key, _list))
        ]

    def numbers(
        self, key: str, count: int | None = None, default: Any = REQUIRED, *, per: str = "joints"
    ) -> Numbers:
        """Read a list of `count` numbers, or one that stands for them all."""
        values = np.asarray(self.get(key, finite, default), float)
        if count is not None and values.ndim == 0:
            values = values.repeat(count)
        if count not in (None, values.size):
            raise self.error(key, f"has {values.size} numbers, but there are {count} {per}", _ANOTHER)
        return tuple(values.ravel().tolist())

    def any_numbers(self, key: str, count: int | None = None) -> Numbers | None:
        """As `numbers`, where the key may be missing."""
        self._read.add(key)
        return self.numbers(key, count) if key in self else None

    def ranges(self, key: str, count: int) -> Ranges | None:
        """Read a low and a high bound for each of `count` values, or one pair for all."""
        pairs = self.get(key, partial(_pairs, count=count, is_typed=self.is_typed), None)
        if pairs is None or (np.abs(pairs) >= LARGEST).all():
            return None
        if not (pairs[:, 0] <= pairs[:, 1]).all():
            raise self.error(key, "has a low bound above its high one")
        return tuple((low, high) for low, high in pairs.clip(-LARGEST, LARGEST).tolist())

    def indices(
        self, key: str, among: int | Sequence[str], default: D = REQUIRED, *, are_all: bool = False
    ) -> tuple[int, ...] | D:
        """Read different joints, by number or by name. With `are_all` they must be a permutation."""
        count, names = (among, []) if isinstance(among, int) else (len(among), list(among))
        self._read.add(key)
        if key not in self and default is not REQUIRED:
            return default
        given: list[Any] = self.get(key, _list)
        found = [names.index(x) if x in names else x for x in given]
        wrong = [x for x in found if type(x) is not int or not 0 <= x < count or found.count(x) > 1]
        if wrong or (are_all and len(found) != count):
            kind = "no permutation" if are_all else "no list of different ones"
            detail = f"{wrong[0]} is unknown or stands twice" if wrong else f"it has {len(found)} entries"
            raise self.error(key, f"is {kind} of the {count} joints: {detail}")
        return tuple(found)

    def refuse_unknown(self, harmless: Collection[str] = ()) -> None:
        """Any key that was not read could be one that a changed program acts on."""
        unread = (key for key in self.data if key not in (*self._read, *harmless))
        if key := next((key for key in unread if not _DESCRIPTIVE.search(key)), None):
            like = difflib.get_close_matches(key, [*self._read, *harmless], 1)
            fix = f"Is it {like[0]}? " if like else ""
            if self.data[key] is None:
                fix += "It has no value: write `key: 0.25`, with a colon, a space and a decimal point. "
            raise self.error(
                key, "is unknown, and may change how the robot acts", f"{fix}If it does not, remove it."
            )

    def _name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key


_ANOTHER = "Correct it, or check that the file is this robot's."


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError("it must be a list")
    return value


def _array(value: Any) -> np.ndarray:
    """Read a number, or lists of numbers."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        parts = list(map(_array, value))
        if len({part.shape for part in parts}) > 1:
            raise ValueError("its lists differ in length")
        return np.array(parts)
    try:
        return np.array(float(value))
    except (TypeError, ValueError):
        raise ValueError(f"{value!r} is no number") from None


def _pairs(value: Any, count: int, is_typed: bool) -> np.ndarray:
    if isinstance(value, dict) and value.keys() == {"low", "high"}:
        ends = [_array(value[side]) for side in ("low", "high")]
        if any(end.shape not in ((), (count,)) for end in ends):
            raise ValueError(f"low and high each need one number, or {count}")
        return np.stack([np.broadcast_to(end, count) for end in ends], axis=1)
    pairs, ways = _array(value), "one pair [low, high] for all, a pair for each, or {low: [...], high: [...]}"
    if pairs.shape not in ((2,), (1, 2), (count, 2)):
        raise ValueError(f"it must be the ranges of {count} values: {ways}")
    if is_typed and pairs.shape == (2, 2) and pairs[0].max() < pairs[1].min():
        raise ValueError(
            "it may be two pairs, or the lows and then the highs: write {low: [...], high: [...]}"
        )
    return np.broadcast_to(pairs, (count, 2))


def finite(value: Any) -> np.ndarray:
    values = _array(value)
    if not np.isfinite(values).all():
        raise ValueError("it must hold finite numbers")
    return values


def whole_number(value: Any) -> int:
    if float(value) % 1 or float(value) < 0:
        raise ValueError(f"{value!r} is no whole number of at least 0")
    return int(float(value))


def duration(value: Any) -> float:
    return float(finite(settings.positive(value)))


def joint_names(value: Any) -> tuple[str, ...]:
    names = tuple(map(str, _list(value)))
    if len(set(names)) < len(names):
        raise ValueError("a name stands twice")
    return names
