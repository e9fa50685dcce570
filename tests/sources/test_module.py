import copy
import json
import logging
import random
import subprocess
import warnings

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from torch import nn

import policyport
from tests.policies import all_policies
from tests.policies.modules import call, mlp
from tests.support import manifest_of, names_of, open_facts, snapshot


def export_row(name, folder):
    subject = all_policies()[name](folder)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        policyport.export(subject.source, folder / "out", **subject.options)
    return subject.source, folder / "out"


def test_nested_keys_and_strings_are_kept(tmp_path):
    _, bundle = export_row("module-nested", tmp_path)
    assert names_of(bundle, "inputs") == ["obs_pair_0", "obs_pair_1", "obs_leg_position", "obs_leg_contact"]
    assert names_of(bundle, "outputs") == ["action_hip", "action_brake", "value"]
    obs = {
        "pair": (1, np.zeros((2, 3), "u1")),
        "leg": {"position": np.ones(3), "contact": [True, False]},
        "mode": "fast",
    }
    policy = policyport.load(bundle)
    result = policy.step(obs)
    assert (list(result), result["label"]) == (["action", "value", "label"], "v2")
    with pytest.raises(policyport.InputError, match=r"obs\['mode'\] was fixed to 'fast'"):
        policy.act(obs | {"mode": "slow"})


def test_a_cnn_in_train_mode_is_renamed_and_left_as_it_was(tmp_path):
    net, bundle = export_row("module-cnn-in-train-mode", tmp_path)
    graph = onnx.load(bundle / "policy.onnx").graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["s_t", "Q(s_t, a)"]
    assert net.training
    assert isinstance(net[4].padding, np.int64)
    assert net[1].num_batches_tracked == 1


class ThroughNumpy(nn.Module):
    def forward(self, obs):
        return torch.from_numpy(obs.numpy() * 2)


class Noisy(nn.Module):
    def forward(self, obs):
        return obs + torch.randn_like(obs)


class RunningBest(nn.Module):
    def forward(self, obs):
        return obs.cummax(dim=1).values


