"""Bundles to put into game engines, and what a game must get from each."""

import re

import gymnasium
import numpy as np
import onnx
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import policyport
from policyport import package
from tests.policies import all_policies
from tests.policies.bundles import trace_of
from tests.policies.modules import mlp
from tests.support import manifest_of

AGREED = {"godot": {"scale_actions": True, "shift_choices": "true"}, "unity": {"shift_choices": True}}
# A bundle, the factor and the offset that the game applies to Godot's action, and what the package says.
GODOT_CASES = [
    ("q-learning", 1, 0, "the deterministic one"),
    ("masked", 1, 0, "the deterministic one"),
    ("logits", 1, 0, "draws from the policy's logits"),
    ("shifted", 1, -1, "add -1 to get `action`"),
    ("determinant", 1, 0, "README"),
    ("pendulum", 2, 0, "multiply by 2 and add 0"),
    ("hybrid", [3, 3, 1, 1, 1], [1, 1, 0, 0, 0], "multiply by 3 and add 1 .* scale `action_aim` back"),
]


class Hybrid(nn.Module):
    """Takes every type of observation, and gives both kinds of action, with no stated bounds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.eye, self.gear, self.net = nn.Conv2d(3, 2, 3), nn.Embedding(3, 2), mlp(48 + 2 + 2 + 3, 16, 7)

    def forward(self, obs):
        seen = self.eye(obs["camera"].permute(0, 3, 1, 2) / 64 - 2).flatten(1)
        parts = [seen, self.gear(obs["gear"]), obs["speed"].bool().float(), obs["touch"].float()]
        out = 4 * self.net(torch.cat(parts, 1))
        return {"aim": 3 * out[:, :2].tanh() + 1, "fire": out[:, 2:5].argmax(1), "move": out[:, 5:].tanh()}


class Wrapping(nn.Module):
    """Counts in a byte, which overflows."""

    def forward(self, obs, count):
        return obs * count.float(), count + 100


class RemembersItsDraw(nn.Module):
    def forward(self, obs, last):
        action = torch.distributions.Normal(obs + last / 2, 1.0).sample()
        return action, action


class Unchanged(nn.Module):
    def forward(self, obs):
        return obs + 1


class OneStep(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


class Shifted(OneStep):
    observation_space, action_space = Box(-1, 1, (2,)), Discrete(3, start=-1)


class Cockpit(OneStep):
    observation_space = Dict(
        camera=Box(0, 255, (8, 6, 3), np.uint8),
        gear=Discrete(3),
        speed=Box(-2, 2, (2,)),
        touch=Box(0, 1, (3,), bool),
    )
    action_space = Dict(aim=Box(-2, 4, (2,)), fire=Discrete(3), move=Box(-1, 1, (2,)))


def _export_determinant(out):
    """Its op is not lowered, so its batch stays fixed."""
    source = out.with_suffix(".onnx")
    model = """<ir_version: 8, opset_import: ["": 18]>
        determinant (float[4, 2, 2] obs) => (float[4, 1] action) {
            shape = Constant <value_ints = [4, 1]> ()
            flat = Det(obs)
            column = Reshape(flat, shape)
            action = Tanh(column)
        }"""
    onnx.save(onnx.parser.parse_model(model), source)
    policyport.export(source, out)


def _export_row(row, out, **options):
    subject = all_policies()[row](out.parent)
    policyport.export(subject.source, out, **subject.options | options)


_EXPORTS = {
    "hybrid": lambda out: policyport.export(Hybrid(), out, env=Cockpit, episodes=1),
    "wrapping": lambda out: policyport.export(
        Wrapping(), out, obs_shape=(1,), example_state=torch.zeros(1, dtype=torch.uint8)
    ),
    "remembers": lambda out: policyport.export(
        RemembersItsDraw(), out, obs_shape=(1,), example_state=torch.zeros(1), sample=True
    ),
    "integers": lambda out: policyport.export(Unchanged(), out, example=np.zeros(1, np.int32)),
    "shifted": lambda out: policyport.export(mlp(2, 16, 3), out, env=Shifted, head="argmax", episodes=1),
    "determinant": _export_determinant,
    "pendulum": lambda out: _export_row("module-tanh-rescaled", out, episodes=1),
    "gru": lambda out: _export_row("module-gru-with-initial-state", out),
    "logits": lambda out: _export_row("sb3-sampling-masked-multi", out, outputs=["logits"]),
    "mask-in-obs": lambda out: _export_row("tianshou-dqn-masked", out),
}


def finder(bundles, root):
    """Gives the bundle of a name, from those above or else from `bundles`."""

    def find(name):
        if name in _EXPORTS and not (root / name).exists():
            _EXPORTS[name](root / name)
        return root / name if name in _EXPORTS else bundles(name)

    return find


def names(bundle, *roles):
    signature = manifest_of(bundle)["signature"]
    return [x["name"] for x in signature["inputs"] + signature["outputs"] if x["role"] in roles]


def joined(trace, names):
    return np.concatenate([trace[name].reshape(len(trace[name]), -1) for name in names], axis=1)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * max(1, np.abs(expected).max()))


def for_godot(bundle, folder):
    """Package a bundle. Gives the package, each step's `obs`, and the action space in its README."""
    written = package(bundle, "godot", folder, settings=AGREED["godot"])
    readme = (written.folder / "README.md").read_text()
    observations = joined(trace_of(bundle), names(bundle, "observation", "action_mask")).astype("f4")
    return written, observations, re.search(r"```gdscript\n(.*?)```", readme, re.DOTALL)[1]
