"""Between our typed records and plain JSON data. msgspec validates each field by its annotation."""

from typing import Annotated, Any, TypeVar

import msgspec

T = TypeVar("T")
Integer = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31)]
Length = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e300)]


def from_plain(data: Any, kind: type[T]) -> T:
    """Validate `data`, in which an editor or a spreadsheet may have put numbers in quotes."""
    return msgspec.convert(data, kind, strict=False)


def to_plain(record: Any) -> Any:
    """Give dicts, lists and scalars, just as they would be read back from JSON."""
    return msgspec.json.decode(msgspec.json.encode(record))
