"""A Gymnasium environment of any spaces, in which a few steps of training move a normaliser."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

LOW, HIGH = np.float32([-0.3, -0.1, -2]), np.float32([0.1, 0.4, 1])
BOUNDED = Box(LOW, HIGH)


def space_of(shapes):
    boxes = {name: Box(-np.inf, np.inf, shape) for name, shape in shapes.items()}
    return gymnasium.spaces.Dict(boxes) if len(boxes) > 1 else next(iter(boxes.values()))


class Toy(gymnasium.Env):
    def __init__(self, shapes, action_space):
        self.shapes, self.observation_space, self.action_space = shapes, space_of(shapes), action_space

    def observe(self):
        parts = {name: self.np_random.normal(1, 3, shape).astype("f4") for name, shape in self.shapes.items()}
        return parts if len(parts) > 1 else next(iter(parts.values()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(np.sum(action)) + 3, self.np_random.random() < 0.2, False, {}
