"""A robot's controller: everything between its sensors and the network, and the network and its joints.

Its JSON is both the manifest's `controller` and policyport's own format of settings, into which every other
format is read. Joints are counted in the robot's order.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from policyport.contract import settings, spaces
from policyport.contract.sections import Numbers, Ranges, Section, duration, joint_names, whole_number

# The terms that a controller computes, with their widths. Any other is an input of its own.
FIXED_TERMS = {"angular_velocity": 3, "linear_velocity": 3, "gravity": 3, "command": 3, "phase": 2}
JOINT_TERMS = ("joint_position", "joint_velocity")
KNOWN_TERMS = (*FIXED_TERMS, *JOINT_TERMS, "last_action")
MAX_HISTORY, MAX_TERM_SIZE = 1000, 100_000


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
    still_below: float = 0.0  # the length of the command under which a phase gives zeros
    input: str = ""  # which of the network's inputs takes it, if that has several

    @property
    def width(self) -> int:
        return self.size * len(self.history)


@dataclass(frozen=True)
class Action:
    """The network's output is clipped, which is the last action, and then scaled, offset and limited."""

    joints: tuple[int, ...]  # the one that each number drives; any other holds its default position
    scale: Numbers
    offset: Numbers
    clip: Ranges | None = None
    target_limits: Ranges | None = None


@dataclass(frozen=True)
class Controller:
    period: float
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
    history_layout: str = "term"  # each term's copies together, or by "time" each step's terms
    history_fill: str = "first"  # what an episode's history starts as: its first reading, or "zeros"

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

    def action_behind(self, change: np.ndarray) -> np.ndarray:
        """Say how much the network's action differs where the joint targets differ by a small `change`."""
        scale = np.array(self.action.scale)
        return change[..., list(self.action.joints)] / np.where(scale == 0, np.inf, scale)

    def with_sizes(self, sizes: Mapping[str, int]) -> Controller:
        """Settle the sizes of the terms that `sizes` names."""
        terms = tuple(replace(term, size=sizes.get(term.name, term.size)) for term in self.observation)
        return Controller.from_json(replace(self, observation=terms).to_json(), "the controller")

    def list_widths(self) -> str:
        return ", ".join(
            f"{x.name} {x.size or '?'}{f' × {len(x.history)}' * (len(x.history) > 1)}"
            for x in self.observation
        )

    def to_json(self) -> dict[str, Any]:
        data = {**asdict(self), "observation": [self._term_json(term) for term in self.observation]}
        last = {key: data.pop(key) for key in ("observation", "action")}
        return json.loads(json.dumps(data | last))

    def _term_json(self, term: Term) -> dict[str, Any]:
        """Leave out what reading would fill in."""
        usual = asdict(Term("", term.size if term.name in KNOWN_TERMS else -1, joints=self.action.joints))
        if term.name == "joint_position":
            usual["offset"] = _alike([self.default_position[joint] for joint in term.joints])
        given = {key: value for key, value in asdict(term).items() if value not in (usual[key], ())}
        return {key: x[0] if key in ("scale", "offset") and len(x) == 1 else x for key, x in given.items()}

    @classmethod
    def from_json(cls, data: Any, origin: str) -> Controller:
        top = Section(data, origin)
        default = top.numbers("default_position")
        count, names = len(default), top.get("joint_names", joint_names, None)
        if names and len(names) != count:
            raise top.error("joint_names", f"has {len(names)} names, but there are {count} joints")
        wheels = top.indices("wheels", names or count, ())
        action = _read_action(top.section("action"), names or count, default, wheels)
        terms = tuple(_read_term(x, names or count, default, action) for x in top.sections("observation"))
        controller = cls(
            top.get("period", duration),
            default,
            terms,
            action,
            names,
            stiffness=top.any_numbers("stiffness", count),
            damping=top.any_numbers("damping", count),
            torque_limits=top.any_numbers("torque_limits", count),
            position_limits=top.ranges("position_limits", count),
            command_limits=top.ranges("command_limits", 3),
            wheels=wheels,
            motors=_read_motors(top, count),
            history_layout=top.get("history_layout", settings.one_of("term", "time"), "term"),
            history_fill=top.get("history_fill", settings.one_of("first", "zeros"), "first"),
        )
        top.refuse_unknown()
        _check_terms(controller, top)
        return controller


