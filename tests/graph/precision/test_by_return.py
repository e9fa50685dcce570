"""Acceptance with an environment. Returns are measured here in Gymnasium, on seeds that no export plays."""

import functools
import io
import shutil
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch

import policyport
from policyport.graph.precision import layers, plans
from tests.policies.modules import mlp
from tests.support import AVAILABLE, manifest_of, snapshot

pytestmark = pytest.mark.slow

TARGETS = [target for target in AVAILABLE if target in ("tflite", "c")]


def short_cartpole():
    return gym.make("CartPole-v1", max_episode_steps=100)


def balancer(cancelling):
    """A linear controller. Its wide layer also has weights of size `cancelling` that add up to nothing."""
    rng = np.random.default_rng(0)
    first, last = rng.standard_normal((64, 4)), rng.standard_normal(64)
    unused = np.eye(64) - first @ np.linalg.pinv(first)
    wide = np.outer(last / (last @ last), [0.47, 1.03, 10.1, 2.29] @ np.linalg.pinv(first))
    wide += cancelling * rng.standard_normal((64, 64)) @ unused
    parts = []
    for weights in (first, wide, np.stack([-last, last])):
        parts += [torch.nn.Linear(*weights.shape[::-1], bias=False), torch.nn.Hardtanh(-1e3, 1e3)]
        parts[-2].weight.data = torch.tensor(weights, dtype=torch.float32)
    # Large scores, between which float32's own rounding is only a near-tie.
    parts[-2].bias = torch.nn.Parameter(torch.full((2,), 100.0))
    return torch.nn.Sequential(*parts[:-1])


def export(source, out, env=short_cartpole, **options):
    return policyport.export(source, out, **{"to": TARGETS, "env": env, "precision": "int8"} | options)


def mean_return(act, env):
    total = 0
    for seed in range(9_000_000, 9_000_010):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            obs, reward, *ends, _ = env.step(int(act(obs)))
            total, ended = total + reward, any(ends)
    return total / 10


def round_plainly(patch):
    """Rounds each weight to the nearest of its channel's steps, and never raises a layer."""

    def plain(weights, *_):
        scales = np.abs(weights).max(axis=1) / 127
        return np.round(weights / scales[:, None]).astype(np.int8), scales

    patch.setattr(layers, "to_int8", plain)
    patch.setattr(layers, "_WORTH_SMOOTHING", np.inf)
    patch.setattr(plans.PrecisionPlanner, "_worst", lambda *_: None)


@pytest.fixture(scope="module")
def accepted(tmp_path_factory):
    out = tmp_path_factory.mktemp("accepted")
    return out, export(balancer(0), out, head="argmax")


def test_an_accepted_file_keeps_the_return(accepted):
    out, report = accepted
    for target in TARGETS:
        assert mean_return(policyport.load(out, target).act, short_cartpole()) == 100
        rule = manifest_of(out)["targets"][target]["precision"]
        assert (rule["name"], rule["max_loss"]) == ("int8", 0.03) and "int8" in rule["layers"].values()
        assert report.precision[target]["returns"]["float32"] == 100
    page = (out / "report.html").read_text("utf-8")
    assert all(
        word in page for word in ("tflite in int8", "bytes (float32", "per act (float32", "return (float32")
    )


def test_verify_plays_by_the_stored_rule(accepted):
    out, _ = accepted
    without_env = policyport.verify(out, target="tflite")
    assert without_env.passed and any("needs --env" in line for line in without_env.not_checked)
    report = policyport.verify(out, target="tflite", env=short_cartpole)
    assert report.precision["tflite"]["loss"]["high"] <= 0.03


def test_verify_replays_a_recording_in_a_file_that_was_accepted_by_its_return(accepted, tmp_path):
    own, trace = policyport.load(accepted[0]), tmp_path / "recorded.npz"
    policyport.record(lambda obs: 1 - own.act(obs), short_cartpole, trace)
    with pytest.raises(policyport.VerificationError, match="differs in 1 of the steps"):
        policyport.verify(accepted[0], target="tflite", trace=trace)
    policyport.record(own.act, short_cartpole, trace)
    assert policyport.verify(accepted[0], target="tflite", trace=trace).witness == ["a recording"]


def test_a_layer_that_loses_the_return_is_raised(tmp_path):
    report = export(balancer(60), tmp_path, head="argmax", to=["tflite"])
    figures = report.precision["tflite"]
    assert figures["tries"] > 1 and figures["layers"]["2"] == "int8 weights"
    assert any("2 in int8 weights" in note for note in report.notes)
    assert mean_return(policyport.load(tmp_path, "tflite").act, short_cartpole()) == 100


