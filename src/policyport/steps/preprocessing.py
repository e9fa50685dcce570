"""What a policy observes, and the steps that take that to its network."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import Finding
from policyport.contract.settings import IGNORE_BOUNDS, OBSERVATION_BOUNDS
from policyport.contract.signature import Role, specs_of
from policyport.contract.spaces import KeyPath, Leaf, Space
from policyport.contract.values import as_row
from policyport.frontends import trees
from policyport.steps.base import Originals, Step, Tree, inner_space
from policyport.steps.normalizer_choice import Evidence, ObservationOptions, choose_steps
from policyport.steps.observations import Conform, Normalize


@dataclass(frozen=True)
class Preprocessing:
    space: Space  # as the environment returns it
    steps: Sequence[Step] = ()
    example: Mapping[KeyPath, np.ndarray] = field(default_factory=dict)  # one known-good row
    findings: Sequence[Finding] = ()

    @cached_property
    def network_space(self) -> Space:
        return inner_space(self.steps, self.space)

    def network_row(self) -> Tree:
        """Give one observation that the network can take, with a batch axis."""
        if self.example.keys() != spaces.leaves(self.network_space).keys():
            return row_within(self.network_space)
        steps = [*self.steps, Conform(self.network_space)]
        return Originals(steps).observe(spaces.nest(self.space, self.example))

    def with_other_rows(self) -> Iterator[Preprocessing]:
        """Offer made-up examples, for a network that fails on the usual row. None, if there is a real one."""
        rng = np.random.default_rng(0)
        for spread in () if self.example else (0, 1, 1, 1, 3, 3):
            rows = {
                path: np.clip(spread * rng.standard_normal((1, *x.shape)), x.low, x.high).astype(x.dtype)
                for path, x in spaces.leaves(self.space).items()
            }
            yield replace(self, example=rows)

    def completed(self, options: ObservationOptions) -> Preprocessing:
        """Add what the options say: bounds, and a real observation."""
        space = _within(self.space, OBSERVATION_BOUNDS.read(options.settings))
        steps = list(self.steps)
        if steps and isinstance(steps[0], Normalize):
            steps[0] = steps[0].given(space)
        example = self.example or _real_row(space, options)
        return replace(self, space=space, steps=steps, example=example)

    def telling(self, *findings: Finding) -> Preprocessing:
        return replace(self, findings=[*self.findings, *findings])


def plan_preprocessing(
    options: ObservationOptions,
    own_space: Space | None = None,
    *,
    example: Any = None,
    evidence: Evidence | None = None,
    is_declared: bool = False,
) -> Preprocessing:
    """Work out the observation space, and build in the environment's wrappers and the normaliser.

    Args:
        options: What the user says about the observation.
        own_space: What the source says that its network takes.
        example: One observation of nested numpy arrays, which stands for `own_space`.
        evidence: What the checkpoint shows about a normaliser.
        is_declared: Whether `own_space` is the one that the environment of training declared.

    Raises:
        InputError: Nothing tells the observation's shape, or the network does not fit the environment.
    """
    env, (steps, findings) = options.env, choose_steps(options, evidence or Evidence())
    own_space = own_space if example is None else trees.space_of(example)
    reshapes = any(not isinstance(step, Normalize) for step in steps)
    if env and (own_space is None or reshapes):
        space = env.observation_space
    elif own_space is not None:
        space = as_in_environment(own_space, env.observation_space) if env else own_space
    elif options.obs_shape is not None:
        space = spaces.box(options.obs_shape)
    elif options.controller:
        space = options.controller.network_space(options.facts)
    elif (recorded := options.recorded.get("obs")) is not None:
        space = spaces.box(recorded.shape[1:], recorded.dtype)
    else:
        raise InputError(
            "The source does not say what observations it takes. Pass --obs-shape or --env, "
            "or in Python example=, one observation without a batch axis."
        )
    rows = {} if reshapes else {path: x[np.newaxis] for path, x in trees.arrays(example).items()}
    planned = Preprocessing(space, steps, rows, findings)
    if env and own_space is not None:
        env.check_observations(own_space, planned.network_space if reshapes else None)
        if is_declared:
            check_declared_bounds(own_space, planned, options)
    return planned.completed(options)


def check_declared_bounds(declared: Space, planned: Preprocessing, options: ObservationOptions) -> None:
    """Refuse an environment with other bounds than that of training: the sign of a wrapper that it lacks."""
    if options.env is None or IGNORE_BOUNDS.read(options.settings):
        return
    # Some normalisers declare a space of their own, and others pass on the environment's.
    normalized = {path for step in planned.steps if isinstance(step, Normalize) for path in step.statistics}
    others = [step for step in planned.steps if not isinstance(step, Normalize)]
    theirs = spaces.leaves(Preprocessing(planned.space, others).network_space)
    for path, leaf in spaces.leaves(declared).items():
        is_open = not spaces.has_range(leaf).any()
        if options.normalizer is False and is_open:
            continue
        if path in normalized and (is_open or np.ptp(leaf.high) == 0):
            continue
        if not spaces.same_bounds(leaf, theirs[path]):
            raise options.env.other_bounds("returns", theirs[path], "was trained on", leaf)


def as_in_environment(space: Space, env_space: Space) -> Space:
    """Describe each leaf of `space` as the environment does."""
    theirs = spaces.leaves(env_space)
    return spaces.map_leaves(space, lambda path, leaf: theirs.get(path, leaf))


def row_within(space: Space) -> Tree:
    """Make up one row. It avoids zeros, which divide badly and make a mask that allows nothing."""

    def row(leaf: Leaf) -> np.ndarray:
        value = 0.5 if leaf.dtype == "float32" else leaf.high == 1
        return np.clip(np.full((1, *leaf.shape), value), leaf.low, leaf.high).astype(leaf.dtype)

    return spaces.nest(space, {path: row(leaf) for path, leaf in spaces.leaves(space).items()})


def _within(space: Space, bounds: tuple[np.ndarray, np.ndarray] | None) -> Space:
    """Narrow each Box of `space` to `bounds`."""
    if bounds is None:
        return space

    def narrowed(path: KeyPath, leaf: Leaf) -> Space:
        if not isinstance(leaf, spaces.Box):
            return leaf
        within = spaces.box(leaf.shape, leaf.dtype, np.clip(leaf.low, *bounds), np.clip(leaf.high, *bounds))
        return replace(within, source_dtype=leaf.source_dtype)

    problem = f"observation_bounds do not fit {spaces.describe(space)}"
    with as_input_error(problem, "Give two numbers, or two arrays of the observation's shape."):
        return spaces.map_leaves(space, narrowed)


def _real_row(space: Space, options: ObservationOptions) -> dict[KeyPath, np.ndarray]:
    """Take the first observation of the recording or the environment. Any fault in it is reported later."""
    specs = specs_of(space, "obs", Role.OBSERVATION)
    with suppress(LookupError, InputError):
        if options.recorded:
            return {spec.path: as_row(spec, options.recorded[spec.name][0]) for spec in specs}
        if options.env and (first := options.env.first_observation) is not None:
            return {spec.path: as_row(spec, spaces.pick(first, spec.path)).copy() for spec in specs}
    return {}
