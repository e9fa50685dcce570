"""Our reading of skrl's checkpoints, and its live agents, against two of its releases."""

import copy
import random
import shutil

import pytest
import torch
import yaml
from gymnasium.spaces import Discrete, MultiDiscrete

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
from tests.sources.rebuilding.toy import BOUNDED, HIGH, LOW, Toy
from tests.support import open_facts

OLD, NEW = "1.4.3", "2.1.1"
ONE = {"obs": (7,)}
BOUNDS = {"action_bounds": (LOW, HIGH)}


def net(layers=(12, 9), activations="elu", given="OBSERVATIONS", name="net"):
    return {"name": name, "input": given, "layers": list(layers), "activations": activations}


def model(kind, *network, output="ACTIONS", **options):
    return {"class": f"{kind}Mixin", "network": list(network or [net()]), "output": output, **options}


VALUE = model("Deterministic", output="ONE")
CRITIC = model("Deterministic", net(given="concatenate([OBSERVATIONS, ACTIONS])"), output="ONE")
CONVOLUTIONS = [
    {"conv2d": {"out_channels": 3, "kernel_size": 3, "stride": 2}},
    {"conv2d": [2, 2, 1, 1]},
    "flatten",
]
CAMERA = model(
    "Gaussian",
    net(CONVOLUTIONS, "relu", 'permute(OBSERVATIONS["camera"], (0, 3, 1, 2))', "seen"),
    net([8], "tanh", 'concatenate([seen, OBSERVATIONS["arm"][:, 1:4] / 2])'),
)


def ppo(policy, separate=True, value=VALUE):
    return "PPO", {"separate": separate, "policy": policy, "value": value}


def with_critics(agent, policy, *roles):
    return agent, {"separate": True, **{x: CRITIC if "critic" in x else policy for x in ("policy", *roles)}}


# The agent with its models, the observation, the action space, and the settings that the files need.
CASES = {
    "shared": (ppo(model("Gaussian"), separate=False), ONE, BOUNDED, {}),
    "shared with an expression": (
        ppo(model("Gaussian", output="0.5 * tanh(ACTIONS) - 1"), False),
        ONE,
        BOUNDED,
        {},
    ),
    "an activation per layer": (
        ppo(model("Gaussian", net((8, 9, 6), ["selu", "", "softsign"]), clip_actions=True, max_log_std=-1)),
        ONE,
        BOUNDED,
        BOUNDS,
    ),
    "its own last layer": (
        ppo(
            model(
                "Gaussian",
                net([8, {"linear": {"out_features": "ACTIONS", "bias": False}}], "tanh"),
                output="net",
            )
        ),
        ONE,
        BOUNDED,
        {},
    ),
    "a camera": (
        ppo(CAMERA, value={**CAMERA, "class": "DeterministicMixin", "output": "ONE"}),
        {"camera": (9, 8, 2), "arm": (5,)},
        BOUNDED,
        {"observation_groups": "camera:9x8x2, arm:5"},
    ),
    "categorical": (ppo(model("Categorical"), separate=False), ONE, Discrete(4), {}),
    "probabilities": (
        ppo(model("Categorical", output="softmax(ACTIONS)", unnormalized_log_prob=False)),
        ONE,
        Discrete(4),
        {},
    ),
    "multicategorical": (
        ppo(model("MultiCategorical")),
        ONE,
        MultiDiscrete([2, 3]),
        {"action_branches": "2,3"},
    ),
    "deterministic": (
        with_critics(
            "DDPG",
            model("Deterministic", output="tanh(ACTIONS)", clip_actions=True),
            "target_policy",
            "critic",
            "target_critic",
        ),
        ONE,
        BOUNDED,
        BOUNDS,
    ),
    "q-network": (
        (
            "DQN",
            {
                "separate": True,
                "q_network": model("Deterministic"),
                "target_q_network": model("Deterministic"),
            },
        ),
        ONE,
        Discrete(4),
        {},
    ),
    "a clipped mean": (
        with_critics(
            "SAC",
            model("Gaussian", clip_actions=True, clip_mean_actions=True),
            "critic_1",
            "critic_2",
            "target_critic_1",
            "target_critic_2",
        ),
        ONE,
        BOUNDED,
        BOUNDS,
    ),
}


