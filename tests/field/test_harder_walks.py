"""Motors' limits, other commands and disturbances, and what a robot's files say for themselves."""

import hashlib
import json

import numpy as np
import pytest
import torch

import policyport
from policyport.contract.manifest import Manifest
from policyport.contract.walks import Disturbances
from policyport.workflows.environments import opened
from tests.field.conftest import JOINTS, SETTINGS, scene_text
from tests.field.planting import Deployment
from tests.support import HAS_COMPILER

pytestmark = pytest.mark.xdist_group("field")


@pytest.mark.parametrize(
    ("on_joint", "actuator", "most"),
    [
        ('actuatorfrcrange="-0.1 0.1"', "<motor joint='{}'/>", 0.1),
        ("", "<motor joint='{}' ctrlrange='-1 1' gear='0.2'/>", 0.2),
        ("", "<position joint='{}' ctrlrange='-0.01 0.01' forcerange='-0.3 0.3'/>", 0.3),
        ("", "<position joint='{}' ctrlrange='-0.01 0.01'/>", None),
    ],
)
def test_a_robot_on_weak_motors_falls(robot, tmp_path, on_joint, actuator, most):
    (tmp_path / "scene.xml").write_text(scene_text(on_joint, actuator))
    played = policyport.run(robot.bundle, tmp_path / "scene.xml", episodes=1, seconds=2)
    assert (played.passed, played.walk["at_torque_limit"]) == (not most, JOINTS if most else [])
    assert (
        max(played.walk["peak_torque"].values()) == most
        if most
        else min(played.walk["peak_torque"].values()) > 1
    )


def test_run_exits_with_1_on_a_fall_or_a_low_return(robot, cli, tmp_path):
    (tmp_path / "weak.xml").write_text(scene_text('actuatorfrcrange="-0.1 0.1"'))
    short = ("--episodes", 1, "--seconds", 2)
    result = cli("run", robot.bundle, "--env", tmp_path / "weak.xml", *short)
    assert result.returncode == 1 and "At a limit of torque: front_left" in result.stdout
    for least, status in ((-100, 0), (100, 1)):
        result = cli("run", robot.bundle, "--env", robot.scene, *short, "--min-return", least, "--json")
        assert (result.returncode, json.loads(result.stdout)["passed"]) == (status, not status)


def test_a_joint_at_the_end_of_its_range_is_reported(robot, tmp_path):
    (tmp_path / "scene.xml").write_text(scene_text('range="-90 38"'))
    assert (
        "rear_left"
        in policyport.run(robot.bundle, tmp_path / "scene.xml", episodes=1, seconds=1).walk[
            "at_position_limit"
        ]
    )


def test_an_export_tries_other_commands_and_its_page_shows_the_robot(robot):
    commands = {tuple(x["command"]) for x in robot.first_report.other_walks}
    assert commands == {(0, 0, 0), (-0.5, 0, 0), (1, 0, 0), (0, -0.3, 0), (0, 0.3, 0), (0, 0, -1), (0, 0, 1)}
    page = (robot.bundle / "report.html").read_text()
    assert "no safety case" in page and "<td>rear_left</td><td>0.7</td><td>40</td><td>2</td>" in page


def test_latency_noise_and_pushes(robot):
    def readings(**disturbances):
        manifest = Manifest.from_json(policyport.inspect(robot.bundle))
        with opened(robot.scene, manifest, disturbances=Disturbances(**disturbances)) as env:
            env.reset(0)
            targets = (np.add(SETTINGS["default_position"], 0.2 * (step >= 50)) for step in range(110))
            return np.array([env.step(x)[0]["joint_position"] for x in targets]), env.wrapped._linear()[
                :2
            ].copy()

    (plain, speed), (late, _), (noisy, _) = readings(), readings(latency=0.06), readings(noise=2)
    np.testing.assert_allclose(late[53:63], plain[50:60], atol=2e-3)
    assert np.abs(late[51] - plain[51]).min() > 0.01
    assert 0.019 < np.abs(noisy - plain).max() < 0.0201
    assert np.linalg.norm(readings(push=1)[1] - speed) == pytest.approx(1, abs=0.15)
    with pytest.raises(policyport.InputError, match=r"20 ms as 0\.02"):
        policyport.run(robot.bundle, robot.scene, latency=20)


def test_limits_on_the_targets_and_on_their_change(robot):
    limits = {"target_limits": "rear_left:0.655,0.72", "max_target_change": 0.01}
    bundle = robot("limited", settings=limits, to=["c"] if HAS_COMPILER else [])
    free, limited = (Deployment(x, robot.scene).log(100)["action"] for x in (robot.bundle, bundle))
    changes = np.abs(np.diff(limited, axis=0, prepend=[SETTINGS["default_position"]]))
    assert changes.max() == pytest.approx(0.01, abs=1e-6) and np.abs(np.diff(free, axis=0)).max() > 0.015
    assert (
        0.655 - 1e-6 <= limited[:, 2].min() < limited[:, 2].max() <= 0.72 + 1e-6 and free[:, 2].min() < 0.65
    )
    with pytest.raises(policyport.InputError, match=r"names knee.*front_left"):
        robot("unknown", settings={"max_target_change": "knee:0.1"})
    if HAS_COMPILER:
        header = (bundle / "c/policy.h").read_text()
        assert f'#define POLICY_ID "{policyport.inspect(bundle)["id"]}"' in header
        assert "obs_orientation[4]; /* the base's quaternion w, x, y, z" in header and '"rear_left"' in header


def test_the_manifest_has_the_checkpoints_hash(tmp_path):
    torch.jit.script(torch.nn.Linear(3, 2)).save(file := tmp_path / "policy.pt")
    policyport.export(file, tmp_path / "out", obs_shape=(3,))
    assert (
        policyport.inspect(tmp_path / "out")["checkpoint_sha256"]
        == hashlib.sha256(file.read_bytes()).hexdigest()
    )


@pytest.mark.slow
def test_a_tight_limit_does_not_hide_a_real_networks_last_action_from_the_checks(corpus, tmp_path):
    home = corpus / "controllers/controller-rl-sar-go2/robot_lab"
    options = {"controller": home / "config.yaml", "settings": {"max_target_change": 0.02}}
    assert policyport.export(home / "policy.pt", tmp_path, **options).passed
    assert "wanted_action" in np.load(tmp_path / "trace.npz")
