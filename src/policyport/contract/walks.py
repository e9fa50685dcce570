"""How a robot walked in a scene."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from policyport.contract.findings import Finding, warning

if TYPE_CHECKING:  # the command line starts without numpy
    from policyport.contract.controller import Controller

DEFAULT_COMMAND, DEFAULT_SECONDS = (0.5, 0.0, 0.0), 10.0
CHECK_THE_PARTS = (
    "Check that the settings, the network and the scene belong together, and the order of the joints."
)
_NO_BOUND = 1e38
_TURN = 0.5  # rad/s, where the settings give no range
_FULL_MARKS = 0.25  # the squared error of speed at which a walk scores 1/e, as in legged_gym
_STILL = 0.25  # a robot that covers less of the commanded distance stands


@dataclass(frozen=True)
class Disturbances:
    """What a real robot adds to a walk."""

    latency: float = 0.0  # seconds from the readings until their targets take effect
    noise: float = 0.0  # on the sensors, as a multiple of what training usually adds
    push: float = 0.0  # m/s that the base gains in each push


@dataclass(frozen=True)
class Walk:
    """One episode. Distances are in metres, along and to the left of the first heading."""

    command: tuple[float, ...]
    seconds: float
    fell: bool
    tracking_error: float  # the mean distance of its velocity from the commanded one, in m/s
    turning_error: float  # likewise, in rad/s
    path: list[tuple[float, float]]
    peak_torque: dict[str, float]  # by joint, in N m
    at_torque_limit: list[str]  # the joints that were asked for more than their motors give
    at_position_limit: list[str]  # and those that reached an end of their range

    @property
    def score(self) -> float:
        """Give the seconds for which it followed its command, less for an error, and nothing for a fall."""
        error = self.tracking_error**2 + self.turning_error**2
        return 0.0 if self.fell else self.seconds * math.exp(-error / _FULL_MARKS)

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
        "peak_torque": {joint: max(x.peak_torque[joint] for x in walks) for joint in walks[0].peak_torque},
        "at_torque_limit": list(dict.fromkeys(joint for x in walks for joint in x.at_torque_limit)),
        "at_position_limit": list(dict.fromkeys(joint for x in walks for joint in x.at_position_limit)),
    }


def other_commands(controller: "Controller") -> list[tuple[float, ...]]:
    """List standing, turning each way, and each end of the command's ranges that the settings give."""
    ranges = list(controller.command_limits or [(0.0, 0.0), (0.0, 0.0), (-_TURN, _TURN)])
    if max(map(abs, ranges[2])) >= _NO_BOUND:
        ranges[2] = (-_TURN, _TURN)
    ends = [(axis, end) for axis, both in enumerate(ranges) for end in both if abs(end) < _NO_BOUND]
    commands = [
        (0.0, 0.0, 0.0),
        *(tuple(end if at == axis else 0.0 for at in range(3)) for axis, end in ends),
    ]
    return [command for command in dict.fromkeys(commands) if command != DEFAULT_COMMAND]


def command_text(command: Sequence[float]) -> str:
    return ",".join(f"{speed:g}" for speed in command)


def other_falls(walks: Sequence[Walk], scene: str) -> list[Finding]:
    fallen = "; ".join(f"{command_text(x.command)} after {x.seconds:.1f} s" for x in walks if x.fell)
    text = f"The robot fell in {scene} at these commands: {fallen}."
    return [warning("robot-fell-on-command", text, "Keep real commands short of those.")] if fallen else []


def walk_warnings(walks: Sequence[Walk], scene: str) -> list[Finding]:
    fallen, still = [walk for walk in walks if walk.fell], [walk for walk in walks if walk.stood_still]
    if fallen:
        seconds = min(walk.seconds for walk in fallen)
        text = f"The robot fell in {len(fallen)} of {len(walks)} walks in {scene}, after {seconds:.1f} s."
        return [warning("robot-fell", text, CHECK_THE_PARTS)]
    if still:
        metres = math.hypot(*still[0].path[-1])
        text = f"The robot stands still in {scene}: it went {metres:.2f} m in {still[0].seconds:g} s."
        return [warning("robot-stands-still", text, CHECK_THE_PARTS)]
    return []