@pytest.fixture(params=[OLD, NEW])
def train(request, release, tmp_path):
    """Trains briefly with skrl's own runner, in a run folder as Isaac Lab lays it out."""

    def train(name):
        if name == "a clipped mean" and request.param == OLD:
            pytest.skip("skrl 1 has no clip_mean_actions")
        release("skrl", f"skrl-{request.param}")
        from skrl.envs.wrappers.torch import wrap_env
        from skrl.utils.runner.torch import Runner

        (kind, models), shapes, action_space, settings = CASES[name]
        scaler = "state_preprocessor" if request.param == OLD else "observation_preprocessor"
        experiment = {
            "directory": str(tmp_path),
            "experiment_name": "run",
            "write_interval": 0,
            "checkpoint_interval": 16,
        }
        agent = {
            "class": kind,
            scaler: "RunningStandardScaler",
            f"{scaler}_kwargs": {"clip_threshold": 3.0},
            "experiment": experiment,
        }
        agent |= (
            {"rollouts": 16, "value_preprocessor": "RunningStandardScaler", "value_preprocessor_kwargs": None}
            if kind == "PPO"
            else {"batch_size": 8, "learning_starts": 8}
        )
        trainer = {
            "class": "SequentialTrainer",
            "timesteps": 32,
            "headless": True,
            "disable_progressbar": True,
            "close_environment_at_exit": False,
        }
        memory = {"class": "RandomMemory", "memory_size": 16}
        text = yaml.dump(
            {"seed": 0, "models": models, "memory": memory, "agent": agent, "trainer": trainer},
            sort_keys=False,
        )
        (tmp_path / "run/params").mkdir(parents=True)
        (tmp_path / "run/params/agent.yaml").write_text(text)
        config = yaml.safe_load(text)
        config["models"] = {role: copy.deepcopy(part) for role, part in config["models"].items()}
        runner = Runner(wrap_env(Toy(shapes, action_space), "gymnasium", verbose=False), config)
        runner.run()
        runner.agent.save(str(tmp_path / "run/checkpoints/best_agent.pt"))
        return runner.agent, tmp_path / "run", settings

    train.release = request.param
    return train


def forward(agent, row, role="policy", rows=1):
    """Give a model's action and its other outputs, as the agent calls it."""
    flat = torch.cat([torch.tensor(row[name]).flatten() for name in sorted(row)]).expand(rows, -1)
    is_new = hasattr(agent, "_observation_preprocessor")
    key, scaler = (
        ("observations", "_observation_preprocessor") if is_new else ("states", "_state_preprocessor")
    )
    action, *_, outputs = getattr(agent, role).act({key: getattr(agent, scaler)(flat)}, role=role)
    return action, outputs


def greedy(agent, row):
    if hasattr(agent, "q_network"):
        return forward(agent, row, "q_network")[0].argmax(-1)
    action, outputs = forward(agent, row)
    if "net_output" not in outputs:
        return outputs.get("mean_actions", action)
    branches = getattr(agent.action_space, "nvec", None)
    parts = outputs["net_output"].split(99 if branches is None else branches.tolist(), -1)
    return torch.cat([part.argmax(-1) for part in parts])


@pytest.mark.parametrize("name", CASES)
def test_files_and_live_agents_act_as_the_framework_does(name, train, tmp_path):
    agent, folder, settings = train(name)
    rows = observations(CASES[name][1])
    with torch.no_grad():
        answers = play(rows, lambda row: greedy(agent, row))
    report = assert_exports(folder, tmp_path / "files", rows, answers, settings=settings)
    assert "Took best_agent.pt, the run's best checkpoint." in report.notes
    assert not report.warnings
    assert_exports(agent, tmp_path / "live", rows, answers)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("name", ["an activation per layer", "probabilities", "a clipped mean"])
def test_draws(name, live, train, tmp_path):
    agent, folder, settings = train(name)
    row = observations(ONE)[1]
    draws = forward(agent, row, rows=3000)[0].detach()
    assert_draws_alike(
        *((agent,) if live else (folder,)), tmp_path / "out", row, draws, settings={} if live else settings
    )


