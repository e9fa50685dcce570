"""Driving a learner to its last step: scoring it, keeping its best weights, and saving its run on the way."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from policyport.bundle.commit import flush
from policyport.contract.errors import as_input_error
from policyport.files.arrays import read_arrays, write_arrays
from policyport.learn.learner import Learner, Run

_SCORINGS = 20
_SECONDS_BETWEEN_SAVES = 1.0
_SAVING_SHARE = 0.05  # of the time, at most: a large replay buffer is saved less often
_MEMORY = "memory/"


@dataclass(frozen=True)
class Checkpoint:
    """One file, replaced whole, so a run that is killed at any moment leaves one consistent state."""

    path: Path

    def save(self, run: Run) -> None:
        arrays = {x.name: np.asarray(getattr(run, x.name)) for x in fields(run) if x.name != "memory"}
        partial = self.path.with_suffix(f".{os.getpid()}.partial")
        write_arrays(partial, arrays | {_MEMORY + name: array for name, array in run.memory.items()})
        flush(partial)
        partial.replace(self.path)

    def load(self, fresh: Run) -> Run:
        """The saved run, or `fresh` if there is none."""
        self._sweep()
        if not self.path.exists():
            return fresh
        with as_input_error(f"The interrupted run in {self.path} cannot be resumed", "Remove that file."):
            arrays = read_arrays(self.path)
            memory = {x.removeprefix(_MEMORY): arrays.pop(x) for x in list(arrays) if x.startswith(_MEMORY)}
            saved: dict[str, Any] = {name: x if x.ndim else x.item() for name, x in arrays.items()}
            run = Run(memory=memory, **saved)
            if (run.weights.shape, run.optimizer.shape) != (fresh.weights.shape, fresh.optimizer.shape):
                raise ValueError("its weights are not this policy's")
        return run

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self._sweep()

    def _sweep(self) -> None:
        for partial in self.path.parent.glob(f"{self.path.stem}.*.partial"):
            partial.unlink(missing_ok=True)


def drive(learner: Learner, checkpoint: Checkpoint, show: Callable[[Learner], None]) -> None:
    run, steps, next_save = learner.run, learner.plan.steps, 0.0
    if run.scored_step < 0:
        run.first_score = _score(learner)
    while run.step < steps:
        learner.learn(min(learner.STRIDE, steps - run.step))
        if run.step * _SCORINGS // steps > run.scored_step * _SCORINGS // steps:
            _score(learner)
        if (start := time.monotonic()) >= next_save or run.step >= steps:
            checkpoint.save(run)
            next_save = start + max(_SECONDS_BETWEEN_SAVES, (time.monotonic() - start) / _SAVING_SHARE)
        show(learner)


def _score(learner: Learner) -> float:
    """Of equally good weights the later are kept, as they have seen more."""
    run, score = learner.run, learner.score()
    if np.isfinite(score) and not learner.SIGN * score < learner.SIGN * run.best_score:
        run.best_weights, run.best_score, run.best_step = run.weights, score, run.step
    run.scored_step = run.step
    return score
