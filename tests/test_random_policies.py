"""Random policies in every target, against PyTorch."""

import os
import tempfile
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn

import policyport
from tests.policies.environments import Toy
from tests.support import AVAILABLE, assert_same_action

ACTIVATIONS = st.sampled_from(
    [
        nn.ReLU,
        nn.Tanh,
        nn.ELU,
        nn.SELU,
        nn.GELU,
        nn.SiLU,
        nn.Mish,
        nn.LeakyReLU,
        nn.Sigmoid,
        nn.Softplus,
        nn.Hardswish,
    ]
)
WIDTHS = st.integers(1, 40)


@st.composite
def dense_layers(draw, width):
    layers = []
    for _ in range(draw(st.integers(0, 3))):
        layers.append(nn.Linear(width, width := draw(WIDTHS), bias=draw(st.booleans())))
        # Normalising a handful of numbers divides by almost nothing, which float32 cannot reproduce.
        norms = [nn.LayerNorm, nn.RMSNorm] if width > 7 else []
        layers += [draw(st.sampled_from([nn.Identity, nn.BatchNorm1d, *norms]))(width), draw(ACTIVATIONS)()]
    return nn.Sequential(*layers), width


@st.composite
def convolutions(draw, shape):
    rank, layers, x = len(shape) - 1, [], torch.zeros(1, *shape)
    conv, norm, pools = {
        1: (nn.Conv1d, nn.BatchNorm1d, [nn.MaxPool1d, nn.AvgPool1d]),
        2: (nn.Conv2d, nn.BatchNorm2d, [nn.MaxPool2d, nn.AvgPool2d]),
    }[rank]
    for _ in range(draw(st.integers(1, 2))):
        channels, smallest = x.shape[1], min(x.shape[2:])
        groups = draw(st.sampled_from([1, channels]))
        kernel = draw(st.integers(1, min(4, smallest)))
        dilation = draw(st.integers(1, 2 if 2 * kernel <= smallest else 1))
        padding = draw(st.sampled_from([0, 1, "same"]))
        stride = 1 if padding == "same" else draw(st.integers(1, 3))
        block = [
            conv(
                channels, width := groups * draw(st.integers(1, 5)), kernel, stride, padding, dilation, groups
            )
        ]
        if draw(st.booleans()):
            block.append(norm(width))
        block.append(draw(ACTIVATIONS)())
        x = nn.Sequential(*block).eval()(x)
        if min(x.shape[2:]) > 2 and draw(st.booleans()):
            block.append(draw(st.sampled_from(pools))(2, draw(st.integers(1, 2)), draw(st.integers(0, 1))))
            x = block[-1](x)
        layers += block
    return nn.Sequential(*layers, nn.Flatten()), x.numel()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@st.composite
def senses(draw):
    """A space, the layers that read it, and their width."""
    kind, spaces = (
        draw(st.sampled_from(["vector", "vector", "image", "signal", "index", "bits"])),
        gymnasium.spaces,
    )
    size = draw(WIDTHS)
    if kind == "index":
        return spaces.Discrete(size + 1), nn.Embedding(size + 1, 5), 5
    if kind == "bits":
        return spaces.MultiBinary(size), Apply(lambda x: x.float()), size
    if kind == "vector":
        bound = draw(st.sampled_from([1.0, 10.0, np.inf]))
        return spaces.Box(-bound, bound, (size,)), nn.Identity(), size
    sizes = [draw(st.integers(1, 4)), *(draw(st.integers(4, 14)) for _ in range(1 + (kind == "image")))]
    layers, width = draw(convolutions(sizes))
    if kind == "signal":
        return spaces.Box(-3, 3, sizes), layers, width
    channels_last = spaces.Box(0, 255, (*sizes[1:], sizes[0]), np.uint8)
    return channels_last, nn.Sequential(Apply(lambda x: x.permute(0, 3, 1, 2) / 255), layers), width


