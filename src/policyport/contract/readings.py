"""Where a policy's readings usually lie, which a bundle keeps in order to judge a log by it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract.reference import InputStatistics
from policyport.contract.signature import Role, Signature
from policyport.contract.trace import Trace

_MOST_ELEMENTS = 1024  # so that an image has none
_NEARLY_ALWAYS = 0.98


@dataclass(frozen=True)
class UsualReadings:
    """Each list has a number for each element of one input."""

    mean: list[float]
    std: list[float]
    is_from_normalizer: bool  # which has seen all of training. Otherwise these two are from episodes too.
    # From the episodes that the export played or was given, if any:
    low: list[float] | None = None
    high: list[float] | None = None
    moving: list[int] | None = None  # the elements that change in nearly every step


def usual_readings(
    signature: Signature, normalizers: Mapping[str, InputStatistics], real: Trace | None
) -> dict[str, UsualReadings]:
    """Sum up each observation of floats of which `normalizers` or the `real` steps tell anything."""
    found = {}
    for spec in signature.having(Role.OBSERVATION):
        if spec.dtype != "float32" or min(spec.shape, default=1) < 1 or spec.zeros(1).size > _MOST_ELEMENTS:
            continue
        known, played = normalizers.get(spec.name), dict[str, Any]()
        moments = [np.broadcast_to(x, (1, *spec.shape)) for x in (known.mean, known.std)] if known else []
        if real and len(real) > 1:
            rows = np.nan_to_num(real.inputs[spec.name].reshape(len(real), -1), posinf=0, neginf=0).astype(
                float
            )
            moments = moments or [rows.mean(axis=0), rows.std(axis=0)]
            moving = np.flatnonzero((np.diff(rows, axis=0) != 0).mean(axis=0) >= _NEARLY_ALWAYS).tolist()
            played = {"low": _short(rows.min(axis=0)), "high": _short(rows.max(axis=0)), "moving": moving}
        if moments:
            found[spec.name] = UsualReadings(_short(moments[0]), _short(moments[1]), bool(known), **played)
    return found


def _short(numbers: np.ndarray) -> list[float]:
    return [float(f"{x:.6g}") for x in np.nan_to_num(numbers).flat]
