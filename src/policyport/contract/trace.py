"""trace.npz: consecutive steps, with the inputs of each and what the original did on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

TRACE_FILE = "trace.npz"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Trace:
    inputs: Arrays
    episode_start: np.ndarray
    outputs: Arrays = field(default_factory=dict)
    # By action name: the original's score of each choice along a last axis, to tell a tie from a fault.
    scores: Arrays = field(default_factory=dict)
    # `take` and `join` drop the following two, which belong to a whole trace.
    # Of a sampling policy: further steps, whose noise is not neutral.
    drawn: Trace | None = None
    # The observations that came in float64, as they were before they were rounded into `inputs`.
    unrounded: Arrays = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.episode_start)

    def episodes(self) -> list[np.ndarray]:
        """The step numbers of each episode."""
        return np.split(np.arange(len(self)), np.flatnonzero(self.episode_start[1:]) + 1)

    def is_finite(self) -> np.ndarray:
        """Say for each step whether its inputs hold no infinity."""
        return np.all([np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in self.inputs.values()], axis=0)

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


def concatenate(groups: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
