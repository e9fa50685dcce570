"""Small environments, and a check that holds an export against a policy in the really wrapped one."""

import copy

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import policyport
from tests.support import AVAILABLE, CHOSEN, assert_same_action

TARGETS = [target for target in CHOSEN if target in AVAILABLE and target != "savedmodel"]
VECTOR = spaces.Box(-2, 2, (4,))
TORQUES = spaces.Box(np.float32([-2, 0, 1]), np.float32([2, 5, 1.5]))


class Drawing(gym.Env):
    """Returns draws from its space, and notes what it gives and takes."""

    def __init__(self, observations=VECTOR, actions=TORQUES):
        self.observation_space, self._draws = copy.deepcopy(observations), copy.deepcopy(observations)
        self.action_space, self.given, self.taken, self.goal = actions, [], [], 1.0

    def reset(self, seed=None, options=None):
        self._draws.seed(seed)
        return self._observe(), {}

    def step(self, action):
        self.taken.append(action)
        return self._observe(), 1.0, False, False, {}

    def _observe(self):
        self.given.append(self._draws.sample())
        return copy.deepcopy(self.given[-1])


def drawing(observations=VECTOR, actions=TORQUES):
    return gym.wrappers.TimeLimit(Drawing(observations, actions), 7)


def parts_of(tree):
    if isinstance(tree, dict):
        return [part for key in sorted(tree) for part in parts_of(tree[key])]
    return [part for item in tree for part in parts_of(item)] if isinstance(tree, (tuple, list)) else [tree]


def as_batch(tree):
    if isinstance(tree, dict):
        return {key: as_batch(part) for key, part in tree.items()}
    return tuple(map(as_batch, tree)) if isinstance(tree, tuple) else torch.as_tensor(np.array([tree]))


class Network(torch.nn.Module):
    """Gives a different weight to each number of any observation."""

    def __init__(self, observation, outputs):
        super().__init__()
        torch.manual_seed(0)
        size = sum(np.size(part) for part in parts_of(observation))
        self.layer = torch.nn.Linear(size, outputs)
        self.scale = 3 / max(float(np.abs(part).max(initial=1)) for part in parts_of(observation))

    def forward(self, observation):
        joined = torch.cat([part.float().reshape(part.shape[0], -1) for part in parts_of(observation)], 1)
        return self.layer(joined * self.scale)


def network_for(env):
    actions = env.action_space
    return Network(
        env.reset(seed=0)[0], actions.n if isinstance(actions, spaces.Discrete) else actions.shape[0]
    )


def export_wrapped(env, out, **options):
    network, head = network_for(env), "argmax" if isinstance(env.action_space, spaces.Discrete) else None
    options = {"to": TARGETS, "episodes": 1, "head": head, **options}
    return network, policyport.export(network, out, env=env, **options)


def assert_plays_alike(env, act, bundle, targets=TARGETS):
    """Play `act` in the wrapped `env`. On what the innermost one gave, the export must give what it took."""
    bare = env.unwrapped
    for seed in (5, 6):
        bare.given.clear(), bare.taken.clear()
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            observation, _, _, is_over, _ = env.step(act(observation))
        assert_replays(bare, bundle, targets)


def assert_replays(bare, bundle, targets=TARGETS):
    assert len(bare.taken) >= 5
    for target in targets:
        policy = policyport.load(bundle, target)
        for given, taken in zip(bare.given, bare.taken, strict=False):
            assert_same_action(policy.act(given), taken)


def check_stack(env, out, **options):
    network, report = export_wrapped(env, out, **options)

    def act(observation):
        output = network(as_batch(observation))[0].detach().numpy()
        return int(output.argmax()) if isinstance(env.action_space, spaces.Discrete) else output

    assert_plays_alike(env, act, out)
    return report