@pytest.mark.parametrize("name", ["shared", "a camera"])
def test_value(name, train, tmp_path):
    agent, folder, settings = train(name)
    rows = observations(CASES[name][1])

    @torch.no_grad()
    def act(row):
        action = greedy(agent, row)
        return {
            "action": action,
            "value": agent._value_preprocessor(forward(agent, row, "value")[0], inverse=True),
        }

    assert_exports(folder, tmp_path / "out", rows, play(rows, act), settings=settings)


def test_the_latest_checkpoint_without_its_config(train, tmp_path):
    agent, folder, _ = train("shared with an expression")
    (folder / "checkpoints/best_agent.pt").rename(folder / "checkpoints/agent_100.pt")
    (folder / "params/agent.yaml").unlink()
    settings = {"activation": "elu", "output": "tanh(ACTIONS) / 2 - 1", "action_bounds": "-inf,inf"}
    settings["clip_threshold"] = 3
    if not hasattr(agent, "_observation_preprocessor"):
        settings["release"] = 1
    assert open_facts(folder, tmp_path / "out").keys() == settings.keys()
    rows = observations(ONE)
    with torch.no_grad():
        answers = play(rows, lambda row: greedy(agent, row))
    assert "agent_100.pt" in str(
        assert_exports(folder, tmp_path / "out", rows, answers, settings=settings).notes
    )


def test_modules_that_were_stored_separately(train, tmp_path):
    agent, folder, _ = train("shared")
    for file in folder.glob("checkpoints/*"):
        file.unlink()
    is_new = hasattr(agent, "_observation_preprocessor")
    setattr(
        *(agent.cfg.experiment, "store_separately") if is_new else (agent, "checkpoint_store_separately"),
        True,
    )
    agent.write_checkpoint(timestep=50, timesteps=50)
    rows = observations(ONE)
    with torch.no_grad():
        answers = play(rows, lambda row: greedy(agent, row))
    assert "policy_50.pt" in str(assert_exports(folder, tmp_path / "out", rows, answers).notes)


def test_a_hand_written_recurrent_model(train, tmp_path):
    agent, _, _ = train("shared")
    from skrl.agents.torch.ppo import PPO_RNN
    from skrl.models.torch import GaussianMixin, Model

    is_new, spaces = (
        hasattr(agent, "_observation_preprocessor"),
        {"observation_space": agent.observation_space, "action_space": BOUNDED},
    )

    class Policy(GaussianMixin, Model):
        def __init__(self):
            Model.__init__(self, **spaces, device="cpu")
            GaussianMixin.__init__(self)
            self.lstm, self.mean = torch.nn.LSTM(7, 5, 2, batch_first=True), torch.nn.Linear(5, 3)
            self.log_std_parameter = torch.nn.Parameter(torch.zeros(3))

        def get_specification(self):
            return {"rnn": {"sequence_length": 1, "sizes": [(2, 1, 5), (2, 1, 5)]}}

        def compute(self, inputs, role):
            x, state = self.lstm(
                inputs["observations" if is_new else "states"].unsqueeze(1), tuple(inputs["rnn"])
            )
            mean, outputs = self.mean(x[:, 0]), {"rnn": list(state)}
            return (
                (mean, outputs | {"log_std": self.log_std_parameter})
                if is_new
                else (mean, self.log_std_parameter, outputs)
            )

    config = {"experiment": {"write_interval": 0, "checkpoint_interval": 0}}
    recurrent, rows, state = (
        PPO_RNN(models={"policy": Policy()}, **spaces, device="cpu", cfg=config),
        observations(ONE),
        {},
    )
    recurrent.init()

    @torch.no_grad()
    def act(row):
        x, state["rnn"] = recurrent.policy.lstm(torch.tensor(row["obs"])[None, None], state.get("rnn"))
        return recurrent.policy.mean(x)

    assert_exports(recurrent, tmp_path / "out", rows, play(rows, act, state.clear))


