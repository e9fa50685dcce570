"""How a robot walked in a scene."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from policyport.contract.findings import Finding, warning

DEFAULT_COMMAND, DEFAULT_SECONDS = (0.5, 0.0, 0.0), 10.0
_STILL = 0.25  # a robot that covers less of the commanded distance stands


@dataclass(frozen=True)
class Walk:
    """One episode. Distances are in metres, along and to the left of the first heading."""

    command: tuple[float, ...]
    seconds: float
    fell: bool
    tracking_error: float  # the mean distance of its velocity from the commanded one, in m/s
    turning_error: float  # likewise, in rad/s
    path: list[tuple[float, float]]

    @property
    def stood_still(self) -> bool:
        wanted = math.hypot(*self.command[:2]) * self.seconds
        return (
            not self.fell
            and max(math.hypot(*place) for place in self.path) < _STILL * wanted
            and not self.command[2]
        )


def summary(walks: Sequence[Walk]) -> dict[str, Any]:
    """Count the falls, and list the rest by episode."""
    return {
        "command": list(walks[0].command),
        "falls": sum(walk.fell for walk in walks),
        "forward": [walk.path[-1][0] for walk in walks],
        "sideways": [walk.path[-1][1] for walk in walks],
        "tracking_error": [walk.tracking_error for walk in walks],
        "turning_error": [walk.turning_error for walk in walks],
        "seconds": [walk.seconds for walk in walks],
    }


def walk_warnings(walks: Sequence[Walk], scene: str) -> list[Finding]:
    fallen, still = [walk for walk in walks if walk.fell], [walk for walk in walks if walk.stood_still]
    fix = "Check that the settings, the network and the scene belong together, and the order of the joints."
    if fallen:
        seconds = min(walk.seconds for walk in fallen)
        text = f"The robot fell in {len(fallen)} of {len(walks)} walks in {scene}, after {seconds:.1f} s."
        return [warning("robot-fell", text, fix)]
    if still:
        metres = math.hypot(*still[0].path[-1])
        text = f"The robot stands still in {scene}: it went {metres:.2f} m in {still[0].seconds:g} s."
        return [warning("robot-stands-still", text, fix)]
    return []
