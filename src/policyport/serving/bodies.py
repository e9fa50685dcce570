"""Reading a request's body, and giving up on it as soon as it passes a limit."""

import json
import math
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import numpy as np
import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request

from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_NESTING
from policyport.contract.signature import TensorSpec
from policyport.serving.model import MAX_ROWS, Model, brief

MAX_BODY_BYTES = 32 * 2**20
MAX_HELD_BYTES = 128 * 2**20  # across all requests
SMALL_BODY_BYTES = 2**16  # always has room, so that large uploads cannot lock ordinary requests out
BODY_SECONDS = 30.0

_SPARE_VALUES = 10_000  # for names, shapes and parameters
_CLOSE = {"Connection": "close"}
_PIECE_BYTES = 2**18
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_JSON_TYPES = {str: "a string", bool: "true or false", dict: "an object", type(None): "null"}
Claim = Callable[[int], None]  # asks for room for so many more bytes


class Room:
    """Counts the bytes that all requests hold, until each is answered."""

    def __init__(self) -> None:
        self._held = 0

    @contextmanager
    def share(self) -> Iterator[Claim]:
        """Give one request a function with which to claim more bytes."""
        own = 0

        def claim(size: int) -> None:
            nonlocal own
            if own + size > SMALL_BODY_BYTES and self._held + size > MAX_HELD_BYTES:
                detail = f"The server holds its limit of {MAX_HELD_BYTES:,} bytes of requests. Try again."
                raise HTTPException(503, detail, {"Retry-After": "1", **_CLOSE})
            own, self._held = own + size, self._held + size

        try:
            yield claim
        finally:
            self._held -= own


async def read_body(request: Request, model: Model, claim: Claim, json_bytes: int | None = None) -> bytes:
    """Read the whole body, decompressed. Its first `json_bytes` are JSON; by default, all of it.

    What arrives compressed is measured, but kept as it is. A stalled upload then holds only what it sent.
    """
    _check_size(length_header(request, "content-length") or 0)
    is_compressed, gauge, size = _is_compressed(request), _JsonGauge(model), 0
    received: list[bytes] = []
    chunks = _kept(request.stream(), received, claim)
    with anyio.move_on_after(BODY_SECONDS) as waiting:
        async for piece in _inflated(chunks) if is_compressed else chunks:
            gauge.feed(piece if json_bytes is None else piece[: max(json_bytes - size, 0)])
            size += len(piece)
            _check_size(size)
    if waiting.cancelled_caught:
        raise HTTPException(
            408, f"The body did not arrive within the limit of {BODY_SECONDS:g} seconds.", _CLOSE
        )
    if not is_compressed:
        return b"".join(received)
    claim(size)
    return zlib.decompressobj(_GZIP_OR_ZLIB).decompress(b"".join(received))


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


async def _kept(stream: AsyncIterator[bytes], kept: list[bytes], claim: Claim) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in stream:
        size += len(chunk)
        _check_size(size)
        claim(len(chunk))
        kept.append(chunk)
        yield chunk


async def _inflated(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        async for chunk in chunks:
            yield inflater.decompress(chunk, _PIECE_BYTES)
            while inflater.unconsumed_tail and not inflater.eof:
                yield inflater.decompress(inflater.unconsumed_tail, _PIECE_BYTES)
        yield inflater.flush()
    except zlib.error as error:
        raise InputError(f"The body is not compressed as its Content-Encoding says ({error}).") from None
    if not inflater.eof:
        raise InputError("The compressed body is cut short.")


class _JsonGauge:
    """Measures JSON as it arrives. After parsing is too late: objects take many times the room of text."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._values_left = MAX_ROWS * model.values_per_row + _SPARE_VALUES
        self._lists_left = MAX_ROWS * (1 + sum(map(_lists_per_row, model.inputs.values()))) + _SPARE_VALUES
        self._depth, self._in_string, self._escape = 0, 0, b""
        self._unread: list[bytes] = []
        self._unread_brackets = 0

    def feed(self, text: bytes) -> None:
        self._values_left -= text.count(b",")
        brackets = text.count(b"[") + text.count(b"{")
        self._lists_left -= brackets
        if self._values_left < 0:
            raise InputError(
                f"The request holds more values than the limit of {MAX_ROWS:,} rows of "
                f"{', '.join(self._model.inputs)} allows. Send fewer rows."
            )
        self._unread.append(text)
        self._unread_brackets += brackets
        # Most requests have too few brackets to need a look. Text that waits for one must stay short.
        if (
            self._depth + self._unread_brackets > MAX_NESTING
            or len(text) > SMALL_BODY_BYTES
            or len(self._unread) > 2
        ):
            self._follow_nesting(b"".join([self._escape, *self._unread]))
            self._unread, self._unread_brackets = [], 0
        if self._lists_left < 0:
            raise InputError(
                f"The request holds more lists than the limit of {MAX_ROWS:,} rows allows. Send fewer rows."
            )

    def _follow_nesting(self, text: bytes) -> None:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if text.endswith(b"\\") else b""
        marks = np.frombuffer(text.translate(None, _NOT_STRUCTURE), np.uint8)
        if not marks.size:
            return
        in_string = (np.cumsum(marks == ord('"'), dtype=np.int32) + self._in_string) & 1
        depths = self._depth + np.cumsum(_DEPTH_CHANGE[marks] * (in_string == 0), dtype=np.int32)
        if depths.max() > MAX_NESTING:
            raise InputError(f"The JSON is nested deeper than the limit of {MAX_NESTING} levels.")
        self._depth, self._in_string = int(depths[-1]), int(in_string[-1])


def _lists_per_row(spec: TensorSpec) -> int:
    shape = spec.shape or (1,)  # a scalar may come as [batch, 1]
    return sum(math.prod(shape[:axis]) for axis in range(len(shape)))


def parse_object(text: bytes) -> dict[str, Any]:
    try:
        parsed = orjson.loads(text)
    except orjson.JSONDecodeError:
        try:  # this parser also reads Infinity, which a space may allow, and NaN, to name its input
            parsed = json.loads(text.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"The body must be a JSON object, but is {brief(parsed)}.")
    return parsed


def json_array(spec: TensorSpec, value: Any) -> np.ndarray:
    """Nested lists as numbers. Left to guess, numpy would widen every element to the longest string."""
    try:
        cells = np.array(value, dtype=object)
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
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
