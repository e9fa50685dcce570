"""What a policy observes, and the steps that take that to its network."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.spaces import KeyPath, Leaf, Space
from policyport.frontends import trees
from policyport.processing.normalizer_choice import Evidence, ObservationOptions, choose_steps
from policyport.processing.observations import Normalize, ObservationStep
from policyport.processing.wrappers import left_out_warnings


@dataclass(frozen=True)
class Preprocessing:
    space: Space  # as the environment returns it
    steps: Sequence[ObservationStep] = ()
    example: Mapping[KeyPath, np.ndarray] = field(default_factory=dict)  # one known-good row
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @cached_property
    def network_space(self) -> Space:
        return functools.reduce(lambda space, step: step.output_space(space), self.steps, self.space)

    def network_row(self) -> Any:
        """Give one observation that the network can take, nested, with a batch axis."""
        leaves = spaces.leaves(self.network_space)
        rows = {path: self.example.get(path, _row_within(x)).astype(x.dtype) for path, x in leaves.items()}
        return spaces.nest(self.network_space, rows)

    def apply(self, observation: Any, memories: Sequence[Any] | None) -> tuple[Any, list[Any]]:
        """Apply every step for the reference. `memories` is None as an episode starts."""
        kept = []
        for step, memory in zip(self.steps, memories or [None] * len(self.steps), strict=True):
            observation, memory = step.apply(observation, memory)
            kept.append(memory)
        return observation, kept


def plan_preprocessing(
    options: ObservationOptions,
    own_space: Space | None = None,
    *,
    example: Any = None,
    evidence: Evidence | None = None,
) -> Preprocessing:
    """Work out the observation space, and build in the environment's wrappers and the normaliser.

    Args:
        options: What the user says about the observation.
        own_space: What the source says that its network takes.
        example: One observation of nested numpy arrays, which stands for `own_space`.
        evidence: What the checkpoint shows about a normaliser.

    Raises:
        InputError: Nothing tells the observation's shape, or the network does not fit the environment.
    """
    env, (steps, notes) = options.env, choose_steps(options, evidence or Evidence())
    own_space = own_space if example is None else trees.space_of(example)
    reshapes = any(not isinstance(step, Normalize) for step in steps)
    if env and (own_space is None or reshapes):
        space = env.observation_space
    elif own_space is not None:
        space = as_in_environment(own_space, env.observation_space) if env else own_space
    elif options.obs_shape is not None:
        space = spaces.box(options.obs_shape)
    else:
        raise InputError(
            "The source does not say what observations it takes. Pass --obs-shape or --env, "
            "or in Python example=, one observation without a batch axis."
        )
    rows = {} if reshapes else {path: x[np.newaxis] for path, x in trees.arrays(example).items()}
    planned = Preprocessing(space, steps, rows, notes, left_out_warnings(env.layers.left_out if env else ()))
    if env and own_space is not None:
        env.check_observations(own_space, planned.network_space if reshapes else None)
    return planned


def as_in_environment(space: Space, env_space: Space) -> Space:
    """Describe each leaf of `space` as the environment does."""
    theirs = spaces.leaves(env_space)
    return spaces.map_leaves(space, lambda path, leaf: theirs.get(path, leaf))


def _row_within(leaf: Leaf) -> np.ndarray:
    """Avoid zeros where that is safe: they divide badly, and make a mask that allows nothing."""
    value = 0.5 if leaf.dtype == "float32" else leaf.high == 1
    return np.clip(np.full((1, *leaf.shape), value), leaf.low, leaf.high)
