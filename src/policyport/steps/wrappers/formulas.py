"""What the libraries' wrappers do, where their own code cannot be traced as it is.

A formula takes a copy of the wrapper and one observation.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.environments.classes import kinds
from policyport.environments.emulator import emulator_gray
from policyport.environments.spaces import read_space
from policyport.frontends.numpy.array import UntraceableError
from policyport.frontends.numpy.functions import take
from policyport.frontends.numpy.opencv import channels, weighted
from policyport.frontends.numpy.tracing import if_traced
from policyport.frontends.patches import Patch
from policyport.steps.observations import flattened

_GRAY_WEIGHTS, _GRAY_UNIT = (2125, 7154, 721), 10_000


def patches() -> list[Patch]:
    import gymnasium

    return [if_traced(x, "flatten", flatten) for x in (gymnasium.spaces, gymnasium.spaces.utils)]


def flatten(space: Any, value: Any) -> Any:
    """As `gymnasium.spaces.flatten`."""
    kind = kinds(space)
    if kind & {"Dict", "Tuple"}:
        parts = space.spaces.items() if "Dict" in kind else enumerate(space.spaces)
        return np.concatenate([flatten(part, value[key]) for key, part in parts])
    (leaf,) = spaces.leaves(read_space(space)).values()
    return flattened(leaf, np.asarray(value, space.dtype)).astype(space.dtype)


def _grayscale(wrapper: Any, image: Any) -> Any:
    """Gymnasium truncates a sum of float64, which for some colours falls just short of a whole number."""
    total, (red, green, _) = weighted(image, _GRAY_WEIGHTS), channels(image)
    gray = total // _GRAY_UNIT
    is_short = np.where(gray * _GRAY_UNIT == total, take(_falling_short(), red * 256 + green), 0)
    return (gray - is_short).astype(np.uint8).reshape(wrapper.observation_space.shape)


@cache
def _falling_short() -> np.ndarray:
    """By red and green: at most one blue makes the exact sum whole. Whether float64's is then below it."""
    red, green = np.divmod(np.arange(2**16), 256)
    partial = _GRAY_WEIGHTS[0] * red + _GRAY_WEIGHTS[1] * green
    blue = -partial * pow(_GRAY_WEIGHTS[2], -1, _GRAY_UNIT) % _GRAY_UNIT
    in_floats = np.sum(np.stack([red, green, blue], -1) * (np.array(_GRAY_WEIGHTS) / _GRAY_UNIT), -1)
    return (in_floats < (partial + _GRAY_WEIGHTS[2] * blue) // _GRAY_UNIT).astype(np.uint8)


def atari_frame(wrapper: Any, frame: Any) -> Any:
    """What AtariPreprocessing makes of one frame, which it would itself read from the emulator."""
    if frame.ndim < 2:
        raise UntraceableError("the environment gives the console's memory, and not its frames")
    wrapper.obs_buffer = [emulator_gray(frame) if wrapper.grayscale_obs and frame.ndim == 3 else frame]
    wrapper.frame_skip = 1
    return wrapper._get_obs()


FORMULAS: dict[str, Callable[[Any, Any], Any]] = {
    "GrayscaleObservation": _grayscale,
    "DtypeObservation": lambda wrapper, observation: observation.astype(wrapper.dtype),
    "AtariPreprocessing": atari_frame,
    "TimeAwareObservation": lambda wrapper, observation: wrapper.observation(observation),
    "TimeFeatureWrapper": lambda wrapper, observation: wrapper._get_obs(observation),
}
# The attributes in which a wrapper counts the steps of an episode. It is `t` before Gymnasium 1.0.
CLOCKS = {"TimeAwareObservation": ("timesteps", "t"), "TimeFeatureWrapper": ("_current_step",)}
