"""Recording what a real policy does, as a witness for its export."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.signature import EPISODE_START, Role, specs_of
from policyport.contract.trace import Arrays, concatenate
from policyport.environments import Environment
from policyport.files.arrays import write_arrays
from policyport.files.reading import PathLike, as_path
from policyport.frontends import trees
from policyport.steps.wrappers import wrapper_steps
from policyport.steps.wrapping.layers import StepLayer
from policyport.steps.wrapping.reading import Stack, read_stack
from policyport.workflows.checking import DEFAULT_EPISODES, opened
from policyport.workflows.wrapping import wants_all

_MASK_KEYWORDS = ("action_mask", "action_masks")


def record(
    act: Callable[..., Any],
    env: Any,
    path: PathLike,
    *,
    episodes: int = DEFAULT_EPISODES,
    max_steps: int = 1000,
    reset: Callable[[], object] | None = None,
    wrappers: str | None = None,
) -> None:
    """Play episodes with any callable, and save them for `export(..., trace=path)` or `verify`.

    Observations are saved as they are beneath the wrappers that an export builds in, such as a normaliser.

    Args:
        act: Takes one observation of `env`, and returns the deterministic action for `env.step`. If it has
            an argument `action_mask` or `action_masks`, that gets the environment's mask.
        env: A Gymnasium id, a factory or an environment.
        path: The .npz file to write.
        max_steps: Where an episode is cut off.
        reset: Called as each episode starts, for a policy with memory.
        wrappers: "all" saves what the innermost environment returns and receives, for such an export.

    Raises:
        InputError: `act` or the environment fails, or the action does not fit the environment.
    """
    if env is None or min(episodes, max_steps) < 1:
        raise InputError("A recording needs an environment, and at least one episode of one step.")
    with opened(env) as environment:
        stack = read_stack(environment, may_play=True) if wants_all(wrappers) else Stack(environment)
        steps: list[Arrays] = []
        for seed in range(episodes):
            if reset:
                reset()
            steps += _episode(act, environment, stack, seed, max_steps)
    with as_input_error(f"{path} cannot be written", "Check that its folder exists and is writable."):
        write_arrays(as_path(path), concatenate(steps))


def _episode(
    act: Callable[..., Any], wrapped: Environment, stack: Stack, seed: int, max_steps: int
) -> Iterator[Arrays]:
    env, keywords = stack.bare, _mask_keywords(act)
    outer = [StepLayer(step) for step in wrapper_steps(wrapped.layers)]
    stack, memories = replace(stack, observations=[*stack.observations, *outer]), None
    observed, acted = (
        specs_of(env.observation_space, "obs", Role.OBSERVATION),
        specs_of(env.action_space, "action", Role.ACTION),
    )
    observation, reward = env.reset(seed), 0.0
    for step in range(max_steps):
        row = {spec.name: np.array([spaces.pick(observation, spec.path)]) for spec in observed}
        if stack.observations:
            given = spaces.nest(env.observation_space, {x.path: row[x.name][0].copy() for x in observed})
            observation, memories = stack.observe(given, memories)
        if (mask := env.stated_mask()) is not None:
            row[Role.ACTION_MASK.value] = mask[np.newaxis]
        fix = "It must take one observation, and return only the action for env.step."
        with as_input_error("The policy to record failed", fix):
            action = stack.act(act(observation, **dict.fromkeys(keywords, mask)))
            parts = {x.path: trees.as_numpy(spaces.pick(action, x.path)).reshape(x.shape) for x in acted}
        row |= {spec.name: np.array([parts[spec.path]]) for spec in acted}
        yield row | {EPISODE_START: np.array([step == 0]), Role.REWARD.value: np.array([reward])}
        observation, reward, is_over = env.step(
            spaces.nest(env.action_space, {at: x[()] for at, x in parts.items()})
        )
        if is_over:
            return


def _mask_keywords(act: Callable[..., Any]) -> list[str]:
    with suppress(TypeError, ValueError):  # a built-in function has no signature
        return [name for name in inspect.signature(act).parameters if name in _MASK_KEYWORDS][:1]
    return []
