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


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("std", torch.full((2,), 4.0))

    def forward(self, obs):
        return obs / self.std

    @torch.jit.export
    def reset(self):
        self.std.fill_(1)


class Learned(Sums):
    def forward(self, obs):
        self.total = self.total + obs
        return self.total

    @torch.jit.export
    def init_hidden(self, batch_size: int):
        self.total = torch.full((batch_size, 2), 0.5)


@pytest.mark.parametrize("given_as", [nn.Module.eval, torch.jit.script])
def test_only_a_reset_of_the_memory_starts_an_episode(given_as, tmp_path):
    policyport.export(given_as(nn.Sequential(Scale(), Learned())), tmp_path, obs_shape=2)
    np.testing.assert_allclose(policyport.load(tmp_path).act(OBS), 0.5 + OBS / 4)


class FromObservation(Sums):
    def reset(self, obs):
        self.total[:] = obs


class WithGoal(Sums):
    goal = torch.ones(2)

    def forward(self, obs):
        return super().forward(obs - self.goal)

    def reset(self):
        self.total, self.goal = torch.zeros(1, 2), torch.randn(2)


@pytest.mark.parametrize("kind", [FromObservation, Forgetful, WithGoal, Scale])
def test_a_reset_that_no_export_can_follow_is_asked_about(kind, tmp_path):
    with pytest.raises(policyport.MissingFacts, match=r"reset\(\)") as asked:
        policyport.export(kind(), tmp_path, obs_shape=2)
    assert list(asked.value.facts) == ["initial_memory"]


def test_a_goal_that_reset_draws_stays_as_saved(tmp_path):
    policyport.export(used(WithGoal()), tmp_path, obs_shape=2, settings={"initial_memory": "saved"})
    np.testing.assert_allclose(policyport.load(tmp_path).act(OBS), OBS - 1)
