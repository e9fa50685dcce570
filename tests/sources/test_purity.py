"""What a trace would freeze becomes state, is refused by name, or provably does not matter."""

import collections
import gc
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

import policyport
from tests.policies.formulas import Formula, assert_acts_like
from tests.support import assert_same_action, names_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CALLS = [0]


class Keeping(nn.Module):
    def __init__(self, step, **kept):
        super().__init__()
        self.step = step
        for name, value in kept.items():
            self.register_buffer(name, value) if torch.is_tensor(value) else setattr(self, name, value)

    def forward(self, obs):
        return self.step(self, obs)


def _ramp(self, obs):
    self.clock += 1
    return obs * (self.clock > 700)


def _average(self, obs):
    self.mean = 0.9 * self.mean + 0.1 * obs
    return obs - self.mean


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: Keeping(_ramp, clock=0), "clock"),
        (lambda: Keeping(_ramp, clock=torch.tensor(5)), "clock"),
        (lambda: Keeping(_average, mean=torch.ones(2)), "mean"),
    ],
)
def test_a_number_or_tensor_that_is_kept_becomes_state(build, name, tmp_path):
    report = policyport.export(build(), tmp_path, obs_shape=(2,), to=["tflite"])
    assert name in report.warnings[0]
    assert names_of(tmp_path, "inputs") == ["obs", f"state_{name}"]
    original, policy = build(), policyport.load(tmp_path, "tflite")
    for obs in np.random.default_rng(0).normal(size=(750, 2)).astype("f4"):
        assert_same_action(policy.act(obs), original(torch.tensor(obs)[None])[0].numpy())


def _branch_on_clock(self, obs):
    self.clock += 1
    return obs * 2 if self.clock > 50_000 else obs * 1


def _repeat(self, obs):
    if self.clock % 3 == 0:
        self.held = obs * 2
    self.clock += 1
    return self.held


def _history(self, obs):
    self.past.append(obs)
    return torch.stack(list(self.past)).mean(0)


def _global(self, obs):
    CALLS[0] += 1
    return obs * (CALLS[0] < 10**6)


def _guarded(self, obs):
    try:
        return obs * 0 if obs.max() > 1e4 else obs * 1
    except RuntimeError:
        return obs * 1


@pytest.mark.parametrize(
    ("module", "named"),
    [
        (Keeping(_branch_on_clock, clock=0), "memory in clock"),
        (Keeping(_history, past=collections.deque(maxlen=3)), "memory in past"),
        (Keeping(_repeat, clock=0, held=torch.zeros(1, 2)), "memory in clock, held"),
        (Keeping(_global), "the global CALLS"),
        (Keeping(lambda s, x: x * (s.own.random() > 1e-6), own=random.Random(0)), "random numbers from own"),
        (Keeping(lambda _, x: nn.functional.dropout(x, 1e-6)), "training=False"),
        (Keeping(_guarded), "inside `try`.*test_purity.py"),
        (Keeping(lambda _, x: -x if random.random() < 1e-6 else x * 1), "Python's `random`"),
        (Keeping(lambda _, x: -x if np.random.rand() > 1 - 1e-6 else x * 1), "numpy.random"),
        (Keeping(lambda s, x: x + s.rng.normal(), rng=np.random.default_rng(0)), "random numbers from rng"),
    ],
)
def test_what_cannot_be_state_is_refused_by_name(module, named, tmp_path):
    with pytest.raises(policyport.InputError, match=named):
        policyport.export(module, tmp_path, obs_shape=(2,))


def test_logs_and_caches_are_no_memory(tmp_path, request):
    gc.callbacks.append(lambda *_: time.time())  # as a profiler's, which is no part of the policy
    request.addfinalizer(gc.callbacks.pop)

    def step(self, obs):
        assert len([[] for _ in range(5000)])  # enough new objects to set off a collection
        self.calls += 1
        self.log.append(1)
        self.latest = obs * 2
        return self.latest + 1

    assert not policyport.export(Keeping(step, calls=0, log=[]), tmp_path, obs_shape=(2,)).warnings
    assert names_of(tmp_path, "inputs") == ["obs"]


@pytest.mark.parametrize(
    ("formula", "said"),
    [
        (lambda x: x / x.abs().max().clamp(min=500), "affect each other"),
        (lambda x: x + x.softmax(0), "affect each other"),
        (lambda x: x * 2 if x.shape[0] > 1 else x * 1, "branches on the batch size"),
        (lambda x: x * 2 if len(x) > 100 else x * 1, "larger batch"),
    ],
)
def test_each_row_acts_as_it_would_alone(formula, said, tmp_path):
    assert said in policyport.export(Formula(formula), tmp_path, obs_shape=(2,)).warnings[0]
    assert_acts_like(tmp_path, Formula(formula), np.float32([[1, 2], [9000, 0]] * 60))


def test_the_clock_is_warned_of(tmp_path):
    module = Formula(lambda x: x * (time.time() > 0))
    assert "clock" in policyport.export(module, tmp_path, obs_shape=(2,)).warnings[0]
