"""The space of a continuous action, and the steps that take a network's numbers into it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.settings import ACTION_BOUNDS, action_box
from policyport.frontends import trees
from policyport.steps.actions import Clip, Rescale
from policyport.steps.base import Originals, Step

Bounds = tuple[ArrayLike, ArrayLike]


@dataclass(frozen=True)
class Actions:
    space: Any
    steps: tuple[Step, ...] = ()

    @classmethod
    def within(cls, size: int, limit: float = math.inf) -> Actions:
        return cls(spaces.box((size,), low=-limit, high=limit))

    def clipped(self, bounds: Bounds | float | None) -> Actions:
        """Add a clip to `bounds`, or to ± one number, unless that changes nothing."""
        if bounds is None:
            return self
        given = action_box(self.space.shape, bounds if isinstance(bounds, tuple) else (-bounds, bounds))
        limits = [np.clip(x, given.low, given.high) for x in (self.space.low, self.space.high)]
        if np.array_equal(limits, [self.space.low, self.space.high]):
            return self
        space = spaces.box(given.shape, "float32", *limits)
        return Actions(space, (*self.steps, Clip(space)))

    def rescaled(self, bounds: Bounds) -> Actions:
        """Map [-1, 1] onto `bounds`, with a clip to that range where it is not kept already."""
        space = action_box(self.space.shape, bounds)
        if not np.isfinite([space.low, space.high]).all():
            fix = f"Give finite ones: {ACTION_BOUNDS}."
            raise InputError(f"This policy scales actions to their bounds. {fix}")
        return Actions(space, (*self.clipped(1).steps, Rescale(space)))

    @property
    def log_scale(self) -> float:
        """Return what rescaling from [-1, 1] subtracts from a log-probability."""
        return float(np.log((self.space.high - self.space.low) / 2).sum())

    def apply(self, action: Any, library: Any = np) -> Any:
        return Originals(self.steps[::-1]).act(trees.as_numpy(action) if library is np else action, library)
