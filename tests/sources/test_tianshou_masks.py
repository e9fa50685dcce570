"""Masks that reach a Tianshou network through `info`, or from a PettingZoo game."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Batch
from tianshou.utils.net.common import Net

import policyport
from tests.policies.formulas import Walk

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEN, CHOICES = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)


class Informed(torch.nn.Module):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def forward(self, obs, state=None, info=None):
        scores = torch.as_tensor(obs)
        return (scores + 9 * torch.as_tensor(info[self.key]) if self.key in info else scores), state


def test_a_mask_in_info_becomes_an_input(tmp_path):
    policy = DiscreteQLearningPolicy(model=Informed("action_mask"), action_space=CHOICES)
    policyport.export(
        policy, tmp_path, env=Walk(SEEN, CHOICES, {"action_mask": np.array([True, False, True])})
    )
    assert policyport.load(tmp_path).act([0, 1, 0.5], action_mask=[1, 0, 1]) == 2


class Checking(Informed):
    def forward(self, obs, state=None, info=None):
        return super().forward(obs, state, info if isinstance(info, Batch) else {})


@pytest.mark.parametrize("model", [Informed, Checking])
def test_anything_else_in_info_is_named(model, tmp_path):
    policy = DiscreteQLearningPolicy(model=model("bonus"), action_space=CHOICES)
    with pytest.raises(policyport.InputError, match=r"info\['bonus'\]"):
        policyport.export(policy, tmp_path, env=Walk(SEEN, CHOICES, {"bonus": np.ones(3)}))
    with pytest.raises(policyport.InputError, match=r"info\['bonus'\].*Move that"):
        policyport.export(policy, tmp_path, obs_shape=(3,), normalizer=False)
    with pytest.raises(policyport.MissingFacts, match=r"info\['bonus'\]") as asked:
        policyport.export(policy, tmp_path, env=Walk(SEEN, CHOICES))
    assert policyport.export(policy, tmp_path, env=Walk(SEEN, CHOICES), settings=asked.value.facts).passed


class Logging(Net):
    def forward(self, obs, state=None, info=None):
        self.level = info.get("level")
        if info.get("debug"):
            print(f"level {self.level}")
        return super().forward(obs, state, info)


def test_info_that_is_only_logged_and_passed_on_is_no_obstacle(tmp_path):
    policy = DiscreteQLearningPolicy(model=Logging(state_shape=3, action_shape=3), action_space=CHOICES)
    assert not policyport.export(policy, tmp_path, env=Walk(SEEN, CHOICES, {"level": 1})).warnings


def test_one_agent_of_a_pettingzoo_game(tmp_path):
    from tianshou.algorithm.multiagent.marl import MultiAgentPolicy

    declared = spaces.Dict(observation=SEEN, action_mask=spaces.Box(0, 1, (3,), np.int8))
    network = Net(state_shape=3, action_shape=3, hidden_sizes=[8])
    agent = DiscreteQLearningPolicy(model=network, action_space=CHOICES, observation_space=declared)
    both = MultiAgentPolicy({"white": agent, "black": agent})
    with pytest.raises(policyport.InputError, match="white, black"):
        policyport.export(both, tmp_path)
    policyport.export(both, tmp_path, settings={"agent": "black"}, normalizer=False)
    obs = np.float32([0.3, -0.2, 0.9])
    worst, middle, _ = network(obs[None])[0][0].argsort().tolist()
    assert policyport.load(tmp_path).act({"obs": obs, "mask": np.isin(range(3), [worst, middle])}) == middle
