"""Pictures of a MuJoCo scene, from a camera that follows the robot, with no window."""

import importlib
import os
from typing import Any

import mujoco
import numpy as np

_WIDTH, _HEIGHT = 640, 480
_MOST_GEOMS = 10_000


class Camera:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._gl: Any = None

    def follow(self, data: Any, body: int, height: float) -> np.ndarray:
        if self._gl is None:
            self._open()
        camera, option = mujoco.MjvCamera(), mujoco.MjvOption()
        camera.lookat, camera.distance = data.xpos[body], 1 + 2.5 * height
        camera.azimuth, camera.elevation = 120, -15
        shown = np.isin(self._model.geom_group, (0, 1, 2)) & (
            self._model.body_rootid[self._model.geom_bodyid] == body
        )
        option.geomgroup[3] = not shown.any()  # a robot with no meshes has only its collision shapes
        self._gl.make_current()
        mujoco.mjv_updateScene(
            self._model, data, option, None, camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        viewport, pixels = mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT), np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._context)
        return pixels[::-1]

    def close(self) -> None:
        if self._gl is not None:
            self._context.free()
            self._gl.free()
            self._gl = None

    def _open(self) -> None:
        # MuJoCo chose its own back end as it was imported, which may be one that needs a display.
        backend = os.environ.get("MUJOCO_GL", "")
        module = importlib.import_module(f"mujoco.{backend}") if backend in ("egl", "osmesa") else mujoco
        gl = module.GLContext(_WIDTH, _HEIGHT)
        gl.make_current()
        self._model.vis.global_.offwidth, self._model.vis.global_.offheight = _WIDTH, _HEIGHT
        self._scene = mujoco.MjvScene(self._model, _MOST_GEOMS)
        self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._gl = gl
