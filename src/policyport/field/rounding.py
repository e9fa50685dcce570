"""Telling from a log's numbers how they were rounded."""

from dataclasses import dataclass

import numpy as np

from policyport.contract.trace import Arrays

_FEWEST_VALUES = 20  # different ones, from which rounding can be told
_STEPS, _MOST_COLUMNS = 4096, 512  # that are looked at


@dataclass(frozen=True)
class _Rounding:
    count: int
    unit: str  # decimals, digits or bits

    def step_at(self, numbers: np.ndarray) -> np.ndarray:
        if self.unit == "decimals":
            return np.array(10.0**-self.count)
        base = 10.0 if self.unit == "digits" else 2.0
        places = np.log2 if self.unit == "bits" else np.log10
        return np.asarray(base ** (np.floor(places(np.maximum(np.abs(numbers), 1e-30))) + 1 - self.count))

    def fits(self, numbers: np.ndarray) -> bool:
        step = self.step_at(numbers)
        with np.errstate(over="ignore"):
            return np.array_equal((np.round(numbers / step) * step).astype("f4"), numbers.astype("f4"))


_KINDS = (
    [_Rounding(count, "decimals") for count in range(1, 8)],
    [_Rounding(count, "digits") for count in range(3, 8)],
    [_Rounding(11, "bits")],  # float16
)


def slack_of(arrays: Arrays) -> tuple[Arrays, str]:
    """Give how far each true number may lie from the logged one, and that in words.

    A column with few values, as a command has, counts as like the rest of its array, or else of the log.
    """
    found = {name: _found_in(x[:, :_MOST_COLUMNS]) for name, x in arrays.items()}
    finest = min(filter(None, found.values()), key=lambda x: x.step_at(np.array(0.5)).item(), default=None)
    slack, used = {}, set[_Rounding]()
    for name, array in arrays.items():
        usual = found[name] or (finest if finest and finest.fits(_sample(array[:, :_MOST_COLUMNS])) else None)
        kinds = [_found_in(x) or usual for x in array.T] if array.shape[1] <= _MOST_COLUMNS else [usual]
        columns = array.T[:, :, np.newaxis] if len(kinds) > 1 else [array]
        halves = [
            (kind.step_at(np.nan_to_num(x, posinf=0, neginf=0)) / 2 if kind else np.array(0)).astype("f4")
            for kind, x in zip(kinds, columns, strict=True)
        ]
        slack[name] = np.broadcast_to(
            np.hstack(np.broadcast_arrays(*map(np.atleast_2d, halves))), array.shape
        )
        used.update(filter(None, kinds))
    # A column of like numbers fits both decimals and digits, so the words go by whole arrays where they can.
    named = {*filter(None, found.values())} or used
    return slack, " or ".join(sorted(f"{x.count} {x.unit}" for x in named))


def _sample(array: np.ndarray) -> np.ndarray:
    some = array[:: len(array) // _STEPS + 1]
    return np.asarray(some[np.isfinite(some) & (some != 0)], float)


def _found_in(array: np.ndarray) -> _Rounding | None:
    numbers = _sample(array)
    if len(np.unique(numbers)) < _FEWEST_VALUES or np.array_equal(numbers, numbers.round()):
        return None
    fitting = (next((x for x in kind if x.fits(numbers)), None) for kind in _KINDS)
    # Where several fit, the coarsest at a typical number is the one that was applied.
    typical = np.median(np.abs(numbers))
    return max(filter(None, fitting), key=lambda x: round(np.log(x.step_at(typical).item()), 6), default=None)
