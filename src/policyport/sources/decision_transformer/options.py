"""The tasks and settings of a Decision Transformer."""

import math
from typing import Any

from policyport.contract.settings import Setting

TASKS = ("step", "reinforcement-learning", "feature-extraction")
_LONGEST_CONTEXT = 2048  # attention takes memory by its square


def _steps(value: Any) -> int:
    if not float(value).is_integer() or not 1 <= float(value) <= _LONGEST_CONTEXT:
        raise ValueError(f"--context must be a whole number from 1 to {_LONGEST_CONTEXT}")
    return int(float(value))


def _divisor(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError("--return-scale must be a number above zero")
    return float(value)


CONTEXT = Setting("context", "20", _steps, "how many steps the model saw at once in training")
RETURN_SCALE = Setting("return_scale", "1000", _divisor, "what training divided returns by")
# With the longest among them, a recording that never fills the window cannot seem to show its length.
COMMON_CONTEXTS = (1, 5, 10, 20, 30, 50, 60, 100, _LONGEST_CONTEXT)
COMMON_RETURN_SCALES = (1, 10, 100, 1000, 10_000)
