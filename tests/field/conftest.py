"""A small legged robot that paddles in a scene, with a history, a phase and a normaliser."""

import numpy as np
import pytest
import torch

import policyport
from tests.field.planting import Deployment
from tests.robots.programs import write

JOINTS = ["front_left", "front_right", "rear_left", "rear_right"]
LEGS = [(0.25, 0.2, -1), (0.25, -0.2, -1), (-0.25, 0.2, 1), (-0.25, -0.2, 1)]
SETTINGS = {
    "period": 0.02,
    "joint_names": JOINTS,
    "default_position": [0.5, 0.6, 0.7, 0.4],
    "stiffness": 40,
    "damping": 2,
    "command_limits": [[-0.5, 1], [-0.3, 0.3], [-1, 1]],
    "observation": [
        {"name": name, "history": 3, **more}
        for name, more in {
            "angular_velocity": {"scale": 0.25},
            "gravity": {},
            "command": {},
            "joint_position": {},
            "joint_velocity": {"scale": 0.05},
            "last_action": {},
            "phase": {"cycle": 0.6},
        }.items()
    ],
    "action": {"scale": 0.25},
}


def scene_text(on_joint="", actuator="<motor joint='{}'/>"):
    legs = "".join(
        f'<body pos="{x} {y} 0"><joint name="{name}" axis="0 {turn} 0" armature="0.02" {on_joint}/>'
        '<geom type="capsule" fromto="0 0 0 0 0 -0.4" size="0.02"/></body>'
        for name, (x, y, turn) in zip(JOINTS, LEGS, strict=True)
    )
    return (
        '<mujoco><option timestep="0.005"/><default><geom condim="1"/></default>'
        '<worldbody><geom type="plane" size="5 5 .1"/>'
        f'<body pos="0 0 0.35"><freejoint/><geom type="box" size=".25 .15 .03" mass="3"/>{legs}</body>'
        f"</worldbody><actuator>{''.join(map(actuator.format, JOINTS))}</actuator></mujoco>"
    )


class Paddler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mean, self.std = 0.1 * torch.randn(69), 0.5 + torch.rand(69)
        self.layers = torch.nn.Sequential(torch.nn.Linear(69, 24), torch.nn.Tanh(), torch.nn.Linear(24, 4))
        self.layers[2].weight.data *= 2

    def forward(self, obs):
        return self.layers((obs - self.mean) / self.std)


@pytest.fixture(scope="session")
def robot(tmp_path_factory):
    """Gives a function that exports the robot with other settings, and has its `scene` and its `bundle`."""
    folder = tmp_path_factory.mktemp("robot")

    def export(name, network=None, changed=(), **options):
        controller = write(folder / f"{name}.yaml", SETTINGS | dict(changed))
        export.report = policyport.export(
            network or Paddler(), folder / name, controller=controller, **options
        )
        return folder / name

    export.scene = folder / "scene.xml"
    export.scene.write_text(scene_text())
    export.bundle = export("out", env=export.scene, episodes=1)
    export.first_report = export.report
    return export


@pytest.fixture(scope="session")
def clean(robot):
    return {name: np.asarray(x) for name, x in Deployment(robot.bundle, robot.scene).log(200, 100).items()}
