"""Mistakes that a deployment makes around a policy, as `diagnose` finds them in its log."""

import copy
import json

import numpy as np
import pytest
import torch

import policyport
from tests.field.conftest import SETTINGS, Paddler
from tests.field.planting import DEGREES, Deployment, causes, late, save_csv, save_npz, times
from tests.policies.modules import mlp

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("field")]

Q, QD, GYRO, QUAT = "obs_joint_position", "obs_joint_velocity", "obs_angular_velocity", "obs_orientation"
POSE = np.array(SETTINGS["default_position"])
PLANTED = [
    ({GYRO: times(DEGREES)}, [(GYRO, "degrees")], "times 57.3", [0, 1, 2]),
    ({QD: times(2.7)}, [(QD, "scale")], "times 2.7.", [0, 1, 2, 3]),
    ({QD: times(-1, 2)}, [(QD, "sign")], "[rear_left]", [2]),
    ({Q: lambda x: x + np.array([0, 0.13, 0, 0])}, [(Q, "offset")], "0.13 added", [1]),
    ({QUAT: lambda x: x[[1, 2, 3, 0]]}, [(QUAT, "quaternion order")], "x as w", [0, 1, 2, 3]),
    ({QD: lambda x: x[[1, 0, 2, 3]]}, [(QD, "joint order")], "front_right as front_left", [0, 1]),
    ({GYRO: late(2)}, [(GYRO, "delay")], "2 steps late", [0, 1, 2]),
    ({"action": late(1)}, [("action", "delay")], "1 step late", [0, 1, 2, 3]),
    ({"action": lambda x: POSE + 0.7 * (x - POSE)}, [("action", "scale")], "times 0.7 about", [0, 1, 2, 3]),
    ({"action": lambda x: x + 0.05}, [("action", "offset")], "0.05 added", [0, 1, 2, 3]),
    ({"action": lambda x: x[[0, 2, 3, 1]]}, [("action", "joint order")], "goes to", [1, 2, 3]),
    ({QD: times(4), GYRO: times(-1)}, [(QD, "scale"), (GYRO, "sign")], "one of 2", [0, 1, 2, 3]),
]


@pytest.mark.parametrize(
    ("filters", "wanted", "words", "elements"), PLANTED, ids=[str(x[1]) for x in PLANTED]
)
def test_a_robots_mistake_is_named_from_a_rounded_log_that_starts_in_mid_walk(
    robot, tmp_path, filters, wanted, words, elements
):
    log = Deployment(robot.bundle, robot.scene, filters).log(120)
    found = policyport.diagnose(robot.bundle, save_csv(log, tmp_path / "log", skip=7))
    assert causes(found)[: len(wanted)] == wanted
    assert words in found.findings[0].text and found.findings[0].elements == elements


def test_a_history_that_is_never_reset_shows_at_the_second_episode(robot, tmp_path):
    log = Deployment(robot.bundle, robot.scene, resets=False).log(80, 40)
    (finding,) = policyport.diagnose(robot.bundle, save_csv(log, tmp_path / "log")).findings
    assert (finding.input, finding.cause, finding.steps[0]) == ("state_history", "history never reset", 40)


def test_a_reversed_history_and_a_missing_normaliser(robot, tmp_path):
    terms = [term | {"history": [0, 1, 2]} for term in SETTINGS["observation"]]
    deployed = {
        "history reversed": robot("reversed", changed={"observation": terms}),
        "missing normaliser": robot("bare", Paddler().layers),
    }
    for cause, bundle in deployed.items():
        log = save_csv(Deployment(bundle, robot.scene).log(80), tmp_path / "log", skip=5)
        assert [x.cause for x in policyport.diagnose(robot.bundle, log).findings] == [cause]


def test_a_mistake_of_no_usual_kind_gets_no_cause(robot, tmp_path):
    steps = iter(range(1000))
    log = Deployment(
        robot.bundle, robot.scene, {"action": lambda x: x + 0.1 * np.sin(9 * x) * (next(steps) >= 30)}
    ).log(80)
    (finding,) = policyport.diagnose(robot.bundle, save_npz(log, tmp_path / "log")).findings
    assert (finding.input, finding.cause, finding.steps[0]) == ("action", "none found", 30)


