"""rl_sar's config.yaml, over the robot's base.yaml. Only the names are not in the policy's order."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from policyport.contract.errors import InputError
from policyport.contract.records import Length
from policyport.files.yaml_files import Located, read_yaml
from policyport.robots.formats.imported import Imported, in_robot_order, input_term, refuse_misspelt_term
from policyport.robots.formats.records import (
    Count,
    Entry,
    JointCount,
    Joints,
    Magnitudes,
    Numbers,
    Record,
    Seconds,
)


class _Name(Entry):
    stored_as = str


class Settings(Record, kw_only=True):
    harmless = ("fixed_kp", "fixed_kd", "joint_controller_names", "waist_joint_indices")
    dt: Seconds
    decimation: Length
    num_of_dofs: JointCount
    joint_mapping: Joints
    default_dof_pos: Numbers
    rl_kp: Magnitudes
    rl_kd: Magnitudes
    action_scale: Numbers
    observations: list[_Name]
    clip_obs: float
    joint_names: Joints = Joints()
    wheel_indices: Joints = Joints()
    torque_limits: Magnitudes = Magnitudes()
    clip_actions_lower: Numbers = Numbers()
    clip_actions_upper: Numbers = Numbers()
    num_observations: Count | None = None
    observations_history: list[Count] | None = None
    observations_history_priority: Literal["time", "term"] = "time"
    lin_vel_scale: Numbers = Numbers()
    ang_vel_scale: Numbers = Numbers()
    commands_scale: Numbers = Numbers()
    dof_pos_scale: Numbers = Numbers()
    dof_vel_scale: Numbers = Numbers()


def translate(top: Settings) -> Imported:
    count = top.num_of_dofs
    joints, wheels = top.joint_mapping.among(count, are_all=True), top.wheel_indices.among(count)
    shared = {"clip": [-top.clip_obs, top.clip_obs], "scale_first": True, "history": top.observations_history}
    low, high = top.clip_actions_lower.each(count), top.clip_actions_upper.each(count)
    if bool(low) != bool(high):
        given = top.clip_actions_lower or top.clip_actions_upper
        raise given.place.error(
            "has no bound on the other side, so rl_sar ignores it", "Add one, or remove it."
        )
    by_joint = {
        "default_position": top.default_dof_pos,
        "stiffness": top.rl_kp,
        "damping": top.rl_kd,
        "torque_limits": top.torque_limits,
    }
    data = {
        "period": top.dt * top.decimation,
        "joint_names": top.joint_names.names(),
        **{key: in_robot_order(numbers.each(count), joints) for key, numbers in by_joint.items()},
        "wheels": [joints[index] for index in wheels],
        "history_layout": top.observations_history_priority,
        "history_fill": "zeros",
        "observation": [_term(name, top, wheels) | shared for name in top.observations],
        "action": {
            "joints": joints,
            "scale": top.action_scale.each(count),
            "clip": {"low": low, "high": high} if low else None,
        },
    }
    return Imported(data, top.num_observations)


def over_base(file: dict[str, Any], origin: str) -> Located:
    """Join a config with its base. Each has one key: the robot's name, or the path of the config's folder."""
    ((key, own),), path = file.items(), Path(origin).absolute()
    places = [folder / "base.yaml" for folder in path.parents[: str(key).count("/") + 2]]
    if "dt" in own and "observations" not in own:
        raise InputError(f"{origin} is rl_sar's base.yaml. Pass the config.yaml of the policy beneath it.")
    if (base := next(filter(Path.is_file, places), None)) is None:
        raise InputError(
            f"{origin} is rl_sar's config, which needs the robot's base.yaml for its period and joint "
            f"names, and {places[min(1, len(places) - 1)]} does not exist. Copy it there."
        )
    robot, robots = str(key).partition("/")[0], read_yaml(base)
    if not isinstance(robots, dict) or not isinstance(shared := robots.get(robot), Located):
        raise InputError(f"{base} is not for {robot}. Put the base.yaml of {robot} there.")
    joined = Located(shared | own)
    joined.lines = {key: f"{line} of {base.name}" for key, line in shared.lines.items()} | own.lines
    joined.blank = (shared.blank - own.keys()) | own.blank
    return joined


def _term(entry: _Name, top: Settings, wheels: Collection[int]) -> dict[str, Any]:
    name, unscaled = entry.value, {"gravity_vec": "gravity", "actions": "last_action"}
    known = {
        "lin_vel": ("linear_velocity", top.lin_vel_scale),
        **dict.fromkeys(
            ("ang_vel", "ang_vel_body", "ang_vel_world"), ("angular_velocity", top.ang_vel_scale)
        ),
        "commands": ("command", top.commands_scale),
        "dof_pos": ("joint_position", top.dof_pos_scale),
        "dof_vel": ("joint_velocity", top.dof_vel_scale),
    }
    if name in unscaled:
        return {"name": unscaled[name]}
    if name not in known:
        refuse_misspelt_term(name, [*known, *unscaled], [x.value for x in top.observations], entry.place)
        own = name.rpartition("/")[2]
        return input_term(own, {"motion_command": 2 * top.num_of_dofs, "motion_anchor_ori_b": 6}.get(own, 0))
    ours, numbers = known[name]
    if not (scale := numbers.each(top.num_of_dofs) if name.startswith("dof_") else numbers.each(3, "axes")):
        raise top.place.error(f"has no scale for {name}", "Add it.")
    # A wheel's angle means nothing.
    return {
        "name": ours,
        "scale": [0.0 if name == "dof_pos" and i in wheels else x for i, x in enumerate(scale)],
    }
