"""policyport's own format of a controller, into which every other format is translated."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from policyport.contract.controller import (
    JOINT_TERMS,
    KNOWN_TERMS,
    MAX_HISTORY,
    MAX_TERM_SIZE,
    Action,
    Controller,
    Term,
    one_for_all,
)
from policyport.robots.formats.records import (
    Count,
    Entry,
    Joints,
    Limits,
    Magnitudes,
    Numbers,
    Record,
    Seconds,
)


class _History(Entry):
    stored_as = Count | list[Count]

    def ages(self) -> tuple[int, ...]:
        """Give how many steps old each copy is. A number stands for that many steps, the oldest first."""
        ages = self.value if isinstance(self.value, list) else range(max(self.value, 1))[::-1]
        if ages[MAX_HISTORY:] or max(ages) >= MAX_HISTORY:
            raise self.place.error(f"is over the limit of {MAX_HISTORY:,} steps")
        return tuple(ages)


class _Term(Record, kw_only=True):
    name: str
    size: Count | None = None
    scale: Numbers = Numbers(1.0)
    offset: Numbers = Numbers()
    clip: Limits = Limits()
    scale_first: bool = False
    history: _History = _History(1)
    joints: Joints = Joints()
    input: str = ""
    cycle: Seconds | None = None
    first_step: Count | None = None
    still_below: Seconds | None = None
    still_at: Numbers = Numbers()
    legs: Numbers = Numbers()
    cos_first: bool = False


class _Action(Record, kw_only=True):
    scale: Numbers
    offset: Numbers = Numbers()
    joints: Joints = Joints()
    clip: Limits = Limits()
    target_limits: Limits = Limits()
    max_target_change: Numbers = Numbers()


class Settings(Record, kw_only=True):
    period: Seconds
    default_position: Numbers
    observation: list[_Term]
    action: _Action
    joint_names: Joints = Joints()
    stiffness: Magnitudes = Magnitudes()
    damping: Magnitudes = Magnitudes()
    torque_limits: Magnitudes = Magnitudes()
    position_limits: Limits = Limits()
    command_limits: Limits = Limits()
    wheels: Joints = Joints()
    motors: Numbers = Numbers()
    history_layout: Literal["term", "time"] = "term"
    history_fill: Literal["first", "zeros"] = "first"


def as_controller(top: Settings) -> Controller:
    default, names = top.default_position.each(), top.joint_names.names()
    count, joints = len(default), f"joints in default_position{top.default_position.place.line}".rstrip(",")
    if names and len(names) != count:
        raise top.joint_names.place.error(f"has {len(names)} names, but there are {count} {joints}")
    motors = top.motors.each(count, joints)
    if len(set(motors)) < len(motors) or any(motor < 0 or motor % 1 for motor in motors):
        raise top.motors.place.error("lists a motor twice, or one that is no whole number")
    wheels, given = top.wheels.among(names or count), top.action
    driven = given.joints.among(names or count) or tuple(range(count))
    size, resting = len(driven), tuple(0.0 if joint in wheels else default[joint] for joint in driven)
    offset, limits = given.offset.each(size) or resting, given.target_limits.each(size)
    if min(changes := given.max_target_change.each(size), default=1) <= 0:
        raise given.max_target_change.place.error("must be above zero")
    bare = Controller(
        top.period,
        default,
        observation=(),
        action=Action(driven, given.scale.each(size), offset, given.clip.each(size), limits, changes or None),
        joint_names=names or None,
        stiffness=top.stiffness.each(count, joints) or None,
        damping=top.damping.each(count, joints) or None,
        torque_limits=top.torque_limits.each(count, joints) or None,
        position_limits=top.position_limits.each(count),
        command_limits=top.command_limits.each(3),
        wheels=wheels,
        motors=tuple(map(int, motors)) or None,
        history_layout=top.history_layout,
        history_fill=top.history_fill,
    )
    return replace(bare, observation=tuple(_term(term, bare, names or count) for term in top.observation))


def _term(given: _Term, controller: Controller, joints: int | Sequence[str]) -> Term:
    name, is_phase = given.name, given.name == "phase"
    usual = controller.usual_term(name, given.joints.among(joints))
    if is_phase and (legs := given.legs.each()):
        usual = replace(usual, legs=legs, size=2 * len(legs))
    if name not in KNOWN_TERMS and given.size is None:
        fix = f"Give its size, to make it an input, or name one of: {', '.join(KNOWN_TERMS)}."
        raise given.place.error(f"is named {name}, which is no term that policyport computes", fix)
    if name in KNOWN_TERMS and given.size not in (None, usual.size):
        raise given.place.error(f"has the size {given.size}, but {name} has {usual.size} numbers")
    if is_phase and not given.cycle:
        raise given.place.error("is a phase with no cycle", "Add it.")
    for_phases = (
        given.cycle,
        given.still_below,
        given.still_at,
        given.legs,
        given.cos_first,
        given.first_step is not None,
    )
    if (given.joints and name not in JOINT_TERMS) or (not is_phase and any(for_phases)):
        raise given.place.error(f"has a key that is only for joints or for a phase, and not for {name}")
    if given.still_at and not given.still_below:
        raise given.place.error("has still_at, but no still_below", "Add it.")
    size = given.size or usual.size
    scale, offset = (
        x.each(min(size, MAX_TERM_SIZE) or None, f"values in {name}") for x in (given.scale, given.offset)
    )
    return replace(
        usual,
        size=size,
        scale=one_for_all(scale),
        offset=one_for_all(offset or usual.offset),
        clip=(given.clip.each(1) or [None])[0],
        scale_first=given.scale_first,
        history=given.history.ages(),
        input=given.input,
        cycle=given.cycle or 0.0,
        first_step=usual.first_step if given.first_step is None else given.first_step,
        still_below=given.still_below or 0.0,
        still_at=given.still_at.each(1, "phases")[0] if given.still_at else None,
        cos_first=given.cos_first,
    )
