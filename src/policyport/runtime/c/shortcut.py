"""`Policy.act` in about a microsecond, for the common policy that maps one array to one action."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from policyport.runtime.c.library import Library
from policyport.runtime.runners import Shortcut
from policyport.spec.manifest import Manifest
from policyport.spec.signature import Role
from policyport.spec.spaces import Box, Dict, Tuple


class _Call(ctypes.Structure):
    """`policyport_glue_call` in glue.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("inputs", "state", "outputs", "workspace", "doubles")),
        ("floats", ctypes.c_size_t),
    )


def make_shortcut(library: Library, manifest: Manifest, structs: Sequence[np.dtype]) -> Shortcut | None:
    signature, space = manifest.signature, manifest.observation_space
    nested_action = isinstance(manifest.action_space, (Dict, Tuple))
    if not isinstance(space, Box) or len(signature.step_inputs) > 1 or nested_action:
        return None
    inputs, state, outputs = (np.zeros(1, struct) for struct in structs)
    observation = inputs[signature.step_inputs[0].name][0, ...]
    actions = outputs[signature.having(Role.ACTION)[0].name]
    workspace = np.empty(library.workspace_bytes, np.uint8)
    places = [array.ctypes.data for array in (inputs, state, outputs, workspace)]
    floats = observation.size if space.dtype == "float32" else 0

    # For each type of observation that needs no further check: where to put it, and the call that reads it.
    ways = {observation.dtype: (observation, ctypes.byref(_Call(*places, None, floats)), workspace)}
    if floats:
        doubles = np.zeros(space.shape, np.float64)
        ways[doubles.dtype] = (doubles, ctypes.byref(_Call(*places, doubles.ctypes.data, floats)), workspace)
    step, shape, lock, ndarray = library.function("step"), space.shape, threading.Lock(), np.ndarray
    take_action = actions[0].copy if actions.ndim > 1 else lambda: actions[0]

    def act(obs: Any) -> Any:
        if type(obs) is not ndarray or obs.shape != shape or (way := ways.get(obs.dtype)) is None:
            return None
        with lock:
            way[0][...] = obs
            return take_action() if step(way[1]) else None

    return Shortcut(act, {spec.name: state[spec.name] for spec in signature.having(Role.STATE)})
