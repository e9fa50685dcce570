"""CleanRL is scripts and no package. These small networks have the names and arithmetic of its own."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.distributions import Categorical, Normal

import policyport
from policyport import InputError
from tests.steps.stacks import assert_plays_alike, drawing
from tests.support import (
    AVAILABLE,
    CHOSEN,
    assert_same_action,
    names_of,
    open_facts,
    replay_in_onnxruntime,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TARGETS = [target for target in CHOSEN if target in AVAILABLE]


def dense(*widths, activation=nn.ReLU):
    pairs = ((nn.Linear(*widths[i : i + 2]), activation()) for i in range(len(widths) - 1))
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def atari(*widths):
    layers = [
        nn.Conv2d(4, 3, 8, 4),
        nn.ReLU(),
        nn.Conv2d(3, 3, 4, 2),
        nn.ReLU(),
        nn.Conv2d(3, 2, 3),
        nn.ReLU(),
    ]
    return nn.Sequential(*layers, nn.Flatten(), *dense(98, *widths))


def scaled(x):
    return x / 255 if x.ndim == 4 else x


class Dqn(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def act(self, x):
        self.q_values = self.network(scaled(x))
        return self.q_values.argmax(1)

    def saved(self):
        return self.state_dict()


class C51(Dqn):
    n = 3

    def __init__(self, network):
        super().__init__(network)
        self.register_buffer("atoms", torch.linspace(-4, 6, 5))

    def get_action(self, x, action=None):
        masses = self.network(scaled(x)).view(len(x), self.n, -1).softmax(2)
        action = (masses @ self.atoms).argmax(1) if action is None else action
        return action, masses[torch.arange(len(x)), action]

    def act(self, x):
        self.q_values = self.network(scaled(x)).view(len(x), self.n, -1).softmax(2) @ self.atoms
        return self.get_action(x)[0]

    def saved(self):
        return {
            "model_weights": self.state_dict(),
            "args": {"exp_name": "c51", "env_id": "A-v0", "n_atoms": 5},
        }


class Td3(nn.Module):
    def __init__(self, shape=(2,), critics=2):
        super().__init__()
        self.fc1, self.fc2, self.fc_mu, self.critics = (
            nn.Linear(3, 9),
            nn.Linear(9, 7),
            nn.Linear(7, 2),
            critics,
        )
        self.register_buffer("action_scale", torch.tensor([2, 0.5]).reshape(shape))
        self.register_buffer("action_bias", torch.tensor([0, 1.0]).reshape(shape))

    def act(self, x):
        return self.fc_mu(self.fc2(self.fc1(x).relu()).relu()).tanh() * self.action_scale + self.action_bias

    def saved(self):
        return (self.state_dict(), *[{"fc1.weight": torch.ones(4, 5)}] * self.critics)


class Ppo(nn.Module):
    saved = nn.Module.state_dict

    def __init__(self, pixels=False):
        super().__init__()
        self.network = atari(8).append(nn.ReLU()) if pixels else nn.Identity()
        self.critic, self.actor = (
            nn.Linear(8, n) if pixels else dense(3, 8, n, activation=nn.Tanh) for n in (1, 3)
        )

    def get_action_and_value(self, x, action=None):
        hidden = self.network(scaled(x))
        choice = Categorical(logits=self.actor(hidden))
        action = choice.sample() if action is None else action
        return action, choice.log_prob(action), choice.entropy(), self.critic(hidden)

    def act(self, x):
        return self.actor(self.network(scaled(x))).argmax(1)


class ContinuousPpo(nn.Module):
    saved = nn.Module.state_dict

    def __init__(self):
        super().__init__()
        self.critic, self.actor_mean = (dense(3, 8, 8, 1, activation=nn.Tanh) for _ in range(2))
        self.actor_logstd = nn.Parameter(torch.zeros(1, 1))

    def get_action_and_value(self, x, action=None):
        normal = Normal(self.actor_mean(x), self.actor_logstd.exp())
        action = normal.sample() if action is None else action
        return action, normal.log_prob(action).sum(1), normal.entropy().sum(1), self.critic(x)


AGENTS = {
    "dqn": lambda: Dqn(dense(3, 12, 9, 7, 4)),
    "dqn_atari": lambda: Dqn(atari(8, 4)),
    "c51": lambda: C51(dense(3, 12, 9, 15)),
    "c51_atari": lambda: C51(atari(8, 15)),
    "ddpg": lambda: Td3((1, 2), critics=1),
    "td3": Td3,
    "ppo": Ppo,
    "ppo_atari": lambda: Ppo(pixels=True),
}


def trained(make):
    torch.manual_seed(0)
    agent = make().requires_grad_(False)
    for weight in agent.parameters():
        nn.init.normal_(weight, std=2 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1)
    return agent


def save(content, folder, name="run.cleanrl_model"):
    torch.save(content, folder / name)
    return folder / name


def rows(pixels=False):
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (12, 4, 84, 84), "u1") if pixels else rng.normal(0, 2, (40, 3)).astype("f4")


def assert_acts(bundle, observations, expected):
    for target in TARGETS:
        assert_same_action(
            policyport.load(bundle, target).predict(observations, deterministic=True)[0], expected.numpy()
        )


@pytest.mark.parametrize("name", AGENTS)
def test_a_saved_model_acts_like_its_script(name, tmp_path):
    agent, x = trained(AGENTS[name]), rows("atari" in name)
    expected = agent.act(torch.tensor(x).float())
    outputs = ["q_values"] if isinstance(agent, Dqn) else []
    file, settings = save(agent.saved(), tmp_path), {"activation": "tanh" if name == "ppo" else "relu"}
    if "atari" in name:
        settings["pixel_range"] = 255
    assert open_facts(file, tmp_path / "out") == settings
    policyport.export(file, tmp_path / "out", to=TARGETS, outputs=outputs, settings=settings)
    assert_acts(tmp_path / "out", x, expected)
    if outputs:
        assert_same_action(replayed(tmp_path / "out", x)["q_values"], agent.q_values.numpy())


def replayed(bundle, x):
    return replay_in_onnxruntime(bundle / "policy.onnx", {"obs": x, "episode_start": np.ones(len(x), bool)})


@pytest.mark.parametrize("name", ["c51", "ppo"])
def test_a_live_agent_takes_weights(name, tmp_path):
    agent, file = trained(AGENTS[name]), tmp_path / "weights.pt"
    torch.save(agent.saved(), file)
    settings = {"epsilon": 0.05} if name == "c51" else {}
    policyport.export(
        AGENTS[name](), tmp_path / "out", weights=file, to=TARGETS, sample=True, settings=settings
    )
    assert_acts(tmp_path / "out", rows(), agent.act(torch.tensor(rows())))


@pytest.mark.parametrize("is_live", [False, True])
def test_continuous_ppo_is_exported_with_its_wrappers(is_live, tmp_path):
    agent = trained(ContinuousPpo)
    agent.actor_mean[-1].weight *= 2
    env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))
    env.obs_rms.mean, env.obs_rms.var = np.array([0.1, -0.3, 1]), np.array([0.01, 2, 0.04])
    env.update_running_mean = False
    np.savez(tmp_path / "rms.npz", mean=env.obs_rms.mean, var=env.obs_rms.var)
    source = agent if is_live else save(agent.saved(), tmp_path)
    options = {"env": "Pendulum-v1", "episodes": 1, "outputs": ["value", "log_prob"], "to": TARGETS}
    usual = {"clip_observations": 10} if is_live else {"clip_observations": 10, "activation": "tanh"}
    assert open_facts(source, tmp_path / "out", normalizer=tmp_path / "rms.npz", **options) == usual
    policyport.export(source, tmp_path / "out", normalizer=tmp_path / "rms.npz", settings=usual, **options)

    seen = torch.tensor(np.clip(env.observation(rows()), -10, 10)).float()
    mean = agent.actor_mean(seen)
    assert mean.abs().max() > 2 and seen.abs().max() == 10
    assert_acts(tmp_path / "out", rows(), mean.clamp(-2, 2))
    _, log_prob, _, value = agent.get_action_and_value(seen, mean)
    results = replayed(tmp_path / "out", rows())
    assert_same_action((results["log_prob"], results["value"]), (log_prob.numpy(), value[:, 0].numpy()))


@pytest.mark.parametrize("make", [ContinuousPpo, AGENTS["dqn"]])
def test_sampling(make, tmp_path):
    file, options = save(trained(make).saved(), tmp_path), {"sample": True, "normalizer": False}
    usual = open_facts(file, tmp_path / "out", **options)
    assert usual.keys() == {"activation", "action_bounds" if make is ContinuousPpo else "epsilon"}
    report = policyport.export(file, tmp_path / "out", settings=usual, **options)
    assert "distribution" in [check.name for check in report.checks]
    assert any(name.startswith("noise") for name in names_of(tmp_path / "out", "inputs"))


def test_settings_describe_a_fork(tmp_path):
    agent = trained(
        lambda: Dqn(
            nn.Sequential(nn.Conv2d(2, 3, 3), nn.ELU(), nn.Flatten(), *dense(48, 8, 3, activation=nn.ELU))
        )
    )
    save(agent.saved(), tmp_path)
    with pytest.raises(InputError, match="--set strides"):
        policyport.export(tmp_path, tmp_path / "out", obs_shape=(2, 6, 6))
    settings = {"activation": "elu", "strides": "1", "pixel_range": 1}
    assert not policyport.export(
        tmp_path, tmp_path / "out", obs_shape=(2, 6, 6), settings=settings, to=TARGETS
    ).warnings
    x = torch.randn(30, 2, 6, 6)
    assert_acts(tmp_path / "out", x.numpy(), agent.network(x).argmax(1))


def dqn_with(**more):
    return AGENTS["dqn"]().state_dict() | more


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (lambda: ContinuousPpo().saved(), {"env": "Pendulum-v1"}, "saves no statistics.*--no-normalizer"),
        (lambda: dqn_with(**{"network.1.weight": torch.ones(12)}), {}, "Not understood: network.1.weight"),
        (lambda: dqn_with(**{"network.2.weight": torch.ones(9, 5)}), {}, "sizes in .* disagree"),
        (lambda: dqn_with(atoms=torch.ones(3)), {}, "sizes in .* disagree"),
        (lambda: dqn_with(**{"network.0.bias": torch.full((12,), torch.nan)}), {}, "NaN"),
        (lambda: {"encoder.weight": torch.ones(2, 2)}, {}, "Not understood: encoder.weight"),
        (list, {}, "no DQN, C51, PPO, DDPG or TD3"),
        (dqn_with, {"env": "CartPole-v1"}, "but the policy takes"),
        (dqn_with, {"settings": {"action_bounds": "-1,1"}}, "only to CleanRL's continuous PPO"),
        (dqn_with, {"weights": "other.pt"}, "only for a live agent"),
        (lambda: Td3().saved(), {"example": np.zeros(3)}, "no example="),
    ],
)
def test_refusals(content, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        policyport.export(save(content(), tmp_path), tmp_path / "out", **options)


def test_damaged_files_and_those_of_jax_are_named(tmp_path):
    file = save(dqn_with(), tmp_path)
    for content, message in ((file.read_bytes()[:900], "truncated"), (b"\x81\xa6kernel\xc7\x01", "JAX")):
        file.write_bytes(content)
        with pytest.raises(InputError, match=message):
            policyport.export(file, tmp_path / "out")


def test_a_plain_state_dict_is_not_taken_for_cleanrl(tmp_path):
    with pytest.raises(InputError, match="holds only weights"):
        policyport.export(save(dqn_with(), tmp_path, "mine.pt"), tmp_path / "out")
    for file in (save(dqn_with(), tmp_path), save(AGENTS["c51"]().saved(), tmp_path, "c51.pt")):
        assert policyport.inspect(file)["kind"] == "a CleanRL agent"


def test_continuous_ppo_in_its_own_wrappers_is_normalised_once(tmp_path):
    def make():
        env = gymnasium.wrappers.NormalizeObservation(
            gymnasium.wrappers.ClipAction(drawing(Box(-2, 2, (3,)), Box(-0.5, 0.5, (1,))))
        )
        env.update_running_mean = False
        return gymnasium.wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), None)

    agent, real = trained(ContinuousPpo), make()
    real.env.obs_rms.mean, real.env.obs_rms.var = np.float32([1, 0, -1]), np.float32([0.01, 4, 1])
    np.savez(tmp_path / "rms.npz", mean=real.env.obs_rms.mean, var=real.env.obs_rms.var)
    file = save(agent.saved(), tmp_path)
    with pytest.raises(InputError, match="has seen no observation"):
        policyport.export(file, tmp_path / "out", env=make, settings={"activation": "tanh"})
    for options in ({"env": real}, {"env": make, "normalizer": tmp_path / "rms.npz"}):
        policyport.export(file, tmp_path / "out", settings={"activation": "tanh"}, **options)
        assert_plays_alike(
            real, lambda obs: agent.actor_mean(torch.tensor(obs)).numpy(), tmp_path / "out", ["onnx"]
        )
