"""Recording what a real policy does, as a witness for its export."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.facts import Facts
from policyport.contract.signature import EPISODE_START, Role, specs_of
from policyport.contract.trace import Arrays, concatenate
from policyport.environments import Environment
from policyport.files.arrays import write_arrays
from policyport.files.reading import PathLike, as_path
from policyport.frontends import trees
from policyport.steps.base import Originals, Step
from policyport.steps.wrappers.reading import find_wrappers, read_wrappers
from policyport.workflows.checking import DEFAULT_EPISODES
from policyport.workflows.environments import as_exported_for, opened, wants_left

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

    Observations and actions are saved as they are beneath the wrappers that an export builds in.

    Args:
        act: Takes one observation of `env`, and returns the deterministic action for `env.step`. If it has
            an argument `action_mask` or `action_masks`, that gets the environment's mask.
        env: A Gymnasium id, a factory or an environment.
        path: The .npz file to write.
        max_steps: Where an episode is cut off.
        reset: Called as each episode starts, for a policy with memory.
        wrappers: "leave" saves what the wrappers return and receive, for an export that leaves them out.

    Raises:
        InputError: `act` or the environment fails, or the action does not fit the environment.
    """
    if env is None or min(episodes, max_steps) < 1:
        raise InputError("A recording needs an environment, and at least one episode of one step.")
    with opened(env) as wrapped:
        found = read_wrappers(find_wrappers(wrapped.wrapped), wants_left(wrappers), Facts())
        bare = as_exported_for(wrapped, found.built_in, found.left)
        built_in = [*found.steps, *filter(None, found.preprocessing.values())]
        steps: list[Arrays] = []
        for seed in range(episodes):
            if reset:
                reset()
            steps += itertools.islice(_episode(act, bare, built_in, seed), max_steps)
    with as_input_error(f"{path} cannot be written", "Check that its folder exists and is writable."):
        write_arrays(as_path(path), concatenate(steps))


def _episode(act: Callable[..., Any], env: Environment, steps: Sequence[Step], seed: int) -> Iterator[Arrays]:
    """Play `env` with `act`, which stands inside the originals of `steps`."""
    keywords, observation_space = _mask_keywords(act), env.spec.observation_space
    observed = specs_of(observation_space, "obs", Role.OBSERVATION)
    acted = specs_of(env.action_space, "action", Role.ACTION)
    observation, reward, is_over, wrappers = env.reset(seed), 0.0, False, None
    while not is_over:
        row = {spec.name: np.array([spaces.pick(observation, spec.path)]) for spec in observed}
        row |= {EPISODE_START: np.array([wrappers is None]), Role.REWARD.value: np.array([reward])}
        wrappers = Originals(steps, wrappers)
        if steps:
            given = spaces.nest(observation_space, {x.path: row[x.name].copy() for x in observed})
            observation = trees.map_arrays(lambda x: x[0], wrappers.observe(given))
        if (mask := env.stated_mask()) is not None:
            row[Role.ACTION_MASK.value] = mask[np.newaxis]
        fix = "It must take one observation, and return only the action for env.step."
        with as_input_error("The policy to record failed", fix):
            action = trees.with_arrays(act(observation, **dict.fromkeys(keywords, mask)))
            action = wrappers.act(trees.map_arrays(lambda x: x[np.newaxis], action))
            parts = {x.path: np.reshape(spaces.pick(action, x.path), x.shape) for x in acted}
        yield row | {spec.name: np.array([parts[spec.path]]) for spec in acted}
        observation, reward, is_over = env.step(
            spaces.nest(env.action_space, {at: x[()] for at, x in parts.items()})
        )


def _mask_keywords(act: Callable[..., Any]) -> list[str]:
    with suppress(TypeError, ValueError):  # a built-in function has no signature
        return [name for name in inspect.signature(act).parameters if name in _MASK_KEYWORDS][:1]
    return []
