"""Runs the C target, which it compiles for this machine on first use."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import Box, Dict, Tuple
from policyport.contract.targets import C
from policyport.files.reading import read_json
from policyport.runtime.c.library import Frame, Library, Struct, policy_structs
from policyport.runtime.hardware import Hardware
from policyport.runtime.runners import Runner, Shortcut, require_taken


class _PolicyRunner:
    def __init__(self, folder: Path, manifest: Manifest, threads: int) -> None:
        signature = manifest.signature
        source, prefix = folder / C.path / "policy.c", manifest.targets["c"].settings["prefix"]
        self._library = Library(source, prefix, policy_structs(signature), is_policy=True)
        if threads > 1:
            self._library.start_threads(threads)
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
        return _shortcut(self._library, self._manifest)


def open_policy(folder: Path, manifest: Manifest, hardware: Hardware) -> Runner:
    return _PolicyRunner(folder, manifest, hardware.threads)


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


def _shortcut(library: Library, manifest: Manifest) -> Shortcut | None:
    """Make `Policy.act` take about a microsecond, if the policy maps one array to one action."""
    signature, space = manifest.signature, manifest.observation_space
    nested_action = isinstance(manifest.action_space, (Dict, Tuple))
    if not isinstance(space, Box) or len(signature.step_inputs) > 1 or nested_action:
        return None
    frame = Frame(library)
    observation = frame.inputs[signature.step_inputs[0].name][0, ...]
    actions = frame.outputs[signature.having(Role.ACTION)[0].name]

    # For each type of observation that needs no check in Python: where to put it, and the call that reads it.
    ways = {observation.dtype: (observation, frame.step())}
    if space.dtype == "float32":
        doubles = np.zeros(space.shape, np.float64)
        ways[observation.dtype] = (observation, frame.step(observation.size))
        ways[doubles.dtype] = (doubles, frame.step(observation.size, doubles))
    shape, lock, ndarray = space.shape, threading.Lock(), np.ndarray
    take_action = actions[0].copy if actions.ndim > 1 else lambda: actions[0]

    def act(obs: Any) -> Any:
        if type(obs) is not ndarray or obs.shape != shape or (way := ways.get(obs.dtype)) is None:
            return None
        place, step = way
        with lock:
            place[...] = obs
            return None if step() else take_action()

    return Shortcut(act, frame.state)
