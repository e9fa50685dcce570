import json

import gymnasium
import numpy as np
import pytest
import torch

import policyport
from tests.field.planting import save_csv

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("field")]


class Aim(gymnasium.Env):
    """One step, which pays for an action near the observation."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-1, 1, 2).astype("f4")
        return self.goal, {}

    def step(self, action):
        return self.goal, -float(np.square(action - self.goal).sum()), True, False, {}


@pytest.fixture(scope="module")
def aiming(tmp_path_factory):
    """Exports a policy whose second action is `gain` times the right one."""
    folder = tmp_path_factory.mktemp("compare")

    def export(gain, name="", **options):
        network, out = torch.nn.Linear(2, 2, bias=False), folder / f"{gain}{name}"
        network.weight.data = torch.diag(torch.tensor([1.0, gain]))
        if not out.exists():
            policyport.export(network, out, obs_shape=(2,), **options)
        return out

    return export


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [(1, 0.95, "no worse"), (1, 0.2, "worse"), (0.2, 1, "better"), (-9, 1, "better")],
)
def test_the_verdict_by_return(aiming, old, new, verdict):
    found = policyport.compare(aiming(old), aiming(new), env=Aim)
    assert (found.verdict, found.passed) == (verdict, verdict != "worse")
    true_change = ((1 - old) ** 2 - (1 - new) ** 2) / 3
    assert found.returns.low < true_change < found.returns.high
    assert found.actions[0].largest == 0 < found.actions[1].mean < found.actions[1].largest <= abs(old - new)


def test_the_same_policy_exported_again_has_the_same_id_and_verdict(aiming):
    assert policyport.compare(aiming(1), aiming(1, "again")).verdict == "same"
    ids = [policyport.inspect(x)["id"] for x in (aiming(1), aiming(1, "again"), aiming(0.95))]
    assert ids[0] == ids[1] != ids[2]


def test_with_no_environment_other_actions_are_undecided(aiming, cli, tmp_path):
    log = save_csv({"obs": np.full((5, 2), 0.5)}, tmp_path / "log")
    result = cli("compare", aiming(1), aiming(0.2), "--trace", log, "--json")
    found = json.loads(result.stdout)
    assert (result.returncode, found["verdict"]) == (1, "undecided")
    assert found["actions"][1]["largest"] == pytest.approx(0.4)


def test_another_signature_is_incompatible_and_a_normaliser_is_listed(aiming, cli, tmp_path):
    result = cli("compare", aiming(1), aiming(1, "renamed", rename={"obs": "goal"}))
    assert result.returncode == 1 and "incompatible" in result.stdout and "goal" in result.stdout
    np.savez(tmp_path / "stats.npz", mean=[0.1, 0.2], std=[1, 2])
    changes = policyport.compare(
        aiming(1), aiming(1, "normalised", normalizer=tmp_path / "stats.npz")
    ).changes
    assert {"steps", "normaliser"} <= {change.part for change in changes}


def test_other_gains_are_not_the_same_policy_and_another_period_is_incompatible(robot):
    found = policyport.compare(robot.bundle, robot("stiffer", changed={"stiffness": [40, 40, 55, 40]}))
    (change,) = found.changes
    assert (found.verdict, change.part, change.old, change.new) == ("undecided", "gains", "40", "55")
    assert "rear_left" in change.name
    assert (
        policyport.compare(robot.bundle, robot("faster", changed={"period": 0.01})).verdict == "incompatible"
    )


def test_a_new_file_in_lower_precision_is_compared_too(aiming, tmp_path):
    old, trace = aiming(0.95), aiming(0.95) / "trace.npz"
    policyport.export(old, tmp_path, to=["tflite"], precision="float16", trace=trace, max_error=0.1)
    found = policyport.compare(old, tmp_path)
    assert (found.verdict, found.target) == ("undecided", "tflite")
    assert policyport.compare(old, tmp_path, target="onnx").verdict == "same"
    (tmp_path / "policy.tflite").write_text("damaged")
    with pytest.raises(policyport.InputError, match="sha256"):
        policyport.compare(old, tmp_path, target="onnx")
