"""The Decision Transformer beyond the table of policies: subclasses, the model tasks, and bad input."""

import json
import os
import runpy
import subprocess

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import policyport
from policyport import InputError, VerificationError, inspect
from tests.conftest import ROOT
from tests.policies.decision_transformer import SMALL, padded_loop, transformer
from tests.support import HAS_COMPILER, manifest_of

RNG = np.random.default_rng(0)
STEPS = [{"obs": RNG.normal(size=3).astype("f4"), "reward": RNG.normal() * 100} for _ in range(12)]
AS_TRAINED = {"return_scale": 1000, "normalizer": False}


def assert_acts_like(bundle, episode):
    policy = policyport.load(bundle)
    policy.reset(target_return=500)
    np.testing.assert_allclose([policy.act(**step) for step in STEPS], episode(STEPS), atol=1e-5)


@pytest.fixture
def folder(tmp_path):
    transformer(**SMALL).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_an_old_folder_with_a_context_of_one_and_no_remote_code(folder, tmp_path):
    model = transformer(**SMALL)
    (folder / "model.safetensors").unlink()
    torch.save(
        model.state_dict() | {"encoder.h.0.attn.masked_bias": torch.tensor(-1e4)},
        folder / "pytorch_model.bin",
    )
    (folder / "custom.py").write_text("raise SystemExit('remote code ran')")
    edit_config(folder, auto_map={"AutoModel": "custom.Model"}, attn_implementation="someone/kernel")
    policyport.export(folder, tmp_path / "out", context=1, **AS_TRAINED)
    assert_acts_like(tmp_path / "out", padded_loop(model, 500, context=1))
    assert inspect(str(folder))["state_dim"] == "3"
    policy, obs = policyport.load(tmp_path / "out"), np.ones((2, 3))
    first, state = policy.predict(obs, reward=[0, 900], target_return=[500, 500])
    np.testing.assert_array_equal(first[0], first[1])  # no reward comes before the first step
    state = policy.predict(obs, state, reward=[1, 1], target_return=[500, -7])[1]
    np.testing.assert_array_equal(state["state_returns_to_go"], [[499], [499]])


class ForTheTrainer(transformers.DecisionTransformerModel):
    def forward(self, **inputs):
        return {"loss": (super().forward(**inputs)["action_preds"] - inputs["actions"]).square().mean()}


class Mirrored(transformers.DecisionTransformerModel):
    def forward(self, states, **others):
        return super().forward(states=-states, **others)


def test_a_subclass_that_returns_a_loss_acts_through_the_inherited_pass(tmp_path):
    model = transformer(ForTheTrainer, **SMALL).train()
    policyport.export(model, tmp_path / "out", context=5, **AS_TRAINED)
    assert model.training
    assert_acts_like(tmp_path / "out", padded_loop(transformer(**SMALL), 500, context=5))


def test_a_subclass_acts_through_its_own_pass(tmp_path):
    model = transformer(Mirrored, **SMALL)
    policyport.export(model, tmp_path / "out", context=5, to=["c"] if HAS_COMPILER else [], **AS_TRAINED)
    assert_acts_like(tmp_path / "out", padded_loop(model, 500, context=5))


def test_closed_loop_needs_a_target_and_clips_to_the_environment(tmp_path):
    model = transformer(**SMALL, action_tanh=False)
    model.predict_action[0].weight.data *= 10
    options = {"env": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=15), "context": 3} | AS_TRAINED
    with pytest.raises(InputError, match="--target-return"):
        policyport.export(model, tmp_path / "out", **options)
    report = policyport.export(model, tmp_path / "out", target_return=-100, **options)
    assert report.returns["onnx"] == pytest.approx(report.returns["original"], rel=1e-3)
    unclipped = np.array(padded_loop(model, 500, context=3)(STEPS))
    assert np.abs(unclipped).max() > 2
    assert_acts_like(tmp_path / "out", lambda _: unclipped.clip(-2, 2))


