"""Reading a settings file into typed records, with errors that name the key and its line."""

import difflib
import re
import reprlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_origin

import msgspec
import numpy as np

from policyport.contract.controller import LARGEST, Ranges
from policyport.contract.errors import InputError
from policyport.contract.records import from_plain
from policyport.files.slips import meant_by
from policyport.files.yaml_files import is_blank, line_of

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0)]
JointCount = Annotated[int, msgspec.Meta(gt=0, le=10_000)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=LARGEST)]
_DESCRIPTIVE = re.compile(
    r"(^|_)(paths?|files?|topics?|name|comments?|description|notes?|author|version|date)$"
)
_NO_VALUE = "It has no value: write `key: 0.25`, with a colon, a space and a decimal point."


@dataclass(frozen=True)
class Place:
    """Where a value stands in a file."""

    origin: str = ""
    path: str = ""
    line: str = ""  # as `line_of` words it; a file that no person typed has none

    def of(self, key: str, mapping: Any = None) -> "Place":
        return Place(self.origin, f"{self.path}.{key}" if self.path else key, line_of(mapping, key))

    def item(self, index: int, value: Any) -> "Place":
        """Place an item of this list: a mapping at its first key, and anything else at the list's."""
        first = str(next(iter(value), "")) if isinstance(value, dict) else ""
        return replace(self, path=f"{self.path}[{index}]", line=line_of(value, first) or self.line)

    def error(self, problem: str, fix: str = "Correct it.") -> InputError:
        subject = f"{self.path} in {self.origin}" if self.path else self.origin
        return InputError(f"{subject}{self.line} {problem}. {fix}")


class Record(msgspec.Struct, kw_only=True):
    """A mapping in a file. A key that is no field is refused, since a changed program could act on it."""

    # The keys that do not change the action. With None, that is any key but a slip.
    harmless: ClassVar[Sequence[str] | None] = ()
    place: Place = Place()


@dataclass(frozen=True)
class Entry:
    """A value that can be checked only against the rest of the file, so it remembers its place."""

    stored_as: ClassVar[Any] = Any
    value: Any = None
    place: Place = Place()

    def __bool__(self) -> bool:
        return self.value is not None

    def get(self, *keys: str) -> Any:
        """Look at what stands under `keys`, one within the other, or give None."""
        found = self.value
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def read_as(self, kind: type[T]) -> T:
        return read(self.value, kind, self.place)

    def parts(self) -> dict[str, "Entry"]:
        """Give the entries of a mapping, without those that are turned off."""
        return {key: x for key, x in self.read_as(dict[str, Entry]).items() if x} if self else {}


class Numbers(Entry):
    stored_as = float | list[float]

    def each(self, count: int | None = None, per: str = "joints") -> tuple[float, ...]:
        """Give `count` numbers, where one may stand for all. An absent entry gives none."""
        values = np.array(self.value if self else [], float)
        if not np.isfinite(values).all():
            raise self.place.error("must hold finite numbers")
        if self and values.ndim and count not in (None, values.size):
            fix = "Correct it, or check that the file is this robot's."
            raise self.place.error(f"has {values.size} numbers, but there are {count} {per}", fix)
        return tuple(values.tolist() if values.ndim else [values.item()] * (count or 1))


class Magnitudes(Numbers):
    """Gains, and limits that hold in both directions."""

    def each(self, count: int | None = None, per: str = "joints") -> tuple[float, ...]:
        if min(values := super().each(count, per), default=0) < 0:
            raise self.place.error("must not be below zero")
        return values


class _Bounds(msgspec.Struct, forbid_unknown_fields=True):
    low: float | list[float]
    high: float | list[float]


class Limits(Entry):
    stored_as = list[float | list[float]] | _Bounds

    def each(self, count: int) -> Ranges | None:
        """Give a low and a high bound for each of `count` values, where one pair may stand for all."""
        if not self:
            return None
        lows, highs = self._pairs(count).clip(-LARGEST, LARGEST).T
        if np.isnan([lows, highs]).any():
            raise self.place.error("has a bound that is not a number")
        if (lows > highs).any():
            raise self.place.error("has a low bound above its high one")
        if LARGEST in lows or -LARGEST in highs:
            raise self.place.error("has a range with no finite number in it")
        is_free = (lows == -LARGEST).all() and (highs == LARGEST).all()
        return None if is_free else tuple(zip(lows.tolist(), highs.tolist(), strict=True))

    def _pairs(self, count: int) -> np.ndarray:
        ways = "Write one pair [low, high] for all, a pair for each, or {low: [...], high: [...]}."
        try:
            if isinstance(self.value, _Bounds):
                return np.transpose([np.broadcast_to(x, count) for x in (self.value.low, self.value.high)])
            pairs = np.array(self.value)
            each = np.broadcast_to(pairs.reshape(*pairs.shape[:-1], 2), (count, 2))
        except (ValueError, IndexError):
            raise self.place.error(f"must be the ranges of {count} values", ways) from None
        if self.place.line and pairs.shape == (2, 2) and pairs[0].max() < pairs[1].min():
            fix = "Write {low: [...], high: [...]}."
            raise self.place.error("may be two pairs, or the lows and then the highs", fix)
        return each


