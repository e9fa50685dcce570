"""Our reading of rsl_rl's checkpoints, and its live objects, against four of its releases."""

import copy
import random
import re
import shutil
import sys
import types

import pytest
import torch
import yaml

import policyport
from tests.sources.rebuilding.checks import (
    DRAWS,
    assert_draws_alike,
    assert_exports,
    assert_read_alike,
    observations,
    play,
    seeds,
    some_of,
)
from tests.support import names_of, open_facts

V2, V3, V4, V6 = "2.3.3", "3.3.0", "4.0.1", "6.1.0"
ONE, GROUPS = {"policy": (7,)}, {"joints": (5,), "command": (3,)}
CAMERAS = {"front": (2, 13, 10), "joints": (5,), "depth": (1, 9, 9)}
CNN = {"output_channels": [4, 3], "kernel_size": [3, 2], "stride": [2, 1], "activation": "tanh"}
CNNS = {
    "depth": {**CNN, "padding": "zeros", "norm": ["batch", "layer"], "max_pool": [True, False]},
    "front": {**CNN, "padding": "reflect", "dilation": [1, 2], "global_pool": "avg"},
}
LSTM, GRU = ({"rnn_type": kind, "rnn_hidden_dim": 6, "rnn_num_layers": 2} for kind in ("lstm", "gru"))
ACTIONS, ENVIRONMENTS = 4, 8


def head(name, **options):
    return {"distribution_cfg": {"class_name": f"{name}Distribution", **options}}


# The release, the observation, the class, its options, and whether it normalises.
CASES = {
    "2 mlp": (V2, ONE, "ActorCritic", {"activation": "crelu"}, False),
    "2 lstm": (V2, ONE, "ActorCriticRecurrent", LSTM, True),
    "2 log std": (V2, ONE, "ActorCritic", {"noise_std_type": "log", "activation": "lrelu"}, True),
    "2 student": (V2, ONE, "StudentTeacher", {"activation": "selu"}, True),
    "2 recurrent student": (V2, ONE, "StudentTeacherRecurrent", {**GRU, "teacher_recurrent": True}, True),
    "3 groups": (V3, GROUPS, "ActorCritic", {"activation": "mish"}, True),
    "3 gru": (V3, GROUPS, "ActorCriticRecurrent", {**GRU, "activation": "gelu"}, True),
    "3 std by state": (V3, ONE, "ActorCritic", {"state_dependent_std": True, "noise_std_type": "log"}, True),
    "3 recurrent student": (V3, GROUPS, "StudentTeacherRecurrent", LSTM, True),
    "3 cnn": (V3, CAMERAS, "ActorCriticCNN", {"actor_cnn_cfg": CNNS, "critic_cnn_cfg": CNN}, True),
    "4 mlp": (V4, ONE, "MLPModel", {"stochastic": True, "activation": "softplus"}, True),
    "4 std by state": (V4, ONE, "RNNModel", {**GRU, "stochastic": True, "state_dependent_std": True}, False),
    "6 lstm": (
        V6,
        GROUPS,
        "RNNModel",
        {**LSTM, **head("Gaussian", std_type="log", std_range=[0.1, 0.5])},
        True,
    ),
    "6 std by state": (V6, ONE, "MLPModel", head("HeteroscedasticGaussian", std_type="log"), True),
    "6 beta": (V6, ONE, "MLPModel", head("Beta", action_range=[-2.0, 3.0]), True),
    "6 squashed": (V6, ONE, "MLPModel", head("SquashedGaussian", action_range=[[-1, 0, 1, -3], 2]), True),
    "6 residual": (
        V6,
        ONE,
        "MLPModel",
        {"network_cfg": {"class_name": "ResidualMLP", "hidden_dim": 8}, **head("Gaussian")},
        False,
    ),
    "6 cnn": (V6, CAMERAS, "CNNModel", {"cnn_cfg": CNN, **head("Gaussian")}, True),
    "6 only a camera": (
        V6,
        {"front": (2, 13, 10)},
        "CNNModel",
        {"cnn_cfg": CNNS["front"], **head("Gaussian")},
        False,
    ),
    "6 recurrent student": (V6, ONE, "RNNModel", {**GRU, "activation": "swish", **head("Gaussian")}, True),
}


