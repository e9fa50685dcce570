"""Looking through the wrappers of any kind of environment.

Classes are known by name, so that no framework is imported here.
"""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from policyport.environments.classes import kinds

# These change neither observations nor actions.
NEUTRAL = {
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset", "AutoResetWrapper", "ActionMasker"),
    *("Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("VecMonitor", "VecCheckNan", "VecVideoRecorder", "TruncatedAsTerminated", "DictInfoToList"),
    *("NormalizeReward", "TransformReward", "ClipReward", "ClipRewardEnv"),
}
_WRAPPERS = {"Wrapper": "env", "VectorWrapper": "env", "VecEnvWrapper": "venv", "VectorEnvWrapper": "venv"}
_LIBRARIES = ("gymnasium", "torchrl", "sb3_contrib", "stable_baselines3", "cleanrl_utils")  # which copies SB3
UNSEEN_WORKERS = "the wrappers inside its workers"
_UPDATE_SWITCHES = ("training", "update_obs_rms", "_update_running_mean")


def first_member(env: Any) -> Any | None:
    """The first environment of a vectorised one that runs in this process."""
    if kinds(env) & {"DummyVecEnv", "SyncVectorEnv"}:
        return env.envs[0]
    return env.workers[0].env if "DummyVectorEnv" in kinds(env) else None


@contextmanager
def frozen_statistics(env: Any) -> Iterator[None]:
    """Keep the normalisers in `env` from learning from our episodes."""
    switches = [
        (wrapper, name, vars(wrapper)[name])
        for wrapper in all_wrappers(env)
        for name in _UPDATE_SWITCHES
        if vars(wrapper).keys() & {"obs_rms", "ret_rms"} and name in vars(wrapper)
    ]
    for wrapper, name, _ in switches:
        setattr(wrapper, name, False)
    try:
        yield
    finally:
        for wrapper, name, value in switches:
            setattr(wrapper, name, value)


def is_neutral(wrapper: object) -> bool:
    """Whether a library vouches that it changes no observation and no action. A namesake does not count."""
    home = type(wrapper).__module__.partition(".")[0]
    if home in (*_LIBRARIES, "gym", "tianshou") and type(wrapper).__name__ in NEUTRAL:
        return True
    steps_itself = any(
        vars(x).keys() & {"step", "reset"} for x in type(wrapper).__mro__ if not is_of_library(x)
    )
    return bool(kinds(wrapper) & {"RewardWrapper", "VectorRewardWrapper"}) and not steps_itself


def wrapped(env: Any) -> Any | None:
    return next((getattr(env, name) for kind, name in _WRAPPERS.items() if kind in kinds(env)), None)


def outer_wrappers(env: Any) -> Iterator[Any]:
    """Go through the wrappers from the outside, and stop at a vectorised environment."""
    while (inner := wrapped(env)) is not None:
        yield env
        env = inner


def _core(env: Any) -> Any:
    return next((wrapped(wrapper) for wrapper in reversed(list(outer_wrappers(env)))), env)


def all_wrappers(env: Any) -> list[Any]:
    """List the wrappers from the outside, and then those of a vectorised environment's first member."""
    member = first_member(_core(env))
    return [*outer_wrappers(env), *(outer_wrappers(member) if member is not None else ())]


def is_vectorised(env: object) -> bool:
    return bool(kinds(env) & {"VecEnv", "BaseVectorEnv", "VectorEnv"})


def remote_wrappers(env: Any) -> list[str]:
    """Name the wrappers in other processes that may change observations or actions, the outermost first."""
    core = _core(env)
    if "SubprocVecEnv" in kinds(core):
        if core.closed or core.waiting:
            return [UNSEEN_WORKERS]
        # A wrapper prints as <Name<what it wraps>>. Text is all that a worker can be sure to send.
        printed = core.env_method("__str__", indices=0)[0]
        names = re.findall(r"<(\w+)(?=<\w+(?:<| instance))", printed)
        return [name for name in names if name not in NEUTRAL]
    if not is_vectorised(core) or first_member(core) is not None:
        return []
    factories = getattr(core, "env_fns", None) or getattr(core, "_env_fns", None)  # Gymnasium's, Tianshou's
    if not factories:
        return []
    with closing(factories[0]()) as twin:
        return [type(wrapper).__name__ for wrapper in outer_wrappers(twin) if not is_neutral(wrapper)]


def is_from_library(wrapper: object) -> bool:
    """Whether its own class is one of a library whose wrappers we know, and not a namesake or a subclass."""
    return is_of_library(type(wrapper))


def is_of_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES
