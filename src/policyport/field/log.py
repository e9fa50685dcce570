"""A log from the field, which may be rounded, hold gaps, lack actions and start in mid-episode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.signature import EPISODE_START, Role, TensorSpec
from policyport.contract.spaces import Leaf
from policyport.contract.trace import Arrays
from policyport.contract.values import as_rows
from policyport.field.rounding import slack_of
from policyport.files.columns import EPISODE, POLICY_ID, TIME, Columns

ACTION = "action"  # all of the action's tensors, side by side
_SAMPLE = 4096  # steps


@dataclass(frozen=True)
class Log:
    """Each array is [steps, elements]. A gap in a reading is filled with the one before it."""

    values: Arrays  # by input, and under ACTION any actions, in float32, with their gaps
    slack: Arrays  # of each array of floats: how far the true number may lie from it
    starts: np.ndarray  # whether each step starts an episode
    is_open: np.ndarray  # the steps whose own inputs are not known
    states_first_start: bool = True
    gaps: Arrays = field(default_factory=dict)  # where a number was missing, for the arrays that lack any
    rounding: str = ""  # in words
    times: np.ndarray | None = None
    policy_id: str = ""
    lacks_noise: bool = False  # so neutral noise stands in

    def __len__(self) -> int:
        return len(self.starts)

    def part(self, start: int, stop: int) -> Log:
        values, slack = (
            {name: x[start:stop] for name, x in group.items()} for group in (self.values, self.slack)
        )
        return Log(values, slack, self.starts[start:stop], self.is_open[start:stop], self.states_first_start)

    def episode_starts(self) -> np.ndarray:
        """Give for each step the first step of its episode."""
        return np.maximum.accumulate(np.where(self.starts, np.arange(len(self)), 0))


def read_log(columns: Columns, extras: Sequence[TensorSpec] = ()) -> Log:
    """Read the table's steps, with the outputs `extras` behind the actions.

    Raises:
        InputError: The table lacks an input, or holds no step.
    """
    manifest, found = columns.manifest, columns.tensors()
    inputs, actions = manifest.signature.step_inputs, manifest.signature.having(Role.ACTION)
    has_actions = any(spec.name in found for spec in actions)
    for spec in (*inputs, *(actions if has_actions else ())):
        if spec.name not in found and not spec.noise:
            raise columns.lacking(spec)
    if not (steps := len(next(iter(found.values())))):
        raise InputError(f"{columns.table.path} holds no step.")
    given = {x.name: found[x.name].reshape(steps, -1) for x in inputs if x.name in found}
    floats = [x.name for x in inputs if x.name in found and x.dtype == "float32"]
    if has_actions:
        given[ACTION] = np.hstack([found[x.name].reshape(steps, -1) for x in (*actions, *extras)])
        floats.append(ACTION)
    slack, rounding = slack_of({name: given[name] for name in floats})
    values, gaps, spaces = {}, {}, manifest.spaces_by_name()
    for spec in inputs:
        if spec.name not in given:
            values[spec.name] = np.broadcast_to(np.float32(spec.neutral), (steps, spec.zeros(1).size))
            continue
        values[spec.name], missing = _filled(spec, given.pop(spec.name), spaces.get(spec.name))
        if missing.any():
            gaps[spec.name] = missing
            if spec.name in slack:
                slack[spec.name] = np.where(missing, spread_of(values[spec.name]), slack[spec.name])
    is_open = np.any([np.zeros(steps, bool), *(x.any(axis=1) for x in gaps.values())], axis=0)
    is_open[-1] |= columns.table.may_be_cut
    numbers = found.get(EPISODE, np.zeros(steps))
    starts = np.nan_to_num(found.get(EPISODE_START, np.append(0, numbers[1:] != numbers[:-1]))) != 0
    log = Log(values, slack, starts, is_open, EPISODE_START in found, gaps, rounding, found.get(TIME))
    if has_actions:
        missing = ~np.isfinite(given[ACTION])
        values[ACTION] = given[ACTION].astype(np.float32)
        gaps |= {ACTION: missing} if missing.any() else {}
    lacks_noise = any(spec.noise and spec.name not in found for spec in inputs)
    return replace(log, policy_id=columns.table.texts.get(POLICY_ID, "").strip(), lacks_noise=lacks_noise)


def spread_of(values: np.ndarray) -> np.ndarray:
    """Give the slack of each element where its number is not known at all."""
    sample = values[:: len(values) // _SAMPLE + 1]
    return np.nan_to_num(sample, posinf=0, neginf=0).std(axis=0, dtype=float).astype(np.float32)


def _filled(spec: TensorSpec, rows: np.ndarray, space: Leaf | None) -> tuple[np.ndarray, np.ndarray]:
    """Fill the gaps, and check the rest against the input's type. Also says where the gaps were."""
    with np.errstate(over="ignore"):
        missing = (
            ~np.isfinite(rows.astype(np.float32, copy=False))
            if rows.dtype.kind == "f"
            else np.zeros((1, 1), bool)
        )
    if missing.any():
        if space:  # a lidar's "no return" is a reading
            missing &= (rows != np.ravel(space.low)) & (rows != np.ravel(space.high))
        steps = np.arange(len(rows), dtype=np.int32)[:, np.newaxis]
        before = np.maximum.accumulate(
            np.where(missing, (~missing).argmax(axis=0).astype(np.int32), steps), axis=0
        )
        rows = np.where(missing.all(axis=0), 0, np.take_along_axis(rows, before, axis=0))
    return as_rows(spec, rows.reshape(-1, *spec.shape), space).reshape(len(rows), -1), missing
