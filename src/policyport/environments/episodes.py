"""Playing episodes with anything that acts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from policyport.contract.signature import Role, Signature
from policyport.environments.environment import Environment


@dataclass(frozen=True)
class Episode:
    seed: int
    total_reward: float
    steps: int
    finished: bool  # false where it was cut off at the step limit


def play(
    env: Environment, signature: Signature, act: Callable[..., Any], seed: int, max_steps: int
) -> Episode:
    """One episode. `act` takes the arguments of `Policy.act`, and has been reset."""
    masks = signature.having(Role.ACTION_MASK)
    observation, reward, total = env.reset(seed), 0.0, 0.0
    for step in range(1, max_steps + 1):
        mask = env.action_mask(masks[0].shape) if masks else None
        observation, reward, done = env.step(act(observation, action_mask=mask, reward=reward))
        total += reward
        if done:
            return Episode(seed, total, step, finished=True)
    return Episode(seed, total, max_steps, finished=False)