def test_the_command_gives_json_a_page_and_its_status(robot, clean, cli, tmp_path):
    log = Deployment(robot.bundle, robot.scene, {QD: times(-1, 2)}).log(80)
    page, path = tmp_path / "page.html", save_csv(log, tmp_path / "<b>&[1]")
    result = cli("diagnose", robot.bundle, path, "--json", "--html", page)
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.returncode, finding["input"], finding["cause"], finding["elements"]) == (
        1,
        QD,
        "sign",
        [2],
    )
    assert page.read_text().count("<path") == 6 and "&lt;b&gt;&amp;[1]" in page.read_text()
    result = cli("diagnose", robot.bundle, save_csv(clean, tmp_path / "clean"))
    assert result.returncode == 0 and "compared the actions of 200. Nothing was found" in result.stdout


def test_a_discrete_policy(tmp_path):
    network, rng = mlp(4, 16, 3), np.random.default_rng(0)
    policyport.export(network, tmp_path / "out", obs_shape=(4,), head="argmax")
    obs = 3 * rng.standard_normal((3000, 4)).astype("f4")
    for seen, wanted in (
        (obs, []),
        (obs * np.float32([1, 1, -1, 1]), [("obs", "sign")]),
        (obs[:, [3, 1, 2, 0]], [("obs", "order")]),
    ):
        log = {"obs": obs, "action": network(torch.from_numpy(seen)).argmax(1).numpy()}
        assert (
            causes(policyport.diagnose(tmp_path / "out", save_csv(log, tmp_path / "log", "%.2f"))) == wanted
        )


def test_choices_that_are_numbered_otherwise(tmp_path):
    network, obs = mlp(4, 16, 3), 3 * np.random.default_rng(0).standard_normal((300, 4)).astype("f4")
    policyport.export(network, tmp_path / "out", obs_shape=(4,), head="argmax")
    own = network(torch.from_numpy(obs)).argmax(1).numpy()
    for sent, cause in ((own + 1, "offset"), (2 - own, "order")):
        found = policyport.diagnose(
            tmp_path / "out", save_npz({"obs": obs, "action": sent}, tmp_path / "log")
        )
        assert causes(found) == [("action", cause)]


def test_a_log_says_which_policy_ran(robot, clean, tmp_path):
    own = policyport.inspect(robot.bundle)["id"]
    for name, wanted in ((own, []), ("pp-0123", [("policy_id", "another policy")])):
        assert (
            causes(policyport.diagnose(robot.bundle, save_npz(clean | {"policy_id": name}, tmp_path / "log")))
            == wanted
        )


@pytest.mark.slow
def test_a_real_g1_whose_gyroscope_gives_degrees(corpus, tmp_path):
    home = corpus / "controllers/controller-unitree-gym-g1"
    policyport.export(home / "policy.pt", tmp_path / "out", controller=home / "g1.yaml")
    walk = Deployment(tmp_path / "out", home / "scene.xml", scene={"command": (0.2, 0.1, -0.6)})
    clean = walk.log(200, 200)
    assert not policyport.diagnose(tmp_path / "out", save_csv(clean, tmp_path / "log", skip=31)).findings
    falling = copy.copy(walk)
    falling.filters = {GYRO: times(DEGREES)}
    assert causes(policyport.diagnose(tmp_path / "out", save_csv(falling.log(60), tmp_path / "log")))[0] == (
        GYRO,
        "degrees",
    )
    misread = clean | {Q: clean[Q] * DEGREES, QUAT: clean[QUAT][:, [1, 2, 3, 0]]}
    found = policyport.diagnose(tmp_path / "out", save_csv(misread, tmp_path / "log"))
    assert sorted(causes(found)) == [(Q, "degrees"), (QUAT, "quaternion order")]
