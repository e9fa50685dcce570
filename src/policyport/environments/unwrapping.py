"""Taking wrappers out of an environment, on copies."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from policyport.environments.classes import kinds
from policyport.environments.emulator import with_raw_frames
from policyport.environments.wrappers import all_wrappers, is_vectorised, wrapped


def without(env: Any, names: Collection[str], kept: Collection[str]) -> Any:
    """Give `env` without the wrappers of the classes `names`, but with those that are `kept`."""
    singles = [wrapper for wrapper in reversed(all_wrappers(env)) if not is_vectorised(wrapper)]
    left = env if not singles else None
    for wrapper in singles:
        name = type(wrapper).__name__
        if name in names:
            left = wrapped(wrapper) if left is None else left
            if name == "AtariPreprocessing":
                left = with_raw_frames(wrapper)
        elif left is not None and (name in kept or _shapes_episodes(wrapper)):
            left = _around(left, wrapper)
    if left is None:
        return singles[-1]
    while is_vectorised(left) and wrapped(left) is not None:
        left = wrapped(left)
    return left


def _shapes_episodes(wrapper: Any) -> bool:
    """Playing needs these. Others, as for rewards, expect what the wrappers beneath them returned."""
    has_masks = hasattr(type(wrapper), "action_masks")
    return has_masks or "TimeLimit" in kinds(wrapper)


def _around(env: Any, wrapper: Any) -> Any:
    moved = copy.copy(wrapper)
    moved.env, moved.observation_space, moved.action_space = env, env.observation_space, env.action_space
    return moved


def as_before_wrapping(declared: Any, wrappers: Sequence[Any]) -> Any:
    """Give the observation space `declared` as it was before a TimeFeatureWrapper lengthened it in place."""
    if not wrappers:
        return declared
    from gymnasium import spaces

    def shortened(box: Any) -> Any:
        return spaces.Box(box.low[:-1], box.high[:-1], dtype=box.dtype)

    space = declared
    for wrapper in wrappers:
        if "TimeFeatureWrapper" in kinds(wrapper) and wrapper.env.observation_space is declared:
            if "Dict" not in kinds(space):
                space = shortened(space)
            else:
                space = spaces.Dict(list({**space, "observation": shortened(space["observation"])}.items()))
    if "Dict" in kinds(space):  # a wrapper may drop text, such as MiniGrid's mission
        return spaces.Dict(
            [(key, x) for key, x in space.items() if hasattr(x, "spaces") or x.shape is not None]
        )
    return space
