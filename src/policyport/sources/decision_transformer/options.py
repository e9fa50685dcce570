"""The keywords of `export` that this source takes."""

import math
import numbers
from dataclasses import dataclass
from pathlib import Path

from policyport.contract.errors import InputError
from policyport.sources.base import Options

TASKS = ("step", "reinforcement-learning", "feature-extraction")
DEFAULT_CONTEXT = 20
DEFAULT_RETURN_SCALE = 1000.0
_LONGEST_CONTEXT = 2048  # attention takes memory by its square


@dataclass(frozen=True)
class TransformerOptions(Options):
    weights: Path | None = None
    task: str | None = None
    context: int | None = None
    return_scale: float | None = None

    def __post_init__(self) -> None:
        context, scale = self.context, self.return_scale
        if self.task not in (None, *TASKS):
            raise InputError(f"Unknown task {self.task!r}. Choose from: {', '.join(TASKS)}.")
        if context is not None and not (
            isinstance(context, numbers.Integral) and 1 <= context <= _LONGEST_CONTEXT
        ):
            raise InputError(
                f"--context must be a whole number from 1 to {_LONGEST_CONTEXT}, not {context!r}. "
                "Pass the number of steps that the model saw in training."
            )
        if scale is not None and not (isinstance(scale, numbers.Real) and 0 < scale < math.inf):
            raise InputError(
                f"--return-scale must be a number above zero, not {scale!r}. "
                "Pass what returns were divided by in training."
            )
