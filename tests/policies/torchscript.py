"""TorchScript files, as robot-learning frameworks write them."""

from typing import Optional

import numpy as np
import torch
from torch import Tensor, nn

from tests.policies import Subject, policy
from tests.policies.modules import call, mlp


def saved(script, folder, **options):
    """Each episode is played by a fresh load of the file."""
    script.save(folder / "policy.pt")

    def episode(steps):
        module = torch.jit.load(folder / "policy.pt").eval()
        return [call(module, step["obs"]).copy() for step in steps]

    return Subject(folder / "policy.pt", {"obs_shape": (5,), **options}, episode)


class LstmInBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.memory = mlp(8, 16, 3, activation=nn.ELU), nn.LSTM(5, 8, num_layers=2)
        self.register_buffer("hidden_state", torch.zeros(2, 1, 8))
        self.register_buffer("cell_state", torch.zeros(2, 1, 8))

    def forward(self, x):
        out, (h, c) = self.memory(x.unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = h
        self.cell_state[:] = c
        return self.actor(out.squeeze(0))

    @torch.jit.export
    def reset_memory(self):
        self.hidden_state[:] = 0.0
        self.cell_state[:] = 0.0


@policy("torchscript-lstm-in-buffers")
def _(folder):
    return saved(torch.jit.script(LstmInBuffers()), folder)


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = torch.linspace(-1, 1, 3)[None]

    def forward(self, x):
        self.level = 0.7 * self.level + 0.3 * x
        return self.level


class HistoryAndClock(nn.Module):
    """State in plain attributes of three kinds, none of which starts as zeros."""

    def __init__(self):
        super().__init__()
        self.net, self.filter = mlp(3 * 5 + 1, 16, 3), Filter()
        self.history = torch.full((3, 5), 0.5)
        self.clock = torch.tensor(2)

    def forward(self, x):
        self.history[:-1] = self.history[1:].clone()
        self.history[-1] = x[0]
        self.clock += 1
        phase = torch.sin(self.clock * 0.3).view(1, 1)
        return self.filter(self.net(torch.cat([self.history.view(1, -1), phase], dim=1)))


@policy("torchscript-history-and-clock")
def _(folder):
    return saved(torch.jit.script(HistoryAndClock()), folder, settings={"initial_memory": "saved"})


class LazyMemory(nn.Module):
    hidden: Optional[Tensor]  # noqa: UP045

    def __init__(self):
        super().__init__()
        self.out, self.cell = mlp(8, 3), nn.GRUCell(5, 8)
        self.hidden, self.first = None, True

    def forward(self, x):
        hidden = self.cell(x * 2 if self.first else x, self.hidden)
        self.hidden, self.first = hidden, False
        return self.out(hidden)


@policy("torchscript-memory-that-starts-as-none")
def _(folder):
    return saved(torch.jit.script(LazyMemory()), folder)


class StateAsArgument(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.core = mlp(8, 3), nn.LSTM(5, 8, num_layers=2)

    def forward(self, x, state: tuple[Tensor, Tensor]):
        features, state = self.core(x[None], state)
        return self.out(features[0]), state


@policy("torchscript-state-as-argument")
def _(folder):
    script = torch.jit.script(StateAsArgument())

    def episode(steps):
        state = torch.zeros(2, 1, 8), torch.zeros(2, 1, 8)
        for step in steps:
            action, state = script(torch.tensor(step["obs"])[None], state)
            yield action[0].detach().numpy()

    return Subject(script, {"obs_shape": (5,)}, episode)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = mlp(4 * 4 * 4, 5)
        self.features = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))

    def forward(self, x):
        features = self.features(x - x.mean())  # over the batch too, so rows must be kept apart
        return self.out(features.view(features.size(0), -1))


@policy("torchscript-traced-cnn-argmax")
def _(folder):
    script = torch.jit.trace(Convolutional().eval(), torch.zeros(3, 2, 10, 10))
    subject = saved(script, folder, obs_shape=(2, 10, 10), head="argmax")
    scores = subject.episode
    subject.episode = lambda steps: np.argmax(scores(steps), axis=1)
    return subject


class Drawing(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(5, 8, 7)

    def forward(self, x):
        out = self.net(x)
        torque = out[:, :2] + 0.3 * torch.randn_like(out[:, :2])
        gear, valves = torch.multinomial(out[:, 2:5].softmax(1), 1), torch.bernoulli(out[:, 5:].sigmoid())
        return torque, gear, valves.long()


@policy("torchscript-sampling")
def _(folder):
    return saved(torch.jit.script(Drawing()), folder, sample=True, settings={"action": "all"})