def random_case(release, rng):
    names = ["elu", "leaky_relu", "relu", "selu", "sigmoid", "softplus", "softsign", "tanh"]
    widths = [rng.choice([6, {"linear": [7, False]}, {"linear": {"features": 5}}]) for _ in range(2)]
    activations = rng.choice([rng.choice(names), rng.sample(names, 2), ["", "tanh"]])
    given = rng.choice(["OBSERVATIONS", "OBSERVATIONS", "OBSERVATIONS[:, 1:5] / 2"])
    network = [net(widths, activations, given)]
    if rng.random() < 0.3:
        network.append(net([4], rng.choice(names), "concatenate([net, OBSERVATIONS])", "more"))
    kind = rng.choice(["Gaussian", "Gaussian", "MultivariateGaussian", "Categorical", "MultiCategorical"])
    if "Categorical" in kind:
        is_multi, options = "Multi" in kind, {}
        space = MultiDiscrete([2, 3]) if is_multi else Discrete(4)
        settings = {"action_branches": "2,3"} if is_multi else {}
    else:
        space, settings, switch = BOUNDED, BOUNDS | {"release": release}, [True, False]
        options = some_of(
            rng,
            output=["tanh(ACTIONS)", "2 * softsign(ACTIONS) - 1"],
            clip_actions=switch,
            clip_mean_actions=switch,
            clip_log_std=switch,
            min_log_std=[-1.2, -5],
            max_log_std=[-0.8, 0.3],
            initial_log_std=[-1.5, 0.5],
            fixed_log_std=switch,
        )
    value = model("Deterministic", *network, output="ONE")
    return ppo(model(kind, *network, **options), rng.random() < 0.5, value), ONE, space, settings


def test_random_configurations_are_read_as_the_framework_acts(train, monkeypatch):
    for seed in seeds(8):
        case = random_case(train.release, random.Random(f"{train.release} {seed}"))
        print(seed, case)
        monkeypatch.setitem(CASES, "random", case)
        (agent, folder, settings), rows = train("random"), observations(ONE)
        with torch.no_grad():
            answers = play(rows, lambda row, agent=agent: greedy(agent, row))
            draws = forward(agent, rows[1], rows=DRAWS)[0]
        assert_read_alike(folder, rows, answers, draws, **settings)
        shutil.rmtree(folder)


def test_the_spread_of_a_multivariate_gaussian_depends_on_the_release(train, monkeypatch):
    policy = model("MultivariateGaussian", initial_log_std=-1.0)
    monkeypatch.setitem(CASES, "own", (ppo(policy), ONE, BOUNDED, {}))
    (agent, folder, _), rows = train("own"), observations(ONE)
    with torch.no_grad():
        answers = play(rows, lambda row: greedy(agent, row))
        draws = forward(agent, rows[1], rows=DRAWS)[0]
    if train.release == OLD:  # which its preprocessor shows
        assert_read_alike(folder, rows, answers, draws)
    else:
        assert_read_alike(folder, rows, answers)
        assert open_facts(folder, folder / "out", sample=True) == {"release": "2.1.1"}
        with pytest.raises(policyport.InputError, match="whole number of the release"):
            policyport.export(folder, folder / "out", sample=True, settings={"release": 2})
    shutil.rmtree(folder / "params")
    settings = {"activation": "elu", "output": "ACTIONS", "clip_threshold": 3, "release": train.release}
    spread = {"distribution": "gaussian", "log_std_bounds": "-20,2"}
    spread |= {"clip_actions": "false", "clip_mean_actions": "false"}
    assert open_facts(folder, folder / "out", sample=True, settings=settings) == spread
    settings |= spread | {"distribution": "MultivariateGaussianMixin", "action_bounds": "-inf,inf"}
    assert_read_alike(folder, rows, answers, draws, **settings)


def test_a_variance_that_has_overflowed(train, tmp_path):
    (agent, folder, _), rows = train("shared"), observations(ONE)
    scaler = agent._state_preprocessor if train.release == OLD else agent._observation_preprocessor
    scaler.running_mean[1], scaler.running_variance[1:3] = 1e12, torch.tensor([torch.inf, 1e60], dtype=float)
    agent.save(str(folder / "checkpoints/best_agent.pt"))
    with torch.no_grad():
        answers = play(rows, lambda row: greedy(agent, row))
    assert_exports(folder if train.release == OLD else agent, tmp_path / "out", rows, answers)
