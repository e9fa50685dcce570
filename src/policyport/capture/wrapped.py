"""A policy inside all the wrappers of its environment."""

from dataclasses import replace
from typing import Any

import numpy as np

from policyport.capture.inputs import PolicyInputs
from policyport.capture.surroundings import Parts, Surroundings
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.manifest import Stage
from policyport.contract.reference import Original, ReferenceInput, ReferenceOutput
from policyport.contract.signature import Role, Signature
from policyport.contract.spaces import Space
from policyport.frontends import trees
from policyport.processing.observations import Normalize
from policyport.processing.stack.layers import StepLayer
from policyport.processing.stack.purity import require_pure
from policyport.processing.stack.reading import Stack
from policyport.sources.base import LoadedPolicy


class Wrapped(Surroundings):
    def __init__(self, policy: LoadedPolicy, inputs: PolicyInputs, stack: Stack) -> None:
        super().__init__(policy, inputs)
        if stack.actions and (policy.action_mask or policy.observation_masks):
            raise InputError(
                "This policy's mask counts its own actions, which a wrapper turns into others. "
                "Leave out --wrappers all, and do the wrappers' work yourself."
            )
        self._stack, self.wrappers, self.keeps_choices = stack, tuple(stack.built_in), not stack.actions
        self.notes, self.left_to_user = list(stack.notes), list(stack.emulator_jobs)
        if stack.observations:
            self.observation_space = stack.bare.observation_space
        for layer in stack.observations:
            notes, warnings = layer.step.remarks() if isinstance(layer, StepLayer) else ([], [])
            self.notes += notes
            self.warnings += warnings

    def observation(self) -> tuple[Parts, list[Stage]]:
        layers, space = self._stack.observations, self.observation_space
        if not layers:
            return super().observation()
        require_pure(layers, space)
        tensors = spaces.nest(space, self._inputs.observation(space, self._policy.observation_masks))
        for layer in layers:
            tensors = layer.build(tensors, self._inputs.state)
        return _fitted(tensors, self._policy.preprocessing.space, "the policy takes"), [
            x.stage for x in layers
        ]

    def action(self, action: Parts, space: Space) -> tuple[Parts, Space, list[Stage]]:
        layers, final = self._stack.actions, self._stack.bare.action_space
        if not layers:
            return super().action(action, space)
        require_pure(layers, space)
        tensors = spaces.nest(space, action)
        for layer in layers:
            tensors = layer.build(tensors, self._inputs.state)
        return _fitted(tensors, final, "the environment takes"), final, [x.stage for x in layers]

    def original(self, inner: Original, signature: Signature) -> Original:
        stack, space = self._stack, self._policy.preprocessing.space

        def act(query: ReferenceInput) -> ReferenceOutput:
            memories, state = query.state or (None, None)
            row, kept = stack.observe(trees.map_arrays(lambda x: x[0], query.observation), memories)
            seen = _as_batch(row, space) if stack.observations else query.observation
            taken = None if stack.actions else query.taken
            output = inner.reference(replace(query, observation=seen, state=state, taken=taken))
            if not stack.actions:
                return replace(output, state=(kept, output.state))
            action = stack.act(trees.map_arrays(lambda x: x[0], output.action))
            return ReferenceOutput(action, (kept, output.state), output.extras)

        if not stack.observations:
            return replace(inner, reference=act)
        first, observed = getattr(stack.observations[0], "step", None), signature.having(Role.OBSERVATION)
        measured = first.statistics if isinstance(first, Normalize) else {}
        others = {x.name for x in signature.step_inputs} - {x.name for x in observed}
        statistics = {name: found for name, found in inner.statistics.items() if name in others}
        statistics |= {x.name: measured[x.path] for x in observed if x.path in measured}
        return replace(inner, reference=act, statistics=statistics, example={})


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
