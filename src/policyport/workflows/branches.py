"""Giving the checks a view of a policy's branches, and a copy of each target in which to force them."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from policyport import targets
from policyport.contract.branches import Forced
from policyport.contract.trace import Arrays
from policyport.graph.decisions import Decisions
from policyport.runtime.runners import Runner, open_program

_NAME = "forced"


class ForceableTargets:
    def __init__(self, decisions: Decisions, names: Sequence[str]) -> None:
        self._decisions, self._names = decisions, names
        self.sides, self.follow = decisions.sides, decisions.follow

    def forced_targets(self, forced: Forced) -> dict[str, Runner]:
        switches = self._decisions.forcing(forced)
        return {name: partial(_with_more_inputs, runner, switches) for name, runner in self._runners.items()}

    @cached_property
    def _runners(self) -> dict[str, Runner]:
        program, runners = self._decisions.forceable(), {}
        for name in self._names:
            with tempfile.TemporaryDirectory(prefix="policyport-") as folder:
                targets.write_program(name, program, Path(folder), _NAME)
                runners[name] = open_program(name, Path(folder), _NAME)
        return runners


def _with_more_inputs(runner: Runner, more: Arrays, inputs: Mapping[str, np.ndarray]) -> Arrays:
    return runner({**inputs, **more})