def _read_motors(top: Section, count: int) -> tuple[int, ...] | None:
    if (numbers := top.any_numbers("motors", count)) is None:
        return None
    if top.is_typed and len(set(numbers)) < count:
        raise top.error("motors", "lists a motor twice")
    return top.get("motors", lambda _: tuple(map(whole_number, numbers)))


def _read_action(
    given: Section, joints: int | Sequence[str], default: Numbers, wheels: Collection[int]
) -> Action:
    driven = given.indices("joints", joints, tuple(range(len(default))))
    count, resting = len(driven), [0.0 if joint in wheels else default[joint] for joint in driven]
    scale, offset = given.numbers("scale", count), given.numbers("offset", count, resting)
    action = Action(driven, scale, offset, given.ranges("clip", count), given.ranges("target_limits", count))
    given.refuse_unknown()
    return action


def _read_term(given: Section, joints: int | Sequence[str], default: Numbers, action: Action) -> Term:
    name = given.get("name", settings.text)
    own = given.indices("joints", joints, action.joints) if name in JOINT_TERMS else ()
    if name not in KNOWN_TERMS and "size" not in given:
        fix = f"Give its size, to make it an input, or name one of: {', '.join(KNOWN_TERMS)}."
        raise given.error("name", f"is {name}, which is no term that policyport computes", fix)
    usual = len(action.joints) if name == "last_action" else len(own) or FIXED_TERMS.get(name)
    size = given.get("size", whole_number, usual)
    if size is None or usual not in (None, size) or size > MAX_TERM_SIZE:
        raise given.error(
            "size", f"is {size}, but {name} has {usual or f'at most {MAX_TERM_SIZE:,}'} numbers"
        )
    resting = [default[joint] for joint in own] if name == "joint_position" else 0
    scale, offset = (
        _alike(given.numbers(key, size or None, value, per=f"values in {name}"))
        for key, value in (("scale", 1), ("offset", resting))
    )
    term = Term(name, size, scale, offset, (given.ranges("clip", 1) or [None])[0], joints=own)
    term = replace(
        term,
        scale_first=given.get("scale_first", settings.flag, False),
        history=given.get("history", _ages, (0,)),
        input=given.get("input", settings.text, ""),
    )
    if name == "phase":
        term = replace(
            term,
            cycle=given.get("cycle", duration),
            first_step=given.get("first_step", whole_number, 1),
            still_below=given.get("still_below", duration, 0.0),
        )
    given.refuse_unknown()
    return term


def _alike(values: Sequence[float]) -> Numbers:
    return (values[0],) if len(set(values)) == 1 else tuple(values)


def _ages(history: Any) -> tuple[int, ...]:
    """A number stands for that many steps, the oldest first."""
    ages = list(map(whole_number, history)) if isinstance(history, list) else None
    if max(ages or [whole_number(history) - 1]) >= MAX_HISTORY or len(ages or ()) > MAX_HISTORY:
        raise ValueError(f"it is over the limit of {MAX_HISTORY:,} steps")
    return tuple(ages or reversed(range(max(whole_number(history), 1))))


def _check_terms(controller: Controller, top: Section) -> None:
    terms = controller.observation
    if any(term.name == "orientation" and term.size != 4 for term in terms):
        raise top.error("observation", "has a term orientation, which as the base's quaternion has size 4")
    if len({(x.name, x.size) for x in terms if x.name not in KNOWN_TERMS}) > len(
        {x.name for x in terms} - {*KNOWN_TERMS}
    ):
        raise top.error("observation", "has two inputs of one name and different sizes")
    if controller.history_layout == "time" and len({(x.input, x.history) for x in terms}) > len(
        {x.input for x in terms}
    ):
        raise top.error("observation", "has a history by time, but its terms differ in their history")
