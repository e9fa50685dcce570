"""A robot in a MuJoCo scene, driven by a PD loop at its controller's gains, as a Gymnasium environment."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np

from policyport.contract.controller import KNOWN_TERMS, Controller
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.walks import Disturbances, Walk
from policyport.files.reading import check_file
from policyport.robots.scene_camera import Camera
from policyport.robots.scene_joints import find_joints
from policyport.robots.scene_motors import Motors

_MOST_TILT = math.radians(60)
_LOWEST = 0.4  # of the height at which the base stands above the feet
_FASTEST_DROP = 5.0  # m/s, as where there is no floor
_POSE_NOISE = 0.02  # radians, in each episode but that of seed 0
_PATH_POINTS = 100
_PUSH_SECONDS = 2.0  # between two pushes
# Half widths of the uniform noise that Isaac Lab trains with. Its 0.05 on gravity is 0.025 on a quaternion.
_USUAL_NOISE = {
    "orientation": 0.025,
    "angular_velocity": 0.2,
    "linear_velocity": 0.1,
    "joint_position": 0.01,
    "joint_velocity": 1.5,
}


class Scene(gymnasium.Env):
    """The reward is the distance gained along the first heading. An episode's last `info` has its `walk`."""

    render_mode = "rgb_array"

    def __init__(
        self,
        path: Path,
        controller: Controller,
        command: Sequence[float],
        seconds: float,
        disturbances: Disturbances,
    ) -> None:
        check_file(path)
        self._disturbances = disturbances
        self._controller, self._command = controller, np.array(command, float)
        self._steps = max(round(seconds / controller.period), 1)
        sensors = controller.observation_space.spaces
        _check_walkable(controller, sensors)
        with as_input_error(f"MuJoCo cannot load {path}", "Check the scene, and the files that it names."):
            load = mujoco.MjModel.from_binary_path if path.suffix == ".mjb" else mujoco.MjModel.from_xml_path
            self._model = model = load(str(path))
        self._data, self._camera = mujoco.MjData(model), Camera(model)
        base, joints, self.findings = find_joints(model, controller, path.name)
        self._body, self._pose, self._twist = (
            model.jnt_bodyid[base],
            model.jnt_qposadr[base],
            model.jnt_dofadr[base],
        )
        self._motors = Motors(model, joints, controller, disturbances.latency)
        self._positions, self._velocities = self._motors.positions, self._motors.velocities
        self._geoms = np.flatnonzero(model.body_rootid[model.geom_bodyid] == self._body)
        self.metadata = {"render_modes": [self.render_mode], "render_fps": 1 / controller.period}
        self.observation_space = gymnasium.spaces.Dict({name: _box(x) for name, x in sensors.items()})
        self.action_space = _box(controller.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, np.ndarray], Any]:
        super().reset(seed=seed)
        data, noise = (
            self._data,
            _POSE_NOISE * bool(seed) * self.np_random.uniform(-1, 1, len(self._positions)),
        )
        mujoco.mj_resetData(self._model, data)
        self._motors.reset()
        data.qpos[self._positions] = self._controller.default_position + noise
        mujoco.mj_forward(self._model, data)
        on_ground = (x.dist for x in data.contact if np.isin([x.geom1, x.geom2], self._geoms).sum() == 1)
        data.qpos[self._pose + 2] -= min([0, *on_ground])
        mujoco.mj_forward(self._model, data)
        self._standing_height, self._origin = self._height(), data.xpos[self._body, :2].copy()
        self._first_heading, self._path, self._errors = (
            self._heading(),
            [(0.0, 0.0)],
            list[tuple[float, float]](),
        )
        return self._sensors(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        data, between_pushes = self._data, max(round(_PUSH_SECONDS / self._controller.period), 1)
        if self._disturbances.push and len(self._path) % between_pushes == 0:
            angle = self.np_random.uniform(0, 2 * math.pi)
            self._linear()[:2] += self._disturbances.push * np.array([math.cos(angle), math.sin(angle)])
        self._motors.drive(data, np.asarray(action, float))
        forward, sideways = (self._first_heading @ (data.xpos[self._body, :2] - self._origin)).tolist()
        velocity, turning = self._heading() @ self._linear()[:2], (self._rotation() @ self._angular())[2]
        self._errors.append((math.dist(velocity, self._command[:2]), abs(turning - self._command[2])))
        gained, fell, is_over = (
            forward - self._path[-1][0],
            self._has_fallen(),
            len(self._path) >= self._steps,
        )
        self._path.append((forward, sideways))
        return self._sensors(), gained, fell, is_over, {"walk": self._walk(fell)} if fell or is_over else {}

    def render(self) -> np.ndarray:
        return self._camera.follow(self._data, self._body, self._standing_height)

    def close(self) -> None:
        self._camera.close()

    @contextmanager
    def following(self, command: Sequence[float]) -> Iterator[None]:
        usual, self._command = self._command, np.array(command, float)
        try:
            yield
        finally:
            self._command = usual

    def _sensors(self) -> dict[str, np.ndarray]:
        readings = {
            "orientation": self._data.xquat[self._body],
            "angular_velocity": self._angular(),
            "linear_velocity": self._rotation().T @ self._linear(),
            "joint_position": self._data.qpos[self._positions],
            "joint_velocity": self._data.qvel[self._velocities],
            "command": self._command,
        }
        for name, width in _USUAL_NOISE.items() if self._disturbances.noise else ():
            noise = self.np_random.uniform(-width, width, len(readings[name]))
            readings[name] = readings[name] + self._disturbances.noise * noise
        return {name: readings[name].astype(np.float32) for name in self.observation_space.spaces}

    def _linear(self) -> np.ndarray:
        """In the world's frame, as MuJoCo keeps it."""
        return self._data.qvel[self._twist : self._twist + 3]

    def _angular(self) -> np.ndarray:
        """In the base's frame, as MuJoCo keeps it."""
        return self._data.qvel[self._twist + 3 : self._twist + 6]

    def _rotation(self) -> np.ndarray:
        return self._data.xmat[self._body].reshape(3, 3)

    def _heading(self) -> np.ndarray:
        """Give the matrix from the world's x and y to forward and left."""
        yaw = math.atan2(self._rotation()[1, 0], self._rotation()[0, 0])
        return np.array([[math.cos(yaw), math.sin(yaw)], [-math.sin(yaw), math.cos(yaw)]])

    def _height(self) -> float:
        """Of the base above the robot's lowest part, which stays right on a slope."""
        return float(self._data.xpos[self._body, 2] - self._data.geom_xpos[self._geoms, 2].min())

    def _has_fallen(self) -> bool:
        has_diverged = self._data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number > 0  # MuJoCo then resets
        is_down = (
            self._rotation()[2, 2] < math.cos(_MOST_TILT) or self._height() < _LOWEST * self._standing_height
        )
        return bool(has_diverged or is_down or self._linear()[2] < -_FASTEST_DROP)

    def _walk(self, fell: bool) -> Walk:
        kept = np.unique(np.linspace(0, len(self._path) - 1, _PATH_POINTS).round().astype(int))
        path = [(round(self._path[index][0], 3), round(self._path[index][1], 3)) for index in kept]
        tracking, turning = np.mean(self._errors, axis=0).round(3).tolist()
        seconds = round(len(self._errors) * self._controller.period, 6)
        return Walk(
            tuple(self._command.tolist()), seconds, fell, tracking, turning, path, *self._motors.loads()
        )


def _box(space: Any) -> Any:
    return gymnasium.spaces.Box(-np.inf, np.inf, space.shape)


def _check_walkable(controller: Controller, sensors: Iterable[Any]) -> None:
    if controller.stiffness is None or controller.damping is None:
        raise InputError(
            "The controller's settings give no stiffness or damping, which a walk needs. Write them into "
            "the file that `policyport inspect SETTINGS` prints, and pass that as --controller."
        )
    if unknown := [name for name in sensors if name not in (*KNOWN_TERMS, "orientation")]:
        raise InputError(
            f"A scene cannot supply the controller's inputs {', '.join(unknown)}. Leave out --env."
        )
