"""The PD loops that drive a scene's joints, with the limits of their motors and any latency."""

import math
from collections import deque
from typing import Any

import mujoco
import numpy as np

from policyport.contract.controller import Controller
from policyport.robots.scene_joints import torque_limits

_SHORTEST_STEP = 2e-4


class Motors:
    """Takes the place of the model's own actuators, and shortens its time step where the gains need that."""

    def __init__(self, model: Any, joints: np.ndarray, controller: Controller, latency: float) -> None:
        self._model, self._controller = model, controller
        self.positions, self.velocities = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        own_names = [model.joint(joint).name for joint in joints]
        self._names = controller.joint_names or (own_names if all(own_names) else controller.joint_labels)
        most = np.array(controller.torque_limits or np.inf)
        self._lowest, self._highest = torque_limits(model, joints).clip(-most, most)
        ends = np.where(model.jnt_limited[joints, np.newaxis], model.jnt_range[joints], [-np.inf, np.inf])
        self._ends = ends.T.clip(*np.transpose(controller.position_limits or [(-np.inf, np.inf)]))
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION  # its own servos would pull to zero
        # Damping that is applied as a torque diverges on a light joint, unless the step is short enough.
        stiffest = np.max(controller.damping * model.dof_invweight0[self.velocities], initial=1e-9)
        longest = max(min(model.opt.timestep, 1.5 / stiffest), _SHORTEST_STEP)
        self._substeps = math.ceil(controller.period / longest - 1e-6)
        model.opt.timestep = controller.period / self._substeps
        self._late_substeps = round(latency / model.opt.timestep)

    def reset(self) -> None:
        self._on_the_way = deque([self._set_points(self._controller.resting_targets)] * self._late_substeps)
        self._least_asked, self._most_asked = np.zeros((2, len(self.positions)))
        self._was_at_end = np.zeros(len(self.positions), bool)

    def drive(self, data: Any, targets: np.ndarray) -> None:
        """Simulate one period of the controller."""
        stiffness, damping = np.array(self._controller.stiffness), np.array(self._controller.damping)
        self._on_the_way += [self._set_points(targets)] * self._substeps
        asked = np.empty((self._substeps, len(targets)))
        for torque in asked:
            position, velocity = self._on_the_way.popleft()
            torque[:] = stiffness * (position - data.qpos[self.positions])
            torque += damping * (velocity - data.qvel[self.velocities])
            data.qfrc_applied[self.velocities] = torque.clip(self._lowest, self._highest)
            mujoco.mj_step(self._model, data)
        mujoco.mj_kinematics(self._model, data)
        self._least_asked = np.fmin(self._least_asked, asked.min(axis=0))
        self._most_asked = np.fmax(self._most_asked, asked.max(axis=0))
        reached = data.qpos[self.positions]
        self._was_at_end |= (reached <= self._ends[0]) | (reached >= self._ends[1])

    def loads(self) -> tuple[dict[str, float], list[str], list[str]]:
        """Give this episode's peak torques, and the joints that met a limit of torque and of position."""
        asked, names = np.array([self._least_asked, self._most_asked]), np.array(self._names)
        given = asked.clip(self._lowest, self._highest)
        peaks = dict(zip(self._names, np.abs(given).max(axis=0).round(2).tolist(), strict=True))
        return peaks, names[(asked != given).any(axis=0)].tolist(), names[self._was_at_end].tolist()

    def _set_points(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_wheel = np.isin(np.arange(len(targets)), self._controller.wheels)
        return np.where(is_wheel, self._controller.default_position, targets), np.where(is_wheel, targets, 0)
