"""The deploy.yaml of unitree_rl_lab and unitree_rl_mjlab."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from policyport.contract.sections import Section, duration, whole_number
from policyport.contract.settings import flag
from policyport.robots.formats.imported import (
    JOINT_ACTIONS,
    Imported,
    JoinedActions,
    in_robot_order,
    input_term,
)

_TERMS: dict[str, dict[str, Any]] = {
    "base_ang_vel": {"name": "angular_velocity"},
    "base_lin_vel": {"name": "linear_velocity"},
    "projected_gravity": {"name": "gravity"},
    "velocity_commands": {"name": "command"},
    "joint_pos": {"name": "joint_position", "offset": 0},
    "joint_pos_rel": {"name": "joint_position"},
    "joint_vel_rel": {"name": "joint_velocity"},
    "last_action": {"name": "last_action"},
    # The program advances the phase once as it resets, and again before the first step.
    "gait_phase": {"name": "phase", "first_step": 2},
    "gait_phase_my": {"name": "phase", "first_step": 2, "still_below": 0.1},
}


def read(top: Section) -> Imported:
    motors, gains = _motors(top)
    joints = np.argsort(np.argsort(motors)).tolist()  # the robot's, for each of the policy's
    observations, found = top.section("observations"), Imported({})
    is_one = any("params" in x for x in observations.data.values() if isinstance(x, dict))
    groups = (
        {"": observations} if is_one else {name: observations.section(name) for name in observations.data}
    )
    by_time = [group.get("use_gym_history", flag, False) for group in groups.values()]
    found.data = {
        "period": top.get("step_dt", duration),
        "default_position": in_robot_order(top.numbers("default_joint_pos", len(joints)), joints),
        **gains,
        "motors": sorted(motors) if max(motors) >= len(motors) else None,
        "history_layout": "time" if any(by_time) else "term",
        "observation": [x | {"input": name} for name, group in groups.items() for x in _terms(group, joints)],
        **_actions(top.section("actions"), joints),
    }
    if (ranges := top.section("commands").section("base_velocity").section("ranges")).data:
        speeds = ("lin_vel_x", "lin_vel_y", "ang_vel_z")
        found.data["command_limits"] = [ranges.numbers(name, 2, per="bounds") for name in speeds]
        ranges.refuse_unknown(["heading"])
    top.refuse_unknown()
    return found


def _motors(top: Section) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Read the motor of each of the policy's joints, and the gains, which stand in the motors' order.

    A robot that lacks some of its family's motors skips their numbers, in the gains or only in the map.
    """
    given, slots = top.get("joint_ids_map", list), len(top.numbers("stiffness"))
    count = len(top.numbers("default_joint_pos"))
    only_map_skips = slots == count and top.get("joint_ids_map", lambda ids: sorted(set(ids))) == given
    among = 2 * count if only_map_skips else max(slots, count)
    motors = top.indices("joint_ids_map", among, are_all=among == count)
    if len(motors) != count:
        raise top.error(
            "joint_ids_map", f"is no permutation of the {count} joints: it has {len(motors)} entries"
        )
    places = range(count) if only_map_skips else sorted(motors)
    size = slots if max(motors) >= count else count
    return motors, {key: [top.numbers(key, size)[at] for at in places] for key in ("stiffness", "damping")}


def _terms(group: Section, joints: Sequence[int]) -> Iterator[dict[str, Any]]:
    scale_first = False
    for name in group.data:
        if name == "scale_first":  # it holds for the terms that follow it
            scale_first = group.get(name, flag, False)
        elif name != "use_gym_history":
            yield _term(name, group.section(name), joints) | {"scale_first": scale_first}


def _term(name: str, given: Section, joints: Sequence[int]) -> dict[str, Any]:
    options, scale = given.section("params"), given.any_numbers("scale")
    term = dict(_TERMS.get(name) or input_term(name, len(scale or ())))
    if term["name"] == "phase":
        term["cycle"] = options.get("period", duration)
    if term["name"].startswith("joint_") and name in _TERMS:
        term["joints"] = _some_joints(options.section("asset_cfg"), joints)
    if name in _TERMS:
        options.refuse_unknown(["asset_cfg"])
    term |= {
        "scale": scale,
        "clip": given.ranges("clip", 1),
        "history": given.get("history_length", whole_number, 1),
    }
    given.refuse_unknown(["noise", "flatten_history_dim"])
    return term


def _some_joints(given: Section, joints: Sequence[int]) -> list[int]:
    """`joint_ids` counts in the policy's order. All of them are written as nothing, or as a slice."""
    listed = given.get("joint_ids", lambda ids: ids, None)
    if listed is None or listed == [None] * 3 or str(listed).startswith("slice(None"):
        return list(joints)
    return [joints[index] for index in given.indices("joint_ids", len(joints))]


def _actions(section: Section, joints: Sequence[int]) -> dict[str, Any]:
    actions = JoinedActions()
    for name in section.data:
        if name not in JOINT_ACTIONS:
            raise section.error(
                name, "is an unknown action", f"Those that are read: {', '.join(JOINT_ACTIONS)}."
            )
        given = section.section(name)
        actions.add(given, _some_joints(given, joints), are_wheels="Velocity" in name)
        given.refuse_unknown(["joint_names", "actuator_names", "preserve_order"])
    return actions.data
