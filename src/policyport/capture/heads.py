"""Which part of a step's output is the action, and what --head puts on that of a bare network."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from policyport.capture.chunking import asked_chunking
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.settings import (
    ACTION,
    ACTION_BOUNDS,
    ACTION_BRANCHES,
    ADD_ACTION_START,
    YES_OR_NO,
    action_box,
)
from policyport.contract.spaces import Box, Constant, Discrete, KeyPath, Leaf, MultiDiscrete, Space
from policyport.frontends import trees
from policyport.frontends.step import Categorical, StepOutput
from policyport.sources.base import LoadedPolicy, Options
from policyport.steps.actions import Argmax, Clip, Offset, Rescale, Squash
from policyport.steps.base import Step

# The keys of a dict that name something other than a part of the action.
_NO_ACTION = re.compile(
    r"""value|critic|(^|[^a-z])(
        v|vf|vals?|vpred|baseline|q|qf|adv|advantages?
        |mu|mean|loc|scale|(log_?)?(std|sigma|var)|logits|(log_?)?(p|pi|probs?)|neglogp(acs)?|entropy
        |state|hidden|memory|features?|latent|aux|info|extras?
        |out(put)?s?|dense|lambda|activation|identity|tf  # as Keras and TensorFlow name what has no name
    )([^a-z]|$)""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class ActionHead:
    space: Space  # of the policy's action
    steps: Sequence[Step] = ()  # those of --head, or the start of the space, in the order that it meets them
    # For a bare network: where each part of the action stands in what it returns, the other tensors there,
    # which become extra outputs, and what it returns that is no tensor.
    places: Mapping[KeyPath, KeyPath] = field(default_factory=dict)
    others: Sequence[KeyPath] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)

    def read(self, output: StepOutput, wanted: Collection[str]) -> StepOutput:
        """Pick out the action of `output`, and join its extras by path with the `wanted` standard ones."""
        extras = {path: spaces.pick(output.action, path) for path in self.others} | trees.arrays(
            output.extras
        )
        if self.places:
            parts = {path: spaces.pick(output.action, place) for path, place in self.places.items()}
            output = replace(output, action=spaces.nest(self.space, parts))
        if argmax := next((step for step in self.steps if isinstance(step, Argmax)), None):
            scores = output.action
            output = replace(output, q_values=scores, distribution=Categorical(scores, argmax.branches))
        standard = {(name,): x for name, x in output.standard_outputs().items() if name in wanted}
        return replace(output, extras=standard | extras)


def action_head(policy: LoadedPolicy, options: Options) -> ActionHead:
    """Decide what the action is. Raises InputError where --head does not fit."""
    whole = policy.action_space
    if not policy.is_bare:
        head = ActionHead(whole)
        return _with_start_settled(head, options.facts) if policy.counts_from_zero else head
    parts = dict(_parts(whole))
    root = policy.action_at or _action_among(parts, options)
    space = parts[root]
    places = {path: (*root, *path) for path in spaces.leaves(space)}
    if not places:
        raise InputError("The network returns no tensor as its action. Return one, or a dict with `action`.")
    beside = {path: leaf for path, leaf in spaces.walk(whole) if path[: len(root)] != root}
    head = ActionHead(
        space,
        places=places,
        others=[path for path, leaf in beside.items() if not isinstance(leaf, Constant)],
        constants={"_".join(map(str, at)): x.value for at, x in beside.items() if isinstance(x, Constant)},
    )
    if (chunking := asked_chunking(space, options)) is None:
        return _with_asked_head(head, options)
    head = _with_asked_head(replace(head, space=chunking.action), options)
    (action,) = spaces.leaves(head.space).values()
    return replace(head, steps=[*head.steps, *chunking.steps(action)])


def _with_asked_head(head: ActionHead, options: Options) -> ActionHead:
    kind, env_space = options.request.head, options.env.action_space if options.env else None
    for setting, kinds in ((ACTION_BOUNDS, ("clip", "rescale", "tanh")), (ACTION_BRANCHES, ("argmax",))):
        if setting.name in options.settings and kind not in kinds:
            raise InputError(
                f"--set {setting.name} goes with --head {' or '.join(kinds)}. Pass that, or leave it out."
            )
    if kind is None:
        return replace(head, space=_as_the_environment_has_it(head.space, env_space)) if env_space else head
    if len(head.places) > 1:
        raise InputError(
            f"--head {kind} needs one tensor, but the action is {spaces.describe(head.space)}. Say which "
            f"with --set action=, one of: {', '.join(map(_spelled, head.places.values()))}."
        )
    (place,), (leaf,) = head.places.values(), spaces.leaves(head.space).values()
    space, steps = HEADS[kind](leaf.shape, env_space, options.facts)
    return replace(head, space=space, places={(): place}, steps=steps)


def _with_start_settled(head: ActionHead, facts: Facts) -> ActionHead:
    if not any(leaf.low.any() for leaf in spaces.leaves(head.space).values() if not isinstance(leaf, Box)):
        return head
    where = (
        f"The framework ignores the start of {spaces.describe(head.space)}, and sent choices that count from "
        "0 all through training. With false, so does the export. Say true only if your own code added the "
        "start."
    )
    if facts.settle(ADD_ACTION_START, where, "false", YES_OR_NO):
        return replace(head, steps=[Offset(head.space)])
    return replace(head, space=spaces.from_zero(head.space))


