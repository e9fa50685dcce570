"""A whole policy before it is traced: what it takes, what it gives, and how the original acts."""

from dataclasses import dataclass

import numpy as np

from policyport.capture.heads import ActionHead, action_head
from policyport.capture.reference import whole_reference
from policyport.capture.surroundings import Controlled, Surroundings
from policyport.capture.wrapped import Wrapped
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.reference import Reference
from policyport.contract.settings import ADD_ACTION_START, IGNORE_BOUNDS
from policyport.contract.signature import Role, Signature, TensorSpec, specs_of
from policyport.contract.spaces import Space
from policyport.sources.base import LoadedPolicy, Options


@dataclass(frozen=True)
class Outline:
    """Everything that can be known without the slow work of tracing, so that questions come before that."""

    policy: LoadedPolicy
    options: Options
    head: ActionHead
    around: Surroundings

    @property
    def action_space(self) -> Space:
        return self.around.action_space(self.head.space)

    @property
    def reference(self) -> Reference:
        return self.around.reference(whole_reference(self.policy, self.head, self.options.request.outputs))

    def as_recorded(self) -> Manifest:
        """Describe the tensors that a recording of this policy holds: no state, noise or extra output."""
        policy, observation_space = self.policy, self.around.observation_space
        inputs = list(specs_of(observation_space, "obs", Role.OBSERVATION))
        if policy.action_mask:
            inputs.append(TensorSpec("action_mask", Role.ACTION_MASK, "bool", (sum(policy.action_mask),)))
        inputs += [TensorSpec(role.value, role, "float32", ()) for role in policy.scalars]
        outputs = specs_of(self.action_space, "action", Role.ACTION)
        names = {spec.name for spec in (*inputs, *outputs)}
        renames = {old: new for old, new in self.options.request.rename.items() if old in names}
        signature = Signature(tuple(inputs), tuple(outputs)).renamed(renames)
        return Manifest(policy.provenance, signature, observation_space, self.action_space)


def outline(policy: LoadedPolicy, options: Options) -> Outline:
    """Put a policy into its surroundings. Raises InputError where it contradicts the options."""
    space = policy.preprocessing.space
    if options.obs_shape not in (None, *(leaf.shape for leaf in spaces.leaves(space).values())):
        raise InputError(
            f"--obs-shape is {options.obs_shape}, but the policy takes {spaces.describe(space)}. "
            "Correct it or leave it out."
        )
    around: Surroundings
    if options.controller:
        around = Controlled(policy, options.controller, options.facts)
    else:
        around = (
            Wrapped(policy, options.wrappers, options.facts) if options.wrappers else Surroundings(policy)
        )
    head = action_head(policy, options)
    _check_actions(head.space, options)
    return Outline(policy, options, head, around)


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
