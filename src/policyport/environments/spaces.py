"""The spaces of an environment: read from those of Gymnasium or `gym`, and held against a policy's."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_NESTING
from policyport.contract.settings import IGNORE_BOUNDS
from policyport.contract.spaces import (
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Space,
    Tuple,
    box,
    plain_key,
)
from policyport.environments.classes import kinds


def read_space(space: Any, depth: int = 0) -> Space:
    """Convert a Gymnasium space. Raises InputError for one that has no fixed shape."""
    if depth > MAX_NESTING:
        raise InputError(f"A space is nested deeper than the limit of {MAX_NESTING} levels.")
    if isinstance(space, Space):
        return space
    kind = kinds(space)
    if "Box" in kind:
        return box(np.shape(space.low), space.dtype, space.low, space.high)
    if "Discrete" in kind:
        return Discrete(int(space.n), int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kind:
        nvec = np.asarray(space.nvec, int)
        return MultiDiscrete(nvec, np.zeros_like(nvec) + np.asarray(getattr(space, "start", 0), int))
    if "MultiBinary" in kind:
        return MultiBinary(tuple(int(size) for size in np.atleast_1d(space.n)))
    if "Dict" in kind:
        return Dict({plain_key(key): read_space(part, depth + 1) for key, part in space.spaces.items()})
    if "Tuple" in kind:
        return Tuple(tuple(read_space(part, depth + 1) for part in space.spaces))
    raise InputError(
        f"A {type(space).__name__} space has no fixed shape, so it cannot be exported. "
        "Use Box, Discrete, MultiDiscrete and MultiBinary spaces, nested in Dict and Tuple."
    )


@dataclass(frozen=True)
class EnvironmentSpec:
    """What is known of an environment, as data."""

    name: str
    observation_space: Space
    action_space: Space
    first_observation: Any = None  # of an episode, if one was started
    first_info: Collection[str] = ()  # the keys that came with it
    is_given: bool = True  # by the user, rather than found with the policy
    torchrl: Any = None  # the environment itself, if it is TorchRL's, whose transforms are built in

    @property
    def _subject(self) -> str:
        return self.name.replace("the ", "The ", 1)

    def check_observations(self, expected: Space, given: Space | None = None) -> None:
        """Refuse other observations than those `expected`. `given` is ours after any preprocessing."""
        self._check("returns", "takes", given or self.observation_space, expected)

    def check_actions(self, expected: Space, ignores_start: bool = False) -> None:
        """Refuse other actions than those `expected`. A policy that `ignores_start` counts from zero."""
        own = spaces.from_zero(self.action_space) if ignores_start else self.action_space
        self._check("accepts", "gives", own, expected)

    def other_bounds(self, verb: str, own: Space, policy_verb: str, expected: Space) -> InputError:
        """Explain spaces that fit in shape but not in range: the sign of a wrapper that is missing."""
        return InputError(
            f"{self._subject} {verb} {spaces.describe(own)}, but the policy {policy_verb} "
            f"{spaces.describe(expected)}. If it was trained under a wrapper that rescales or normalises, "
            "pass an environment with that wrapper. If only the declared bounds differ, "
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
