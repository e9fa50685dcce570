"""A compiled policy or program, and numpy's picture of its structs."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_size_t, c_void_p
from functools import partial
from importlib import resources
from pathlib import Path

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.signature import Role, Signature
from policyport.runtime.c.compiler import load_library
from policyport.runtime.runners import require_taken

Tensor = tuple[str, str, Sequence[int]]  # name, dtype and shape
Fields = dict[str, np.ndarray]


class Struct:
    """A C struct of plain arrays, naturally aligned. One of no tensors has one byte."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        members = [(name, dtype, tuple(shape)) for name, dtype, shape in tensors]
        self.names = [name for name, _, _ in members]
        self.dtype = np.dtype(members or [("unused", "uint8", ())], align=True)

    def fields(self, structs: np.ndarray) -> Fields:
        return {name: structs[name] for name in self.names}


def policy_structs(signature: Signature) -> list[Struct]:
    """Return a policy's structs of inputs, of state and of outputs."""
    sides = (signature.step_inputs, signature.having(Role.STATE), signature.step_outputs)
    return [Struct((spec.name, spec.dtype, spec.shape) for spec in side) for side in sides]


class _Call(ctypes.Structure):
    """The arguments of one step, as `policyport_glue_call` in glue.c has them."""

    _fields_ = (
        *((name, c_void_p) for name in ("inputs", "state", "outputs", "workspace", "threads")),
        ("checked", c_size_t),
        ("doubles", c_void_p),
    )


class _Pool:
    """The threads of pool.c, which end when nothing holds this any more."""

    def __init__(self, count: int) -> None:
        functions = load_library(_own_source("pool.c"))
        functions.policyport_open_pool.restype = c_void_p
        self.address = functions.policyport_open_pool(count)
        if not self.address:
            raise InputError(f"This system could not start {count} threads. Ask for fewer.")
        # At exit, a daemon thread may still be acting.
        weakref.finalize(self, functions.policyport_close_pool, c_void_p(self.address)).atexit = False


def _own_source(name: str) -> bytes:
    return (resources.files("policyport.runtime.c") / name).read_bytes()


class Library:
    """A source file, compiled together with glue.c, which gives its entry points fixed names."""

    def __init__(self, source: Path, prefix: str, structs: Sequence[Struct], is_policy: bool) -> None:
        """Compile and load `source`. `structs` are its inputs, its state and its outputs."""
        if not (prefix.isascii() and prefix.isidentifier()):
            raise ValueError(f"{prefix!r} is not a prefix")
        settings = (
            f"\n#define POLICYPORT_NAME(name) {prefix}_##name\n"
            f"#define POLICYPORT_MACRO(name) {prefix.upper()}_##name\n"
            f"#define POLICYPORT_IS_POLICY {int(is_policy)}\n"
        )
        self.structs = structs
        self.functions = load_library(source.read_bytes() + settings.encode() + _own_source("glue.c"), source)
        self.workspace_bytes, *sizes = (c_size_t * 4).in_dll(self.functions, "policyport_glue_sizes")
        if sizes != [struct.dtype.itemsize for struct in structs]:
            raise ValueError(f"the structs of {source.name} are not those of its signature")
        self.pool: _Pool | None = None
        self._local = threading.local()

    def start_threads(self, count: int) -> None:
        """Have the frames that are made from now on share a step between `count` threads."""
        if not hasattr(self.functions, "policyport_glue_threads"):
            raise InputError("This C is from a release without threads. Export it again, or use one thread.")
        most, thread_bytes = (c_size_t * 2).in_dll(self.functions, "policyport_glue_threads")
        if (count := min(count, most)) > 1:
            self.pool = _Pool(count)
            self.workspace_bytes += (count - 1) * thread_bytes

    def frame(self) -> Frame:
        """Return this thread's own frame, for one row."""
        if not hasattr(self._local, "frame"):
            self._local.frame = Frame(self)
        return self._local.frame


class Frame:
    """The memory of a call. Fill `inputs` and `state`, call `run`, and read `state` and `outputs`.

    `run` returns the status.
    """

    def __init__(self, library: Library, rows: int = 1, workspace: np.ndarray | None = None) -> None:
        self.workspace = np.empty(library.workspace_bytes, np.uint8) if workspace is None else workspace
        self._arrays = [np.zeros(rows, struct.dtype) for struct in library.structs]
        self.inputs, self.state, self.outputs = map(Struct.fields, library.structs, self._arrays)
        self._pool = pool = library.pool
        self._addresses = [
            *(x.ctypes.data for x in (*self._arrays, self.workspace)),
            pool.address if pool else None,
        ]
        self._functions, self._output_struct = library.functions, library.structs[-1]
        if rows == 1:
            self.run = self.step()
        else:
            *structs, scratch, threads = map(c_void_p, self._addresses)
            self.run = partial(
                self._functions.policyport_glue_rows, *structs, c_size_t(rows), scratch, threads
            )

    def run_into_new(self) -> Fields:
        """Run one row, and give outputs that are the caller's to keep. It spares large ones a copy."""
        outputs, (inputs, state, _, *others) = np.empty(1, self._output_struct.dtype), self._addresses
        call = _Call(inputs, state, outputs.ctypes.data, *others)
        require_taken(self._functions.policyport_glue_step(ctypes.byref(call)))
        return self._output_struct.fields(outputs)

    def step(self, checked: int = 0, doubles: np.ndarray | None = None) -> Callable[[], int]:
        """Make the call for one row. It fails, doing nothing, unless `checked` leading floats are finite."""
        call = _Call(*self._addresses, checked, None if doubles is None else doubles.ctypes.data)
        call.memory = self._arrays, self.workspace, self._pool, doubles  # must outlive their addresses
        return partial(self._functions.policyport_glue_step, ctypes.byref(call))
