"""`export --train` for each kind of source, what it refuses, and that its check can fail."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import policyport
from policyport import finetune
from policyport.files.reading import sha256
from policyport.graph import differentiate
from tests.policies import all_policies
from tests.policies.modules import mlp
from tests.support import AVAILABLE, HAS_COMPILER, manifest_of

POLICIES = all_policies()
ROWS = {
    "sb3-dqn-cnn": ("dqn", "PyTorch"),
    "sb3-trpo-sde-squashed": ("ppo", "PyTorch"),
    "sb3-a2c-binary": ("ppo", "PyTorch"),
    "sb3-sampling-gaussian": ("ppo", "PyTorch"),
    "tianshou-c51-masked": ("dqn", "PyTorch"),
    "tianshou-bdqn": ("dqn", "PyTorch"),
    "tianshou-ppo-normalised": ("ppo", "PyTorch"),
    "tianshou-td3": ("imitation", "PyTorch"),
    "module-tanh-rescaled": ("imitation", "PyTorch"),
    "module-written-for-one-row": ("imitation", "PyTorch"),
    "torchscript-traced-cnn-argmax": ("dqn", "PyTorch"),
    "onnx-opset-7-normalised-argmax": ("dqn", "central differences"),
    "onnx-float64-and-int64-ends": ("imitation", "central differences"),
}


def export_row(name, folder, train):
    subject = POLICIES[name](folder)
    return policyport.export(subject.source, folder / "bundle", train=train, **subject.options)


def assert_trains(report, bundle, judge):
    assert {"training act", "training step"} <= {check.name for check in report.checks if check.passed}
    assert judge in manifest_of(bundle)["training"]["checked_against"]


@pytest.mark.parametrize("name", ROWS)
def test_each_kind_of_source_can_learn(name, tmp_path):
    assert_trains(export_row(name, tmp_path, ROWS[name][0]), tmp_path / "bundle", ROWS[name][1])


@pytest.mark.parametrize(
    ("case", "train"),
    [
        ("tfagents-dqn-dict-mask", "dqn"),
        ("tfagents-dqn-epsilon", "dqn"),
        ("tfagents-ppo-normalised", "imitation"),
    ],
)
def test_tf_agents_policies_learn_as_tensorflow_does(corpus, case, train, tmp_path):
    assert_trains(policyport.export(corpus / case / "policy", tmp_path, train=train), tmp_path, "TensorFlow")
    names = [weight["name"] for weight in manifest_of(tmp_path)["training"]["layout"]]
    assert {name.rpartition("/")[2] for name in names} == {"kernel", "bias"}


def test_a_convolution_from_tensorflow_learns(tmp_path):
    import tensorflow as tf

    from tests.policies.tensorflow_models import bounded, save_like_policy_saver

    rng = np.random.default_rng(0)
    shapes = {"conv/kernel": (3, 2, 2, 4), "dense/kernel": (4, 3)}
    weights = [tf.Variable(rng.normal(size=shape).astype("f4"), name=name) for name, shape in shapes.items()]

    def act(step, state):
        features = tf.reduce_mean(tf.tanh(tf.nn.conv2d(step.observation, weights[0], 2, "SAME")), (1, 2))
        return tf.argmax(features @ weights[1], axis=-1), state

    specs = tf.TensorSpec((6, 6, 2)), bounded((), tf.int64, 0, 2)
    folder = save_like_policy_saver(tmp_path / "policy", act, *specs, weights=weights)
    assert_trains(policyport.export(folder, tmp_path / "out", train="dqn"), tmp_path / "out", "TensorFlow")
    assert manifest_of(tmp_path / "out")["training"]["weights"] == 48 + 12


@pytest.mark.parametrize(
    ("name", "train", "reason"),
    [
        ("sb3-sac", "dqn", "needs discrete actions, but this policy's are continuous"),
        ("sb3-maskable", "dqn", "argmax of Q-values"),
        ("sb3-qrdqn", "ppo", "has no critic"),
        ("tianshou-npg-tanh", "ppo", "has no critic"),
        ("tianshou-fqf", "dqn", "cannot train FQF soundly"),
        ("module-lstm", "imitation", "this one is recurrent"),
        ("module-nested", "imitation", "no scores behind this policy's discrete action"),
        ("module-mlp", "sac", "Choose from: dqn, ppo, imitation"),
    ],
)
def test_an_objective_that_does_not_fit_is_refused(name, train, reason, tmp_path):
    with pytest.raises(policyport.InputError, match=reason):
        export_row(name, tmp_path, train)
    assert not (tmp_path / "bundle").exists()


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.last = nn.Linear(4, 9), function, nn.Linear(9, 2)

    def forward(self, obs):
        return self.last(self.function(self.first(obs)))


def imitate(network, folder, **options):
    return policyport.export(network, folder, obs_shape=(4,), train="imitation", **options)


def test_a_network_that_returns_a_distribution_is_fitted_by_its_logits(tmp_path):
    class Choosing(Between):
        def forward(self, obs):
            return torch.distributions.Categorical(logits=super().forward(obs))

    network, obs = Choosing(torch.tanh), torch.randn(64, 4)
    imitate(network, tmp_path)
    trainer, shown = policyport.load_trainer(tmp_path), (obs[:, 0] > 0).int()
    *_, loss = trainer.train(*trainer.initial(), {"obs": obs, "action": shown}, 0)
    assert loss == pytest.approx(-network(obs).log_prob(shown).mean().item(), abs=1e-5)


def test_an_op_without_a_rule_is_named(tmp_path):
    network = Between(lambda x: x * torch.linalg.det(x.reshape(-1, 3, 3))[:, None])
    with pytest.raises(policyport.InputError, match=r"no gradient rule for these ops:\n  Det in"):
        imitate(network, tmp_path)


def test_a_gradient_that_the_graph_cannot_hold_fails_verification(tmp_path):
    with pytest.raises(policyport.VerificationError, match=r"gradient of first\.\w+ is .*detach"):
        imitate(Between(lambda x: x * x.detach().sigmoid()), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_rule_that_is_one_percent_wrong_fails_verification(tmp_path, monkeypatch):
    monkeypatch.setitem(differentiate.RULES, "tanh", (lambda g, y, x: g * (1.01 - y * y),))
    with pytest.raises(policyport.VerificationError, match="training step"):
        imitate(Between(torch.tanh), tmp_path)


def test_central_differences_catch_a_wrong_rule(tmp_path, monkeypatch):
    monkeypatch.setitem(
        differentiate.RULES, "matmul", (lambda g, y, a, b: a, differentiate.RULES["matmul"][1])
    )
    with pytest.raises(policyport.InputError, match="not borne out by central differences"):
        export_row("onnx-opset-7-normalised-argmax", tmp_path, "dqn")


class Folding(nn.Module):
    """Exporting would fold or rearrange each of these parameters."""

    def __init__(self, one_row):
        super().__init__()
        torch.manual_seed(0)
        self.one_row, self.each, self.last = one_row, nn.Linear(2, 3), nn.Linear(6, 2)
        self.log_gain, self.frozen = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2) * 3, False)

    def forward(self, obs):
        pairs = obs.reshape(1 if self.one_row else -1, 2, 2)
        return self.last(self.each(pairs).tanh().flatten(1)) * self.log_gain.exp() * self.frozen


@pytest.mark.parametrize("one_row", [False, True])
def test_learned_weights_go_back_into_the_policy_exactly(one_row, tmp_path):
    network, obs = Folding(one_row), np.random.default_rng(0).standard_normal((200, 4)).astype("f4")
    imitate(network, tmp_path / "out", opset=17)
    np.savez(tmp_path / "shown.npz", obs=obs, action=obs[:, :2], episode_start=np.ones(200, bool))
    tuned = finetune(
        tmp_path / "out", tmp_path / "new", trace=tmp_path / "shown.npz", steps=200, learning_rate=0.01
    )
    assert tuned.tuned_from["score"]["after"] < tuned.tuned_from["score"]["before"] / 10

    manifest, weights = manifest_of(tmp_path / "new"), np.fromfile(tmp_path / "new/train/weights.bin", "<f4")
    layout = manifest["training"]["layout"]
    assert {x["name"] for x in layout} == {name for name, _ in network.named_parameters()} - {"frozen"}
    learned = {x["name"]: weights[x["offset"] :][: np.prod(x["shape"])].reshape(x["shape"]) for x in layout}
    network.load_state_dict({name: torch.tensor(x) for name, x in learned.items()}, strict=False)
    expected = torch.cat([network(torch.tensor(row[None])) for row in obs]).detach()
    np.testing.assert_allclose(policyport.load(tmp_path / "new").predict(obs)[0], expected, atol=1e-5)
    assert manifest["targets"]["onnx"] == {"batch": None, "settings": {"opset": "17"}}


def test_a_target_that_is_added_later_can_learn_too(tmp_path):
    imitate(
        nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 2), nn.MaxPool1d(2), nn.Flatten()), tmp_path
    )
    report = policyport.export(tmp_path, tmp_path, to=AVAILABLE)
    assert {check.target for check in report.checks if check.name == "training step"} == set(AVAILABLE)
    with pytest.raises(policyport.InputError, match="--train cannot change a bundle"):
        policyport.export(tmp_path, tmp_path, train="dqn")


def test_verify_replays_the_stored_steps(dqn, tmp_path):
    assert "training step" in {
        check.name for check in policyport.verify(dqn.bundle, target=["tflite"]).checks
    }
    bundle = shutil.copytree(dqn.bundle, tmp_path / "bundle")
    arrays, manifest = dict(np.load(bundle / "train/checks.npz")), manifest_of(bundle)
    np.savez(bundle / "train/checks.npz", **arrays | {"gradient": arrays["gradient"] * 1.01})
    manifest["files"]["train/checks.npz"] = sha256(bundle / "train/checks.npz")
    (bundle / "policy.json").write_text(json.dumps(manifest))
    with pytest.raises(policyport.VerificationError, match="training step"):
        policyport.verify(bundle, target=["tflite"])


def test_a_damaged_or_missing_training_folder_is_refused(dqn, tmp_path):
    bundle, manifest = shutil.copytree(dqn.bundle, tmp_path / "bundle"), manifest_of(dqn.bundle)
    (bundle / "train/weights.bin").write_bytes(b"")
    with pytest.raises(policyport.InputError, match=r"train/weights\.bin .* does not match its sha256"):
        policyport.load_trainer(bundle)
    manifest["training"]["layout"][1]["offset"] = 7
    (bundle / "policy.json").write_text(json.dumps(manifest))
    with pytest.raises(policyport.InputError, match="overlap or leave gaps"):
        policyport.load_trainer(bundle)
    del manifest["training"]
    (bundle / "policy.json").write_text(json.dumps(manifest))
    with pytest.raises(policyport.InputError, match="Export the original policy again with --train"):
        policyport.load_trainer(bundle)


@pytest.mark.skipif(not HAS_COMPILER, reason="needs a C compiler")
def test_two_policies_that_learn_link_into_one_program(tmp_path):
    walker, runner = tmp_path / "walker", tmp_path / "runner"
    policyport.export(mlp(3, 2), walker, obs_shape=(3,), to=["c"], train="imitation", prefix="walker")
    policyport.export(walker, runner, to=["c"], prefix="runner")
    calls = "".join(f"{name}_train_step_run(0, 0);" for name in ("walker", "runner"))
    includes = "".join(f'#include "{name}/train/train_step.h"\n' for name in ("walker", "runner"))
    (tmp_path / "main.c").write_text(f"{includes}int main(void) {{ {calls} }}\n")
    subprocess.run(["cc", *tmp_path.rglob("*.c"), "-lm", "-o", tmp_path / "both"], check=True)
