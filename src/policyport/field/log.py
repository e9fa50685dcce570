"""A log from the field, which may be rounded, hold gaps, lack actions and start in mid-episode."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.signature import EPISODE_START, Role, TensorSpec
from policyport.contract.spaces import Leaf
from policyport.contract.trace import Arrays
from policyport.contract.values import as_rows
from policyport.files.columns import POLICY_ID, TIME, Columns

ACTION = "action"  # all of the action's tensors, side by side
_DECIMALS, _DIGITS = range(2, 8), range(3, 8)  # with fewer, numbers are more likely exact than rounded
_FEWEST_VALUES = 20  # different ones, from which rounding can be told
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


def read_log(columns: Columns) -> Log:
    """Raises InputError if the table lacks an input, or holds no step."""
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
        given[ACTION] = np.hstack([found[x.name].reshape(steps, -1) for x in actions])
        floats.append(ACTION)
    slack, rounding = _slack({name: given[name] for name in floats})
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
    starts = np.nan_to_num(found.get(EPISODE_START, np.zeros(steps))) != 0
    log = Log(values, slack, starts, is_open, EPISODE_START in found, gaps, rounding, found.get(TIME))
    if has_actions:
        missing = ~np.isfinite(given[ACTION])
        values[ACTION] = np.where(missing, np.nan, given[ACTION]).astype(np.float32)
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


def _slack(arrays: Arrays) -> tuple[Arrays, str]:
    """Find how each array was rounded. One with few values, as a command has, counts as like the rest."""
    samples = {name: x[:: len(x) // _SAMPLE + 1, :_SAMPLE] for name, x in arrays.items()}
    samples = {name: x[np.isfinite(x) & (x != 0)].astype(float) for name, x in samples.items()}
    found = {name: _rounding(x) for name, x in samples.items() if len(np.unique(x)) >= _FEWEST_VALUES}
    usual = max(filter(None, found.values()), default=None)
    slack, words = {}, set()
    for name, array in arrays.items():
        is_alike = usual and _is_rounded(samples[name], *usual)
        count, unit = found.get(name, usual if is_alike else None) or (0, "")
        half = np.array(0.5 * 10.0**-count if unit else 0, np.float32)
        if unit == "digits":
            half = half * _decade_above(np.nan_to_num(array, posinf=0, neginf=0)).astype(np.float32)
        slack[name] = np.broadcast_to(half, array.shape)
        words |= {f"{count} {unit}"} if unit else set()
    return slack, " or ".join(sorted(words))


def _rounding(numbers: np.ndarray) -> tuple[int, str] | None:
    if _is_rounded(numbers, _DECIMALS[0] - 1, "decimals"):
        return None
    fitting = (
        next(((count, unit) for count in counts if _is_rounded(numbers, count, unit)), None)
        for unit, counts in (("decimals", _DECIMALS), ("digits", _DIGITS))
    )
    # Where both fit, the coarser at a typical number is the one that was applied.
    typical = float(np.log10(_decade_above(np.median(np.abs(numbers)))))
    return min(filter(None, fitting), key=lambda x: x[0] - (typical if x[1] == "digits" else 0), default=None)


def _is_rounded(numbers: np.ndarray, count: int, unit: str) -> bool:
    step = 10.0**-count * (_decade_above(numbers) if unit == "digits" else 1)
    with np.errstate(over="ignore"):
        return np.array_equal(
            (np.round(numbers / step) * step).astype(np.float32), numbers.astype(np.float32)
        )


def _decade_above(numbers: np.ndarray) -> np.ndarray:
    return 10.0 ** (np.floor(np.log10(np.maximum(np.abs(numbers), 1e-30))) + 1)
