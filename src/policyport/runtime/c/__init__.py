"""Runs the C target, which it compiles for this machine on first use."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.targets import C
from policyport.files.reading import read_json
from policyport.runtime.c.library import Frame, Library, Struct
from policyport.runtime.c.shortcut import make_shortcut
from policyport.runtime.runners import Runner, Shortcut, require_taken


class _PolicyRunner:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        signature = manifest.signature
        sides = (signature.step_inputs, signature.having(Role.STATE), signature.step_outputs)
        structs = [Struct((spec.name, spec.dtype, spec.shape) for spec in side) for side in sides]
        source, prefix = folder / C.path / "policy.c", manifest.targets["c"].settings["prefix"]
        self._library = Library(source, prefix, structs, is_policy=True)
        self._manifest, self._first_input = manifest, signature.inputs[0].name
        self._next_state = [(after.name, before.name) for before, after in signature.state_pairs]

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        frame, rows = self._library.frame(), len(arrays[self._first_input])
        if rows != 1:
            frame = Frame(self._library, rows, frame.workspace)
        for name, field in (*frame.inputs.items(), *frame.state.items()):
            field[...] = arrays[name]
        require_taken(frame.run())
        results = {after: frame.state[before].copy() for after, before in self._next_state}
        return results | {name: field.copy() for name, field in frame.outputs.items()}

    def shortcut(self) -> Shortcut | None:
        return make_shortcut(self._library, self._manifest)


def open_policy(folder: Path, manifest: Manifest) -> Runner:
    return _PolicyRunner(folder, manifest)


def open_program(folder: Path, name: str) -> Runner:
    layout = read_json(folder / f"{name}.json")
    structs = [Struct(layout["inputs"]), Struct([]), Struct(layout["outputs"])]
    library = Library(folder / f"{name}.c", layout["prefix"], structs, is_policy=False)

    def run(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        frame = library.frame()
        for tensor, field in frame.inputs.items():
            field[...] = arrays[tensor]
        return {tensor: field[0, ...] for tensor, field in frame.run_into_new().items()}

    return run
