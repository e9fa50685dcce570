"""Runs WebAssembly modules in wasmtime."""

import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.targets import WASM
from policyport.contract.trace import concatenate
from policyport.extras import require
from policyport.files.reading import read_json
from policyport.runtime.c.library import Fields, Struct, policy_structs
from policyport.runtime.hardware import Hardware
from policyport.runtime.runners import Runner, require_taken

_PAGE_BYTES = 2**16
_CHUNK_BYTES = 2**20  # a batch goes through in chunks, since a module's memory never shrinks


def open_policy(folder: Path, manifest: Manifest, hardware: Hardware) -> Runner:
    """Open one instance for each thread. A module has no threads of its own, so they share a batch's rows."""
    signature = manifest.signature
    structs = policy_structs(signature)
    capacity = max(_CHUNK_BYTES // sum(struct.dtype.itemsize for struct in structs), 1)
    module = _compiled(folder / WASM.path / "policy.wasm")
    instances = [_Instance(*module, structs, capacity) for _ in range(hardware.threads)]
    next_names = {before.name: after.name for before, after in signature.state_pairs}

    def run(arrays: Mapping[str, np.ndarray]) -> Fields:
        rows = len(arrays[signature.inputs[0].name])
        size = min(capacity, math.ceil(rows / len(instances)) or 1)

        def step(start: int) -> Fields:
            chunk = {name: array[start : start + size] for name, array in arrays.items()}
            return instances[start // size % len(instances)].step(chunk, min(size, rows - start))

        if rows <= size:
            results = step(0)
        else:
            with ThreadPoolExecutor(len(instances)) as pool:
                results = concatenate(list(pool.map(step, range(0, rows, size))))
        return {next_names.get(name, name): array for name, array in results.items()}

    return run


def open_program(folder: Path, name: str) -> Runner:
    layout = read_json(folder / f"{name}.wasm.json")
    structs = [Struct(layout["inputs"]), Struct([]), Struct(layout["outputs"])]
    instance = _Instance(*_compiled(folder / f"{name}.wasm"), structs, capacity=1)
    return lambda arrays: {tensor: rows[0, ...] for tensor, rows in instance.step(arrays, 1).items()}


def _compiled(file: Path) -> tuple[Any, Any]:
    """Give an engine, and the module that it made of `file`."""
    wasmtime = require("wasmtime", WASM.extra)
    engine = wasmtime.Engine()
    return engine, wasmtime.Module(engine, file.read_bytes())


class _Instance:
    """A running module, with room in its memory for `capacity` structs of inputs, of state and of outputs."""

    def __init__(self, engine: Any, module: Any, structs: Sequence[Struct], capacity: int) -> None:
        wasmtime = require("wasmtime", WASM.extra)
        self._store = store = wasmtime.Store(engine)
        exports = wasmtime.Instance(store, module, []).exports(store)
        memory, self._step = exports["memory"], exports["step"]
        pages = [-(-capacity * struct.dtype.itemsize // _PAGE_BYTES) for struct in structs]
        self._addresses = [memory.grow(store, count) * _PAGE_BYTES for count in pages]
        buffer = memory.get_buffer_ptr(store)  # stays where it is, since nothing grows the memory again
        inputs, state, outputs = (
            struct.fields(np.frombuffer(buffer, struct.dtype, capacity, address))
            for struct, address in zip(structs, self._addresses, strict=True)
        )
        self._given, self._returned = inputs | state, state | outputs
        self._lock = threading.Lock()  # the module has one workspace

    def step(self, arrays: Mapping[str, np.ndarray], rows: int) -> Fields:
        """Take a step, and return copies of the new state and of the outputs."""
        with self._lock:
            for name, field in self._given.items():
                field[:rows] = arrays[name]
            require_taken(self._step(self._store, *self._addresses, rows))
            return {name: field[:rows].copy() for name, field in self._returned.items()}
