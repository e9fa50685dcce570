"""Runs the C target, which it compiles for this machine on first use."""

from __future__ import annotations

from collections.abc import Mapping
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np

from policyport.runtime.c.library import Library, pack, struct_type
from policyport.runtime.c.shortcut import make_shortcut
from policyport.runtime.runners import Runner, Shortcut
from policyport.spec.bundle import TARGET_PATHS
from policyport.spec.limits import read_json
from policyport.spec.manifest import Manifest
from policyport.spec.signature import Role


class _PolicyRunner:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        signature = manifest.signature
        sides = (signature.step_inputs, signature.having(Role.STATE), signature.step_outputs)
        self._manifest = manifest
        self._structs = [struct_type((spec.name, spec.dtype, spec.shape) for spec in side) for side in sides]
        self._inputs, self._state, self._outputs = ([spec.name for spec in side] for side in sides)
        self._next_state = {after.name: before.name for before, after in signature.state_pairs}
        source, prefix = folder / TARGET_PATHS["c"] / "policy.c", manifest.targets["c"].settings["prefix"]
        self._library = Library(source, prefix, self._structs, is_policy=True)
        self._act = self._library.function("rows", c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = len(arrays[self._inputs[0]])
        inputs = pack(self._structs[0], rows, arrays, self._inputs)
        state = pack(self._structs[1], rows, arrays, self._state)
        outputs = np.empty(rows, self._structs[2])
        if rows:
            self._act(
                inputs.ctypes.data, state.ctypes.data, outputs.ctypes.data, rows, self._library.workspace()
            )
        results = {after: state[before].copy() for after, before in self._next_state.items()}
        return results | {name: outputs[name].copy() for name in self._outputs}

    def shortcut(self) -> Shortcut | None:
        return make_shortcut(self._library, self._manifest, self._structs)


def open_policy(folder: Path, manifest: Manifest) -> Runner:
    return _PolicyRunner(folder, manifest)


def open_program(folder: Path, name: str) -> Runner:
    layout = read_json(folder / f"{name}.json")
    given, returned = structs = [struct_type(layout[side]) for side in ("inputs", "outputs")]
    input_names, output_names = ([tensor[0] for tensor in layout[side]] for side in ("inputs", "outputs"))
    library = Library(folder / f"{name}.c", layout["prefix"], structs, is_policy=False)
    call = library.function("run", c_void_p, c_void_p, c_void_p)

    def run(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        inputs, outputs = pack(given, 1, arrays, input_names), np.empty((), returned)
        call(inputs.ctypes.data, outputs.ctypes.data, library.workspace())
        return {tensor: outputs[tensor] for tensor in output_names}

    return run
