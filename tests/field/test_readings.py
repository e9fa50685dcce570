"""Readings that are wrong in themselves, in logs with no actions."""

import numpy as np
import pytest
import torch

import policyport
from policyport.contract.walks import Disturbances
from tests.field.planting import DEGREES, Deployment, causes, save_csv, save_npz
from tests.policies.modules import mlp

pytestmark = pytest.mark.xdist_group("field")

Q, QD, GYRO, QUAT = "obs_joint_position", "obs_joint_velocity", "obs_angular_velocity", "obs_orientation"


def with_value(x, steps, element, value):
    x = x.copy()
    x[steps, element] = value
    return x


SPOILT = [
    (Q, "degrees", lambda x: x * DEGREES),
    (QD, "degrees", lambda x: x * DEGREES),
    (QD, "scale", lambda x: x * 0.05),
    (QD, "sign", lambda x: x * [1, -1, 1, 1]),
    (QD, "joint order", lambda x: x[:, [2, 1, 0, 3]]),
    (QD, "late", lambda x: x[(np.arange(len(x)) - 2).clip(0)]),
    (QD, "late", lambda x: x[np.arange(len(x)) // 4 * 4]),
    (QUAT, "quaternion order", lambda x: x[:, [1, 2, 3, 0]]),
    (QUAT, "out of range", lambda x: 0 * x),
    (Q, "stuck", lambda x: with_value(x, slice(50, None), 2, x[50, 2])),
    (GYRO, "stuck", lambda x: 0 * x),
    (GYRO, "NaN", lambda x: with_value(x, slice(20, 23), 1, np.nan)),
    (QD, "out of range", lambda x: with_value(x, 33, 0, 1e6)),
]


@pytest.mark.parametrize(("name", "cause", "spoil"), SPOILT, ids=[f"{x[0]} {x[1]}" for x in SPOILT])
def test_a_robots_reading(robot, clean, tmp_path, name, cause, spoil):
    log = {key: x for key, x in clean.items() if key != "action"} | {name: spoil(clean[name])}
    assert causes(policyport.diagnose(robot.bundle, save_csv(log, tmp_path / "log")))[
        : 1 + log[name].any()
    ] == [(name, cause)]


@pytest.mark.parametrize("number", ["%.3f", "%g", "%.18e"])
@pytest.mark.parametrize(
    "scene", [{"command": (0, 0, 0)}, {"command": (3, -1, 2)}, {"disturbances": Disturbances(0.01, 1, 0.5)}]
)
def test_a_clean_walk_has_no_finding(robot, tmp_path, scene, number):
    log = Deployment(robot.bundle, robot.scene, scene=scene).log(150)
    del log["episode_start"]
    found = policyport.diagnose(robot.bundle, save_csv(log, tmp_path / "log", number, skip=13))
    assert not found.findings and found.compared > 125


def test_a_gap_is_one_finding_and_the_other_steps_are_compared(robot, clean, tmp_path):
    found = policyport.diagnose(
        robot.bundle, save_npz(clean | {Q: with_value(clean[Q], 40, 1, np.nan)}, tmp_path / "log")
    )
    (finding,) = found.findings
    assert (finding.cause, finding.steps, finding.elements) == ("NaN", (40, 40), [1]) and found.compared > 190


@pytest.mark.parametrize("unit", [1, 1000])
def test_steps_that_come_late_or_at_another_rate(robot, clean, tmp_path, unit):
    on_time = 0.02 * np.arange(200)
    for seconds, wanted in (
        (on_time, []),
        (on_time + 0.05 * (on_time > 1), ["late"]),
        (on_time / 2, ["another rate"]),
    ):
        found = policyport.diagnose(
            robot.bundle, save_csv(clean | {"time": unit * seconds}, tmp_path / "log")
        )
        assert [x.cause for x in found.findings] == wanted


def test_a_normaliser_tells_where_readings_lie(tmp_path):
    mean, std = np.float32([1.2, 0, 0.1, 9]), np.float32([0.1, 2, 0.3, 1])
    np.savez(tmp_path / "stats.npz", mean=mean, std=std)
    policyport.export(mlp(4, 8, 2), tmp_path / "out", obs_shape=(4,), normalizer=tmp_path / "stats.npz")
    obs = mean + std * np.random.default_rng(0).standard_t(5, (500, 4))
    for factors, wanted in (
        (1, []),
        ([1, 1, DEGREES, 1], ["degrees"]),
        ([1000, 1, 1, 1], ["scale"]),
        ([1, 1, 1, -1], ["sign"]),
    ):
        found = policyport.diagnose(
            tmp_path / "out", save_npz({"obs": obs * factors}, tmp_path / "log")
        ).findings
        assert [x.cause for x in found] == wanted
        assert all(x.elements == np.flatnonzero(np.not_equal(factors, 1)).tolist() for x in found)


def test_a_bundle_that_knows_nothing_of_its_readings_says_so(tmp_path):
    policyport.export(torch.nn.Linear(3, 2), tmp_path / "out", obs_shape=(3,))
    found = policyport.diagnose(
        tmp_path / "out", save_npz({"obs": 1e3 * np.random.default_rng(0).random((50, 3))}, tmp_path / "log")
    )
    assert not found.findings and "the range of obs" in found.notes[0]
