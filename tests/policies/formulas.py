"""One-line policies and environments, and comparing a bundle with such a policy."""

import gymnasium
import numpy as np
import torch

import policyport
from tests.support import assert_same_action, manifest_of


class Formula(torch.nn.Module):
    def __init__(self, formula, *layers):
        super().__init__()
        self.formula, self.layers = formula, torch.nn.ModuleList(layers)

    def forward(self, obs):
        return self.formula(obs, *self.layers)


class Walk(gymnasium.Env):
    """Twenty random observations, whatever the actions."""

    def __init__(self, observation_space, action_space=None, info=None):
        self.observation_space, self._info = observation_space, info or {}
        self.action_space = action_space or gymnasium.spaces.Box(-np.inf, np.inf, observation_space.shape)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        self._left = 20
        return self.observation_space.sample(), self._info

    def step(self, action):
        self._left -= 1
        return self.observation_space.sample(), 0.0, not self._left, False, self._info


def assert_acts_like(bundle, module, rows):
    """Every target takes `rows` in one batch, and must do what `module` does with each by itself."""
    with torch.no_grad():
        expected = np.concatenate([module(torch.tensor(row[None])).numpy() for row in rows])
    for target in manifest_of(bundle)["targets"]:
        assert_same_action(policyport.load(bundle, target).predict(rows)[0], expected)
