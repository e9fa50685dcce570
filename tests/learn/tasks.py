"""Tasks that are learned in a moment."""

import math

import numpy as np

from tests.policies.environments import TORQUES, VECTOR, Toy


class Aim(Toy):
    """Pays for an action near a fixed point."""

    def __init__(self):
        super().__init__(VECTOR, TORQUES)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, -float(np.square(action - np.array([-1, 2])).sum()), *rest


class Strict(Toy):
    """Pays the action's number, and raises an error at one that its mask forbids."""

    def step(self, action):
        assert self.allowed[action]
        _, *rest = super().step(0)
        return self.observed(), float(action), *rest[1:]

    def reset(self, **keywords):
        super().reset(**keywords)
        return self.observed(), {}

    def observed(self):
        self.allowed = np.arange(4) != self.steps % 4
        return {"obs": self.observation_space["obs"].sample(), "mask": self.allowed.astype(np.int8)}


def sometimes_nan():
    import gymnasium

    rewards = iter(range(10**9))
    made = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformReward(made, lambda x: math.nan if next(rewards) == 300 else x)
