"""A robot's controller: everything between its sensors and the network, and the network and its joints.

Its JSON is both the manifest's `controller` and policyport's own format of settings, into which every other
format is read. Joints are counted in the robot's order.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.records import Positive, from_plain, to_plain

Numbers = tuple[float, ...]
Ranges = tuple[tuple[float, float], ...]
LARGEST = float(np.finfo(np.float32).max)  # stands for no bound, since JSON has no infinity

# The terms that a controller computes, with their widths. Any other is an input of its own.
FIXED_TERMS = {"angular_velocity": 3, "linear_velocity": 3, "gravity": 3, "command": 3, "phase": 2}
JOINT_TERMS = ("joint_position", "joint_velocity")
KNOWN_TERMS = (*FIXED_TERMS, *JOINT_TERMS, "last_action")
MAX_HISTORY, MAX_TERM_SIZE = 1000, 100_000
_MOST_COUNTS = 2**23  # in a phase's cycle; float32 adds two such whole numbers exactly

# An extra output under a limit on the change of the targets, which would hide what the network does.
WANTED = "wanted_action"

_ELEMENTS = {"orientation": "wxyz", **dict.fromkeys(("angular_velocity", "linear_velocity"), "xyz")}
_MEANINGS = {
    "orientation": "the base's quaternion w, x, y, z, from its frame to the world's, whose z is up",
    "angular_velocity": "rad/s about x, y, z of the base's frame: forward, left, up",
    "linear_velocity": "m/s along x, y, z of the base's frame: forward, left, up",
    "joint_position": "rad, or m for a sliding joint, in the order of the joints; no default pose subtracted",
    "joint_velocity": "rad/s, or m/s for a sliding joint, in the order of the joints",
    "command": "m/s forward, m/s to the left, and rad/s of turning to the left",
    "": "each joint's target in rad, or in rad/s for a wheel, in the order of the joints",
}


@dataclass(frozen=True)
class Term:
    """One part of what the network observes: `(value - offset)`, clipped and then scaled."""

    name: str
    size: int  # 0 until the network's width settles it
    scale: Numbers = (1.0,)  # one for each number, or one for all
    offset: Numbers = (0.0,)
    clip: tuple[float, float] | None = None
    scale_first: bool = False
    history: tuple[int, ...] = (0,)  # how many steps old each of its copies is
    joints: tuple[int, ...] = ()
    cycle: float = 0.0  # of a phase, in seconds
    first_step: int = 1  # how far a phase has advanced at an episode's first step
    still_below: float = 0.0  # the length of the command under which a phase is still
    still_at: float | None = None  # the share of the cycle at which it then stands; None gives zeros
    legs: Numbers = (0.0,)  # the share of the cycle by which each leg's phase is ahead
    cos_first: bool = False  # a phase gives each leg's sine, and then each one's cosine
    input: str = ""  # which of the network's inputs takes it, if that has several

    @property
    def width(self) -> int:
        return self.size * len(self.history)

    def advance(self, period: float) -> Fraction:
        """Give the share of a phase's cycle that one step takes. Its state counts in the denominator."""
        return Fraction(period / self.cycle).limit_denominator(_MOST_COUNTS) % 1

    @property
    def has_legs(self) -> bool:
        """Whether it is a phase that readers of bundles before format 3 do not know."""
        return self.legs != (0.0,) or self.cos_first or self.still_at is not None


@dataclass(frozen=True)
class Action:
    """The network's output is clipped, which is the last action, and then scaled, offset and limited."""

    joints: tuple[int, ...]  # the one that each number drives; any other holds its default position
    scale: Numbers
    offset: Numbers
    clip: Ranges | None = None
    target_limits: Ranges | None = None
    max_target_change: Numbers | None = None  # in one step; an episode starts from the resting targets


