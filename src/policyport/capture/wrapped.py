"""A policy inside all the wrappers of its environment."""

from dataclasses import replace
from typing import Any

import numpy as np

from policyport.capture.inputs import PolicyInputs
from policyport.capture.surroundings import Parts, Surroundings
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import left_to_user
from policyport.contract.manifest import Stage
from policyport.contract.reference import Original, Reference, ReferenceInput, ReferenceOutput
from policyport.contract.settings import PLAIN_STEPPING
from policyport.contract.signature import Role, Signature
from policyport.contract.spaces import Space
from policyport.environments.watching import WATCHED_STEPS
from policyport.frontends import trees
from policyport.sources.base import LoadedPolicy
from policyport.steps.normalizer_choice import has_seen_nothing
from policyport.steps.observations import Normalize
from policyport.steps.wrapping.layers import StepLayer
from policyport.steps.wrapping.purity import require_pure
from policyport.steps.wrapping.reading import Stack


class Wrapped(Surroundings):
    def __init__(self, policy: LoadedPolicy, stack: Stack, facts: Facts) -> None:
        super().__init__(policy)
        if stack.actions and (policy.action_mask or policy.observation_masks):
            raise InputError(
                "This policy's mask counts its own actions, which a wrapper turns into others. "
                "Leave out --wrappers all, and do the wrappers' work yourself."
            )
        self._stack, self.wrappers, self.keeps_choices = stack, tuple(stack.built_in), not stack.actions
        if blank := next((step for step in stack.normalizers.values() if step.is_blank), None):
            raise InputError(f"{has_seen_nothing(blank)} Pass those of training with --normalizer FILE.")
        if stack.only_played:
            _require_plain_stepping(", ".join(stack.only_played), facts)
        self.findings = [*stack.findings, *(left_to_user("emulator", job) for job in stack.emulator_jobs)]
        if stack.observations:
            self.observation_space = stack.bare.observation_space
        for layer in stack.observations:
            if isinstance(layer, StepLayer):
                self.findings += layer.step.findings

    def action_space(self, inner: Space) -> Space:
        return self._stack.bare.action_space if self._stack.actions else inner

    def observation(self, inputs: PolicyInputs) -> tuple[Parts, list[Stage]]:
        layers, space = self._stack.observations, self.observation_space
        if not layers:
            return super().observation(inputs)
        require_pure(layers, space)
        tensors = spaces.nest(space, inputs.observation(space, self._policy.observation_masks))
        for layer in layers:
            tensors = layer.build(tensors, inputs.state)
        return _fitted(tensors, self._policy.preprocessing.space, "the policy takes"), [
            x.stage for x in layers
        ]

    def action(self, action: Parts, space: Space, inputs: PolicyInputs) -> tuple[Parts, list[Stage]]:
        layers, final = self._stack.actions, self._stack.bare.action_space
        if not layers:
            return super().action(action, space, inputs)
        require_pure(layers, space)
        tensors = spaces.nest(space, action)
        for layer in layers:
            tensors = layer.build(tensors, inputs.state)
        return _fitted(tensors, final, "the environment takes"), [x.stage for x in layers]

    def reference(self, inner: Reference) -> Reference:
        stack, space = self._stack, self._policy.preprocessing.space

        def act(query: ReferenceInput) -> ReferenceOutput:
            memories, state = query.state or (None, None)
            row, kept = stack.observe(trees.map_arrays(lambda x: x[0], query.observation), memories)
            seen = _as_batch(row, space) if stack.observations else query.observation
            taken = None if stack.actions else query.taken
            output = inner(replace(query, observation=seen, state=state, taken=taken))
            if not stack.actions:
                return replace(output, state=(kept, output.state))
            action = stack.act(trees.map_arrays(lambda x: x[0], output.action))
            return ReferenceOutput(action, (kept, output.state), output.extras)

        return act

    def original(self, inner: Original, signature: Signature) -> Original:
        stack = self._stack
        if not stack.observations:
            return inner
        first, observed = getattr(stack.observations[0], "step", None), signature.having(Role.OBSERVATION)
        measured = first.statistics if isinstance(first, Normalize) else {}
        others = {x.name for x in signature.step_inputs} - {x.name for x in observed}
        statistics = {name: found for name, found in inner.statistics.items() if name in others}
        statistics |= {x.name: measured[x.path] for x in observed if x.path in measured}
        return replace(inner, statistics=statistics, example={})


def _require_plain_stepping(names: str, facts: Facts) -> None:
    where = (
        f"Those of {names} changed no observation and no action in {WATCHED_STEPS} steps at random, but "
        "their code does not rule out a rare change."
    )
    if not facts.settle(PLAIN_STEPPING, where, "true"):
        raise InputError(
            f"What the step or reset of {names} changes cannot be built in. Move it into the method "
            "`observation` or `action`, or leave out --wrappers all."
        )


def _fitted(tensors: Any, space: Space, taker: str) -> Parts:
    given, wanted = trees.arrays(tensors), spaces.leaves(space)
    if any(at not in given or np.prod(given[at].shape) != np.prod(x.shape) for at, x in wanted.items()):
        raise InputError(
            f"The wrappers give {spaces.describe(trees.space_of(tensors))}, but {taker} "
            f"{spaces.describe(space)}. Check that each wrapper declares the space that it returns."
        )
    return {at: given[at].reshape(leaf.shape).astype(leaf.dtype) for at, leaf in wanted.items()}


def _as_batch(row: Any, space: Space) -> Any:
    leaves = spaces.leaves(space).items()
    return spaces.nest(
        space, {at: np.reshape(spaces.pick(row, at), (1, *x.shape)).astype(x.dtype) for at, x in leaves}
    )
