"""trace.npz: consecutive steps, with the inputs of each and what the original did on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from policyport.spec.arrays import read_arrays, write_arrays
from policyport.spec.errors import InputError
from policyport.spec.signature import EPISODE_START, Role, Signature, TensorSpec
from policyport.spec.values import as_rows

TRACE_FILE = "trace.npz"
_SCORES = "scores/"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Trace:
    inputs: Arrays
    episode_start: np.ndarray
    outputs: Arrays = field(default_factory=dict)
    # By action name: the original's score of each choice along a last axis, to tell a tie from a fault.
    scores: Arrays = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.episode_start)

    def episodes(self) -> list[np.ndarray]:
        """The step numbers of each episode."""
        return np.split(np.arange(len(self)), np.flatnonzero(self.episode_start[1:]) + 1)

    def take(self, steps: np.ndarray) -> Trace:
        inputs, outputs, scores = (
            {name: array[steps] for name, array in group.items()}
            for group in (self.inputs, self.outputs, self.scores)
        )
        return Trace(inputs, self.episode_start[steps], outputs, scores)

    @staticmethod
    def join(parts: Sequence[Trace]) -> Trace:
        return Trace(
            concatenate([part.inputs for part in parts]),
            np.concatenate([part.episode_start for part in parts]),
            concatenate([part.outputs for part in parts]),
            concatenate([part.scores for part in parts]),
        )

    def save(self, path: Path) -> None:
        scores = {_SCORES + name: array for name, array in self.scores.items()}
        write_arrays(path, {**self.inputs, EPISODE_START: self.episode_start, **self.outputs, **scores})

    @classmethod
    def load(cls, path: Path, signature: Signature) -> Trace:
        """Extra outputs may be absent, and so may noise, which is then neutral."""
        arrays = read_arrays(path)
        try:
            return _from_arrays(arrays, signature)
        except InputError as error:
            raise InputError(f"{path} is not a trace of this policy: {error}") from error


def concatenate(groups: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def _from_arrays(arrays: Arrays, signature: Signature) -> Trace:
    start = TensorSpec(EPISODE_START, Role.EXTRA, "bool", ())
    needed = [start, *(spec for spec in signature.step_inputs if not spec.noise)]
    needed += signature.having(Role.ACTION) or signature.step_outputs
    if missing := [spec.name for spec in needed if spec.name not in arrays]:
        raise InputError(f"it lacks {', '.join(missing)}, and holds {', '.join(arrays) or 'nothing'}.")
    episode_start = as_rows(start, arrays[EPISODE_START])
    if not len(episode_start) or (signature.state_pairs and not episode_start[0]):
        raise InputError("its first step must start an episode.")
    for spec in signature.having(Role.NOISE):
        arrays.setdefault(spec.name, spec.zeros(len(episode_start)) + np.float32(spec.neutral))
    inputs, outputs = (
        {spec.name: as_rows(spec, arrays[spec.name]) for spec in side if spec.name in arrays}
        for side in (signature.step_inputs, signature.step_outputs)
    )
    if any(len(array) != len(episode_start) for array in (inputs | outputs).values()):
        raise InputError(f"its arrays differ in length from {EPISODE_START}.")
    scores = {name: arrays[_SCORES + name] for name in outputs if _SCORES + name in arrays}
    for name, array in scores.items():
        if array.dtype.kind != "f" or array.shape[:-1] != outputs[name].shape or not array.size:
            raise InputError(f"the scores of {name} do not fit it.")
    return Trace(inputs, episode_start, outputs, scores)
