"""Reading a pickle without running it: every class and function that it names becomes inert data."""

from __future__ import annotations

import dis
import io
import pickle
import pickletools
import sys
from collections.abc import Callable
from typing import Any, ClassVar

from policyport.contract.errors import InputError

MAX_PICKLE_BYTES = 256 * 2**20
_MAX_TUPLE_WEIGHT = 10_000  # hashing a tuple visits everything in it, shared or not


class Inert:
    """A name from a pickle, or the record of a call to one. Nothing was imported or called."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # NEWOBJ calls `name.__new__(name, ...)`, where a name is one of our instances.
        return cls(*arguments) if isinstance(cls, Inert) else super().__new__(cls)

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = None
        self.items: dict[Any, Any] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Inert:
        return Inert(self.name if self.arguments is None else f"{self.name}()", arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Any) -> None:
        """Drop the items of a deque or of a list's subclass, since acting needs none of those."""

    append = add = extend


def _weighed(load: Callable[[Any], None]) -> Callable[[_Unpickler], None]:
    def load_tuple(self: Any) -> None:
        load(self)
        made = self.stack[-1]
        weight = 1 + sum(self.weights.get(id(item), (0,))[0] for item in made)
        if weight > _MAX_TUPLE_WEIGHT:
            raise pickle.UnpicklingError(f"tuples are nested beyond the limit of {_MAX_TUPLE_WEIGHT:,}")
        self.weights[id(made)] = (weight, made)

    return load_tuple


class _Unpickler(pickle._Unpickler):  # the Python one: the C one allocates whatever a length field claims
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    for _code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
        dispatch[_code] = _weighed(dispatch[_code])
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.weights: dict[int, tuple[int, Any]] = {}
        self.bytecode: list[Any] = []

    def _load_call(self: Any) -> None:
        self.load_reduce()
        made = self.stack[-1]
        if isinstance(made, Inert) and made.name.endswith("._builtin_type()"):
            self.bytecode += [x for x in made.arguments or () if isinstance(x, bytes)][:1]

    dispatch[pickle.REDUCE[0]] = _load_call

    def find_class(self, module: str, name: str) -> Inert:
        return Inert(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        # PyTorch refers to a tensor's storage so.
        return pid

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses the extension registry")


def read_inert(data: bytes, skipped: int = 0) -> Any:
    """Read a pickle as inert data, after skipping the first `skipped` pickles in `data`."""
    if len(data) > MAX_PICKLE_BYTES:
        raise pickle.UnpicklingError(f"it is over the limit of {MAX_PICKLE_BYTES:,} bytes")
    unpickler = _Unpickler(data)
    return [unpickler.load() for _ in range(skipped + 1)][-1]


def check_bytecode(data: bytes, origin: str, python: str | None) -> None:
    """Refuse a pickle with code that another Python compiled, since running that can crash the process.

    `python` is the release that saved it, or "" where that is not recorded. With None, which is for formats
    that never record it, the code itself must show that it is this Python's.
    """
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    has_code = b"cloudpickle" in data and any(x == "CodeType" for _, x, _ in pickletools.genops(data))
    if has_code and python != ours and not (python is None and _has_our_layout(data)):
        theirs = f"Python {python}" if python else "an unknown release of Python"
        raise InputError(
            f"{origin} holds code compiled by {theirs}, which Python {ours} must not run, even with --trust. "
            "Export with that Python, and pass the loaded model if the file does not name it. Or save the "
            "model again there, with its classes in a module that can be imported."
        )


def _has_our_layout(data: bytes) -> bool:
    """Say whether the code's inline caches lie as in this Python. Since 3.11 each release moves them."""
    unpickler = _Unpickler(data)
    unpickler.load()
    return sys.version_info >= (3, 11) and all(
        dis.opmap["RESUME"] in code[::2]
        and [found[0] for found in dis._unpack_opargs(code)]  # type: ignore[attr-defined]
        == [offset for offset in range(0, len(code), 2) if code[offset]]
        for code in unpickler.bytecode
    )
