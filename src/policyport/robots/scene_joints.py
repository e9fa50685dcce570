"""Matching a controller's joints to those of a MuJoCo scene."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from policyport.contract.controller import LARGEST, Controller
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, warning

_UNLIMITED = np.array([-LARGEST, LARGEST])
_FIX = "Pass the scene of the robot that the settings are for."


def find_joints(model: Any, controller: Controller, scene: str) -> tuple[int, np.ndarray, list[Finding]]:
    """Give the base's free joint, the scene's joint for each of the controller's, and any findings."""
    is_free, roots = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE, model.body_rootid[model.jnt_bodyid]
    driven = np.isin(model.jnt_type, [mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE])
    # Other free bodies, such as a ball, have fewer joints than the robot.
    base = max(
        np.flatnonzero(is_free).tolist(), key=lambda joint: np.sum(roots == roots[joint]), default=None
    )
    if base is None:
        raise InputError(f"{scene} has no body with a free joint, so nothing in it can walk. {_FIX}")
    joints = np.flatnonzero(driven & (roots == roots[base]))
    if controller.joint_names:
        return base, *_by_name(model, joints, controller.joint_names, scene)
    if len(joints) != controller.joint_count:
        raise InputError(
            f"The robot in {scene} has {len(joints)} joints, but the controller has "
            f"{controller.joint_count}. {_FIX}"
        )
    actuated = model.actuator_trnid[:, 0].tolist()
    if not sorted(actuated) == joints.tolist() != actuated:
        return base, joints, []
    text = (
        f"The settings name no joints, so the walk drives them in the order of {scene}, whose actuators "
        "stand in another. The export does not depend on it."
    )
    way_on = "To walk in the order of the actuators, give joint_names in policyport's own format."
    return base, joints, [warning("joints-in-scene-order", text, way_on)]


def _by_name(
    model: Any, joints: np.ndarray, names: Sequence[str], scene: str
) -> tuple[np.ndarray, list[Finding]]:
    """Either side may put the robot's name and a slash before a joint's."""
    by_name = {model.joint(joint).name.rpartition("/")[2]: joint for joint in joints}
    wanted = [name.rpartition("/")[2] for name in names]
    if missing := [name for name in wanted if name not in by_name]:
        raise InputError(f"{scene} has no joint {', '.join(missing)}. It has {', '.join(by_name)}. {_FIX}")
    loose = ", ".join(name for name in by_name if name not in wanted)
    text = f"The controller does not drive {loose} in {scene}, which hang loose."
    return np.array([by_name[name] for name in wanted]), [warning("loose-joints", text)] if loose else []


def torque_limits(model: Any, joints: np.ndarray) -> np.ndarray:
    """Read the lowest and the highest torque that the scene lets actuators apply to each joint."""
    limits = np.where(model.jnt_actfrclimited[joints, np.newaxis], model.jnt_actfrcrange[joints], _UNLIMITED)
    on_joints = np.isin(
        model.actuator_trntype, [mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT]
    )
    for own, joint in zip(limits, joints, strict=True):
        if len(actuators := np.flatnonzero(on_joints & (model.actuator_trnid[:, 0] == joint))):
            own[:] = own.clip(*np.sum([_torque_range(model, x) for x in actuators.tolist()], axis=0))
    return limits.T


def _torque_range(model: Any, actuator: int) -> np.ndarray:
    force = model.actuator_forcerange[actuator] if model.actuator_forcelimited[actuator] else _UNLIMITED
    is_motor = (  # any other's control is a position or a velocity
        model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_FIXED
        and model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_NONE
        and model.actuator_dyntype[actuator] != mujoco.mjtDyn.mjDYN_INTEGRATOR
    )
    if is_motor and model.actuator_ctrllimited[actuator]:
        force = np.sort(model.actuator_ctrlrange[actuator] * model.actuator_gainprm[actuator, 0]).clip(*force)
    return np.sort(force * model.actuator_gear[actuator, 0])
