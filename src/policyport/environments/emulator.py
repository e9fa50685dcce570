"""The wrappers that drive the environment itself, as Atari's do. That stays the user's job."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from policyport.contract.manifest import LeftWrapper
from policyport.environments.wrappers import is_from_library


def repeating(count: int) -> str:
    return f"repeating each action for {count} frames"


def _pooling(count: int) -> str:
    return f"{repeating(count)}, and passing the maximum of the last two, byte by byte"


def _no_ops(most: int) -> str:
    return f"taking 1 to {most} no-op actions after each reset"


_LIFE = "starting a new episode, with zeroed state, when a life is lost"


def _atari_preprocessing(wrapper: Any) -> list[str]:
    count, jobs = wrapper.frame_skip, []
    if count > 1 and wrapper.grayscale_obs and len(wrapper.env.observation_space.shape) == 3:
        jobs.append(f"{repeating(count)}, and passing for each pixel the brighter of the last two")
    elif count > 1:
        jobs.append(_pooling(count))
    if wrapper.noop_max:
        jobs.append(_no_ops(wrapper.noop_max))
    return [*jobs, _LIFE] if wrapper.terminal_on_life_loss else jobs


_JOBS: dict[str, Callable[[Any], list[str]]] = {
    "AtariPreprocessing": _atari_preprocessing,
    "MaxAndSkipEnv": lambda wrapper: [_pooling(wrapper._skip)],
    "MaxAndSkipObservation": lambda wrapper: [_pooling(wrapper._skip)],
    "NoopResetEnv": lambda wrapper: [
        _no_ops(vars(wrapper).get("noop_max") or wrapper.noops)
    ],  # the latter is TorchRL's
    "FrameSkipTransform": lambda wrapper: [repeating(wrapper.frame_skip)],
    "FireResetEnv": lambda wrapper: ["taking the actions 1 (fire) and 2 after each reset"],
    "EpisodicLifeEnv": lambda wrapper: [_LIFE],
    "StickyActionEnv": lambda wrapper: [
        f"repeating the previous action with probability {wrapper.action_repeat_probability:g}"
    ],
    "StickyAction": lambda wrapper: [
        f"repeating the previous action with probability {wrapper.repeat_action_probability:g}"
    ],
}
AT_RESET = (
    "AtariPreprocessing",
    "NoopResetEnv",
    "FireResetEnv",
    "EpisodicLifeEnv",
)  # they take own actions then
POOLING = ("AtariPreprocessing", "MaxAndSkipEnv", "MaxAndSkipObservation")


def emulator_jobs(wrapper: Any) -> list[str] | None:
    """List what `wrapper` does to the environment. One that does not drive it gives None."""
    jobs = _JOBS.get(type(wrapper).__name__) if is_from_library(wrapper) else None
    return jobs(wrapper) if jobs else None


def as_left(wrapper: Any) -> LeftWrapper:
    """Describe a wrapper that drives the environment, for the manifest."""
    name = type(wrapper).__name__
    if name in ("MaxAndSkipEnv", "MaxAndSkipObservation"):
        return LeftWrapper(name, wrapper._skip, pools=True)
    return LeftWrapper(name, wrapper.frame_skip if name == "FrameSkipTransform" else 1)


def with_raw_frames(preprocessing: Any) -> Any:
    """Copy Gymnasium's AtariPreprocessing, so that it drives the emulator as before but leaves frames raw."""
    space, compares_gray = preprocessing.env.observation_space, preprocessing.grayscale_obs

    def pooled(self: Any) -> np.ndarray:
        last, earlier = self.obs_buffer
        if self.frame_skip > 1 and compares_gray and last.ndim == 3:
            np.copyto(last, earlier, where=(emulator_gray(earlier) > emulator_gray(last))[..., np.newaxis])
        elif self.frame_skip > 1:
            np.maximum(last, earlier, out=last)
        return last.copy()

    raw = copy.copy(preprocessing)
    raw.__class__ = type("RawFrames", (type(preprocessing),), {"_get_obs": pooled})
    raw.observation_space, raw.grayscale_obs = space, len(space.shape) == 2
    raw.obs_buffer = [np.zeros(space.shape, np.uint8) for _ in range(2)]
    return raw


def emulator_gray(frame: Any) -> Any:
    """The gray that the Arcade Learning Environment gives each colour of its palette."""
    red, green, blue = (np.take(frame, channel, -1).astype(np.int32) for channel in range(3))
    return ((2989 * red + 5870 * green + 1140 * blue + 5000) // 10_000).astype(np.uint8)