@dataclass(frozen=True)
class Controller:
    period: Positive
    default_position: Numbers
    observation: tuple[Term, ...]
    action: Action
    joint_names: tuple[str, ...] | None = None
    stiffness: Numbers | None = None
    damping: Numbers | None = None
    torque_limits: Numbers | None = None
    position_limits: Ranges | None = None  # for the caller: the action is not held to them
    command_limits: Ranges | None = None
    wheels: tuple[int, ...] = ()  # the joints whose targets are velocities
    motors: tuple[int, ...] | None = None  # each joint's number on the robot's bus, where that is another
    history_layout: Literal["term", "time"] = "term"  # each term's copies together, or each step's terms
    history_fill: Literal["first", "zeros"] = "first"  # what an episode's history starts as

    def __post_init__(self) -> None:
        if problem := next(self._problems(), None):
            raise InputError(f"The controller {problem}. Correct its settings.")

    def _problems(self) -> Iterator[str]:
        terms, count, action = self.observation, self.joint_count, self.action
        for_each = (
            self.joint_names,
            self.stiffness,
            self.damping,
            self.torque_limits,
            self.position_limits,
            self.motors,
        )
        if {len(x) for x in for_each if x} - {count} or {
            len(x) for x in (action.scale, action.offset, action.max_target_change or action.scale)
        } != {len(action.joints)}:
            yield "has lists that differ in length from its joints"
        if not {*self.wheels, *action.joints, *(joint for x in terms for joint in x.joints)} <= {
            *range(count)
        }:
            yield "names a joint that it does not have"
        for term in terms:
            if term.size > MAX_TERM_SIZE or (
                term.size and {len(term.scale), len(term.offset)} - {1, term.size}
            ):
                yield f"gives {term.name} {term.size} numbers: over {MAX_TERM_SIZE:,}, or not its scale's"
            if term.name == "phase" and term.size != 2 * len(term.legs):
                yield f"gives a phase {term.size} numbers, and not two for each leg"
            if term.name == "orientation" and term.size != 4:
                yield "has a term orientation, which as the base's quaternion has size 4"
            if term.name not in KNOWN_TERMS and any(
                x.name == term.name and x.size != term.size for x in terms
            ):
                yield f"has two inputs {term.name} of different sizes"
            if self.history_layout == "time" and any(
                x.input == term.input and x.history != term.history for x in terms
            ):
                yield "has a history by time, but its terms differ in their history"

    @property
    def joint_count(self) -> int:
        return len(self.default_position)

    @property
    def width(self) -> int | None:
        """How many numbers the network takes, once each term's size is known."""
        return sum(x.width for x in self.observation) if all(x.size for x in self.observation) else None

    @property
    def observation_space(self) -> spaces.Dict:
        sizes = {"orientation": 4, "angular_velocity": 3, **dict.fromkeys(JOINT_TERMS, self.joint_count)}
        inputs = (x for x in self.observation if x.name == "linear_velocity" or x.name not in KNOWN_TERMS)
        sizes |= {"command": 3, **{term.name: term.size for term in inputs}}
        return spaces.Dict({name: spaces.box((size,)) for name, size in sizes.items()})

    @property
    def action_space(self) -> spaces.Box:
        return spaces.box((self.joint_count,))

    @property
    def resting_targets(self) -> np.ndarray:
        """Give each joint's default position, and each wheel's velocity at rest."""
        return np.where(np.isin(range(self.joint_count), self.wheels), 0.0, self.default_position)

    @property
    def joint_labels(self) -> tuple[str, ...]:
        return self.joint_names or tuple(f"joint {number}" for number in range(self.joint_count))

    def element_names(self, sensor: str) -> tuple[str, ...]:
        """Name the numbers of a sensor, or with "" those of the action, where they have names."""
        if sensor in (*JOINT_TERMS, ""):
            return self.joint_names or ()
        return ("forward", "sideways", "turn") if sensor == "command" else tuple(_ELEMENTS.get(sensor, ()))

    @staticmethod
    def meaning(sensor: str) -> str:
        """Give the units, frame and order of a sensor, or with "" those of the action."""
        return _MEANINGS.get(sensor, "as training computed this term, before its scale and clip")

    def action_behind(self, change: np.ndarray) -> np.ndarray:
        """Say how much the network's action differs where the joint targets differ by a small `change`."""
        scale = np.array(self.action.scale)
        return change[..., list(self.action.joints)] / np.where(scale == 0, np.inf, scale)

    def with_sizes(self, sizes: Mapping[str, int]) -> Controller:
        """Settle the sizes of the terms that `sizes` names."""
        terms = tuple(replace(term, size=sizes.get(term.name, term.size)) for term in self.observation)
        return replace(self, observation=terms)

    def usual_term(self, name: str, joints: Sequence[int] = ()) -> Term:
        """Give a term with all that its name implies, and for a term of joints those `joints`."""
        joints = tuple(joints or self.action.joints) if name in JOINT_TERMS else ()
        size = len(self.action.joints) if name == "last_action" else FIXED_TERMS.get(name, len(joints))
        resting = [self.default_position[joint] for joint in joints] if name == "joint_position" else [0.0]
        return Term(name, size, offset=one_for_all(resting), joints=joints)

    def list_widths(self) -> str:
        copies = [f" × {len(x.history)}" if len(x.history) > 1 else "" for x in self.observation]
        return ", ".join(
            f"{x.name} {x.size or '?'}{n}" for x, n in zip(self.observation, copies, strict=True)
        )

    def to_json(self) -> dict[str, Any]:
        action = {key: x for key, x in to_plain(self.action).items() if x or key != "max_target_change"}
        last = {"observation": list(map(self._term_json, self.observation)), "action": action}
        return {key: value for key, value in to_plain(self).items() if key not in last} | last

    def _term_json(self, term: Term) -> dict[str, Any]:
        """Leave out what reading would fill in."""
        usual = to_plain(
            replace(self.usual_term(term.name, term.joints), joints=self.usual_term(term.name).joints)
        )
        needed = ("name",) if term.name in KNOWN_TERMS else ("name", "size")
        given = {key: value for key, value in to_plain(term).items() if key in needed or value != usual[key]}
        return {key: x[0] if key in ("scale", "offset") and len(x) == 1 else x for key, x in given.items()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Controller:
        """Read what `to_json` gave. What a person typed is read by `robots.formats.own`."""
        bare, terms = from_plain(data | {"observation": []}, cls), []
        for given in data["observation"]:
            lists = {key: np.ravel(given[key]).tolist() for key in given.keys() & {"scale", "offset"}}
            usual = bare.usual_term(given["name"], given.get("joints", ()))
            terms.append(from_plain(to_plain(usual) | given | lists, Term))
        return replace(bare, observation=tuple(terms))


def one_for_all(values: Sequence[float]) -> Numbers:
    return (values[0],) if len(set(values)) == 1 else tuple(values)
