"""Making the environment of an RL Zoo run, with the wrappers that its config names."""

import copy
import importlib
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from policyport.contract.errors import InputError, as_input_error
from policyport.environments.environment import make_registered
from policyport.environments.wrappers import NEUTRAL
from policyport.extras import require
from policyport.sources.sb3.run_folder import RENAMED, Named, ZooRun, zoo_arguments
from policyport.steps.wrappers.stepping import LEAVE

# Without --trust a config may name only these, by the module that has them today.
_KNOWN = {
    "gymnasium.wrappers": (
        *("FilterObservation", "FlattenObservation", "RescaleObservation", "ReshapeObservation"),
        *("DtypeObservation", "NormalizeObservation", "FrameStackObservation", "TimeAwareObservation"),
        *("GrayscaleObservation", "ResizeObservation", "AtariPreprocessing", "MaxAndSkipObservation"),
        *("ClipAction", "RescaleAction", "DiscretizeAction", "TimeLimit"),
    ),
    "stable_baselines3.common.atari_wrappers": (
        *("AtariWrapper", "WarpFrame", "MaxAndSkipEnv", "NoopResetEnv", "FireResetEnv", "EpisodicLifeEnv"),
        "StickyActionEnv",
    ),
    "stable_baselines3.common.vec_env": ("VecFrameStack", "VecTransposeImage", "VecExtractDictObs"),
    "sb3_contrib.common.wrappers": ("TimeFeatureWrapper",),
}
_PACKAGES = ("gymnasium", "gym", "stable_baselines3", "sb3_contrib", "rl_zoo3", "utils")  # the Zoo's old name


class _Borrowed(gymnasium.Wrapper):
    """Keeps the user's environment open, and its space from a wrapper that would overwrite it."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = copy.deepcopy(env.observation_space)

    def close(self) -> None:
        pass


def zoo_environment(run: ZooRun, given: Any, trust: bool, classes: Mapping[str, type]) -> Any:
    """Wrap `given`, or else the environment that the run names, as the Zoo does.

    `classes` are those of the user's own environment, which need no import and no trust.
    """
    env = _named_environment(run) if given is None else _Borrowed(given)
    for wrapper in run.env_wrappers:
        env = _wrapped(env, wrapper, run, trust, classes)
    if not run.vec_env_wrappers and run.frames == 1:
        return env
    vector = DummyVecEnv([lambda: env])
    for wrapper in run.vec_env_wrappers:
        vector = _wrapped(vector, wrapper, run, trust, classes)
    return VecFrameStack(vector, run.frames) if run.frames > 1 else vector


def _named_environment(run: ZooRun) -> Any:
    assert run.config is not None
    arguments = zoo_arguments(run.config)
    name = arguments.get("env", run.config.parent.name)
    is_plain = isinstance(name, str) and re.fullmatch(r"[\w/.-]+-v\d+", name)  # module:Id would import code
    if not is_plain or arguments.get("env_kwargs"):
        raise InputError(
            f"The wrappers in {run.config} need the environment that they wrap. Pass it with --env, "
            f"with or without them. {LEAVE}"
        )
    try:
        return make_registered(name, {})
    except InputError as error:
        raise InputError(
            f"The wrappers in {run.config} need their environment. Pass it with --env. {error} {LEAVE}"
        ) from error


def _wrapped(env: Any, wrapper: Named, run: ZooRun, trust: bool, classes: Mapping[str, type]) -> Any:
    dotted, arguments = wrapper
    module, _, name = dotted.rpartition(".")
    is_usual, today = module.partition(".")[0] in _PACKAGES, RENAMED.get(name, name)
    home = next((home for home, names in _KNOWN.items() if is_usual and today in names), None)
    if home is None and is_usual and name in NEUTRAL:
        return env
    if home is None and not (trust or today in classes):
        raise InputError(
            f"{run.config} names the wrapper {dotted}, and importing it would run its code. If you trust "
            f"it, pass --trust. Or pass the wrapped environment with --env file.py:factory. {LEAVE}"
        )
    fix = f"Correct the config, or pass the wrapped environment with --env file.py:factory. {LEAVE}"
    with as_input_error(f"The wrapper {dotted} of {run.config} cannot be made", fix):
        kind = classes.get(today) or (
            getattr(require(home, "sb3"), today) if home else getattr(importlib.import_module(module), name)
        )
        return kind(env, **{key: _as_meant(key, value) for key, value in (arguments or {}).items()})


def _as_meant(key: str, value: Any) -> Any:
    """Shapes must be tuples, which YAML holds as lists."""
    return tuple(value) if isinstance(value, list) and key in ("shape", "screen_size") else value
