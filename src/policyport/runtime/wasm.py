"""Runs WebAssembly modules in wasmtime."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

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
    hardware.require_one_thread("A WebAssembly module runs on one thread.")
    signature = manifest.signature
    structs = policy_structs(signature)
    capacity = max(_CHUNK_BYTES // sum(struct.dtype.itemsize for struct in structs), 1)
    instance = _Instance(folder / WASM.path / "policy.wasm", structs, capacity)
    next_names = {before.name: after.name for before, after in signature.state_pairs}

    def run(arrays: Mapping[str, np.ndarray]) -> Fields:
        rows, chunks = len(arrays[signature.inputs[0].name]), []
        for start in range(0, rows, capacity):
            chunk = {name: array[start : start + capacity] for name, array in arrays.items()}
            chunks.append(instance.step(chunk, min(capacity, rows - start)))
        results = chunks[0] if len(chunks) == 1 else concatenate(chunks)
        return {next_names.get(name, name): array for name, array in results.items()}

    return run


def open_program(folder: Path, name: str) -> Runner:
    layout = read_json(folder / f"{name}.wasm.json")
    structs = [Struct(layout["inputs"]), Struct([]), Struct(layout["outputs"])]
    instance = _Instance(folder / f"{name}.wasm", structs, capacity=1)
    return lambda arrays: {tensor: rows[0, ...] for tensor, rows in instance.step(arrays, 1).items()}


class _Instance:
    """A running module, with room in its memory for `capacity` structs of inputs, of state and of outputs."""

    def __init__(self, file: Path, structs: Sequence[Struct], capacity: int) -> None:
        wasmtime = require("wasmtime", WASM.extra)
        self._store = store = wasmtime.Store()
        module = wasmtime.Module(store.engine, file.read_bytes())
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
