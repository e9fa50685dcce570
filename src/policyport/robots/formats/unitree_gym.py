"""unitree_rl_gym's yaml, for MuJoCo or the real robot. Its terms stand in the program, not in the file."""

from typing import Any, Literal

from policyport.contract.findings import left_to_user
from policyport.contract.records import Length
from policyport.robots.formats.imported import Imported
from policyport.robots.formats.records import Count, JointCount, Magnitudes, Numbers, Record, Seconds

_CYCLE = 0.8


class Settings(Record, kw_only=True):
    harmless = (
        *("simulation_duration", "cmd_init", "msg_type", "weak_motor"),
        *("arm_waist_joint2motor_idx", "arm_waist_kps", "arm_waist_kds"),
    )
    num_actions: JointCount
    default_angles: Numbers
    kps: Magnitudes
    kds: Magnitudes
    ang_vel_scale: Numbers
    cmd_scale: Numbers
    dof_pos_scale: Numbers
    dof_vel_scale: Numbers
    action_scale: Numbers
    num_obs: Count | None = None
    control_dt: Seconds | None = None  # on the robot, and the next two in MuJoCo
    simulation_dt: Seconds = 0.0
    control_decimation: Length = 0
    max_cmd: Numbers = Numbers()  # the command of a stick that is pushed all the way
    leg_joint2motor_idx: Numbers = Numbers()
    imu_type: Literal["pelvis", "torso"] = "pelvis"
    arm_waist_target: Any = None


def translate(top: Settings, *_: object) -> Imported:
    count, motors = top.num_actions, top.leg_joint2motor_idx.each(top.num_actions)
    if not (period := top.control_dt or top.simulation_dt * top.control_decimation):
        raise top.place.error("has no control_dt, and no simulation_dt with control_decimation", "Add them.")
    if len(set(motors)) < len(motors):
        raise top.leg_joint2motor_idx.place.error("lists a motor twice")
    data = {
        "period": period,
        "default_position": top.default_angles.each(count),
        "stiffness": top.kps.each(count),
        "damping": top.kds.each(count),
        "motors": motors if motors != tuple(range(count)) else None,
        "command_limits": [(-abs(x), abs(x)) for x in top.max_cmd.each(3, "commands")],
        "observation": [
            {"name": "angular_velocity", "scale": top.ang_vel_scale.each(3, "axes")},
            {"name": "gravity"},
            {"name": "command", "scale": top.cmd_scale.each(3, "commands")},
            {"name": "joint_position", "scale": top.dof_pos_scale.each(count)},
            {"name": "joint_velocity", "scale": top.dof_vel_scale.each(count)},
            {"name": "last_action"},
            {"name": "phase", "cycle": _CYCLE},
        ],
        "action": {"scale": top.action_scale.each(count)},
    }
    found = Imported(data, top.num_obs)
    if top.imu_type == "torso":
        job = "turning the torso's IMU readings into the pelvis's, by the waist's joint"
        found.findings.append(left_to_user("torso-imu", job))
    if top.arm_waist_target:
        found.findings.append(left_to_user("held-joints", "holding the arms and the waist"))
    return found
