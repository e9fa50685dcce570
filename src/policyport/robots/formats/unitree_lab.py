"""The deploy.yaml of unitree_rl_lab and unitree_rl_mjlab."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from policyport.contract.controller import FIXED_TERMS
from policyport.contract.facts import Facts
from policyport.robots.formats.imported import (
    Imported,
    JoinedActions,
    JointAction,
    gait_phase,
    in_robot_order,
    input_term,
    refuse_misspelt_term,
    require_joint_action,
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

_TERMS: dict[str, dict[str, Any]] = {
    "base_ang_vel": {"name": "angular_velocity"},
    "base_lin_vel": {"name": "linear_velocity"},
    "projected_gravity": {"name": "gravity"},
    "velocity_commands": {"name": "command"},
    "keyboard_velocity_commands": {"name": "command"},
    "joint_pos": {"name": "joint_position", "offset": 0},
    "joint_pos_rel": {"name": "joint_position"},
    "joint_vel_rel": {"name": "joint_velocity"},
    "last_action": {"name": "last_action"},
}
_PHASES = ("gait_phase", "gait_phase_my")
_FIRST_STEP = 2  # the program advances the phase as it resets, and again before the first step


class _SomeJoints(Record, kw_only=True):
    harmless = None
    joint_ids: Entry = Entry()


class _Parameters(Record, kw_only=True):
    asset_cfg: _SomeJoints = msgspec.field(default_factory=_SomeJoints)
    period: Seconds | None = None


class _Term(Record, kw_only=True):
    harmless = ("noise", "flatten_history_dim")
    params: Entry = Entry()
    scale: Numbers = Numbers()
    clip: Limits = Limits()
    history_length: Count = 1


class _Action(JointAction, kw_only=True):
    harmless = ("joint_names", "actuator_names", "preserve_order")
    joint_ids: Entry = Entry()


class _Speeds(Record, kw_only=True):
    harmless = ("heading",)
    lin_vel_x: Limits
    lin_vel_y: Limits
    ang_vel_z: Limits


class _Command(Record, kw_only=True):
    harmless = None
    ranges: Entry = Entry()


class _Commands(Record, kw_only=True):
    harmless = None
    base_velocity: _Command = msgspec.field(default_factory=_Command)


class Settings(Record, kw_only=True):
    step_dt: Seconds
    joint_ids_map: Joints
    default_joint_pos: Numbers
    stiffness: Magnitudes
    damping: Magnitudes
    observations: Entry
    actions: dict[str, Entry]
    commands: _Commands = msgspec.field(default_factory=_Commands)


def translate(top: Settings, facts: Facts, *_: object) -> Imported:
    motors, gains = _motors(top)
    joints = np.argsort(np.argsort(motors)).tolist()  # the robot's, for each of the policy's
    parts = top.observations.read_as(dict[str, Entry])
    is_one = any("params" in x.value for x in parts.values() if isinstance(x.value, dict))
    groups = (
        {"": parts} if is_one else {name: group.read_as(dict[str, Entry]) for name, group in parts.items()}
    )
    is_by_time = any(_flag(group.get("use_gym_history")) for group in groups.values())
    actions = JoinedActions()
    for kind, entry in top.actions.items():
        require_joint_action(kind, kind, entry.place)
        given = entry.read_as(_Action)
        actions.add(kind, given, _some_joints(given.joint_ids, joints))
    data = {
        "period": top.step_dt,
        "default_position": in_robot_order(top.default_joint_pos.each(len(joints)), joints),
        **gains,
        "motors": sorted(motors) if max(motors) >= len(motors) else None,
        "history_layout": "time" if is_by_time else "term",
        "observation": [
            x | {"input": name} for name, group in groups.items() for x in _terms(group, joints, facts)
        ],
        **actions.data,
    }
    if ranges := top.commands.base_velocity.ranges:
        speeds = ranges.read_as(_Speeds)
        data["command_limits"] = [
            (x.each(1) or [(-math.inf, math.inf)])[0]
            for x in (speeds.lin_vel_x, speeds.lin_vel_y, speeds.ang_vel_z)
        ]
    return Imported(data)


def _flag(entry: Entry | None) -> bool:
    return entry.read_as(bool) if entry else False


def _motors(top: Settings) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Read the motor of each of the policy's joints, and the gains, which stand in the motors' order.

    A robot that lacks some of its family's motors skips their numbers, in the gains or only in the map.
    """
    given, slots, count = top.joint_ids_map, len(top.stiffness.each()), len(top.default_joint_pos.each())
    only_map_skips = (
        slots == count and sorted(set(given.value), key=lambda x: (isinstance(x, str), x)) == given.value
    )
    among = 2 * count if only_map_skips else max(slots, count)
    if len(motors := given.among(among, are_all=among == count)) != count:
        raise given.place.error(f"is no permutation of the {count} joints: it has {len(motors)} entries")
    places = range(count) if only_map_skips else sorted(motors)
    size, gains = (
        slots if max(motors) >= count else count,
        {"stiffness": top.stiffness, "damping": top.damping},
    )
    return motors, {key: [numbers.each(size)[at] for at in places] for key, numbers in gains.items()}


def _terms(group: dict[str, Entry], joints: Sequence[int], facts: Facts) -> Iterator[dict[str, Any]]:
    scale_first = False
    for name, entry in group.items():
        if name == "scale_first":  # it holds for the terms that follow it
            scale_first = _flag(entry)
        elif name != "use_gym_history":
            if name not in (*_TERMS, *_PHASES):
                refuse_misspelt_term(name, (*_TERMS, *_PHASES), group, entry.place)
            yield _term(name, entry.read_as(_Term), joints, facts) | {"scale_first": scale_first}


def _term(name: str, given: _Term, joints: Sequence[int], facts: Facts) -> dict[str, Any]:
    term: dict[str, Any] = {
        "scale": given.scale.each(),
        "clip": given.clip.each(1),
        "history": given.history_length,
    }
    if name not in (*_TERMS, *_PHASES):
        return term | input_term(name, len(given.scale.each()))
    parameters = given.params.read_as(_Parameters)
    if name == "gait_phase":
        return term | gait_phase(parameters.period, _FIRST_STEP, facts)
    if name == "gait_phase_my":  # only unitree_rl_mjlab has it
        return term | {
            "name": "phase",
            "cycle": parameters.period,
            "first_step": _FIRST_STEP,
            "still_below": 0.1,
        }
    if name.startswith("joint_"):
        term["joints"] = _some_joints(parameters.asset_cfg.joint_ids, joints)
    size = len(term.get("joints", ())) or FIXED_TERMS.get(_TERMS[name]["name"])
    return term | _TERMS[name] | {"scale": given.scale.each(size, f"values in {name}")}


def _some_joints(ids: Entry, joints: Sequence[int]) -> list[int]:
    """Give the joints that `ids` counts in the policy's order. All are written as nothing, or as a slice."""
    if ids.value in (None, [None] * 3) or str(ids.value).startswith("slice(None"):
        return list(joints)
    return [joints[index] for index in ids.read_as(Joints).among(len(joints))]
