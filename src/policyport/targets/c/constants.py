"""The constant arrays of a file. Equal arrays are written once, whichever function asks for them."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from policyport.contract.progress import with_progress
from policyport.graph.primitives import BOOL
from policyport.targets.c import text
from policyport.targets.c.views import Buffer

# Up to this size an array is written as numbers, and past it as a string, which needs `bytes.h`.
_READABLE_BYTES = 64_000
LARGEST_IN_SOURCE = 16 * 2**20  # bytes of all arrays. Past this, they lie in a binary file.
_ALIGNMENT = 64
_NUMBERS_PER_LINE = 8
_BYTES_PER_LINE = 40
_BYTES_PER_PIECE = _BYTES_PER_LINE * 2**14


class Constants:
    def __init__(self) -> None:
        self._buffers: dict[tuple[np.dtype, bytes], Buffer] = {}
        self._arrays: list[tuple[str, np.ndarray, str]] = []

    def add(self, array: np.ndarray, remark: str) -> Buffer:
        flat = np.ascontiguousarray(array).reshape(-1)
        key = flat.dtype, hashlib.sha256(flat.data).digest()
        if key not in self._buffers:
            name = f"pp_w{len(self._arrays)}"
            self._arrays.append((name, flat, remark))
            self._buffers[key] = Buffer(name, flat.dtype, flat.size)
        return self._buffers[key]

    @property
    def kernels(self) -> set[str]:
        has_bytes = self.needs_file or any(flat.nbytes > _READABLE_BYTES for _, flat, _ in self._arrays)
        return {"bytes.h"} if has_bytes else set()

    @property
    def needs_file(self) -> bool:
        return sum(flat.nbytes for _, flat, _ in self._arrays) > LARGEST_IN_SOURCE

    def write_file(self, path: Path) -> None:
        """Write the arrays end to end, each padded to the alignment."""
        with path.open("wb") as file:
            for _, flat, _ in with_progress(self._arrays):
                file.writelines([_little_endian(flat).data, bytes(_padded(flat) - flat.nbytes)])

    @property
    def file_fields(self) -> dict[str, object]:
        """Give the fields of templates/weights.c. The digest makes a build notice a change of the weights."""
        digest = hashlib.sha256(b"".join(digest for _, digest in self._buffers)).hexdigest()
        return {"size": sum(_padded(flat) for _, flat, _ in self._arrays), "digest": digest}

    def definitions(self, prefix: str) -> Iterator[str]:
        """Yield the arrays' C text, in pieces of bounded size."""
        macro, offset, is_in_file = prefix.upper(), 0, self.needs_file
        for name, flat, remark in self._arrays:
            name, kind = name.replace("pp", prefix, 1), text.C_TYPES[flat.dtype]
            yield f"\n{text.comment(remark)}\n"
            if is_in_file:
                yield f"#define {name} ((const {kind} *)(const void *)({prefix}_weights + {offset}))\n"
                offset += _padded(flat)
            elif flat.nbytes <= _READABLE_BYTES:
                yield f"static const {kind} {name}[{flat.size}] {macro}_ALIGNED = {{\n{_numbers(flat)}}};\n"
            else:
                union = f"union {{ char bytes[{flat.nbytes + 1}]; {kind} values[{flat.size}]; }}"
                yield f"#define {name} {name}_data.values\n"
                yield f"{macro}_LONG_STRING static const {union} {name}_data {macro}_ALIGNED = {{\n"
                data = _little_endian(flat)
                for start in range(0, len(data), _BYTES_PER_PIECE):
                    yield _strings(data[start : start + _BYTES_PER_PIECE])
                yield "};\n"


def _padded(flat: np.ndarray) -> int:
    return flat.nbytes + -flat.nbytes % _ALIGNMENT


def _little_endian(flat: np.ndarray) -> np.ndarray:
    return flat.astype(flat.dtype.newbyteorder("<"), copy=False).view(np.uint8)


def _numbers(flat: np.ndarray) -> str:
    words = [text.literal(number, flat.dtype) for number in flat]
    step = _NUMBERS_PER_LINE * (4 if flat.dtype == BOOL else 1)
    return "".join(f"    {', '.join(words[at : at + step])},\n" for at in range(0, len(words), step))


def _spellings() -> np.ndarray:
    """Spell each byte as four characters of a string, where NUL stands for no character."""
    plain = (chr(byte).isascii() and chr(byte).isalnum() for byte in range(256))
    words = [bytes([byte]) if is_plain else b"\\%03o" % byte for byte, is_plain in enumerate(plain)]
    return np.array(words, "S4").view(np.uint8).reshape(256, 4)


def _strings(data: np.ndarray) -> str:
    spelled = np.pad(_spellings()[data], ((0, -len(data) % _BYTES_PER_LINE), (0, 0)))
    lines = spelled.reshape(-1, 4 * _BYTES_PER_LINE)
    opening, closing = (np.tile(np.frombuffer(edge, np.uint8), (len(lines), 1)) for edge in (b'"', b'"\n'))
    characters = np.hstack([opening, lines, closing])
    return characters[characters != 0].tobytes().decode("ascii")
