"""Policies saved by the real tf-agents, against what the live policies did."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import policyport
from policyport.sources.base import Options, Request
from policyport.workflows.loading import capture
from tests.support import (
    AVAILABLE,
    assert_as_released,
    manifest_of,
    names_of,
    replay_in_onnxruntime,
)

pytestmark = pytest.mark.xdist_group("tf-agents")

VECTOR_TO_ACTION = (["obs"], ["action"])
MASKED = ["obs_mask", "obs_state_Vel", "obs_state_pos"]
LSTM = ["state_0_0", "state_0_1", "state_1_0", "state_1_1"]
ACTOR_LSTM = ["state_actor_network_state_0", "state_actor_network_state_1"]
SIGNATURES = {
    **dict.fromkeys(("dqn-epsilon", "dqn-conv", "dqn-named-specs"), VECTOR_TO_ACTION),
    **dict.fromkeys(("c51", "sac", "td3-gaussian", "ddpg-ou", "ppo-batch-1", "reinforce"), VECTOR_TO_ACTION),
    **dict.fromkeys(("float64", "linucb-eigendecomp"), VECTOR_TO_ACTION),
    "dqn-masked-epsilon": (MASKED, ["action"]),
    "dqn-rnn-batch-3": (["obs", *LSTM], [*(f"next_{name}" for name in LSTM), "action"]),
    "ppo-rnn": (["obs", *ACTOR_LSTM], [*(f"next_{name}" for name in ACTOR_LSTM), "action"]),
    "nested": (["obs_0", "obs_1_speed"], ["action_arm_0", "action_arm_1", "action_gear"]),
    "remembering": (
        ["obs", "state_total", "state_started", "reward"],
        ["next_state_total", "next_state_started", "action"],
    ),
}
NOISE = {
    "dqn-masked-epsilon": ["noise_explore", "noise_choice"],
    "sac": ["noise_action"],
    "td3-gaussian": ["noise_action"],
    "ppo-batch-1": ["noise_action"],
    "nested": ["noise_action", "noise_action_2", "noise_action_3"],
}


@pytest.fixture(scope="module")
def saved(side_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tf-agents")
    command = [side_python("tensorflow-2.15"), Path(__file__).with_name("save_tf_agents.py"), folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return folder


def assert_replays(bundle, case):
    trace = dict(np.load(case / "trace.npz"))
    outputs = replay_in_onnxruntime(bundle / "policy.onnx", trace)
    for name in (name for name in trace if name.startswith("action")):
        assert len(np.unique(trace[name])) > 1
        np.testing.assert_allclose(outputs[name], trace[name], rtol=0, atol=1e-5)
    return outputs


@pytest.mark.parametrize("name", SIGNATURES)
def test_takes_the_live_policys_greedy_action(saved, name, tmp_path):
    report = policyport.export(saved / name / "policy", tmp_path, to=AVAILABLE)
    assert not report.warnings
    assert_as_released(tmp_path, "tf_agents", name)
    assert (names_of(tmp_path, "inputs"), names_of(tmp_path, "outputs")) == SIGNATURES[name]
    assert manifest_of(tmp_path)["targets"]["onnx"]["batch"] is None
    assert_replays(tmp_path, saved / name)


@pytest.mark.parametrize(("name", "sample"), [("linucb", False), ("thompson", False), ("thompson", True)])
def test_linear_bandits_keep_their_solver(saved, name, sample, tmp_path):
    report = policyport.export(saved / name / "policy", tmp_path, to=AVAILABLE, sample=sample)
    assert not report.warnings
    if name == "linucb":
        assert_replays(tmp_path, saved / name)
    assert ("distribution" in {check.name for check in report.checks}) == sample


@pytest.mark.parametrize("name", NOISE)
def test_draws_as_the_live_policy_does(saved, name, tmp_path):
    policyport.export(saved / name / "policy", tmp_path, to=AVAILABLE, sample=True)
    assert_as_released(tmp_path, "tf_agents", f"{name}, sampling")
    inputs = manifest_of(tmp_path)["signature"]["inputs"]
    assert [spec["name"] for spec in inputs if spec["role"] == "noise"] == NOISE[name]
    trace, theirs = np.load(saved / name / "trace.npz"), np.load(saved / name / "draws.npz")
    rng, count = np.random.default_rng(0), len(theirs[theirs.files[0]])
    draw = {"uniform": rng.random, "normal": rng.standard_normal}
    steps = {
        spec["name"]: draw[spec["noise"]]((count, *spec["shape"]))
        if spec["role"] == "noise"
        else np.repeat(trace[spec["name"]][:1], count, axis=0)
        for spec in inputs
    }
    ours = replay_in_onnxruntime(tmp_path / "policy.onnx", steps | {"episode_start": np.ones(count, bool)})
    for key in theirs.files:
        # The live PPO policy leaves clipping to the environment.
        expected = np.clip(theirs[key], [-2, 0], [2, 0.5]) if theirs[key].dtype.kind == "f" else theirs[key]
        assert expected.std(axis=0).max() > 0.05
        assert ours[key].min() >= -2 and (
            ours[key].dtype.kind == "f" or set(ours[key].flat) == set(expected.flat)
        )
        for edge in np.quantile(expected, np.linspace(0.1, 0.9, 9), axis=0) + 1e-4:
            np.testing.assert_allclose(
                (ours[key] < edge).mean(axis=0), (expected < edge).mean(axis=0), atol=0.05
            )


@pytest.mark.parametrize("name", ["dqn-masked-epsilon", "dqn-boltzmann"])
def test_q_values_are_the_networks_own(saved, name, tmp_path):
    """Neither masked nor divided by the temperature."""
    policyport.export(saved / name / "policy", tmp_path, outputs=["q_values"])
    outputs = assert_replays(tmp_path, saved / name)
    np.testing.assert_allclose(
        outputs["q_values"], np.load(saved / name / "trace.npz")["q_values"], atol=1e-5
    )
    weights = {weight.name for weight in onnx.load(tmp_path / "policy.onnx").graph.initializer}
    assert sum(name.startswith("QNetwork/") and name.endswith(("/kernel", "/bias")) for name in weights) == 4


def test_an_actor_has_logits_but_no_q_values(saved, tmp_path):
    policyport.export(saved / "reinforce" / "policy", tmp_path, outputs=["logits"])
    outputs = assert_replays(tmp_path, saved / "reinforce")
    np.testing.assert_array_equal(outputs["logits"].argmax(axis=1), outputs["action"])
    with pytest.raises(policyport.InputError, match="has no q_values"):
        policyport.export(saved / "reinforce" / "policy", tmp_path, outputs=["q_values"])


def test_ppo_gives_its_value_and_its_normalisers_spread(saved, tmp_path):
    options = Options(request=Request(outputs=("value",)))
    spread = capture(saved / "ppo-batch-1" / "policy", options, None, 1e-4).original.statistics["obs"]
    np.testing.assert_allclose([spread.mean, spread.std], [[3] * 4, [2] * 4], atol=0.7)
    assert spread.clip == 5
    policyport.export(saved / "ppo-batch-1" / "policy", tmp_path, outputs=["value"])
    assert names_of(tmp_path, "outputs") == ["action", "value"]


def test_spaces_and_masks_come_from_the_specs(saved, tmp_path):
    policyport.export(saved / "dqn-masked-epsilon" / "policy", tmp_path)
    manifest = manifest_of(tmp_path)
    assert manifest["signature"]["inputs"][0]["mask_groups"] == [5]
    assert (manifest["action_space"]["type"], manifest["action_space"]["n"]) == ("Discrete", 5)


@pytest.mark.parametrize("name", ["dqn-masked-epsilon", "dqn-named-specs", "dqn-rnn-batch-3"])
def test_a_folder_from_before_policy_specs(saved, name, tmp_path):
    old = shutil.copytree(saved / name / "policy", tmp_path / "old", ignore=shutil.ignore_patterns("*.pbtxt"))
    policyport.export(old, tmp_path / "out")
    assert (names_of(tmp_path / "out", "inputs"), names_of(tmp_path / "out", "outputs")) == SIGNATURES[name]
    assert manifest_of(tmp_path / "out")["action_space"]["type"] == "Discrete"
    assert_replays(tmp_path / "out", saved / name)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("random/policy", {}, "has no greedy action"),
        ("ddpg-ou/policy", {"sample": True}, "Ornstein-Uhlenbeck"),
        ("dqn/policy", {"sample": True}, "is deterministic"),
        ("dqn/policy", {"head": "argmax"}, "--head does not apply to a TF-Agents policy"),
        ("dqn/policy", {"env": "CartPole-v1"}, r"accepts Discrete\(2\), but the policy gives Discrete\(3\)"),
        ("dqn/checkpoint", {}, "is a training checkpoint.*PolicySaver"),
        ("dqn", {}, "holds some. Pass one of: .*policy"),
    ],
)
def test_refusals(saved, source, options, message, tmp_path):
    with pytest.raises(policyport.InputError, match=message):
        policyport.export(saved / source, tmp_path, **options)
