"""A compiled policy or program, and numpy's picture of its structs."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from policyport.runtime.c.compiler import load_library

Tensor = tuple[str, str, Sequence[int]]  # name, dtype and shape


class Library:
    """A source file, compiled together with `glue.c`, which gives its entry points fixed names."""

    def __init__(self, source: Path, prefix: str, structs: Sequence[np.dtype], is_policy: bool) -> None:
        if not (prefix.isascii() and prefix.isidentifier()):
            raise ValueError(f"{prefix!r} is not a prefix")
        settings = (
            f"\n#define POLICYPORT_NAME(name) {prefix}_##name\n"
            f"#define POLICYPORT_MACRO(name) {prefix.upper()}_##name\n"
            f"#define POLICYPORT_IS_POLICY {int(is_policy)}\n"
        )
        glue = (resources.files("policyport.runtime.c") / "glue.c").read_bytes()
        self._library = load_library(source.read_bytes() + settings.encode() + glue)
        self.workspace_bytes, *sizes = (ctypes.c_size_t * (1 + len(structs))).in_dll(
            self._library, "policyport_glue_sizes"
        )
        if sizes != [struct.itemsize for struct in structs]:
            raise ValueError(f"the structs of {source.name} are not those of its signature")
        self._threads = threading.local()

    def function(self, name: str, *argument_types: Any) -> Any:
        function = self._library[f"policyport_glue_{name}"]
        if argument_types:
            function.argtypes = argument_types
        return function

    def workspace(self) -> ctypes.Array[ctypes.c_char]:
        """This thread's own."""
        if not hasattr(self._threads, "workspace"):
            self._threads.workspace = ctypes.create_string_buffer(self.workspace_bytes)
        return self._threads.workspace


def struct_type(tensors: Iterable[Tensor]) -> np.dtype:
    """Plain arrays in order, naturally aligned. A struct of no tensors has one byte."""
    fields = [(name, dtype, tuple(shape)) for name, dtype, shape in tensors]
    return np.dtype(fields or [("unused", "uint8", ())], align=True)


def pack(struct: np.dtype, rows: int, arrays: Mapping[str, np.ndarray], names: Iterable[str]) -> np.ndarray:
    structs = np.empty(rows, struct)
    for name in names:
        field = structs[name]
        field[...] = np.asarray(arrays[name]).reshape(field.shape)
    return structs
