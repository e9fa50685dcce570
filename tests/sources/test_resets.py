"""A live module's episodes start from what its own reset gives."""

import numpy as np
import pytest
import torch
from torch import nn

import policyport

OBS = np.float32([1, 2])


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(1, 2)

    def forward(self, obs):
        self.total = obs * 1 if self.total is None else self.total + obs
        return self.total


class ByDones(Sums):
    def reset(self, dones):
        self.total[dones] = 0.5


class ToNone(Sums):
    def reset_memory(self):
        self.total = None


class Forgetful(Sums):
    def reset(self):
        self.total = torch.randn(1, 2)


def used(module):
    module(torch.full((1, 2), 7.0))
    return module


@pytest.mark.parametrize(("module", "start"), [(nn.Sequential(ByDones()), 0.5), (ToNone(), 0)])
def test_memory_from_mid_episode_is_reset(module, start, tmp_path):
    policyport.export(used(module), tmp_path, obs_shape=2)
    policy = policyport.load(tmp_path)
    np.testing.assert_allclose([policy.act(OBS), policy.act(OBS)], [start + OBS, start + 2 * OBS])
    assert module(torch.zeros(1, 2)).tolist() == [[7, 7]]  # the user's own stays in mid-episode


@pytest.mark.parametrize("kind", [Sums, Forgetful])
def test_a_start_that_no_reset_tells_is_asked_for(kind, tmp_path):
    with pytest.raises(policyport.MissingFacts, match="memory in total") as asked:
        policyport.export(used(kind()), tmp_path, obs_shape=2)
    assert list(asked.value.facts) == ["initial_memory"]
