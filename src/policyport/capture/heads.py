"""Which part of a step's output is the action, and what --head puts on that of a bare network."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.spaces import Box, Constant, Discrete, KeyPath, Leaf, MultiDiscrete, Space
from policyport.frontends import trees
from policyport.frontends.step import Categorical, StepOutput
from policyport.processing.actions import ActionStep, Argmax, Rescale, Squash
from policyport.sources.base import LoadedPolicy, Options


@dataclass(frozen=True)
class ActionHead:
    space: Space  # of the exported action
    places: Mapping[KeyPath, KeyPath]  # where each of its leaves stands in the step's action
    steps: Sequence[ActionStep] = ()  # those of --head
    others: Sequence[KeyPath] = ()  # the rest of what a bare network returns, which become extra outputs
    constants: Mapping[str, Any] = field(default_factory=dict)  # what it returns that is no tensor

    def read(self, output: StepOutput, wanted: Collection[str]) -> StepOutput:
        """Flatten the action of `output` by path, and its extras with the standard ones that are `wanted`."""
        action = {path: spaces.pick(output.action, place) for path, place in self.places.items()}
        extras = {path: spaces.pick(output.action, path) for path in self.others} | trees.arrays(
            output.extras
        )
        if any(isinstance(step, Argmax) for step in self.steps):
            output = replace(output, q_values=action[()], distribution=Categorical(action[()]))
        standard = {(name,): x for name, x in output.standard_outputs().items() if name in wanted}
        return replace(output, action=action, extras=standard | extras)


def action_head(policy: LoadedPolicy, output: StepOutput, options: Options) -> ActionHead:
    """Decide what the action is, from the traced `output`. Raises InputError where --head does not fit."""
    whole = policy.action_space
    if not policy.is_bare:
        return ActionHead(whole, {path: path for path in spaces.leaves(whole)})
    root: KeyPath = ()
    space = whole
    if isinstance(whole, spaces.Dict) and "action" in whole.spaces:
        root, space = ("action",), whole.spaces["action"]
    places = {path: (*root, *path) for path in spaces.leaves(space)}
    if not places:
        raise InputError("The network returns no tensor as its action. Return one, or a dict with `action`.")
    beside = {path: leaf for path, leaf in spaces.walk(whole) if path[: len(root)] != root}
    head = ActionHead(
        space,
        places,
        others=[path for path, leaf in beside.items() if not isinstance(leaf, Constant)],
        constants={"_".join(map(str, at)): x.value for at, x in beside.items() if isinstance(x, Constant)},
    )
    kind, env_space = options.request.head, options.env.action_space if options.env else None
    if kind is None:
        return replace(head, space=_as_the_environment_has_it(space, env_space) if env_space else space)
    if len(places) > 1:
        raise InputError(
            f"--head {kind} needs one tensor, but the network returns {spaces.describe(space)}. "
            "Return a dict in which `action` is that tensor."
        )
    (place,) = places.values()
    space, steps = HEADS[kind](spaces.pick(output.action, place).shape, env_space)
    return replace(head, space=space, places={(): place}, steps=steps)


def _argmax(shape: tuple[int, ...], env_space: Space | None) -> tuple[Space, list[ActionStep]]:
    if not shape:
        raise InputError(
            "--head argmax needs one score per action, but the network returns one number. Leave it out."
        )
    start = np.zeros(shape[:-1], int)
    if isinstance(env_space, (Discrete, MultiDiscrete)) and env_space.shape == start.shape:
        start = env_space.low
    space = spaces.choices(shape[-1], start)
    return space, [Argmax(space)]


def _tanh(shape: tuple[int, ...], env_space: Space | None) -> tuple[Space, list[ActionStep]]:
    if (
        isinstance(env_space, Box)
        and env_space.shape == shape
        and np.isfinite([env_space.low, env_space.high]).all()
    ):
        return replace(env_space, dtype="float32"), [Squash(), Rescale(env_space)]
    return spaces.box(shape, low=-1, high=1), [Squash()]


HEADS = {"argmax": _argmax, "tanh": _tanh}


def _as_the_environment_has_it(space: Space, env_space: Space) -> Space:
    """A network that returns integers already acts in the environment's discrete space."""
    theirs = spaces.leaves(env_space)

    def adopt(path: KeyPath, leaf: Leaf) -> Space:
        wanted = theirs.get(path)
        if wanted is None or isinstance(wanted, Box):
            return leaf
        if leaf.dtype == "float32" and leaf.shape != wanted.shape:
            raise InputError(
                f"The network returns {spaces.describe(leaf)}, but the environment accepts "
                f"{spaces.describe(wanted)}. If those are Q-values or logits, pass --head argmax."
            )
        return wanted if np.prod(leaf.shape) == np.prod(wanted.shape) else leaf

    return spaces.map_leaves(space, adopt)