class Env:
    num_envs, num_actions, max_episode_length, device, cfg = (
        ENVIRONMENTS,
        ACTIONS,
        10,
        "cpu",
        types.MappingProxyType({}),
    )

    def __init__(self, version, shapes):
        self.version, self.shapes, self.episode_length_buf = version, shapes, torch.zeros(ENVIRONMENTS)

    def pack(self, groups):
        from tensordict import TensorDict

        return (
            groups["policy"] if self.version == V2 else TensorDict(groups, [len(next(iter(groups.values())))])
        )

    def get_observations(self):
        seen = self.pack({name: 1 + 3 * torch.randn(ENVIRONMENTS, *x) for name, x in self.shapes.items()})
        return (seen, {"observations": {}}) if self.version == V2 else seen

    def step(self, actions):
        seen = self.get_observations()
        seen, extras = seen if self.version == V2 else (seen, {})
        return seen, -actions.square().sum(1), (torch.rand(ENVIRONMENTS) < 0.2).long(), extras


def config_of(name):
    version, shapes, kind, options, normalizes = CASES[name]
    options, is_student = {"activation": "elu"} | options, "student" in name
    roles = ("student", "teacher") if is_student else ("actor", "critic")
    algorithm = (
        {"class_name": "Distillation", "gradient_length": 2}
        if is_student
        else {"class_name": "PPO", "num_mini_batches": 2}
    )
    config = {"num_steps_per_env": 8, "save_interval": 1, "algorithm": algorithm, "logger": "tensorboard"}
    if version in (V4, V6):
        own = {key: value for key, value in options.items() if key.startswith(("rnn", "cnn", "activation"))}
        for role, more in zip(roles, (options, own), strict=True):
            config[role] = {
                "class_name": kind,
                "hidden_dims": [12, -1, 9],
                "obs_normalization": normalizes,
                **more,
            }
        return config | {"obs_groups": {role: list(shapes) for role in roles}}
    policy = {"class_name": kind, **{f"{role}_hidden_dims": [12, 9] for role in roles}, **options}
    if version == V2:
        return config | {"policy": policy, "empirical_normalization": normalizes}
    policy |= {f"{role}_obs_normalization": normalizes for role in roles}
    return config | {"policy": policy, "obs_groups": {role: list(shapes) for role in ("policy", roles[1])}}


@pytest.fixture
def train(release, tmp_path, monkeypatch):
    """Trains for two iterations, in a run folder as Isaac Lab lays it out."""
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))

    def train(name, **more):
        version, shapes = CASES[name][:2]
        release("rsl_rl", f"rsl_rl_lib-{version}")
        from rsl_rl import runners

        torch.manual_seed(0)
        config, folder = config_of(name) | more, tmp_path / "run"
        (folder / "params").mkdir(parents=True)
        (folder / "params/agent.yaml").write_text(yaml.dump(config))
        kind = runners.DistillationRunner if "student" in name and version != V2 else runners.OnPolicyRunner
        runner = kind(Env(version, shapes), copy.deepcopy(config), str(folder))
        runner.alg.teacher_loaded = True
        if hasattr(runner.alg, "policy"):
            runner.alg.policy.loaded_teacher = True
        runner.git_status_repos = []
        if hasattr(runner, "logger"):
            runner.logger.git_status_repos = []
        runner.learn(2)
        return runner, folder, {"settings": {"observation_groups": shapes}} if shapes != ONE else {}

    return train


def acting(runner, rows=1):
    """Give the policy, the framework's inference call, and what turns a row into its observation."""
    infer = runner.get_inference_policy()
    policy = runner.alg.get_policy() if hasattr(runner.alg, "get_policy") else runner.alg.policy

    def pack(row):
        return runner.env.pack({name: torch.tensor(x).expand(rows, *x.shape) for name, x in row.items()})

    return policy, infer, pack


