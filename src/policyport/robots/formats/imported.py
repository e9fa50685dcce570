"""What the readers of controllers share."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from policyport.contract.controller import KNOWN_TERMS
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding
from policyport.contract.names import identifiers
from policyport.contract.settings import STILL_BELOW
from policyport.files.slips import meant_by
from policyport.robots.formats.records import Limits, Numbers, Place, Record

T = TypeVar("T")
OWN_FORMAT = (
    "Write the controller in policyport's own format, or leave --controller out to export the network."
)
JOINT_ACTIONS = ("JointPositionAction", "JointVelocityAction")


@dataclass
class Imported:
    """A file's controller in policyport's own format, with what the user should know about it."""

    data: dict[str, Any]
    width: int | None = None  # of one step's terms, where the file states it
    findings: list[Finding] = field(default_factory=list)
    if_too_narrow: str = ""  # what to do, where the format has a known way of losing terms


def in_robot_order(values: Sequence[T], joints: Sequence[int]) -> list[T]:
    """Reorder `values`, whose i-th belongs to the robot's joint `joints[i]`."""
    return [values[index] for index in np.argsort(joints)] if values else []


def input_term(name: str, size: int = 0) -> dict[str, Any]:
    """Make a term that the caller supplies. Its name must not read as one that policyport computes."""
    name = identifiers([name])[0]
    return {"name": f"own_{name}" if name in (*KNOWN_TERMS, "orientation") else name, "size": size}


def refuse_misspelt_term(name: str, known: Iterable[str], present: Collection[str], place: Place) -> None:
    """Any term that is not known becomes an input, so a slip would pass for one."""
    if meant := meant_by(name, known, present):
        raise place.error(f"names the term {name}", f"Is it {meant}? If it is one of your own, rename it.")


class JointAction(Record, kw_only=True):
    scale: Numbers = Numbers(1.0)
    offset: Numbers = Numbers(0.0)
    clip: Limits = Limits()


class JoinedActions:
    """Isaac Lab's terms of joint positions and velocities, which take the network's output in turn."""

    def __init__(self) -> None:
        action: dict[str, list[Any]] = {"joints": [], "scale": [], "offset": [], "target_limits": []}
        self.data: dict[str, Any] = {"action": action, "wheels": []}

    def add(self, kind: str, given: JointAction, joints: Sequence[int]) -> None:
        action, count = self.data["action"], len(joints)
        action["joints"] += joints
        action["scale"] += given.scale.each(count)
        action["offset"] += given.offset.each(count)
        action["target_limits"] += given.clip.each(count) or [(-math.inf, math.inf)] * count
        self.data["wheels"] += joints if "Velocity" in kind else []


def require_joint_action(kind: str, as_written: object, place: Place) -> None:
    if kind not in JOINT_ACTIONS:
        fix = f"Only {' and '.join(JOINT_ACTIONS)} are read. Leave --controller out to export the network."
        raise place.error(f"is an unknown action, {as_written}", fix)


def gait_phase(cycle: float | None, first_step: int, facts: Facts) -> dict[str, Any]:
    """Make the term that Unitree's projects call `gait_phase`."""
    where = (
        "unitree_rl_mjlab's gait_phase is zero under a command shorter than 0.1, and unitree_rl_lab's never "
        "is, which is 0. Forks do either, and their files look alike. See the function in your training "
        "code."
    )
    still_below = facts.settle(STILL_BELOW, where, possible=(0, 0.1))
    return {"name": "phase", "cycle": cycle, "first_step": first_step, "still_below": still_below or None}
