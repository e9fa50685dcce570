"""rl_sar's config.yaml, over the robot's base.yaml. Only the names are not in the policy's order."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.sections import Located, Section, duration, joint_names, whole_number
from policyport.contract.settings import one_of, positive
from policyport.files.yaml_files import read_yaml
from policyport.robots.formats.imported import Imported, bounds, in_robot_order, input_term

# Each term's name here, and the key of its scale.
_TERMS = {
    "lin_vel": ("linear_velocity", "lin_vel_scale"),
    **dict.fromkeys(("ang_vel", "ang_vel_body", "ang_vel_world"), ("angular_velocity", "ang_vel_scale")),
    "gravity_vec": ("gravity", ""),
    "commands": ("command", "commands_scale"),
    "dof_pos": ("joint_position", "dof_pos_scale"),
    "dof_vel": ("joint_velocity", "dof_vel_scale"),
    "actions": ("last_action", ""),
}
_FOR_THE_PROGRAM = ("fixed_kp", "fixed_kd", "joint_controller_names", "waist_joint_indices")


def read(file: Section) -> Imported:
    top = _over_base(file)
    count = top.get("num_of_dofs", whole_number)
    joints, wheels = (
        top.indices("joint_mapping", count, are_all=True),
        top.indices("wheel_indices", count, ()),
    )
    limit = top.get("clip_obs", positive)
    shared = {
        "clip": [-limit, limit],
        "scale_first": True,
        "history": top.get("observations_history", list, 1),
    }
    low, high = (top.any_numbers(f"clip_actions_{side}", count) for side in ("lower", "upper"))
    keys = {"default_position": "default_dof_pos", "stiffness": "rl_kp", "damping": "rl_kd"}
    data = {
        "period": top.get("dt", duration) * top.get("decimation", duration),
        "joint_names": top.get("joint_names", joint_names, None),
        **{ours: in_robot_order(top.numbers(theirs, count), joints) for ours, theirs in keys.items()},
        "torque_limits": in_robot_order(top.any_numbers("torque_limits", count), joints),
        "wheels": [joints[index] for index in wheels],
        "history_layout": top.get("observations_history_priority", one_of("time", "term"), "time"),
        "history_fill": "zeros",
        "observation": [
            _term(str(name), top, count, wheels) | shared for name in top.get("observations", list)
        ],
        "action": {
            "joints": joints,
            "scale": top.numbers("action_scale", count),
            "clip": low and high and bounds(low, high),
        },
    }
    found = Imported(data, top.get("num_observations", whole_number, None))
    top.refuse_unknown([*_FOR_THE_PROGRAM, *(key for _, key in _TERMS.values())])
    return found


def _over_base(file: Section) -> Section:
    """Each file has one key: the robot's name in the base, and its folder's path in the config."""
    (key,), path = file.data, Path(file.origin).absolute()
    places = [folder / "base.yaml" for folder in path.parents[: key.count("/") + 2]]
    if "observations" not in file.section(key):
        raise InputError(
            f"{file.origin} is rl_sar's base.yaml. Pass the config.yaml of the policy beneath it."
        )
    if (base := next(filter(Path.is_file, places), None)) is None:
        raise InputError(
            f"{file.origin} is rl_sar's config, which needs the robot's base.yaml for its period and joint "
            f"names, and {places[min(1, len(places) - 1)]} does not exist. Copy it there."
        )
    robot, above = key.partition("/")[0], Section(read_yaml(base), str(base))
    if robot not in above:
        raise InputError(
            f"{base} is for {', '.join(above.data)}, not {robot}. Put the base.yaml of {robot} there."
        )
    below, own = above.section(robot).data, file.section(key).data
    return Section(Located(below | own, below.lines | own.lines), f"{file.origin} and its base.yaml")


def _term(name: str, top: Section, count: int, wheels: Collection[int]) -> dict[str, Any]:
    if name not in _TERMS:
        own = name.rpartition("/")[2]
        return input_term(own, {"motion_command": 2 * count, "motion_anchor_ori_b": 6}.get(own, 0))
    ours, key = _TERMS[name]
    size, per = (count, "joints") if name.startswith("dof_") else (3, "axes")
    scale = list(top.numbers(key, size, per=per)) if key else [1.0]
    if name == "dof_pos":  # a wheel's angle means nothing
        scale = [0.0 if index in wheels else value for index, value in enumerate(scale)]
    return {"name": ours, "scale": scale if key else 1}