def forget(*modules):
    for part in (part for module in modules for part in module.modules()):
        vars(part).update({name: None for name in ("hidden_state", "hidden_states") if name in vars(part)})


@torch.no_grad()
def answers_of(runner, rows):
    policy, infer, pack = acting(runner)
    return play(rows, lambda row: infer(pack(row))[0], lambda: forget(policy))


@pytest.mark.parametrize("name", CASES)
def test_files_and_live_objects_act_as_the_framework_does(name, train, tmp_path):
    runner, folder, options = train(name)
    rows = observations(CASES[name][1])
    answers = answers_of(runner, rows)
    report = assert_exports(folder, tmp_path / "files", rows, answers, **options)
    assert report.witness == ["policyport's reading of the files"]
    assert "Took model_1.pt, the run's latest checkpoint." in report.notes
    assert assert_exports(runner, tmp_path / "live", rows, answers).witness == [
        "the framework's own way of acting"
    ]
    if len(CASES[name][1]) > 1:
        assert names_of(tmp_path / "files", "inputs")[:2] == [f"obs_{x}" for x in CASES[name][1]][:2]


@pytest.mark.parametrize("name", ["2 lstm", "3 gru", "6 lstm"])
def test_the_inference_policy_exports_and_is_left_as_it_was(name, train, tmp_path):
    runner, _, options = train(name)
    rows = observations(CASES[name][1])
    answers, (policy, infer, _) = answers_of(runner, rows), acting(runner)
    before = copy.deepcopy(policy.state_dict())
    assert_exports(infer, tmp_path / "out", rows, answers, **options)
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("name", ["2 log std", "3 std by state", "6 lstm", "6 beta", "6 squashed"])
def test_draws(name, live, train, tmp_path):
    runner, folder, options = train(name)
    row, (policy, _, pack) = observations(CASES[name][1])[1], acting(runner, 3000)
    forget(policy)
    with torch.no_grad():
        seen = runner.obs_normalizer(pack(row)) if name[0] == "2" else pack(row)
        draws = policy(seen, stochastic_output=True) if name[0] == "6" else policy.act(seen)
    assert_draws_alike(runner if live else folder, tmp_path / "out", row, draws, **options)


@pytest.mark.parametrize("name", ["2 lstm", "3 groups", "6 lstm", "6 beta", "6 squashed"])
@torch.no_grad()
def test_value_and_log_probability(name, train, tmp_path):
    with torch.enable_grad():
        runner, folder, options = train(name)
    (policy, _, pack), rows = acting(runner), observations(CASES[name][1])

    def act(row):
        if name[0] == "6":
            policy(pack(row), stochastic_output=True)
            action = policy.output_mean
            return {
                "action": action,
                "log_prob": policy.get_output_log_prob(action),
                "value": runner.alg.critic(pack(row)),
            }
        seen = runner.obs_normalizer(pack(row)) if name[0] == "2" else pack(row)
        policy.act(seen)
        action = policy.action_mean
        return {
            "action": action,
            "log_prob": policy.get_actions_log_prob(action),
            "value": policy.evaluate(seen),
        }

    rows = [{key: x / 8 for key, x in row.items()} for row in rows]  # where rsl_rl's own atanh is exact
    answers = play(rows, act, lambda: forget(policy, getattr(runner.alg, "critic", policy)))
    assert_exports(folder, tmp_path / "files", rows, answers, **options)
    answers = [{key: answer[key] for key in ("action", "log_prob")} for answer in answers]
    assert_exports(runner, tmp_path / "live", rows, answers)