def _action_among(parts: Mapping[KeyPath, Space], options: Options) -> KeyPath:
    """Find which of the `parts` of a bare network's output is the action. The empty path is all of it."""
    whole, by_name = parts[()], {_spelled(path): path for path in parts if path}
    if ACTION.name not in options.settings:
        if ("action",) in parts:
            return ("action",)
        if _is_all_action(whole, options):
            return ()
    elif not by_name:
        raise InputError(f"The network returns one tensor, so {ACTION} names nothing. Leave it out.")
    tensors = spaces.leaves(whole)
    likely = [path for path, leaf in tensors.items() if not _is_one_float(leaf)]
    usual = "all" if _are_named_as_actions(tensors) else _spelled(likely[0]) if len(likely) == 1 else None
    where = (
        f"It returns {spaces.describe(whole)}: see its forward pass. With `all`, every part is the action."
    )
    by_name = {name: path for name, path in by_name.items() if spaces.leaves(parts[path])}
    return by_name.get(options.facts.choose(ACTION, [*dict.fromkeys([*by_name, "all"])], where, usual), ())


def _is_all_action(whole: Space, options: Options) -> bool:
    """Whether the network returns one tensor, or several that the environment or their keys show to act."""
    tensors = spaces.leaves(whole)
    if len(tensors) < 2:
        return True
    if options.request.head or options.controller:
        return False
    if options.env:
        return tensors.keys() == spaces.leaves(options.env.action_space).keys()
    return _are_named_as_actions(tensors) and not any(map(_is_one_float, tensors.values()))


def _are_named_as_actions(paths: Collection[KeyPath]) -> bool:
    return all(path and isinstance(path[0], str) and not _NO_ACTION.search(_spelled(path)) for path in paths)


def _is_one_float(leaf: Leaf) -> bool:
    """As a value, a log-probability and an entropy are, whatever they are called."""
    return leaf.dtype == "float32" and leaf.low.size == 1


def _parts(space: Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Space]]:
    yield path, space
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _parts(part, (*path, key))


def _spelled(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _argmax(shape: tuple[int, ...], env_space: Space | None, facts: Facts) -> tuple[Space, list[Step]]:
    if not shape:
        raise InputError(
            "--head argmax needs one score per action, but the network returns one number. Leave it out."
        )
    if branches := ACTION_BRANCHES.read(facts.given):
        if shape != (sum(branches),):
            raise InputError(
                f"action_branches add up to {sum(branches)}, but the network returns {shape}. Give the "
                "number of choices of each part of the action."
            )
        env_space = env_space or spaces.choices(branches)
    if isinstance(env_space, MultiDiscrete) and shape == (env_space.nvec.sum(),):
        return env_space, [Argmax(env_space, tuple(env_space.nvec.ravel().tolist()))]
    start = np.zeros(shape[:-1], int)
    if isinstance(env_space, (Discrete, MultiDiscrete)) and env_space.shape == start.shape:
        start = env_space.low
    space = spaces.choices(shape[-1], start)
    return space, [Argmax(space)]


def _tanh(shape: tuple[int, ...], env_space: Space | None, facts: Facts) -> tuple[Space, list[Step]]:
    space = _bounds(shape, env_space, facts)
    if space and np.isfinite([space.low, space.high]).all():
        return space, [Squash(), Rescale(space)]
    return spaces.box(shape, low=-1, high=1), [Squash()]


def _clip(shape: tuple[int, ...], env_space: Space | None, facts: Facts) -> tuple[Space, list[Step]]:
    space = _needed_bounds("clip", shape, env_space, facts)
    return space, [Clip(space)]


def _rescale(shape: tuple[int, ...], env_space: Space | None, facts: Facts) -> tuple[Space, list[Step]]:
    space = _needed_bounds("rescale", shape, env_space, facts)
    return space, [Clip(spaces.box(shape, low=-1, high=1), "[-1, 1]"), Rescale(space)]


def _bounds(shape: tuple[int, ...], env_space: Space | None, facts: Facts) -> Box | None:
    if given := ACTION_BOUNDS.read(facts.given):
        return action_box(shape, given)
    if isinstance(env_space, Box) and env_space.shape == shape:
        return replace(env_space, dtype="float32")
    return None


def _needed_bounds(kind: str, shape: tuple[int, ...], env_space: Space | None, facts: Facts) -> Box:
    """A clip needs at least one finite bound, and a rescaling all of them."""
    suffices = np.any if kind == "clip" else np.all
    if (space := _bounds(shape, env_space, facts)) and suffices(np.isfinite([space.low, space.high])):
        return space
    needs = f"--head {kind} needs bounds for an action of shape {shape}"
    if ACTION_BOUNDS.name in facts.given:
        raise InputError(f"{needs}. Give finite ones, like {ACTION_BOUNDS}.")
    found = f"the environment accepts {spaces.describe(env_space)}" if env_space else "no --env shows them"
    return action_box(shape, facts.settle(ACTION_BOUNDS, f"{needs}, but {found}.", "-1,1"))


HEADS = {"argmax": _argmax, "tanh": _tanh, "clip": _clip, "rescale": _rescale}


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