class Agent(nn.Module):
    """As CleanRL writes one, with no forward pass."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()), nn.Linear(3, 1)

    def act(self, obs):
        return self.actor(obs).tanh()


def trained_agent():
    agent = Agent()
    agent.act(3 * torch.randn(9, 3))
    return agent.eval()


def diverged():
    net = mlp(3, 4, 1)
    net[2].weight.data[0, 1] = torch.nan
    return net


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (ThroughNumpy, {}, r"cannot be traced(.|\n)*obs.numpy\(\)"),
        (Noisy, {}, "draws random numbers"),
        (RunningBest, {}, "uses aten.cummax, which PyTorch's ONNX exporter lacks"),
        (trained_agent, {}, "no forward pass .* Pass the part or the method that acts"),
        (lambda: Agent().act, {}, "lazy layers that never ran"),
        (diverged, {}, r"NaN or infinity, in: 2\.weight"),
        (lambda: mlp(5, 2), {}, r"fails on a batch of float32\[1, 3\]"),
        (lambda: mlp(3, 2), {"obs_shape": None}, "Pass --obs-shape or --env"),
        (lambda: mlp(3, 2), {"head": "softmax"}, "Unknown head"),
        (lambda: mlp(3, 2), {"to": ["coreml"]}, "Unknown target coreml"),
        (lambda: mlp(3, 2), {"context": 5}, "--context does not apply"),
        (lambda: mlp(3, 2), {"outputs": ["value"]}, "has no value"),
        (lambda: mlp(3, 2), {"sample": True}, "is deterministic"),
        (lambda: mlp(3, 2), {"rename": {"x": "y"}}, "no such tensor"),
        (lambda: mlp(3, 2), {"rename": {"obs": "action"}}, "name is taken"),
        (lambda: mlp(3, 2), {"rename": "obs=x"}, "is no dict"),
        (lambda: mlp(3, 2), {"example": [[1, 2], [3]]}, "is no array"),
        (lambda: mlp(3, 2), {"opset": 7}, "Cannot write opset 7"),
        (lambda: mlp(3, 2), {"env": "Absent-v0"}, "cannot make Absent-v0"),
        (lambda: mlp(4, 2), {"env": "CartPole-v1", "obs_shape": None}, "pass --head argmax"),
        (
            lambda: mlp(4, 3),
            {"env": "CartPole-v1", "obs_shape": None, "head": "argmax"},
            r"accepts Discrete\(2\)",
        ),
        (lambda: mlp(3, 2).state_dict(), {}, "only weights"),
    ],
)
def test_bad_input_is_refused_and_nothing_changes(build, options, message, tmp_path):
    source = build()
    (tmp_path / "notes.txt").write_text("mine")
    before = (snapshot(tmp_path), _globals())
    with pytest.raises(policyport.InputError, match=message):
        policyport.export(source, tmp_path, **{"obs_shape": (3,), **options})
    assert (snapshot(tmp_path), _globals()) == before


def _globals():
    generators = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    patched = (torch.distributions.Distribution._validate_args, torch.distributions.Normal.sample)
    return generators, patched, torch.is_grad_enabled(), logging.root.manager.disable


def test_a_forward_pass_that_changes_its_inputs_keys_is_noted(tmp_path):
    class Popping(nn.Module):
        def forward(self, obs):
            return obs.pop("a") + obs["b"].mul_(2)

    example = {"a": torch.ones(2), "b": torch.ones(2)}
    assert "changes its input's keys (a)" in policyport.export(Popping(), tmp_path, example=example).notes[0]
    assert {key: part.tolist() for key, part in example.items()} == {"a": [1, 1], "b": [1, 1]}
    assert policyport.load(tmp_path).act({"a": [1, 2], "b": [3, 4]}).tolist() == [7, 10]


def test_keys_that_collide_get_safe_names_that_the_manifest_maps_back(tmp_path):
    class Weighted(nn.Module):
        def forward(self, obs):
            return obs["a b"] + 10 * obs["a_b"] + 100 * obs["a"]["b"]

    policyport.export(Weighted(), tmp_path, example={"a b": [0.0], "a_b": [0.0], "a": {"b": [0.0]}})
    inputs = {x["name"]: x["path"] for x in manifest_of(tmp_path)["signature"]["inputs"]}
    assert inputs == {"obs_a_b_2": ["a b"], "obs_a_b": ["a_b"], "obs_a_b_3": ["a", "b"]}
    assert policyport.load(tmp_path).act({"a b": [1], "a_b": [2], "a": {"b": [3]}}) == [321]


def test_a_tiny_epsilon_is_not_optimised_away(tmp_path):
    class Ratio(nn.Module):
        def forward(self, obs):
            return 1e-8 / (obs.abs() + 1e-8)

    policyport.export(Ratio(), tmp_path, obs_shape=(1,))
    assert policyport.load(tmp_path).act([0.0]) == pytest.approx([1.0])


@pytest.mark.parametrize("opset", [13, 15, 17, 21])
def test_opset_is_the_one_asked_for(opset, tmp_path):
    class Centred(nn.Sequential):
        def forward(self, obs):
            scores = super().forward(obs).reshape(-1, 2, 2)
            return scores - scores.mean(1, keepdim=True)

    policyport.export(Centred(*mlp(3, 4, 4)), tmp_path, obs_shape=(3,), head="argmax", opset=opset)
    assert policyport.export(tmp_path, tmp_path, to=["tflite"]).passed
    assert [entry.version for entry in onnx.load(tmp_path / "policy.onnx").opset_import] == [opset]


def test_the_file_runs_in_onnxruntime_1_15(tmp_path, side_python):
    python = side_python("onnxruntime-1.15")
    net, bundle = export_row("module-lstm", tmp_path)
    script = """
