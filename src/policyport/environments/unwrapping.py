"""Taking wrappers out of an environment, and running one apart from it, all on copies."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from policyport.contract.errors import as_input_error
from policyport.environments.classes import kinds
from policyport.environments.emulator import emulator_jobs, with_raw_frames
from policyport.environments.wrappers import all_wrappers, is_vectorised, wrapped

_SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")


def without(env: Any, names: Collection[str]) -> Any:
    """Give what is left of `env` once the wrappers of these classes are taken out."""
    singles = [wrapper for wrapper in reversed(all_wrappers(env)) if not is_vectorised(wrapper)]
    left = env if not singles else None
    for wrapper in singles:
        name = type(wrapper).__name__
        if name in names:
            left = wrapped(wrapper) if left is None else left
            if name == "AtariPreprocessing":
                left = with_raw_frames(wrapper)
        elif left is not None and _shapes_episodes(wrapper):
            left = _around(left, wrapper)
    if left is None:
        return singles[-1]
    while is_vectorised(left) and wrapped(left) is not None:
        left = wrapped(left)
    return left


def _shapes_episodes(wrapper: Any) -> bool:
    """Playing needs these. Others, as for rewards, expect what the wrappers beneath them returned."""
    has_masks = hasattr(type(wrapper), "action_masks")
    return has_masks or "TimeLimit" in kinds(wrapper) or emulator_jobs(wrapper) is not None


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


class Feed:
    """Stands beneath a wrapper in the place of its environment, and returns the observation it was given."""

    def __init__(self, env: Any) -> None:
        vars(self).update({name: getattr(env, name) for name in _SPACES if hasattr(env, name)})
        self.num_envs, self.observation = 1, None

    @property
    def unwrapped(self) -> "Feed":
        return self

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        return self.observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.observation, 0.0, False, False, {}

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"it reads the environment's `{name}`, which an export does not have")


def detached(wrapper: Any, beneath: Any = None) -> Any:
    """Copy `wrapper` with all that it remembers, over `beneath` or else a Feed."""
    shared = {id(x): x for x in vars(wrapper).values() if "Space" in kinds(x)}
    beneath = Feed(wrapper.env) if beneath is None else beneath
    fix = "Keep files, locks and connections out of its attributes."
    with as_input_error(f"The wrapper {type(wrapper).__name__} cannot be copied", fix):
        duplicate = object.__new__(type(wrapper))
        own = {name: x for name, x in vars(wrapper).items() if name not in ("_saved_kwargs", "_cached_spec")}
        vars(duplicate).update(
            copy.deepcopy(own, shared | {id(wrapper.env): beneath, id(wrapper): duplicate})
        )
    return duplicate
