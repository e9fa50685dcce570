"""Facts that a policy's files lack, which the user gives with `--set name=value`."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from policyport.contract.errors import InputError, as_input_error

T = TypeVar("T")
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    example: str  # of a value, as it is typed
    parse: Callable[[Any], T]  # takes the typed text, or the value itself

    def read(self, settings: Settings) -> T | None:
        if self.name not in settings:
            return None
        value = settings[self.name]
        with as_input_error(f"--set {self.name}={value} cannot be read", f"Write it like {self}."):
            return self.parse(value)

    def __str__(self) -> str:
        return f"--set {self.name}={self.example}"


def refuse_unknown(settings: Settings, known: Iterable[Setting[Any]], subject: str) -> None:
    names = sorted(setting.name for setting in known)
    if unknown := [str(name) for name in settings if name not in names]:
        raise InputError(
            f"Unknown setting {', '.join(unknown)}. For {subject}, --set takes: {', '.join(names)}."
        )


def text(value: Any) -> str:
    return str(value).strip()


def numbers(value: Any) -> np.ndarray:
    if isinstance(value, str):
        value = ast.literal_eval(re.sub(r"\binf\b", "1e999", value.strip()))
    return np.asarray(value, float)


def bounds(value: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = map(numbers, value) if isinstance(value, (tuple, list)) else numbers(value)
    if not np.all(low < high):
        raise ValueError("the low bound comes first, and must be below the high one")
    return np.asarray(low), np.asarray(high)


def lengths(value: Any) -> tuple[int, ...]:
    given = numbers(value).ravel()
    if not given.size or (given < 1).any() or (given % 1).any():
        raise ValueError("each length must be a whole number above zero")
    return tuple(map(int, given))


OBSERVATION_BOUNDS = Setting("observation_bounds", "0,1000", bounds)
ACTION = Setting("action", "NAME", text)
ACTION_BOUNDS = Setting("action_bounds", "-2,2", bounds)
ACTION_BRANCHES = Setting("action_branches", "3,2", lengths)
AGENT = Setting("agent", "player_1", text)
FOR_BARE_NETWORKS = (ACTION, ACTION_BOUNDS, ACTION_BRANCHES)
