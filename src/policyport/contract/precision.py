"""What the manifest says of a file in lower precision, with the rule by which it was accepted."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from policyport.contract import fields

FLOAT32, FLOAT16, INT8 = "float32", "float16", "int8"
DEFAULT_MAX_LOSS = 0.03


@dataclass(frozen=True)
class Precision:
    name: str  # that was asked for
    layers: dict[str, str]  # that each has
    max_error: float  # of the actions, on the steps that are stored for the file
    max_loss: float | None = None  # of return, where it was accepted by that

    @classmethod
    def from_json(cls, data: Any) -> Precision:
        max_loss = None if data["max_loss"] is None else _limit(data["max_loss"])
        return cls(
            fields.typed(data["name"], str),
            fields.text_map(data["layers"]),
            _limit(data["max_error"]),
            max_loss,
        )


def steps_file(target: str) -> str:
    """Name the trace of real steps on which `max_error` holds for `target`."""
    return f"precision/{target}.npz"


def _limit(value: Any) -> float:
    if not 0 < (limit := float(value)) < math.inf:
        raise ValueError(f"a limit of {limit} is impossible")
    return limit
