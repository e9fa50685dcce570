"""PyTorch policies that branch and loop, in every target, against PyTorch itself."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import policyport
from tests.policies import branching
from tests.support import AVAILABLE, assert_same_action, codes_of, manifest_of, names_of, open_facts

OBSERVATIONS = np.random.default_rng(1).normal(size=(40, 6)).astype("f") * 1.5
slow = pytest.mark.slow


class Calling(branching.Base):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, obs):
        return self.function(self, obs)


def ops_in(bundle):
    def walk(graph):
        for node in graph.node:
            yield node.op_type
            for attribute in node.attribute:
                yield from walk(attribute.g)

    return list(walk(onnx.load(bundle / "policy.onnx").graph))


def assert_acts_like(make, bundle, targets=("onnx",), observations=OBSERVATIONS):
    module = make()
    with torch.no_grad():
        expected = [module(torch.tensor(obs)[None])[0].numpy() for obs in observations]
    for target in targets:
        policy = policyport.load(bundle, target)
        for obs, action in zip(observations, expected, strict=True):
            assert_same_action(policy.act(obs), action)
        if not manifest_of(bundle)["signature"]["inputs"][1:]:
            assert_same_action(policy.predict(observations)[0], np.stack(expected))


def scripted():
    return torch.jit.script(branching.Scripted())


@pytest.mark.parametrize(
    ("make", "branches", "real", "to"),
    [
        (branching.Fallback, 1, "If", ["c"]),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                (branching.InSequence, 4, None, []),
                (branching.Breaks, 1, "Loop", ["tflite"]),
                (branching.ChosenSkill, 1, "If", AVAILABLE),
                (branching.SkillByName, 2, "If", []),
                (branching.Routed, 0, None, ["tflite", "c"]),
                (branching.RoutedIfAny, 1, "If", []),
                (branching.RoutedTokens, 0, None, ["tflite"]),
                (branching.Denoises, 0, "Loop", ["tflite"]),
                (branching.Cond, 1, "If", []),
                (branching.WhileLoop, 2, "Loop", ["tflite", "savedmodel"]),
                (branching.Hysteresis, 3, "If", ["tflite"]),
                (branching.Replans, 1, "If", ["tflite"]),
                (branching.OnNumbers, 3, "If", []),
                (branching.Solves, 0, None, ["tflite"]),
                (scripted, 3, None, ["tflite"]),
            ]
        ),
    ],
)
def test_acts_like_pytorch(make, branches, real, to, tmp_path):
    report = policyport.export(make(), tmp_path, obs_shape=6, to=to)
    assert_acts_like(make, tmp_path, {"onnx", *to})
    assert len(report.branches) == branches
    assert all(side.steps for branch in report.branches for side in branch.sides)
    assert real is None or real in ops_in(tmp_path)
    assert ops_in(tmp_path).count("MatMul") <= 22


def test_checks_are_dropped_with_a_note_and_thresholds_are_probed(tmp_path):
    report = policyport.export(branching.Fallback(), tmp_path, obs_shape=6)
    (note,) = (x for x in report.findings if x.code == "checks-dropped")
    assert note.text.count("branching.py:") == 2
    assert report.branches[0].near_threshold >= 4
    assert report.branches[0].name in (tmp_path / "report.html").read_text()
    assert "branches" in codes_of(policyport.export(tmp_path / "policy.onnx", tmp_path / "again"))


@slow
@pytest.mark.parametrize("head", [None, "argmax"])
def test_a_while_needs_a_limit_and_reaching_it_is_an_error(head, tmp_path):
    to = ["tflite", "c"] if head else ["tflite"]
    if not head:
        assert open_facts(branching.Converges(), tmp_path, obs_shape=6) == {"max_iterations": 64}
    options = {"obs_shape": 6, "head": head, "settings": {"max_iterations": 8}}
    policyport.export(branching.Converges(), tmp_path, to=to, **options)
    assert manifest_of(tmp_path)["format_version"] == 3
    assert ops_in(tmp_path).count("Sin") <= 2
    if not head:
        assert_acts_like(branching.Converges, tmp_path, ["onnx", *to])
    for target in ("onnx", *to):
        policy = policyport.load(tmp_path, target)
        policy.act(np.full(6, 20, "f"))
        with pytest.raises(policyport.InputError, match=r"no action.*max_iterations"):
            policy.act(np.full(6, 1e4, "f"))


def test_a_far_threshold_is_found_and_an_unreachable_side_is_forced(tmp_path):
    def act(self, obs):
        if obs[0, 1] - obs[0, 2] > 5000:
            return obs[:, :2] / 1000
        return self.skills[1](obs) if obs[0, 0].sin() > 2 else self.head(obs)

    report = policyport.export(Calling(act), tmp_path, obs_shape=6, to=["tflite"])
    far, never = sorted(report.branches, key=lambda branch: -branch.sides[0].steps)
    assert far.sides[0].steps
    assert far.near_threshold
    assert (never.sides[0].steps, never.sides[0].forced_steps > 0) == (0, True)
    assert {check.target for check in report.checks if check.name == "forced branches"} == {"onnx", "tflite"}


@slow
def test_each_way_draws_from_its_own_noise(tmp_path):
    def act(self, obs):
        if torch.rand(1) < 0.2:
            return torch.rand(1, 2) * 2 - 1
        return torch.distributions.Normal(self.head(obs), 0.3).sample()

    report = policyport.export(Calling(act), tmp_path, obs_shape=6, sample=True)
    assert {"distribution", "same noise as the original"} <= {check.name for check in report.checks}
    assert len(names_of(tmp_path, "inputs")) == 4


def test_an_action_may_be_a_python_number(tmp_path):
    module = branching.GivesAnInt()
    policyport.export(module, tmp_path, obs_shape=6)
    expected = [module(torch.tensor(obs)[None]) for obs in OBSERVATIONS]
    assert policyport.load(tmp_path).predict(OBSERVATIONS)[0].tolist() == expected


@slow
def test_an_index_that_leaves_its_list_gives_no_action(tmp_path):
    def act(self, obs):
        return self.skills[int(obs[0, 0].abs() / 2)](obs)

    assert "errors-give-no-action" in codes_of(policyport.export(Calling(act), tmp_path, obs_shape=6))
    assert_acts_like(lambda: Calling(act), tmp_path)
    with pytest.raises(policyport.InputError, match="no action"):
        policyport.load(tmp_path).act(np.full(6, 7, "f"))


def _too_many_ways(self, obs):
    for step in range(40):
        if obs[0, step % 6] > step:
            obs = obs + 1
    return obs


@slow
@pytest.mark.parametrize(
    ("act", "message"),
    [
        (_too_many_ways, r"limit of 256 ways, most of them at .*test_ways.py:\d+:\n +if obs\[0, step"),
        (lambda self, obs: obs if obs.sum() > 0 else obs[:, :2], "different shapes"),
        (lambda self, obs: obs * math.erf(obs[0, 0]), r"Python number(.|\n)*math.erf"),
        (lambda self, obs: obs if obs.sum() < 9e9 else obs.sum().item().hex(), "every side.*'hex'"),
        (lambda self, obs: obs * len(obs[obs > 0]), "a list or a shape"),
    ],
)
def test_refusals(act, message, tmp_path):
    with pytest.raises(policyport.InputError, match=message):
        policyport.export(Calling(act), tmp_path, obs_shape=6)


class Clock(nn.Linear):
    def __init__(self, tick):
        super().__init__(7, 2)
        self.tick = tick

    def forward(self, obs, now):
        now = now + self.tick
        nanoseconds = now * (10_000_000 // self.tick)
        phase = (nanoseconds % 800_000_000).float() / 800_000_000 + (nanoseconds // 10**9 % 3)
        return super().forward(torch.cat([obs, phase], 1)), now


@pytest.mark.parametrize(
    ("tick", "state"), [(1, ["state_h"]), pytest.param(10_000_000, ["state_h", "state_h_high"], marks=slow)]
)
def test_int64_arithmetic_on_a_clock(tick, state, tmp_path, whole_long_episode):
    clock, now, obs = Clock(tick), torch.zeros(1, 1, dtype=torch.int64), OBSERVATIONS[0]
    report = policyport.export(clock, tmp_path, obs_shape=6, example_state=now[0], to=["tflite", "c"])
    assert names_of(tmp_path, "inputs") == ["obs", *state]
    assert ("wide-state" in codes_of(report)) == (tick > 1)
    assert {(x.target, x.steps) for x in report.checks if x.name == "long episode"} == {
        (x, 2000) for x in ("onnx", "tflite", "c")
    }
    policies = [policyport.load(tmp_path, target) for target in ("tflite", "c")]
    for _ in range(500):
        expected, now = clock(torch.tensor(obs)[None], now)
        for policy in policies:
            assert_same_action(policy.act(obs), expected[0].detach().numpy())
