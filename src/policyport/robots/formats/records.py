"""Reading a settings file into typed records, with errors that name the key and its line."""

import difflib
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_origin

import msgspec
import numpy as np

from policyport.contract.controller import LARGEST, Ranges
from policyport.contract.errors import InputError
from policyport.contract.records import from_plain
from policyport.files.yaml_files import line_of

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=LARGEST)]
_DESCRIPTIVE = re.compile(
    r"(^|_)(paths?|files?|topics?|name|comments?|description|notes?|author|version|date)$"
)


@dataclass(frozen=True)
class Place:
    """Where a value stands in a file."""

    origin: str = ""
    path: str = ""
    line: str = ""  # as `line_of` words it; a file that no person typed has none

    def of(self, key: str, mapping: Any = None) -> "Place":
        return Place(self.origin, f"{self.path}.{key}" if self.path else key, line_of(mapping, key))

    def error(self, problem: str, fix: str = "Correct it.") -> InputError:
        subject = f"{self.path} in {self.origin}" if self.path else self.origin
        return InputError(f"{subject}{self.line} {problem}. {fix}")


class Record(msgspec.Struct, kw_only=True):
    """A mapping in a file. A key that is no field is refused, since a changed program could act on it."""

    harmless: ClassVar[Sequence[str] | None] = ()  # keys that do not change the action; None for any key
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


class _Bounds(msgspec.Struct, forbid_unknown_fields=True):
    low: float | list[float]
    high: float | list[float]


class Limits(Entry):
    stored_as = list[float | tuple[float, float]] | _Bounds

    def each(self, count: int) -> Ranges | None:
        """Give a low and a high bound for each of `count` values, where one pair may stand for all."""
        if not self or (np.abs(pairs := self._pairs(count)) >= LARGEST).all():
            return None
        if not (pairs[:, 0] <= pairs[:, 1]).all():
            raise self.place.error("has a low bound above its high one")
        return tuple((low, high) for low, high in pairs.clip(-LARGEST, LARGEST).tolist())

    def _pairs(self, count: int) -> np.ndarray:
        ways = "Write one pair [low, high] for all, a pair for each, or {low: [...], high: [...]}."
        try:
            if isinstance(self.value, _Bounds):
                return np.transpose([np.broadcast_to(x, count) for x in (self.value.low, self.value.high)])
            pairs = np.array(self.value)
            each = np.broadcast_to(pairs.reshape(-1, 2) if pairs.size == 2 else pairs[:, :], (count, 2))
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
        found = [names.index(x) if x in names else x for x in self.value or ()]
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
        result = [read(x, inner[0], Place(place.origin, f"{place.path}[{i}]")) for i, x in enumerate(data)]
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
            raise place.error(f"is {reprlib.repr(data)}, which cannot be read ({error})") from None
    return result


def _is(kind: Any, base: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, base)


def _record(data: Any, kind: Any, place: Place) -> Any:
    if not isinstance(data := {} if data is None else data, dict):
        raise place.error("must be a mapping of keys to values")
    fields = {field.name: field for field in msgspec.structs.fields(kind) if field.name != "place"}
    known = [*fields, *(map(str, data) if kind.harmless is None else kind.harmless)]
    for key, value in data.items():
        if str(key) not in known and not _DESCRIPTIVE.search(str(key)):
            fix = "".join(f"Is it {like}? " for like in difflib.get_close_matches(str(key), known, 1))
            if value is None:
                fix += "It has no value: write `key: 0.25`, with a colon, a space and a decimal point. "
            problem = "is unknown, and may change how the robot acts"
            raise place.of(str(key), data).error(problem, f"{fix}If it does not, remove it.")
    values = {}
    for name, field in fields.items():
        if data.get(name) not in (None, [], {}):
            values[name] = read(data[name], field.type, place.of(name, data))
        elif field.required:
            raise place.of(name, data).error("is missing", "Add it.")
    return kind(**values, place=place)