def test_plain_rounding_is_refused_and_the_earlier_bundle_stays(accepted, tmp_path, monkeypatch):
    out = shutil.copytree(accepted[0], tmp_path / "out")
    round_plainly(monkeypatch)
    with pytest.raises(policyport.VerificationError, match=r"loses \d+.*Without --precision it passes"):
        export(balancer(30), out, head="argmax", to=["tflite"])
    assert snapshot(out) == snapshot(accepted[0])


def test_a_trained_dqn_is_refused_with_plain_rounding_and_passes_with_ours(corpus, tmp_path):
    checkpoint, env = corpus / "sb3-dqn-cartpole-v1/model.zip", gym.make("CartPole-v1")
    shorter = functools.partial(gym.make, "CartPole-v1", max_episode_steps=200)
    saved = torch.load(io.BytesIO(zipfile.ZipFile(checkpoint).read("policy.pth")), map_location="cpu")
    network = mlp(4, 256, 256, 2, activation=torch.nn.ReLU)
    network.load_state_dict({name: saved[f"q_net.q_net.{name}"] for name in network.state_dict()})
    wide = network[2].weight.data
    step = wide.abs().amax(dim=1, keepdim=True) / 127
    wide.copy_((wide / step).round() * step)
    assert mean_return(lambda obs: network(torch.tensor(obs)).argmax(), env) < 400

    with pytest.MonkeyPatch.context() as patch, pytest.raises(policyport.VerificationError, match="loses"):
        round_plainly(patch)
        export(checkpoint, tmp_path, shorter, to=["tflite"], normalizer=False)
    assert not snapshot(tmp_path)

    figures = export(checkpoint, tmp_path, shorter, to=["tflite"], normalizer=False).precision["tflite"]
    assert figures["bytes"] < 0.40 * figures["float32_bytes"]
    assert mean_return(policyport.load(tmp_path, "tflite").act, env) == 500


def test_an_original_no_better_than_chance_cannot_be_judged_by_its_return(tmp_path):
    falling = torch.nn.Sequential(balancer(0), torch.nn.Linear(2, 2, bias=False))
    falling[1].weight.data = -torch.eye(2)
    with pytest.raises(policyport.InputError, match=r"no clear gain.*pass --max-error"):
        export(falling, tmp_path, head="argmax", to=["tflite"])
    with pytest.raises(policyport.InputError, match="no clear gain"):
        export(falling, tmp_path, head="argmax", to=["tflite"], max_error=0.05, max_loss=0.1)
    with pytest.warns(UserWarning, match="only --max-error judged"):
        export(falling, tmp_path, head="argmax", to=["tflite"], max_error=0.05)
    assert manifest_of(tmp_path)["targets"]["tflite"]["precision"]["max_loss"] is None


class Bets(gym.Env):
    """A guess at the observation's sign pays 0.2 on average, under a luck of ±1."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (8,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 8).astype("f4")
        return self.obs, {}

    def step(self, action):
        luck = self.np_random.standard_normal(2)[action]
        return self.obs, 0.2 * (action == (self.obs[0] > 0)) + luck, True, False, {}


def test_a_gain_that_luck_hides_gets_the_episodes_that_it_needs(tmp_path):
    guess = torch.nn.Linear(8, 2, bias=False)
    guess.weight.data = torch.outer(torch.tensor([-1.0, 1.0]), torch.eye(8)[0])
    report = export(guess, tmp_path, Bets, head="argmax", to=["tflite"], precision="float16")
    assert report.precision["tflite"]["loss"]["high"] <= 0.03


class Cruise(gym.Env):
    """Full throttle is worse here than a random policy, so only the actions can judge a file."""

    observation_space, action_space = gym.spaces.Box(0, 1, (16,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.random(16, "f4"), {}

    def step(self, action):
        self.steps += 1
        return self.np_random.random(16, "f4"), -float(action[0] ** 2), False, self.steps == 320, {}


class LateSteering(torch.nn.Linear):
    def forward(self, obs, steps):
        return torch.where(steps < 300, 1.0, super().forward(obs)), steps + 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_limit_on_the_error_holds_to_the_end_of_an_episode(tmp_path):
    torch.manual_seed(0)
    options = {"example_state": torch.zeros(1), "precision": "float16", "to": ["tflite"], "episodes": 1}
    with pytest.raises(policyport.VerificationError, match="the limit is 1e-06") as refusal:
        export(LateSteering(16, 1), tmp_path, Cruise, max_error=1e-6, **options)
    assert refusal.value.report.checks[0].mismatch.step % 320 >= 300
