"""What the manifest says of a file in lower precision, with the rule by which it was accepted."""

from __future__ import annotations

from dataclasses import dataclass

from policyport.contract.records import Positive

FLOAT32, FLOAT16, INT8 = "float32", "float16", "int8"
INT8_WEIGHTS = "int8 weights"  # a layer whose inputs keep more than 8 bits
DEFAULT_MAX_LOSS = 0.03


@dataclass(frozen=True)
class Precision:
    name: str  # that most of the weights have
    layers: dict[str, str]  # that each has
    max_error: Positive  # of the actions, on the steps that are stored for the file
    max_loss: Positive | None = None  # of return, where it was accepted by that


def steps_file(target: str) -> str:
    """Name the trace of real steps on which `max_error` holds for `target`."""
    return f"precision/{target}.npz"