@pytest.fixture(scope="module")
def model_bundle(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("model") / "out"
    policyport.export(transformer(**SMALL), bundle, task="reinforcement-learning")
    return bundle


@pytest.mark.xdist_group("decision-transformer-model")
class TestModelTasks:
    @pytest.mark.parametrize(("rows", "steps"), [(1, 1), (1, 33), (4, 3)])
    def test_any_batch_and_length(self, model_bundle, rows, steps):
        inputs = {
            "states": torch.randn(rows, steps, 3),
            "actions": torch.randn(rows, steps, 1),
            "timesteps": torch.randint(8, (rows, steps)),
            "returns_to_go": torch.randn(rows, steps, 1),
            "attention_mask": (torch.arange(steps) >= steps // 2).float().repeat(rows, 1),
        }
        expected = transformer(**SMALL)(**inputs)
        session = onnxruntime.InferenceSession(model_bundle / "policy.onnx")
        assert [x.name for x in session.get_inputs()] == list(inputs)
        for name in ("state_preds", "action_preds", "return_preds", "last_hidden_state"):
            (actual,) = session.run([name], {key: x.numpy() for key, x in inputs.items()})
            np.testing.assert_allclose(actual, expected[name].detach().numpy(), atol=2e-5)

    def test_is_verified_and_inspected_but_does_not_act(self, model_bundle, cli):
        assert manifest_of(model_bundle)["kind"] == "model"
        assert policyport.verify(model_bundle).passed
        assert "[batch, any, 16]" in cli("inspect", model_bundle).stdout
        with pytest.raises(InputError, match="a model, not a policy"):
            policyport.load(model_bundle)
        with pytest.raises(InputError, match="goes to onnx and not to tflite"):
            policyport.export(model_bundle, model_bundle, to=["tflite"])

    def test_a_wrong_output_fails(self, model_bundle, tmp_path):
        trace = dict(np.load(model_bundle / "trace.npz"))
        np.savez(tmp_path / "swapped.npz", **trace | {"action_preds": trace["return_preds"]})
        with pytest.raises(VerificationError, match="action_preds"):
            policyport.verify(model_bundle, trace=tmp_path / "swapped.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "text-generation"}, "Unknown task.*feature-extraction"),
        ({"task": "feature-extraction", "context": 5}, "--context does not apply"),
        ({"context": 0}, "--context must be"),
        ({"return_scale": 0}, "--return-scale must be"),
        ({"sample": True}, "--sample does not apply"),
        ({"env": "CartPole-v1"}, r"\(4,\)"),
    ],
)
def test_bad_options(options, message, folder, tmp_path):
    with pytest.raises(InputError, match=message):
        policyport.export(folder, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2', not a Decision Transformer"),
        ({"n_layer": 3}, "lacks weights.*encoder.h.2"),
        ({"n_layer": 10**9}, "lacks the weights of"),
        ({"n_layer": 1}, "no place for.*encoder.h.1"),
        ({"max_ep_len": 10**11}, "does not fit.*embed_timestep"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_a_configuration_that_does_not_fit(changes, message, folder, tmp_path):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=message):
        policyport.export(folder, tmp_path / "out")


def test_damaged_or_missing_weights(folder, tmp_path):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated or damaged"):
        policyport.export(folder, tmp_path / "out")
    file.unlink()
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        policyport.export(folder, tmp_path / "out")


def test_a_live_model_of_another_architecture(tmp_path):
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=4))
    with pytest.raises(InputError, match="GPT2Model, not a Decision Transformer"):
        policyport.export(model, tmp_path / "out")


def test_the_example_gets_the_returns_that_it_asks_for(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/decision_transformer/main.py"))["main"](tmp_path)
    targets, returns = np.loadtxt(capsys.readouterr().out.splitlines()[1:]).T
    assert (np.diff(returns) > 0).all()
    np.testing.assert_allclose(returns, targets, atol=3)


def test_under_transformers_4(side_python):
    command = [side_python("transformers-4"), "-m", "pytest", __file__, "-k", "old_folder or any_batch", "-q"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
