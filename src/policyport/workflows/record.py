"""Recording what a real policy does, as a witness for its export."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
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
from policyport.processing.preprocessing import Preprocessing
from policyport.processing.wrappers import wrapper_steps
from policyport.workflows.checking import DEFAULT_EPISODES, opened

_MASK_KEYWORDS = ("action_mask", "action_masks")


def record(
    act: Callable[..., Any],
    env: Any,
    path: PathLike,
    *,
    episodes: int = DEFAULT_EPISODES,
    max_steps: int = 1000,
    reset: Callable[[], object] | None = None,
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

    Raises:
        InputError: `act` or the environment fails, or the action does not fit the environment.
    """
    if env is None or min(episodes, max_steps) < 1:
        raise InputError("A recording needs an environment, and at least one episode of one step.")
    with opened(env) as environment:
        steps: list[Arrays] = []
        for seed in range(episodes):
            if reset:
                reset()
            steps += _episode(act, environment, seed, max_steps)
    with as_input_error(f"{path} cannot be written", "Check that its folder exists and is writable."):
        write_arrays(as_path(path), concatenate(steps))


def _episode(act: Callable[..., Any], env: Environment, seed: int, max_steps: int) -> Iterator[Arrays]:
    wrappers, memories = Preprocessing(env.observation_space, wrapper_steps(env.layers)), None
    observed, acted = (
        specs_of(env.observation_space, "obs", Role.OBSERVATION),
        specs_of(env.action_space, "action", Role.ACTION),
    )
    keywords = _mask_keywords(act)
    observation, reward = env.reset(seed), 0.0
    for step in range(max_steps):
        row = {spec.name: np.array([spaces.pick(observation, spec.path)]) for spec in observed}
        if wrappers.steps:
            batch = spaces.nest(
                env.observation_space, {spec.path: row[spec.name].copy() for spec in observed}
            )
            batch, memories = wrappers.apply(batch, memories)
            observation = trees.map_arrays(lambda x: x[0], batch)
        if (mask := env.stated_mask()) is not None:
            row[Role.ACTION_MASK.value] = mask[np.newaxis]
        fix = "It must take one observation, and return only the action for env.step."
        with as_input_error("The policy to record failed", fix):
            action = act(observation, **dict.fromkeys(keywords, mask))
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