class Flow(nn.Module):
    """A block in plain Python that branches, loops, or computes past 32 bits."""

    def __init__(self, kind, width):
        super().__init__()
        self.kind, self.layers = kind, nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        first, second, _ = self.layers
        if self.kind == "if":
            return first(x) if second(x).sum() > 0 else x.flip(1)
        if self.kind == "index":
            return self.layers[torch.stack([layer(x).sum() for layer in self.layers]).argmax().item()](x)
        if self.kind == "wide":
            return x + (first(x).argmax(1, keepdim=True) + 1) * 3_000_000_019 % 1009 / 1009
        for _ in range(5 if self.kind == "break" else 33):
            x = 0.5 * x + 0.2 * first(x).tanh()
            if self.kind == "break" and x.abs().max() < 0.3:
                break
        return x


class RandomPolicy(nn.Module):
    def __init__(self, readers, body, memory, out):
        super().__init__()
        self.readers, self.body, self.memory, self.out = nn.ModuleDict(readers), body, memory, out

    def forward(self, obs, state=None):
        x = self.body(torch.cat([read(obs[key]) for key, read in self.readers.items()], dim=1))
        if self.memory is None:
            return self.out(x)
        state = self.memory(x, state)
        return self.out(state[0] if isinstance(state, tuple) else state), state


@st.composite
def policies(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    parts = dict(zip("abc", draw(st.lists(senses(), min_size=1, max_size=3)), strict=False))
    body, width = draw(dense_layers(sum(part[2] for part in parts.values())))
    if flow := draw(st.sampled_from([None, None, "if", "index", "break", "fixed", "wide"])):
        body.append(Flow(flow, width))
    cell = draw(st.sampled_from([None, None, nn.LSTMCell, nn.GRUCell, nn.RNNCell]))
    memory = cell and cell(width, width := draw(WIDTHS))
    state = cell and (torch.zeros(width),) * 2 if cell is nn.LSTMCell else cell and torch.zeros(width)
    head, count = draw(st.sampled_from(["argmax", "tanh", "none"])), draw(st.integers(2, 9))
    low = np.float32(draw(st.integers(-5, 1))) + np.arange(count, dtype="f4")
    actions = {
        "argmax": gymnasium.spaces.Discrete(count, start=int(low[0])),
        "tanh": gymnasium.spaces.Box(low, low + draw(st.sampled_from([0.5, 2, 20]))),
        "none": gymnasium.spaces.Box(-np.inf, np.inf, (count,)),
    }[head]
    net = RandomPolicy({key: part[1] for key, part in parts.items()}, body, memory, nn.Linear(width, count))
    for name, statistic in net.named_buffers():
        if "running" in name:
            statistic.uniform_(0.5, 1.5)
    return (
        net.eval(),
        Toy(gymnasium.spaces.Dict({key: part[0] for key, part in parts.items()}), actions),
        head,
        state,
    )


def expected_actions(net, env, head, observations):
    state, space = None, env.action_space
    for obs in observations:
        with torch.no_grad():
            out = net({key: torch.tensor(np.asarray(part))[None] for key, part in obs.items()}, state)
        out, state = out if net.memory else (out, None)
        out = out[0].numpy()
        if head == "tanh":
            out = space.low + (np.tanh(out) + 1) / 2 * (space.high - space.low)
        yield out.argmax() + space.start if head == "argmax" else out


@seed(int(os.environ.get("POLICYPORT_RANDOM_POLICIES_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("POLICYPORT_RANDOM_POLICIES", "10")),
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(policies())
def test_every_target_acts_like_pytorch(drawn):
    net, env, head, state = drawn
    observations = [env.reset(seed=step)[0] for step in range(4)]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The check was weak")
        policyport.export(
            net, Path(folder), to=AVAILABLE, env=env, episodes=1, head=head, example_state=state
        )
        for target in AVAILABLE:
            policy = policyport.load(folder, target)
            for obs, expected in zip(
                observations, expected_actions(net, env, head, observations), strict=True
            ):
                assert_same_action(policy.act(obs), expected)
