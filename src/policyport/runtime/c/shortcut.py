"""`Policy.act` in little more than a microsecond, for the common policy that maps one array to one action."""

import threading
from typing import Any

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import Box, Dict, Tuple
from policyport.runtime.c.library import Frame, Library
from policyport.runtime.runners import Shortcut


def make_shortcut(library: Library, manifest: Manifest) -> Shortcut | None:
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
