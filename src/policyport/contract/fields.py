"""Typed reading of parsed JSON. A wrong type raises TypeError, which the file's reader reports."""

from typing import Any, TypeVar

T = TypeVar("T")


def typed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {repr(value)[:60]}")
    return value


def number(value: Any) -> int:
    """An integer, also where an editor or a spreadsheet put it in quotes."""
    if isinstance(value, bool) or abs(whole := int(value)) >= 2**31 or whole != float(value):
        raise TypeError(f"expected a 32-bit integer, found {repr(value)[:60]}")
    return whole


def numbers(values: Any) -> tuple[int, ...]:
    return tuple(number(value) for value in typed(values, list))


def texts(values: Any) -> tuple[str, ...]:
    return tuple(typed(value, str) for value in typed(values, list))


def text_map(values: Any) -> dict[str, str]:
    return {key: typed(value, str) for key, value in typed(values, dict).items()}


def key(value: Any) -> str | int:
    return value if isinstance(value, str) else number(value)
