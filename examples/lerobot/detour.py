"""A hand must reach a goal behind a post, on either side. Run this file to record an expert's dataset."""

import sys

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

RADIUS, SPEED, STEPS = 0.25, 0.08, 40


class Detour(gymnasium.Env):
    observation_space = Dict(agent_pos=Box(-5, 5, (2,)), environment_state=Box(-5, 5, (2,)))
    action_space = Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        start, goal = self.np_random.uniform(-0.3, 0.3, 2)
        self.hand, self.goal, self.steps = np.float32([start, -0.8]), np.float32([goal, 0.8]), 0
        return self.observe(), {}

    def step(self, action):
        moved = self.hand + SPEED * np.clip(action, -1, 1, dtype=np.float32)
        if np.linalg.norm(moved) > RADIUS:
            self.hand = moved
        self.steps += 1
        return self.observe(), -float(np.linalg.norm(self.goal - self.hand)), False, self.steps == STEPS, {}

    def observe(self):
        return {"agent_pos": self.hand.copy(), "environment_state": self.goal.copy()}


def expert(env, side):
    """Head for a point beside the post, and from there for the goal."""
    way = (np.float32([0.5 * side, 0.1]) if env.hand[1] < -0.05 else env.goal) - env.hand
    return way / max(np.linalg.norm(way), SPEED)


def record(folder, episodes=100):
    from lerobot.datasets import LeRobotDataset

    pair = {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}
    features = dict.fromkeys(("observation.state", "observation.environment_state", "action"), pair)
    dataset = LeRobotDataset.create("local/detour", fps=10, features=features, root=folder, use_videos=False)
    env, rng = Detour(), np.random.default_rng(0)
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        side = np.sign(env.hand[0] + rng.normal(0, 0.1))  # near the middle, either will do
        for _ in range(STEPS):
            action = expert(env, side)
            frame = {"observation.state": obs["agent_pos"], "observation.environment_state": env.goal}
            dataset.add_frame({**frame, "action": action, "task": "reach the goal"})
            obs, *_ = env.step(action + rng.normal(0, 0.2, 2))  # so that the data shows how to recover
        dataset.save_episode()
    dataset.finalize()


if __name__ == "__main__":
    record(sys.argv[1])
