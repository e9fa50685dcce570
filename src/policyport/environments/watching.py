"""Finding out whether a wrapper's own `step` and `reset` change what passes through them."""

import copy
from typing import Any

from policyport.contract.errors import as_input_error
from policyport.environments.classes import kinds
from policyport.environments.unwrapping import detached

WATCHED_STEPS = 300
_BASES = ("Wrapper", "ObservationWrapper", "ActionWrapper", "VectorWrapper")
_BASES_OF_VECTORS = ("VectorObservationWrapper", "VectorActionWrapper")


def has_own_stepping(wrapper: Any) -> bool:
    """Whether `step` or `reset` is other than that of Gymnasium's base classes."""
    owners = {
        next(base.__name__ for base in type(wrapper).__mro__ if name in vars(base))
        for name in ("step", "reset")
    }
    return not owners <= {*_BASES, *_BASES_OF_VECTORS}


class _Watched:
    """The environment beneath the wrapper, which notes what it takes and gives."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.calls: list[tuple[Any, Any]] = []  # the action, or None for a reset, and the observation

    def reset(self, **options: Any) -> Any:
        return self._noted(None, self._env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._noted(copy.deepcopy(action), self._env.step(action))

    def _noted(self, action: Any, result: Any) -> Any:
        self.calls.append((action, copy.deepcopy(result[0])))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def what_stepping_changes(wrapper: Any) -> str | None:
    """Play at random, and name what `wrapper` changes beyond its `observation` or `action` method."""
    from gymnasium.utils.env_checker import data_equivalence

    beneath = _Watched(wrapper.env)
    copied, actions, is_over = detached(wrapper, beneath), copy.deepcopy(wrapper.action_space), True
    observe = copied.observation if "ObservationWrapper" in kinds(wrapper) else lambda given: given
    act = copied.action if "ActionWrapper" in kinds(wrapper) else lambda given: given
    actions.seed(0)
    with as_input_error(
        f"Playing under {type(wrapper).__name__} failed", "It must take any action of its space."
    ):
        for step in range(WATCHED_STEPS):
            action = None if is_over else actions.sample()
            result = copied.reset(seed=step) if is_over else copied.step(copy.deepcopy(action))
            if len(beneath.calls) != 1:
                return "how often the environment steps"
            taken, given = beneath.calls.pop()
            if not is_over and not data_equivalence(taken, act(action), exact=True):
                return "actions"
            if not data_equivalence(result[0], observe(given), exact=True):
                return "observations"
            is_over = not is_over and bool(result[2] or result[3])
    return None
