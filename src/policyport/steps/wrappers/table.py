"""The wrappers that become one of our own steps. They are known by name, and never imported."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import KeyPath
from policyport.environments.classes import kinds
from policyport.environments.wrappers import is_neutral, outer_wrappers
from policyport.steps.base import Step
from policyport.steps.history import FrameStack
from policyport.steps.observations import ChannelsFirst, Normalize


def from_moments(mean: Any, var: Any, epsilon: float, clip: float | None) -> InputStatistics:
    with np.errstate(invalid="ignore"):
        return InputStatistics.of(mean, np.sqrt(np.asarray(var, np.float64) + epsilon), clip)


def from_vec_normalize(wrapper: Any, origin: str) -> Normalize | None:
    """Read Stable-Baselines3's VecNormalize. One that normalises only rewards gives None."""
    if not wrapper.norm_obs:
        return None
    running: dict[KeyPath, Any] = {(): wrapper.obs_rms}
    if isinstance(wrapper.obs_rms, dict):
        running = {(key,): wrapper.obs_rms[key] for key in wrapper.norm_obs_keys}
    statistics = {
        path: from_moments(rms.mean, rms.var, wrapper.epsilon, wrapper.clip_obs)
        for path, rms in running.items()
    }
    is_blank = all(map(_is_blank, running.values()))
    return Normalize(statistics, origin, wrapper.normalize_obs, is_blank, "VecNormalize")


def from_tianshou(rms: Any, origin: str) -> Normalize:
    """Read Tianshou's RunningMeanStd."""
    clip = rms.clip_max
    if clip == 0 and np.any(rms.norm(rms.mean + 1.0)):  # before 2.1, zero meant no clipping
        clip = None
    statistics = from_moments(rms.mean, rms.var, rms.eps, clip)
    return Normalize({(): statistics}, origin, lambda obs: rms.norm(obs).astype(np.float32), _is_blank(rms))


def _from_gymnasium(wrapper: Any, origin: str) -> Normalize:
    rms = wrapper.obs_rms
    methods = (getattr(type(wrapper), name, None) for name in ("observations", "observation", "normalize"))
    normalize = next(filter(None, methods))
    statistics: dict[KeyPath, InputStatistics] = {(): from_moments(rms.mean, rms.var, wrapper.epsilon, None)}
    return Normalize(statistics, origin, lambda x: normalize(wrapper, x).astype(np.float32), _is_blank(rms))


def _is_blank(rms: Any) -> bool:
    """Whether running statistics are as they start, or have seen no more than a reset or two."""
    return bool((not np.any(rms.mean) and np.all(rms.var == 1)) or 1 <= rms.count < 3)


def _from_frame_stack(wrapper: Any, origin: str) -> FrameStack | None:
    return FrameStack.like(wrapper.stacked_obs) if wrapper.stacked_obs.n_stack > 1 else None


def _from_transpose(wrapper: Any, origin: str) -> ChannelsFirst | None:
    keys = vars(wrapper).get("image_space_keys")
    paths = ((),) if keys is None else tuple((key,) for key in keys)
    return ChannelsFirst(paths) if paths and not wrapper.skip else None


# By the name of its class: an attribute that tells a wrapper from a namesake, and how it becomes a step.
_STEPS: dict[str, tuple[str, Callable[[Any, str], Step | None]]] = {
    "VecNormalize": ("norm_obs", from_vec_normalize),
    "VectorEnvNormObs": ("obs_rms", lambda wrapper, origin: from_tianshou(wrapper.obs_rms, origin)),
    "NormalizeObservation": ("obs_rms", _from_gymnasium),
    "VecFrameStack": ("stacked_obs", _from_frame_stack),
    "VecTransposeImage": ("skip", _from_transpose),
}
NORMALIZERS = ("VecNormalize", "VectorEnvNormObs", "NormalizeObservation")


def is_in_table(wrapper: object) -> bool:
    entry = _STEPS.get(type(wrapper).__name__)
    return entry is not None and entry[0] in vars(wrapper)


def normalizer_behind(wrapper: Any) -> str | None:
    """Name the library's normaliser of which `wrapper` is a subclass, if it normalises observations."""
    is_own = wrapper is not None and not is_in_table(wrapper) and "obs_rms" in vars(wrapper)
    return next((name for name in NORMALIZERS if name in kinds(wrapper)), None) if is_own else None


def has_no_statistics(normalizer: Any) -> bool:
    running = normalizer.obs_rms
    return all(map(_is_blank, running.values() if isinstance(running, dict) else [running]))


def step_from_table(wrapper: Any) -> Step | None:
    """Give the step of a wrapper in the table, or None where its settings make it change nothing."""
    name = type(wrapper).__name__
    return _STEPS[name][1](wrapper, f"the environment's {name}")


def preprocessing_wrappers(env: Any) -> list[Any]:
    """List the outermost wrappers of `env`, as far as they are in the table and hold one normaliser at most.

    A source plans these together with what its checkpoint shows, so they are built in whatever is left out.
    """
    found: list[Any] = []
    for wrapper in itertools.filterfalse(is_neutral, outer_wrappers(env)):
        if not is_in_table(wrapper) or sum(type(x).__name__ in NORMALIZERS for x in (*found, wrapper)) > 1:
            break
        found.append(wrapper)
    return found
