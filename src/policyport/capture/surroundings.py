"""What stands around a policy in its graph: nothing, a robot's controller, or wrappers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from policyport.capture.inputs import PolicyInputs
from policyport.contract import spaces
from policyport.contract.controller import KNOWN_TERMS, Controller
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding, left_to_user, note
from policyport.contract.manifest import Stage
from policyport.contract.reference import Original, Reference, Witness
from policyport.contract.signature import Role, Signature
from policyport.contract.spaces import Box, KeyPath, Space
from policyport.graph import stages
from policyport.graph.builder import Tensor
from policyport.robots.fitting import ControllerFile, fitted
from policyport.robots.reference import usual_readings, with_controller
from policyport.robots.steps import History, JointTargets, Terms
from policyport.sources.base import LoadedPolicy

Parts = dict[KeyPath, Tensor]


class Surroundings:
    """Declares the observation, and has the last word on the action. This one adds nothing to either."""

    controller: Controller | None = None
    wrappers: tuple[str, ...] = ()
    keeps_choices = True  # whether a discrete action is still the best of the policy's scores

    def __init__(self, policy: LoadedPolicy) -> None:
        self._policy = policy
        self.observation_space: Space = policy.preprocessing.space
        self.findings: list[Finding] = []

    def action_space(self, inner: Space) -> Space:
        """Give the space of the exported action, for a policy that acts in `inner`."""
        return inner

    def observation(self, inputs: PolicyInputs) -> tuple[Parts, list[Stage]]:
        """Build what the policy observes."""
        return inputs.observation(self.observation_space, self._policy.observation_masks), []

    def action(self, action: Parts, space: Space, inputs: PolicyInputs) -> tuple[Parts, list[Stage]]:
        """Build the exported action from the policy's, which is of `space`."""
        return action, []

    def reference(self, inner: Reference) -> Reference:
        return inner

    def original(self, inner: Original, signature: Signature) -> Original:
        """Say what helps to verify the whole, from what helps to verify the policy."""
        return inner


class Controlled(Surroundings):
    controller: Controller

    def __init__(self, policy: LoadedPolicy, file: ControllerFile, facts: Facts) -> None:
        super().__init__(policy)
        if policy.action_mask or policy.scalars:
            raise InputError(
                "This policy takes more than an observation, so no controller fits it. Leave it out."
            )
        self.controller = fitted(file.controller, policy.preprocessing.space, facts)
        self.observation_space = self.controller.observation_space
        built_in = f"Built in the controller from {file.name}, in the format of {file.kind}."
        self.findings = [note("controller-built-in", built_in), *file.findings]
        if names := dict.fromkeys(x.name for x in self.controller.observation if x.name not in KNOWN_TERMS):
            job = f"computing the terms {', '.join(names)}, which are inputs"
            self.findings.append(left_to_user("own-terms", job))
        if open_names := [term.name for term in file.controller.observation if not term.size]:
            text = (
                f"The size of {open_names[0]} is what the network's width leaves over: "
                f"{self.controller.list_widths()}."
            )
            self.findings.append(note("term-size-from-width", text))

    def action_space(self, inner: Space) -> Space:
        return self.controller.action_space

    def observation(self, inputs: PolicyInputs) -> tuple[Parts, list[Stage]]:
        controller = self.controller
        sensors = inputs.observation(self.observation_space, {})
        is_remembered = any(term.name == "last_action" for term in controller.observation)
        start = {"last_action": np.zeros(len(controller.action.joints), np.float32)}
        last, self._remember = inputs.state(start if is_remembered else {})
        seen: Any = sensors | {(name,): x for name, x in last.items()}
        terms, history = Terms(controller), History(controller)
        for step in (terms, history):
            state, carry = inputs.state(step.initial_state())
            seen, next_state = step.build(seen, state)
            carry(next_state)
        parts, start_at = {}, 0
        for path, leaf in spaces.leaves(self._policy.preprocessing.space).items():
            size = math.prod(leaf.shape)
            part = seen if size == seen.shape[0] else stages.window(seen, 1, start_at, start_at + size)
            parts[path], start_at = part.reshape(leaf.shape).astype(leaf.dtype), start_at + size
        return parts, [terms.stage, history.stage] if history.depth else [terms.stage]

    def action(self, action: Parts, space: Space, inputs: PolicyInputs) -> tuple[Parts, list[Stage]]:
        count, targets = len(self.controller.action.joints), JointTargets(self.controller)
        if not isinstance(space, Box) or space.dtype != "float32" or math.prod(space.shape) != count:
            raise InputError(
                f"The controller drives {count} joints, but the network gives {spaces.describe(space)}. Pass "
                "the settings that belong to this network. Of several outputs, choose one with --set action=."
            )
        clipped = targets.clipped(action[()].reshape((count,)))
        self._remember({"last_action": clipped})
        return {(): targets.build(clipped)}, [targets.stage]

    def reference(self, inner: Reference) -> Reference:
        return with_controller(self.controller, inner, self._policy.preprocessing.space)

    def original(self, inner: Original, signature: Signature) -> Original:
        usual, sensors = usual_readings(self.controller), signature.having(Role.OBSERVATION)
        reading = [Witness.READING.value] * (inner.witness is not Witness.READING)
        return replace(
            inner,
            statistics={spec.name: usual[str(spec.path[0])] for spec in sensors if spec.path[0] in usual},
            example={},
            episode_length=max(inner.episode_length, History(self.controller).depth + 2),
            more_witnesses=[*reading, *inner.more_witnesses],
        )
