"""A network of your own that plans chunks: the queue, the ensemble, and planning in another thread."""

import threading
from collections import deque
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import policyport
from policyport import InputError
from tests.support import AVAILABLE, assert_same_action, codes_of, names_of
from tests.test_docs import snippets

OBSERVATIONS = np.random.default_rng(0).normal(size=(12, 4)).astype("f4")


def planner(time=5, actions=2):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, time * actions), nn.Unflatten(1, (time, -1))
    )


def chunks_of(network):
    return network(torch.from_numpy(OBSERVATIONS)).detach().numpy()


def played(bundle, target="onnx"):
    policy = policyport.load(bundle, target)
    return np.array([policy.act(obs) for obs in OBSERVATIONS])


@pytest.fixture(scope="module")
def queued(tmp_path_factory):
    bundle, to = tmp_path_factory.mktemp("queued"), [x for x in AVAILABLE if x != "savedmodel"]
    policyport.export(planner(), bundle, to=to, obs_shape=4, settings={"chunk_steps": 3}, outputs=["chunk"])
    return bundle


@pytest.mark.parametrize("target", [x for x in AVAILABLE if x != "savedmodel"])
def test_it_plays_the_first_actions_and_plans_again(queued, target):
    assert_same_action(played(queued, target), chunks_of(planner())[::3, :3].reshape(-1, 2))


def test_the_network_lies_inside_the_branch_that_plans(queued):
    graph = onnx.load(queued / "policy.onnx").graph
    sides = [x.g for node in graph.node if node.op_type == "If" for x in node.attribute]
    assert "MatMul" not in [node.op_type for node in graph.node]
    assert [node.op_type for side in sides for node in side.node].count("MatMul") == 2
    assert names_of(queued, "outputs") == [
        *("next_state_queue", "next_state_queue_position", "action", "chunk", "planned")
    ]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(-(2**31), 2**31 - 1) | st.integers(-1, 4), min_size=1, max_size=5))
def test_each_row_plans_unless_its_position_lies_within_the_played_actions(queued, positions):
    rows, queue = len(positions), np.arange(10, dtype="f4").reshape(5, 2)
    state = {"state_queue": np.array([queue] * rows), "state_queue_position": np.int32(positions)}
    actions, _ = policyport.load(queued).predict(OBSERVATIONS[:rows], state)
    fresh = chunks_of(planner())[:, 0]
    assert_same_action(
        actions, np.array([queue[x] if x in (1, 2) else fresh[i] for i, x in enumerate(positions)])
    )


def test_the_manuals_control_loop_plays_on_while_a_plan_is_under_way(queued):
    page = Path(__file__).parents[2] / "docs/chunks.md"
    exec(snippets(page)[1].partition("\n\n\narm =")[0], names := {})
    policy, may_finish, calls = policyport.load(queued), threading.Event(), []

    class SlowToPlanAgain:
        def step(self, obs):
            calls.append(obs)
            assert len(calls) != 4 or may_finish.wait(30)
            return policy.step(obs)

    arm, chunks = names["PlanAhead"](SlowToPlanAgain()), chunks_of(planner())
    assert_same_action(np.array([arm.act(obs) for obs in OBSERVATIONS[:5]]), chunks[0])
    may_finish.set()
    assert_same_action(arm.act(OBSERVATIONS[5]), chunks[3, 2])


def test_bench_times_plans_apart_from_queued_steps(queued):
    (timing,) = policyport.bench(queued, target="onnx", batch=2, seconds=0.01).timings
    assert timing.queued_us is not None


@pytest.mark.parametrize("coefficient", [0.4, -100.0])
def test_an_ensemble_weighs_the_oldest_first_after_the_head(coefficient, tmp_path):
    chosen = {"ensemble": coefficient, "action_bounds": "-2,2"}
    policyport.export(planner(), tmp_path, obs_shape=4, head="tanh", settings=chosen)
    chunks, expected = 2 * np.tanh(chunks_of(planner())), []
    for now in range(len(chunks)):
        plans = [chunks[then, now - then] for then in range(max(now - 4, 0), now + 1)]
        expected.append(np.average(plans, axis=0, weights=np.exp(-coefficient * np.arange(len(plans)))))
    assert_same_action(played(tmp_path), np.float32(expected))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 4), planner(4, 5)

    def forward(self, obs, hidden):
        hidden = self.cell(obs, hidden)
        scores = self.head(hidden)
        return {"action": -scores if obs[0, 0] > 1 else scores, "value": hidden.sum(1)}, hidden


def test_memory_moves_only_when_it_plans_and_each_action_gets_the_head(tmp_path):
    network, hidden, expected = Remembering(), torch.zeros(1, 4), []
    chosen = {"chunk_steps": 4, "action_branches": "2,3"}
    report = policyport.export(
        network, tmp_path, obs_shape=4, example_state=hidden[0], head="argmax", settings=chosen
    )
    for obs in OBSERVATIONS[::4]:
        output, hidden = network(torch.from_numpy(obs[None]), hidden)
        expected += [
            [scores[:2].argmax(), scores[2:].argmax()] for scores in output["action"][0].detach().numpy()
        ]
    assert_same_action(played(tmp_path), np.array(expected))
    assert "outputs-left-out" in codes_of(report) and report.branches


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(3, 4), nn.Unflatten(1, (4, 1)))

    def forward(self, obs):
        return torch.distributions.Normal(self.mean(obs), 0.3)


def test_a_sampled_chunk_passes_through_a_wrapper_one_action_at_a_time(tmp_path):
    def env():
        return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1", max_episode_steps=9), -1.0, 1.0)

    options = {"env": env, "head": "tanh", "sample": True, "settings": {"chunk_steps": 2}}
    report = policyport.export(Noisy(), tmp_path, **options)
    assert {"same noise as the original", "closed loop"} <= {check.name for check in report.checks}
    with pytest.raises(InputError, match="Leave out --outputs chunk"):
        policyport.export(Noisy(), tmp_path, outputs=["chunk"], **options)


class OwnQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.planner, self.queue = planner(), deque()

    def forward(self, obs):
        if not self.queue:
            self.queue.extend(self.planner(obs).transpose(0, 1))
        return self.queue.popleft()


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (OwnQueue(), {}, "--set chunk_steps=N"),
        (planner(), {"settings": {"chunk_steps": 6}}, "a chunk has 5 actions"),
        (planner(), {"settings": {"chunk_steps": 2, "ensemble": 0.1}}, "Leave one out"),
        (planner(), {"settings": {"ensemble": "nan"}}, "finite number"),
        (planner(), {"settings": {"ensemble": 0}, "head": "argmax"}, "these actions are choices"),
        (planner(), {"settings": {"chunk_steps": 2}, "train": "imitation"}, "not chunks"),
        (planner(), {"outputs": ["chunk"]}, "no chunk to output"),
        (nn.Linear(4, 6), {"settings": {"chunk_steps": 2}}, r"\[batch, time, actions\]"),
    ],
)
def test_refusals(network, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        policyport.export(network, tmp_path, obs_shape=4, **options)
