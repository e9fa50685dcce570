"""From a caller's nested observation and keywords to a signature's named arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import Constant, KeyPath, Leaf, leaves, pick, walk
from policyport.contract.trace import Arrays
from policyport.contract.values import as_row, as_rows

_HOW_TO_PASS = {
    Role.ACTION_MASK: "Pass action_mask=, with true for each action that is allowed.",
    Role.REWARD: "Pass reward=, the reward of the previous step.",
    Role.TARGET_RETURN: "Pass target_return=, the return to aim for, to reset() or predict().",
}

Convert = Callable[[TensorSpec, Any, Leaf | None], np.ndarray]


class InputReader:
    """A reader that checks and converts everything that a caller gives, naming the input that is wrong."""

    def __init__(self, manifest: Manifest) -> None:
        signature, space = manifest.signature, manifest.observation_space
        self._parts = list(zip(signature.having(Role.OBSERVATION), leaves(space).values(), strict=True))
        self._constants = [(path, leaf.value) for path, leaf in walk(space) if isinstance(leaf, Constant)]
        self._keywords = {spec.role: spec for spec in signature.having(*_HOW_TO_PASS)}
        self._state = signature.having(Role.STATE)

    def one(self, observation: Any, keywords: Mapping[Role, Any]) -> Arrays:
        """Read the inputs of one step that was given without a batch axis."""
        return self._read(observation, keywords, as_row)

    def many(self, observations: Any, keywords: Mapping[Role, Any]) -> Arrays:
        spec, leaf = self._parts[0]
        rows = len(as_rows(spec, self._first(observations), leaf))
        shared = {role: np.full(rows, value) for role, value in keywords.items() if np.isscalar(value)}
        inputs = self._read(observations, {**keywords, **shared}, as_rows)
        if not rows or any(len(array) != rows for array in inputs.values()):
            counts = ", ".join(f"{name} has {len(array)}" for name, array in inputs.items())
            raise InputError(f"Every input needs the same number of rows, and at least one, but {counts}.")
        return inputs

    def is_one(self, observation: Any) -> bool:
        """Return whether `observation` comes without a batch axis."""
        try:
            return np.shape(self._first(observation)) == self._parts[0][0].shape
        except ValueError:  # ragged, which reading it reports
            return False

    def state(self, state: Any, episode_start: Any, rows: int) -> Arrays:
        """Return a copy of `state` in which the rows that start an episode are zero."""
        if state is None or not self._state:
            return {spec.name: spec.zeros(rows) for spec in self._state}
        if not isinstance(state, Mapping) or any(spec.name not in state for spec in self._state):
            names = ", ".join(spec.name for spec in self._state)
            raise InputError(f"state must be None, or the dict of {names} that predict returned.")
        arrays = {spec.name: as_rows(spec, state[spec.name]).copy() for spec in self._state}
        starts = np.zeros(rows, bool) if episode_start is None else np.asarray(episode_start, bool).ravel()
        for name, array in {**arrays, "episode_start": starts}.items():
            if len(array) != rows:
                raise InputError(f"{name} has {len(array)} rows, but the observations have {rows}.")
        for array in arrays.values():
            array[starts] = 0
        return arrays

    def _first(self, observation: Any) -> Any:
        return _part(observation, self._parts[0][0])

    def _read(self, observation: Any, keywords: Mapping[Role, Any], convert: Convert) -> Arrays:
        inputs = {spec.name: convert(spec, _part(observation, spec), leaf) for spec, leaf in self._parts}
        for path, value in self._constants:
            _check_constant(observation, path, value)
        for role, value in keywords.items():
            spec = self._keywords.get(role)
            if spec and value is None:
                raise InputError(f"This policy needs {spec.name}. {_HOW_TO_PASS[role]}")
            if spec:
                inputs[spec.name] = convert(spec, value, None)
            elif role is Role.ACTION_MASK and value is not None:
                raise InputError(
                    "This policy has no action_mask input, so the mask would be ignored. "
                    "Leave it out; a mask that is part of the observation stays there."
                )
        return inputs


def _part(observation: Any, spec: TensorSpec) -> Any:
    try:
        return pick(observation, spec.path)
    except LookupError:
        has_keys = isinstance(observation, Mapping)
        found = f"the keys {list(observation)}" if has_keys else type(observation).__name__
        raise InputError(
            f"The observation lacks {_spell(spec.path)}, which is the input {spec.name}. Got {found}."
        ) from None


def _check_constant(observation: Any, path: KeyPath, value: Any) -> None:
    try:
        given = pick(observation, path)
    except LookupError:
        return  # it is built in, so it need not be repeated
    # The manifest holds the repr of what JSON cannot.
    if repr(given) != value and not np.all(np.asarray(given, object) == np.asarray(value, object)):
        raise InputError(
            f"{_spell(path)} was fixed to {value!r} at export, and cannot be {given!r}. "
            "Export again with that value in the example."
        )


def _spell(path: KeyPath) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in path)
