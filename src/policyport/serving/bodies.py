"""Reading a request's body within the limits, and reading and writing JSON."""

import codecs
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import numpy as np
import orjson
import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import Request

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.signature import TensorSpec
from policyport.serving.model import MAX_ROWS, Model, brief

MAX_BODY_BYTES = 32 * 2**20
MAX_HELD_BYTES = 128 * 2**20  # across all requests
SMALL_BODY_BYTES = 2**16  # is always accepted, so that large uploads cannot lock ordinary requests out
BODY_SECONDS = 30.0

_SPARE_VALUES = 10_000  # for names, shapes and parameters
_CLOSE = {"Connection": "close"}
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_NOT_COMPRESSED = "The body is not compressed as its Content-Encoding says"
_JSON_TYPES = {str: "a string", bool: "true or false", dict: "an object", type(None): "null"}
Reserve = Callable[[int], None]  # takes so many more bytes from the memory budget


class MemoryBudget:
    """Counts the bytes that all requests hold, until each is answered."""

    def __init__(self) -> None:
        self._held = 0

    @contextmanager
    def for_request(self) -> Iterator[Reserve]:
        """Give one request a function with which to reserve bytes until the block ends."""
        own = 0

        def reserve(size: int) -> None:
            nonlocal own
            if own + size > SMALL_BODY_BYTES and self._held + size > MAX_HELD_BYTES:
                detail = f"The server holds its limit of {MAX_HELD_BYTES:,} bytes of requests. Try again."
                raise HTTPException(503, detail, {"Retry-After": "1", **_CLOSE})
            own, self._held = own + size, self._held + size

        try:
            yield reserve
        finally:
            self._held -= own


async def read_body(request: Request, reserve: Reserve) -> bytes:
    """Read the whole body, decompressed.

    What arrives compressed is measured, but kept as it is. A stalled upload then holds only what it sent.
    """
    _check_size(length_header(request, "content-length") or 0)
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if _is_compressed(request) else None
    received, inflated_size = bytearray(), 0
    with anyio.move_on_after(BODY_SECONDS) as waiting:
        async for chunk in request.stream():
            _check_size(len(received) + len(chunk))
            reserve(len(chunk))
            received += chunk
            if inflater and not inflater.eof:
                with as_input_error(_NOT_COMPRESSED, "Correct the header, or leave it out."):
                    inflated_size += len(inflater.decompress(chunk, MAX_BODY_BYTES + 1 - inflated_size))
                _check_size(inflated_size)
    if waiting.cancelled_caught:
        detail = f"The body did not arrive within the limit of {BODY_SECONDS:g} seconds."
        raise HTTPException(408, detail, _CLOSE)
    if inflater is None:
        return bytes(received)
    if not inflater.eof:
        raise InputError("The compressed body is cut short.")
    reserve(inflated_size)
    return zlib.decompress(received, _GZIP_OR_ZLIB)


def length_header(request: Request, name: str) -> int | None:
    text = request.headers.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise InputError(f"The header {name} must be a number of bytes, but is {brief(text)}.")
    return None if text is None else int(text)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send fewer rows.")


def _is_compressed(request: Request) -> bool:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, f"Cannot read the Content-Encoding {brief(encoding)}. Use gzip or deflate.")
    return encoding != "identity"


def parse_object(text: bytes, model: Model) -> dict[str, Any]:
    """Parse a request to `model`. The parser reads Infinity and NaN, and refuses deep nesting itself."""
    _check_counts(text, model)
    try:
        parsed = pydantic_core.from_json(text.removeprefix(codecs.BOM_UTF8), allow_inf_nan=True)
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"The body must be a JSON object, but is {brief(parsed)}.")
    return parsed


def _check_counts(text: bytes, model: Model) -> None:
    # A limit on bytes cannot do this: it must allow for indentation, and "[]" takes 30 times its size parsed.
    too_many = f"than the limit of {MAX_ROWS:,} rows of {', '.join(model.inputs)} allows. Send fewer rows."
    if text.count(b",") > MAX_ROWS * model.values_per_row + _SPARE_VALUES:
        raise InputError(f"The request holds more values {too_many}")
    if text.count(b"[") + text.count(b"{") > MAX_ROWS * (1 + model.lists_per_row) + _SPARE_VALUES:
        raise InputError(f"The request holds more lists {too_many}")


def json_array(spec: TensorSpec, value: Any) -> np.ndarray:
    """Turn nested lists of numbers into an array."""
    try:
        cells = np.array(value, dtype=object)  # else numpy would widen every element to the longest string
        strange = set(map(type, cells.ravel().tolist())) - {int, float, bool if spec.dtype == "bool" else int}
        if not strange:
            return cells.astype(np.float64)
    except OverflowError:
        raise InputError(f"{spec.name} holds a number too large for {spec.dtype}.") from None
    except ValueError:
        strange = {list}
    found = next((text for kind, text in _JSON_TYPES.items() if kind in strange), "lists of unequal length")
    raise InputError(
        f"{spec.name} must hold {spec.dtype} values of shape {spec.shape_text}, but holds {found}."
    )


def to_json(value: Any) -> bytes:
    """Write JSON with orjson, which reads arrays directly and gives a float32 no more digits than it has."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