import numpy as np, onnxruntime
zeros = np.zeros((1, 2, 8), "f4")
feed = {"obs": np.ones((1, 5), "f4"), "state_0": zeros, "state_1": zeros}
print(onnxruntime.InferenceSession("policy.onnx").run(["action"], feed)[0].tolist())
"""
    printed = subprocess.run(
        [python, "-c", script], cwd=bundle, capture_output=True, text=True, check=True
    ).stdout
    np.testing.assert_allclose(json.loads(printed), net(torch.ones(1, 5), None)[0].detach(), atol=1e-6)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module."])
def test_weights_load_whatever_wrapped_the_network(prefix, tmp_path):
    trained = mlp(3, 4, 2)
    trained[0].weight.data += 1
    saved = {prefix + name: value for name, value in trained.state_dict().items()}
    torch.save({"epoch": 3, "best": np.float64(1.5), "model": saved}, tmp_path / "weights")
    blank = mlp(3, 4, 2)
    before = copy.deepcopy(blank.state_dict())
    policyport.export(blank, tmp_path / "out", obs_shape=(3,), weights=tmp_path / "weights")
    obs = np.ones(3, "f4")
    np.testing.assert_allclose(policyport.load(tmp_path / "out").act(obs), call(trained, obs), atol=1e-6)
    torch.testing.assert_close(blank.state_dict(), before)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ((3, 4), "lacks weights that acting uses: 2.weight"),
        ((3, 5, 2), "does not fit"),
        ((3, 4, 2, 2), "no place for"),
    ],
)
def test_weights_of_another_network_are_refused(saved, message, tmp_path):
    torch.save(mlp(*saved).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(policyport.InputError, match=message):
        policyport.export(mlp(3, 4, 2), tmp_path / "out", obs_shape=(3,), weights=tmp_path / "weights.pt")


def test_a_normaliser_is_built_in_where_the_other_wrappers_are_left(tmp_path):
    wrappers = gymnasium.wrappers
    inner = wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1)
    env = wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(inner))
    for seed in range(20):
        env.reset(seed=seed)
    statistics, net = copy.deepcopy(env.env.obs_rms), mlp(3, 4, 1)
    report = policyport.export(net, tmp_path, env=env, episodes=1, wrappers="leave")
    assert "the wrappers RescaleAction" in report.left_to_user
    obs = np.array([0.6, 0.8, 1.0], "f4")
    scaled = ((obs - statistics.mean) / np.sqrt(statistics.var + 1e-8)).astype("f4")
    np.testing.assert_allclose(policyport.load(tmp_path).act(obs), call(net, scaled), atol=1e-5)
    assert (env.env.obs_rms.count, env.env.update_running_mean) == (statistics.count, True)


def test_every_kind_of_environment_gives_the_same_episodes(tmp_path):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper
    from tianshou.env import DummyVectorEnv, VectorEnvWrapper

    from policyport import run

    class Passing(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

    def make():
        return gymnasium.make("CartPole-v1")

    policyport.export(mlp(4, 8, 2), tmp_path, obs_shape=(4,), head="argmax")
    vector = gymnasium.vector.SyncVectorEnv([make] * 2)
    environments = [
        *("CartPole-v1", make, make(), vector, gymnasium.vector.VectorWrapper(vector)),
        *(Passing(DummyVecEnv([make] * 2)), VectorEnvWrapper(DummyVectorEnv([make] * 2))),
    ]
    played = [
        run(tmp_path, env, episodes=3, target="onnx", seed=0, max_steps=500, target_return=None).episodes
        for env in environments
    ]
    assert played == [played[0]] * len(environments)


class Through(nn.Module):
    """Reaches its layer through a lambda."""

    def __init__(self, finish=lambda scores: scores):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.run = lambda obs: finish(self.layer(obs))

    def forward(self, obs):
        return self.run(obs)


def test_weights_reach_a_layer_behind_a_lambda_and_leftovers_are_named(tmp_path):
    trained, obs = Through(), np.ones(3, "f4")
    saved = trained.state_dict() | {"critic.weight": torch.ones(1)}
    torch.save({"model": saved, "obs_rms": {"mean": torch.ones(3)}}, tmp_path / "weights.pt")
    options = {"obs_shape": (3,), "weights": tmp_path / "weights.pt"}
    with pytest.raises(policyport.MissingFacts, match="also holds obs_rms"):
        policyport.export(Through(), tmp_path, **options)
    report = policyport.export(Through(), tmp_path, normalizer=False, **options)
    assert "parts of weights.pt: critic" in " ".join(report.notes)
    np.testing.assert_allclose(policyport.load(tmp_path).act(obs), call(trained, obs), atol=1e-6)


@pytest.mark.parametrize(
    ("inside", "beside", "asked"),
    [
        ({"action_scale": torch.ones(1)}, {}, {"only_training": "true"}),
        ({}, {"mu": torch.ones(3), "sigma": torch.ones(3)}, {"normalizer": None}),
        ({}, {"x_mean": np.ones(3), "x_std": np.ones(3)}, {"normalizer": None}),
        ({}, {"extra": {"obs_rms": {"mean": torch.ones(3)}}}, {"normalizer": None}),
    ],
)
def test_weights_that_may_have_acted_are_asked_about(inside, beside, asked, tmp_path):
    torch.save({"model": Through().state_dict() | inside, **beside}, tmp_path / "weights.pt")
    assert open_facts(Through(), tmp_path / "out", obs_shape=(3,), weights=tmp_path / "weights.pt") == asked


def test_what_only_training_keeps_is_not_asked_about(tmp_path):
    trained, obs = Through(), np.ones(3, "f4")
    optimizer = torch.optim.Adam(trained.parameters()).state_dict()
    kept = {"optimizer": optimizer, "reward_rms": {"mean": 0.5}, "mean_return": 3.0, "scaler": {"scale": 2.0}}
    torch.save(
        {"model": trained.state_dict(), "args": {"max_grad_norm": 0.5}, **kept}, tmp_path / "weights.pt"
    )
    policyport.export(Through(), tmp_path, obs_shape=(3,), weights=tmp_path / "weights.pt")
    np.testing.assert_allclose(policyport.load(tmp_path).act(obs), call(trained, obs), atol=1e-6)


def test_a_distribution_beside_a_value_gives_its_mode(tmp_path):
    def both(scores):
        assert len(scores) == 1  # which must not get in the way
        return {"action": torch.distributions.Categorical(logits=scores), "value": scores.sum(1)}

    net = Through(both)
    policyport.export(net, tmp_path, obs_shape=(3,))
    assert policyport.load(tmp_path).act(np.ones(3)) == net(torch.ones(1, 3))["action"].mode.item()


def test_a_python_number_that_follows_the_observation_is_not_frozen(tmp_path):
    net = Through(lambda scores: {"action": scores, "value": scores.sum().item()})
    with pytest.raises(policyport.InputError, match=r"output\['value'\] is a float that changes"):
        policyport.export(net, tmp_path, obs_shape=(3,))


def test_three_recurrent_layers_are_not_taken_for_a_batch(tmp_path):
    class Deep(nn.GRU):
        def forward(self, obs, hidden):
            output, hidden = super().forward(obs[None], hidden)
            return output[0], hidden

    net = Deep(2, 4, num_layers=3)
    policyport.export(net, tmp_path, obs_shape=(2,), example_state=torch.zeros(3, 4))
    expected = net(torch.ones(1, 2), None)[0][0].detach()
    np.testing.assert_allclose(policyport.load(tmp_path).act(np.ones(2)), expected, atol=1e-6)


def test_a_method_of_a_lazy_module_acts_with_weights_from_safetensors(tmp_path):
    from safetensors.torch import save_file

    trained, weights, obs = trained_agent(), tmp_path / "model.safetensors", np.array([1, -2, 3], "f4")
    save_file(trained.state_dict(), weights)
    policyport.export(Agent().act, tmp_path / "out", weights=weights, obs_shape=(3,), train="imitation")
    np.testing.assert_allclose(policyport.load(tmp_path / "out").act(obs), call(trained.act, obs), atol=1e-6)
    with pytest.raises(policyport.InputError, match="holds only weights"):
        policyport.export(weights, tmp_path / "out")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(policyport.InputError, match="truncated"):
        policyport.export(Agent().act, tmp_path / "out", weights=weights, obs_shape=(3,))


def test_half_precision_is_widened_with_a_warning(tmp_path):
    net, obs = mlp(3, 8, 2).bfloat16(), np.array([1, -2, 3], "f4")
    with pytest.warns(UserWarning, match="half precision"):
        policyport.export(net, tmp_path, obs_shape=(3,))
    assert net[0].weight.dtype == torch.bfloat16
    np.testing.assert_allclose(policyport.load(tmp_path).act(obs), call(net.float(), obs), atol=1e-6)
