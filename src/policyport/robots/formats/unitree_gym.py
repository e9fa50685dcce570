"""unitree_rl_gym's yaml, for MuJoCo or the real robot. Its terms stand in the program, not in the file."""

from policyport.contract.findings import left_to_user
from policyport.contract.sections import Section, duration, whole_number
from policyport.contract.settings import one_of
from policyport.robots.formats.imported import Imported

_CYCLE = 0.8
_FOR_THE_PROGRAM = (
    *("simulation_duration", "cmd_init", "msg_type", "weak_motor"),
    "max_cmd",  # turns the joystick into a speed, which is the command here
    *("arm_waist_joint2motor_idx", "arm_waist_kps", "arm_waist_kds", "arm_waist_target"),
)


def read(top: Section) -> Imported:
    count = top.get("num_actions", whole_number)
    if (period := top.get("control_dt", duration, None)) is None:
        period = top.get("simulation_dt", duration) * top.get("control_decimation", duration)
    terms = [
        {"name": "angular_velocity", "scale": top.numbers("ang_vel_scale", 3, per="axes")},
        {"name": "gravity"},
        {"name": "command", "scale": top.numbers("cmd_scale", 3, per="commands")},
        {"name": "joint_position", "scale": top.numbers("dof_pos_scale", count)},
        {"name": "joint_velocity", "scale": top.numbers("dof_vel_scale", count)},
        {"name": "last_action"},
        {"name": "phase", "cycle": _CYCLE},
    ]
    motors = top.any_numbers("leg_joint2motor_idx", count) and top.indices("leg_joint2motor_idx", 100)
    found = Imported(
        {
            "period": period,
            "default_position": top.numbers("default_angles", count),
            "stiffness": top.numbers("kps", count),
            "damping": top.numbers("kds", count),
            "motors": motors if motors != tuple(range(count)) else None,
            "observation": terms,
            "action": {"scale": top.numbers("action_scale", count)},
        },
        width=top.get("num_obs", whole_number, None),
    )
    if top.get("imu_type", one_of("pelvis", "torso"), "pelvis") == "torso":
        job = "turning the torso's IMU readings into the pelvis's, by the waist's joint"
        found.findings.append(left_to_user("torso-imu", job))
    if "arm_waist_target" in top:
        found.findings.append(left_to_user("held-joints", "holding the arms and the waist"))
    top.refuse_unknown(_FOR_THE_PROGRAM)
    return found
