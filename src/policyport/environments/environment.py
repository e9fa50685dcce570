"""Opening an environment from an id, a factory or an object, and checking that a policy fits it."""

import copy
import importlib.util
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import Finding
from policyport.contract.settings import IGNORE_BOUNDS
from policyport.contract.spaces import Space
from policyport.environments.classes import kinds
from policyport.environments.drivers import Single, Transition, driver_for
from policyport.environments.spaces import read_space
from policyport.environments.torchrl import is_torchrl
from policyport.environments.unwrapping import observation_space_of, without
from policyport.environments.wrappers import Layers, frozen_statistics, is_vectorised, read_layers

# Packages that register their environments only when they are imported.
_REGISTRIES = ("ale_py", "gymnasium_robotics")


class Environment:
    """The environment as an exported policy meets it: beneath any wrappers that the export builds in."""

    def __init__(self, layers: Layers, name: str, observation_space: Any = None) -> None:
        self.name = name
        self._subject = name.replace("the ", "The ", 1)  # at the start of a sentence
        self.layers = layers
        self._driver = driver_for(self.layers.inner)
        self.observation_space = read_space(observation_space or self._driver.attribute("observation_space"))
        self.action_space = read_space(self._driver.attribute("action_space"))

    def unwrapped(self, names: Collection[str]) -> "Environment":
        """Give the environment as an export meets it that has also built in the wrappers of these classes."""
        if not names:
            return self
        bare = without(self.layers.inner, names)
        space = None if is_vectorised(bare) else observation_space_of(bare, self.layers.inner)
        return Environment(Layers(bare, (), ()), self.name, space)

    def unplayed(self) -> "Environment":
        """Give a copy that only describes this environment, which may be in the middle of a training."""
        described = copy.copy(self)
        described._driver = Single(None)
        return described

    def reset(self, seed: int) -> Any:
        with as_input_error(f"Resetting {self.name} failed", "It must follow Gymnasium's API."):
            return self._driver.reset(seed)

    def step(self, action: Any) -> Transition:
        with as_input_error(f"Stepping {self.name} failed", "Check that it is this policy's environment."):
            return self._driver.step(action)

    @property
    def was_cut_off(self) -> bool:
        """Whether the last step met a time limit, rather than the end of the task."""
        return self._driver.was_cut_off

    @property
    def info(self) -> Any:
        return self._driver.info

    @property
    def findings(self) -> list[Finding]:
        return list(self.layers.inner.findings) if "Scene" in kinds(self.layers.inner) else []

    @property
    def frames_per_second(self) -> float:
        return float(getattr(self._driver.env, "metadata", {}).get("render_fps") or 30)

    def render(self) -> np.ndarray:
        if not isinstance(picture := self._driver.env.render(), np.ndarray):
            raise TypeError(f"render() returns {type(picture).__name__}")
        return picture

    def stated_mask(self) -> np.ndarray | None:
        """Read the mask from `action_masks()` or from `info`, if there is one."""
        mask = self._driver.action_mask()
        return None if mask is None else np.concatenate([np.ravel(part) for part in mask]).astype(bool)

    def action_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Give the stated mask. Without one, every action is allowed."""
        mask = self.stated_mask()
        return np.ones(shape, bool) if mask is None else mask

    def check_observations(self, expected: Space, given: Space | None = None) -> None:
        """`given` is this environment's observation space after preprocessing, where there is any."""
        self._check("returns", "takes", given or self.observation_space, expected)

    def check_actions(self, expected: Space, ignores_start: bool = False) -> None:
        """A policy that `ignores_start` counts its choices from zero, as it did in training."""
        own = spaces.from_zero(self.action_space) if ignores_start else self.action_space
        self._check("accepts", "gives", own, expected)

    def other_bounds(self, verb: str, own: Space, policy_verb: str, expected: Space) -> InputError:
        """Explain spaces that fit in shape but not in range: the sign of a wrapper that is missing."""
        return InputError(
            f"{self._subject} {verb} {spaces.describe(own)}, but the policy {policy_verb} "
            f"{spaces.describe(expected)}. If it was trained under a wrapper that rescales or normalises, "
            "pass an environment with that wrapper, and --wrappers all. If only the declared bounds differ, "
            f"as between two versions of an environment, pass {IGNORE_BOUNDS}."
        )

    def _check(self, verb: str, policy_verb: str, given: Space, expected: Space) -> None:
        if not _outline(expected).items() <= _outline(given).items():
            raise InputError(
                f"{self._subject} {verb} {spaces.describe(given)}, but the policy {policy_verb} "
                f"{spaces.describe(expected)}. Pass the environment that the policy was trained in, "
                "with the same wrappers; --env also takes file.py:factory."
            )


def _outline(space: Space) -> dict[spaces.KeyPath, object]:
    return {
        path: (leaf.shape, None if isinstance(leaf, spaces.Box) else (leaf.low.tolist(), leaf.high.tolist()))
        for path, leaf in spaces.leaves(space).items()
    }


@contextmanager
def open_environment(
    env: Any, can_build_in: Callable[[Any], bool], name: str = "", renders: bool = False
) -> Iterator[Environment]:
    """Open a Gymnasium id, a factory, or an environment, which then stays open."""
    is_ours = isinstance(env, (str, type)) or not (is_vectorised(env) or hasattr(env, "step"))
    made = _make(env, renders) if is_ours else env
    if not (is_vectorised(made) or is_torchrl(made) or hasattr(made, "observation_space")):
        raise InputError(
            f"env gave a {type(made).__name__}. Pass a Gymnasium id, a factory or an environment."
        )
    try:
        with frozen_statistics(made):
            yield Environment(read_layers(made, can_build_in), name or _name_of(made))
    finally:
        if is_ours:
            made.close()


def _name_of(env: Any) -> str:
    spec = None if is_vectorised(env) or is_torchrl(env) else getattr(env, "spec", None)
    return getattr(spec, "id", None) or "the environment"


def _make(env: Any, renders: bool) -> Any:
    if isinstance(env, str):
        return make_registered(env, {"render_mode": "rgb_array"} if renders else {})
    if not callable(env):
        return env
    with as_input_error("The environment's factory failed", "It must work with no arguments."):
        return env()


def make_registered(env_id: str, options: dict[str, Any]) -> Any:
    import gymnasium

    if env_id not in gymnasium.registry:
        for package in filter(importlib.util.find_spec, _REGISTRIES):
            importlib.import_module(package)
    fix = "Check the id and install what it needs; module:Id imports the module that registers it."
    with as_input_error(f"Gymnasium cannot make {env_id}", fix), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as that a newer version exists
        return gymnasium.make(env_id, **options)
