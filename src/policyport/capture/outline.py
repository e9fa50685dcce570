"""A whole policy before it is traced: its steps, what it takes and gives, and how the original acts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from policyport.capture.choosing import original_scores
from policyport.capture.heads import ActionHead, action_head
from policyport.contract import spaces
from policyport.contract.controller import Controller
from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.reference import ReferenceInput, ReferenceOutput
from policyport.contract.settings import ADD_ACTION_START, IGNORE_BOUNDS
from policyport.contract.signature import CHUNK, Role, Signature, TensorSpec, specs_of
from policyport.contract.spaces import Space
from policyport.contract.training import FORBIDDEN
from policyport.frontends import trees
from policyport.frontends.step import StepOutput
from policyport.robots.step import ControllerStep
from policyport.sources.base import LoadedPolicy, Options
from policyport.steps.base import Originals, Step
from policyport.steps.chunks import PLANNED, ActionQueue, plan_outputs
from policyport.steps.observations import Conform
from policyport.steps.wrappers.stepping import LEAVE


@dataclass(frozen=True)
class Outline:
    """Everything that can be known without the slow work of tracing, so that questions come before that."""

    policy: LoadedPolicy
    options: Options
    head: ActionHead
    observation_space: Space
    outer_steps: Sequence[Step]  # the wrappers and the controller, of which the source knows nothing
    controller: Controller | None

    @cached_property
    def added_steps(self) -> list[Step]:
        """List the steps outside the source's own way of acting, in the order that an observation meets."""
        return [*self.outer_steps, *self.policy.preprocessing.steps, *self.head.steps[::-1]]

    @property
    def steps(self) -> list[Step]:
        return [*self.added_steps, *self.policy.steps[::-1]]

    @property
    def action_space(self) -> Space:
        return reduce(lambda space, step: step.action_space(space), self.outer_steps[::-1], self.head.space)

    @cached_property
    def keeps_choices(self) -> bool:
        """Say whether a discrete action is still the best of the policy's scores once it is out."""
        return not (self.queue or any(step.stages_out for step in self.outer_steps))

    @cached_property
    def queue(self) -> ActionQueue | None:
        return next((step for step in self.steps if isinstance(step, ActionQueue)), None)

    @property
    def samples(self) -> bool:
        return self.options.request.sample or self.policy.needs_noise

    def reference(self, query: ReferenceInput) -> ReferenceOutput:
        """Act as the whole original does. No graph op is shared with the export."""
        earlier, given = query.state or (None, StepOutput())
        steps = Originals(self.added_steps, earlier)
        observation = steps.observe(query.observation, query.taken)
        queued = next((memory for memory in steps.memories if PLANNED in memory), None)
        if queued is None or queued[PLANNED].all():
            given = self.policy.reference(replace(query, observation=observation, state=given.next_state))
        output = trees.map_arrays(trees.as_numpy, replace(given, next_state=None))
        output = self.head.read(output, self.options.request.outputs)
        choices = output.choices() if self.keeps_choices else {}
        scores = {path: original_scores(choice, output.allowed, np) for path, choice in choices.items()}
        action, memories = steps.act(output.action), zip(self.added_steps, steps.memories, strict=True)
        of_steps: dict[spaces.KeyPath, np.ndarray] = {
            (name,): memory[name] for step, memory in memories for name in step.extra_outputs
        }
        return ReferenceOutput(
            action,
            (steps, given),
            {**output.extras, **of_steps, **(plan_outputs(queued) if queued else {})},
            {path: np.where(x <= FORBIDDEN / 2, -np.inf, x) for path, x in scores.items()},
        )

    def as_recorded(self) -> Manifest:
        """Describe the tensors that a recording of this policy holds: no state, noise or extra output."""
        policy, inputs = self.policy, specs_of(self.observation_space, "obs", Role.OBSERVATION)
        if policy.action_mask:
            inputs.append(TensorSpec("action_mask", Role.ACTION_MASK, "bool", (sum(policy.action_mask),)))
        inputs += [TensorSpec(role.value, role, "float32", ()) for role in policy.scalars]
        outputs = specs_of(self.action_space, "action", Role.ACTION)
        names = {spec.name for spec in (*inputs, *outputs)}
        renames = {old: new for old, new in self.options.request.rename.items() if old in names}
        signature = Signature(tuple(inputs), tuple(outputs)).renamed(renames)
        return Manifest(policy.provenance, signature, self.observation_space, self.action_space)


def outline(policy: LoadedPolicy, options: Options) -> Outline:
    """Put a policy inside its controller and wrappers. Raises InputError where they contradict it."""
    space, wrappers = policy.preprocessing.space, options.wrappers
    if options.obs_shape not in (None, *(leaf.shape for leaf in spaces.leaves(space).values())):
        raise InputError(
            f"--obs-shape is {options.obs_shape}, but the policy takes {spaces.describe(space)}. "
            "Correct it or leave it out."
        )
    steps, controller = list[Step](), None
    if options.controller:
        if policy.action_mask or policy.scalars:
            raise InputError(
                "This policy takes more than an observation, so no controller fits it. Leave it out."
            )
        controller = options.controller.fitted(space, options.facts)
        steps, space = [ControllerStep(controller, space)], controller.observation_space
    if wrappers.observation_space:
        steps, space = [Conform(space), *steps], wrappers.observation_space
    if any(step.stages_out for step in wrappers.steps) and (policy.action_mask or policy.observation_masks):
        raise InputError(
            f"This policy's mask counts its own actions, which a wrapper turns into others. {LEAVE}"
        )
    head = action_head(policy, options)
    _check_actions(head.space, options)
    whole = Outline(policy, options, head, space, [*wrappers.steps, *steps], controller)
    if options.request.train and whole.queue:
        raise InputError("--train needs a policy that gives one action at a time, not chunks. Leave it out.")
    if CHUNK in options.request.outputs and any(step.stages_out for step in whole.outer_steps):
        raise InputError(
            "A wrapper or a controller changes each action as it is played, so a chunk would hold others "
            "than the environment takes. Leave out --outputs chunk, or apply those yourself."
        )
    return whole


def _check_actions(space: Space, options: Options) -> None:
    if (env := options.env) is None:
        return
    is_open = ADD_ACTION_START.name in options.facts.open
    env.check_actions(space, ignores_start=is_open or ADD_ACTION_START.read(options.settings) is False)
    if IGNORE_BOUNDS.read(options.settings):
        return
    theirs = spaces.leaves(env.action_space)
    for path, ours in spaces.leaves(space).items():
        are_bounded = all(
            isinstance(x, spaces.Box) and np.all(spaces.has_range(x)) for x in (ours, theirs[path])
        )
        if are_bounded and not spaces.same_bounds(ours, theirs[path]):
            raise env.other_bounds("accepts", theirs[path], "gives", ours)
