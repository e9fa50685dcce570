"""Plain PyTorch modules."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from tests.policies import Subject, policy


def mlp(*widths, activation=nn.Tanh):
    torch.manual_seed(0)
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def each_step(act):
    return lambda steps: [act(step["obs"]) for step in steps]


def call(module, obs):
    with torch.no_grad():
        return module(torch.tensor(np.asarray(obs))[None])[0].numpy()


@policy("module-mlp")
def _(folder):
    net = mlp(17, 64, 64, 6)
    return Subject(net, {"obs_shape": (17,)}, each_step(lambda obs: call(net, obs)))


@policy("module-argmax-normalised")
def _(folder):
    net = mlp(4, 32, 2, activation=nn.ReLU)
    mean, var = np.array([0.1, -0.2, 0.0, 0.3]), np.array([0.5, 2.0, 0.01, 1.0])
    np.savez(folder / "stats.npz", mean=mean, var=var, clip=3.0)
    options = {
        "env": "CartPole-v1",
        "head": "argmax",
        "normalizer": folder / "stats.npz",
        "outputs": ["q_values"],
    }
    scaled = lambda obs: np.clip((obs - mean) / np.sqrt(var + 1e-8), -3, 3).astype("f4")  # noqa: E731
    return Subject(net, options, each_step(lambda obs: call(net, scaled(obs)).argmax()))


@policy("module-tanh-rescaled")
def _(folder):
    net = mlp(3, 32, 1, activation=nn.ELU)
    return Subject(
        net, {"env": "Pendulum-v1", "head": "tanh"}, each_step(lambda obs: 2 * np.tanh(call(net, obs)))
    )


@policy("module-cnn-in-train-mode")
def _(folder):
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 4, padding="same", dilation=2), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.5)),
        *(nn.Conv2d(8, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4 * 6 * 5, 3)),
    )
    net[:2](torch.randn(16, 3, 12, 10) * 2 + 1)
    net[4].padding = np.int64(1)
    options = {"example": np.zeros((3, 12, 10), "f4"), "rename": {"obs": "s_t", "action": "Q(s_t, a)"}}
    return Subject(net, options, each_step(lambda obs: call(net.eval(), obs)))


@dataclass
class Reading:
    position: torch.Tensor
    contact: torch.Tensor


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.gait = mlp(3 + 2 + 4 + 6, 16, 2), nn.Embedding(3, 4)

    def forward(self, obs):
        camera = obs["pair"][1].flatten(1) / 255
        parts = [obs["leg"].position, obs["leg"].contact.float(), self.gait(obs["pair"][0]), camera]
        out = self.net(torch.cat(parts, dim=1)) * (2 if obs["mode"] == "fast" else 1)
        return {"action": {"hip": out, "brake": out[:, 0] > 0}, "value": out.sum(1), "label": "v2"}


@policy("module-nested")
def _(folder):
    net = Nested()
    example = {
        "pair": (np.int64(2), np.zeros((2, 3), "u1")),
        "leg": Reading(torch.zeros(3), torch.zeros(2, dtype=torch.bool)),
        "mode": "fast",
    }

    def act(obs):
        leg = Reading(*(torch.tensor(obs["leg"][key])[None] for key in ("position", "contact")))
        pair = tuple(torch.tensor(np.asarray(part))[None] for part in obs["pair"])
        action = net({"pair": pair, "leg": leg, "mode": "fast"})["action"]
        return {key: part[0].detach().numpy() for key, part in action.items()}

    return Subject(net, {"example": example}, each_step(act))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.core, self.out = kind(5, 8, num_layers=2, batch_first=True), nn.Linear(8, 3)

    def forward(self, obs, state):
        features, state = self.core(obs[:, None], state)
        return self.out(features[:, 0]), state


def _recurrent(net, start, batched):
    def episode(steps):
        state = batched
        for step in steps:
            action, state = net(torch.tensor(step["obs"])[None], state)
            yield action[0].detach().numpy()

    return Subject(net, {"obs_shape": (5,), "example_state": start}, episode)


@policy("module-lstm")
def _(folder):
    return _recurrent(Recurrent(nn.LSTM), (torch.zeros(2, 8), torch.zeros(2, 8)), None)


@policy("module-gru-with-initial-state")
def _(folder):
    start = torch.linspace(-1, 1, 16).reshape(2, 1, 8)
    return _recurrent(Recurrent(nn.GRU), start, start)


class OneRowOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(6, 8, 2)

    def forward(self, obs):
        return self.net(obs.view(1, -1))


class HardToTrace(nn.Module):
    """Each part needs something that PyTorch's exporter cannot take as it is."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attend = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(3))
        self.recall, self.out = nn.LSTM(4, 5, batch_first=True, proj_size=2), mlp(6 + 9, 6)

    def forward(self, obs):
        recalled, _ = self.recall(self.attend(obs, mask=self.causal))
        out = self.out(torch.cat([x.reshape(len(obs), -1) for x in (recalled, torch.cdist(obs, obs))], 1))
        dist = torch.distributions
        return {
            "beta": dist.Beta(2 * out[:, :2].sigmoid(), 2 * out[:, 2:4].sigmoid()),
            "squashed": dist.TransformedDistribution(dist.Normal(out[:, 4:], 1), dist.TanhTransform()),
        }


@policy("module-hard-to-trace")
def _(folder):
    net = HardToTrace().eval()

    @torch.no_grad()
    def act(obs):
        made = net(torch.tensor(obs)[None])
        return {
            "beta": made["beta"].mode[0].numpy(),
            "squashed": made["squashed"].base_dist.loc[0].tanh().numpy(),
        }

    return Subject(net, {"obs_shape": (3, 4)}, each_step(act))


@policy("module-written-for-one-row")
def _(folder):
    net = OneRowOnly()
    return Subject(net, {"obs_shape": (2, 3)}, each_step(lambda obs: call(net, obs)))


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(6, 16, 7)

    def forward(self, obs):
        out, dist = 3 * self.net(obs), torch.distributions
        return {
            "gear": dist.Categorical(logits=out[:, :3]).sample(),
            "torque": dist.Normal(out[:, 3:5], torch.tensor([0.3, 1.0])).rsample().tanh(),
            "steering": dist.MultivariateNormal(out[:, :2], torch.tensor([[1.0, 0.8], [0.8, 2.0]])).sample(),
            "valves": dist.Bernoulli(logits=out[:, 5:]).sample().long(),
        }


@policy("module-sampling")
def _(folder):
    return Subject(Sampling(), {"obs_shape": (6,), "sample": True})