def test_a_policy_of_release_2_without_its_runner_is_asked_for_the_normalizer(train, tmp_path):
    runner, folder, _ = train("2 log std")
    assert open_facts(runner.alg.policy, tmp_path / "out") == {"normalizer": False}
    rows = observations(ONE)
    answers = answers_of(runner, rows)
    assert_exports(runner.alg.policy, tmp_path / "out", rows, answers, normalizer=folder)
    torch.nn.init.zeros_(runner.alg.policy.actor[0].weight)
    assert_exports(runner.alg.policy, tmp_path / "out", rows, answers, weights=folder / "model_1.pt")


def test_one_action(train, tmp_path, monkeypatch):
    monkeypatch.setattr(Env, "num_actions", 1)
    runner, folder, _ = train("2 mlp")
    rows = observations(ONE)
    assert_exports(folder, tmp_path / "out", rows, answers_of(runner, rows))


def test_clip_actions(train, tmp_path):
    runner, folder, _ = train("2 mlp", clip_actions=0.5)
    rows = observations(ONE)
    answers = [{"action": answer["action"].clip(-0.5, 0.5)} for answer in answers_of(runner, rows)]
    assert_exports(folder, tmp_path / "files", rows, answers)
    runner.env.clip_actions = 0.5
    assert_exports(runner, tmp_path / "live", rows, answers)


@pytest.mark.parametrize("kind", ["jit", "onnx"])
@pytest.mark.parametrize("name", ["6 recurrent student", "6 beta"])
def test_the_runs_own_file_is_a_witness_and_settles_the_activation(name, kind, train, tmp_path):
    runner, folder, _ = train(name)
    rows = observations(ONE)
    answers = answers_of(runner, rows)
    getattr(runner, f"export_policy_to_{kind}")(str(folder / "exported"))
    config = folder / "params/agent.yaml"
    config.write_text(re.sub(r" *activation:.*\n", "", config.read_text()))
    report = assert_exports(folder, tmp_path / "out", rows, answers)
    assert "exported/policy" in report.coverage
    assert [fact.origin for fact in report.facts if fact.name == "activation"] == ["evidence"]
    with pytest.raises(policyport.InputError, match=r"acts differently .* --set activation=(swish|elu)"):
        policyport.export(folder, tmp_path / "out", settings={"activation": "tanh"})
    report = policyport.export(folder / "model_0.pt", tmp_path / "earlier", settings={"activation": "elu"})
    assert "exported" not in report.coverage
    assert any("another iteration" in note for note in report.notes)


def test_a_fork_is_refused_as_a_file_and_exports_live(train, tmp_path):
    runner, folder, _ = train("2 mlp")
    policy = runner.alg.policy
    policy.estimator = torch.nn.Linear(7, 7)
    type(policy).act_inference = lambda self, obs: self.actor(self.estimator(obs))
    runner.save(str(folder / "model_9.pt"))
    with pytest.raises(policyport.InputError, match=r"estimator\.weight.* live object"):
        policyport.export(folder, tmp_path / "out")
    rows = observations(ONE)
    answers = answers_of(runner, rows)
    torch.nn.init.zeros_(policy.estimator.weight)
    assert_exports(runner, tmp_path / "out", rows, answers, weights=folder / "model_9.pt")


ACTIVATIONS = ["elu", "selu", "relu", "crelu", "lrelu", "tanh", "sigmoid"]
LATER_ACTIVATIONS = [*ACTIVATIONS, "softplus", "gelu", "swish", "mish", "identity"]


