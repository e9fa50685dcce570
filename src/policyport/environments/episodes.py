"""Playing episodes with anything that acts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from policyport.contract.signature import Role, Signature
from policyport.contract.walks import Walk
from policyport.environments.environment import Environment


@dataclass(frozen=True)
class Episode:
    seed: int
    total_reward: float
    steps: int
    finished: bool  # false where it was cut off at the step limit
    walk: Walk | None = None  # of a robot in a scene, unless it was cut off


def play(
    env: Environment,
    signature: Signature,
    act: Callable[..., Any],
    seed: int,
    max_steps: int,
    watch: Callable[[], None] | None = None,
) -> Episode:
    """One episode. `act` is called as `Policy.act`, and has been reset. `watch` comes before each step."""
    masks = signature.having(Role.ACTION_MASK)
    observation, reward, total = env.reset(seed), 0.0, 0.0
    for step in range(1, max_steps + 1):
        if watch:
            watch()
        mask = env.action_mask(masks[0].shape) if masks else None
        observation, reward, done = env.step(act(observation, action_mask=mask, reward=reward))
        total += reward
        if done:
            walk = env.info.get("walk") if isinstance(env.info, dict) else None
            return Episode(seed, total, step, True, walk if isinstance(walk, Walk) else None)
    return Episode(seed, total, max_steps, finished=False)
