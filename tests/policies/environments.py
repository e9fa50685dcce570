"""Small environments with any spaces."""

import gymnasium
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-5, 5, (6,), np.float32)
TORQUES = spaces.Box(np.array([-2, 0], "f4"), np.array([1, 10], "f4"))
IMAGE = spaces.Box(0, 255, (40, 36, 3), np.uint8)
CHOICE = spaces.Discrete(4)


class Toy(gymnasium.Env):
    """Returns random observations, and pays the sum of the action."""

    def __init__(self, observations=VECTOR, actions=CHOICE, length=10):
        self.observation_space, self.action_space, self.length = observations, actions, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.steps >= self.length, {}

    def action_masks(self):
        space = self.action_space
        sizes = np.atleast_1d(
            space.nvec if hasattr(space, "nvec") else [2] * space.n if space.shape else space.n
        )
        return np.concatenate([np.arange(size) != self.steps % size for size in sizes])