def random_case(version, rng):
    names, is_model = ACTIVATIONS if version == V2 else LATER_ACTIVATIONS, version in (V4, V6)
    body = rng.choice(["mlp", "rnn"] if version == V2 else ["mlp", "rnn", "cnn"])
    kinds = {
        "mlp": ("ActorCritic", "MLPModel"),
        "rnn": ("ActorCriticRecurrent", "RNNModel"),
        "cnn": ("ActorCriticCNN", "CNNModel"),
    }
    options, shapes = {"activation": rng.choice(names)}, ONE if version == V2 else rng.choice([ONE, GROUPS])
    if body == "rnn":
        options |= rng.choice([LSTM, GRU]) | some_of(rng, rnn_num_layers=[1, 3])
    if body == "cnn":
        cnn = CNN | some_of(
            rng,
            padding=["none", "zeros", "reflect", "replicate", "circular"],
            dilation=[1, [2, 1]],
            norm=["none", "batch", ["layer", "none"]],
            activation=names,
            max_pool=[False, [False, True]],
            global_pool=["none", "max", "avg"],
        )
        options |= dict.fromkeys(["cnn_cfg"] if is_model else ["actor_cnn_cfg", "critic_cnn_cfg"], cnn)
        shapes = CAMERAS
    if version == V6:
        gaussian = some_of(rng, init_std=[0.3, 2.0], std_range=[[0.5, 0.8], [0.01, 0.2]])
        bounds = some_of(rng, action_range=[[-2.0, 3.0], [0.0, 1.0]])
        heads = [
            head("Gaussian", **gaussian, **some_of(rng, std_type=["scalar", "log"], learn_std=[True, False])),
            head("HeteroscedasticGaussian", **gaussian, std_type=rng.choice(["scalar", "log"])),
            head("SquashedGaussian", **gaussian, **bounds),
            head("Beta", **bounds),
        ]
        plain = {"class_name": "MLP", "hidden_dims": [7, 5]}
        plain |= some_of(rng, activation=names, last_activation=["tanh", "softplus", "sigmoid"])
        residual = {"class_name": "ResidualMLP", "hidden_dim": 8}
        residual |= some_of(rng, num_blocks=[1, 3], expansion=[1, 2])
        options |= rng.choice(heads) | some_of(rng, network_cfg=[plain, plain, residual])
    else:
        options |= some_of(rng, init_noise_std=[0.3, 2.0], noise_std_type=["scalar", "log"])
        if version != V2 and options.get("noise_std_type") == "log":  # a scalar one may turn negative
            options |= some_of(rng, state_dependent_std=[True, False])
        if version == V4:
            options["stochastic"] = True
    return version, shapes, kinds[body][is_model], options, rng.random() < 0.7


@pytest.mark.parametrize(("version", "count"), [(V2, 2), (V3, 2), (V4, 2), (V6, 8)])
def test_random_configurations_are_read_as_the_framework_acts(version, count, train, monkeypatch):
    for seed in seeds(count):
        case = random_case(version, random.Random(f"{version} {seed}"))
        print(seed, case)
        monkeypatch.setitem(CASES, "random", case)
        runner, folder, options = train("random")
        rows = observations(case[1])
        answers, (policy, _, pack) = answers_of(runner, rows), acting(runner, DRAWS)
        forget(policy)
        with torch.no_grad():
            seen = runner.obs_normalizer(pack(rows[1])) if version == V2 else pack(rows[1])
            draws = policy(seen, stochastic_output=True) if version in (V4, V6) else policy.act(seen)
        assert_read_alike(folder, rows, answers, draws, **options.get("settings", {}))
        shutil.rmtree(folder)


def test_a_last_activation_and_a_range_without_their_config(train, monkeypatch):
    network = {"class_name": "MLP", "hidden_dims": [7, 5], "activation": "relu", "last_activation": "tanh"}
    options = {"network_cfg": network, **head("Gaussian", std_range=[0.1, 0.2])}
    monkeypatch.setitem(CASES, "own", (V6, ONE, "MLPModel", options, True))
    (runner, folder, _), rows = train("own"), observations(ONE)
    answers, (policy, _, pack) = answers_of(runner, rows), acting(runner, DRAWS)
    draws = policy(pack(rows[1]), stochastic_output=True).detach()
    assert_read_alike(folder, rows, answers, draws)
    shutil.rmtree(folder / "params")
    assert open_facts(folder, folder / "out", sample=True).keys() == {"activation", "std_range"}
    assert_read_alike(folder, rows, answers, draws, activation="relu,relu,tanh", std_range="0.1,0.2")