class Joints(Entry):
    stored_as = list[int | str]

    def names(self) -> tuple[str, ...]:
        if len(set(names := tuple(map(str, self.value or ())))) < len(names):
            raise self.place.error("has a name that stands twice")
        return names

    def among(self, joints: int | Sequence[str], are_all: bool = False) -> tuple[int, ...]:
        """Give different `joints` by their numbers. With `are_all`, they must be a permutation."""
        count, names = (joints, []) if isinstance(joints, int) else (len(joints), list(joints))
        numbers = {str(number): number for number in range(count)} | {x: at for at, x in enumerate(names)}
        found = [numbers.get(x, x) for x in self.value or ()]
        wrong = [x for x in found if x not in range(count) or found.count(x) > 1]
        if wrong or (are_all and len(found) != count):
            kind = "no permutation" if are_all else "no list of different ones"
            detail = f"{wrong[0]} is unknown or stands twice" if wrong else f"it has {len(found)} entries"
            raise self.place.error(f"is {kind} of the {count} joints: {detail}")
        return tuple(found)


def read(data: Any, kind: type[T], place: Place) -> T:
    """Validate `data` as a `kind`. Records are read field by field, so that an error has its line."""
    inner, result = get_args(kind)[-1:], data
    if get_origin(kind) is list and isinstance(data, list) and _is(inner[0], (Record, Entry)):
        result = [read(x, inner[0], place.item(i, x)) for i, x in enumerate(data)]
    elif get_origin(kind) is dict and isinstance(data, dict):
        result = {str(key): read(x, inner[0], place.of(str(key), data)) for key, x in data.items()}
    elif _is(kind, Record):
        result = _record(data, kind, place)
    elif isinstance(kind, type) and issubclass(kind, Entry):
        result = kind(read(data, kind.stored_as, place), place)
    else:
        try:
            result = from_plain(data, kind)
        except msgspec.ValidationError as error:
            raise place.error(
                f"is {reprlib.repr(data)}, which cannot be read ({error})", _retyping(data)
            ) from None
    return result


def _retyping(data: Any) -> str:
    """Name a character that only looks like a minus or a quote, as a pasted text may have."""
    odd = re.search(r"[^\x00-\x7f]", str(data))
    return f"Type it again: it has a {unicodedata.name(odd[0], 'stray character')}." if odd else "Correct it."


def _is(kind: Any, base: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, base)


def _fields(kind: Any) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind) if field.name != "place"}


def _record(data: Any, kind: Any, place: Place) -> Any:
    if not isinstance(data := {} if data is None else data, dict):
        raise place.error("must be a mapping of keys to values")
    fields, values = _fields(kind), {}
    for key in data:
        if key not in (*fields, *(kind.harmless or ())):
            _check_other_key(key, data, kind, place.of(str(key), data))
    for name, field in fields.items():
        if is_blank(data, name) and not _is_section(field.type):
            raise place.of(name, data).error("has no value", "Give it one, or remove it.")
        if data.get(name) not in (None, [], {}):
            values[name] = read(data[name], field.type, place.of(name, data))
        elif field.required:
            where = place.of(name, data)
            raise replace(where, line=where.line or place.line).error("is missing", "Add it.")
    return kind(**values, place=place)


def _is_section(kind: Any) -> bool:
    return kind is Entry or get_origin(kind) is dict or _is(kind, Record)


def _check_other_key(key: Any, data: dict[Any, Any], kind: Any, place: Place) -> None:
    """Refuse a key that is no field, unless it only describes or its section may hold any. No slip passes."""
    fields, value = _fields(kind), data[key]
    for name, field in fields.items():
        if _is(field.type, Record) and key in _fields(field.type) and Entry(data).get(name, key) is None:
            raise place.error(f"belongs under {name}", "Indent it.")
    is_descriptive = _DESCRIPTIVE.search(str(key))
    if is_descriptive and isinstance(value, dict) and (held := (value.keys() & fields) - data.keys()):
        raise place.error(f"is not read, but has {min(held)} under it", "Indent that as its neighbours are.")
    is_users = (
        kind.harmless is None and str(key).replace("-", "_").isidentifier() and not is_blank(data, str(key))
    )
    if not (meant := meant_by(str(key), fields, data)) and (is_descriptive or is_users):
        return
    alike = [meant] if meant else difflib.get_close_matches(str(key), [*fields, *(kind.harmless or ())], 1)
    hints = [f"Is it {name}?" for name in alike]
    if is_blank(data, str(key)):
        hints.append(_NO_VALUE)
    raise place.error(
        "is unknown, and may change how the robot acts", " ".join([*hints, "If it does not, remove it."])
    )
