"""What --train adds to a captured policy: the heads that the losses read, and the original's gradients."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from policyport.capture.choosing import original_scores, scores_of
from policyport.capture.heads import ActionHead
from policyport.capture.inputs import PolicyInputs
from policyport.capture.outline import Outline
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import Box, KeyPath, Leaf, Space
from policyport.contract.trace import Arrays
from policyport.contract.training import Autodiff, Head
from policyport.frontends import trees
from policyport.frontends.step import (
    Gaussian,
    StepInput,
    StepOutput,
    TracedStep,
    TrainableNetwork,
    TrainingBatch,
)
from policyport.graph.builder import Tensor
from policyport.graph.parameters import layer_parameters, scores_behind
from policyport.steps.actions import Clip
from policyport.steps.base import Originals, State, Step, Tree
from policyport.steps.wrappers.stepping import LEAVE, WrapperStep

_INSTEAD = "--train imitation fits any feed-forward policy."
_DISTRIBUTIONAL = (
    "Training fits the mean of this policy's return distribution, which is what its action follows. "
    "The distribution's spread is not kept up."
)
_FOUND_IN_GRAPH = (
    "The source does not say which of its constants are parameters. Those of its dense, convolutional, "
    "embedding and normalising layers learn: `layout` in policy.json lists them."
)


@dataclass(frozen=True)
class TrainingHeads:
    tensors: Mapping[Head, Tensor]
    parameters: Sequence[str]  # the initializers that may learn
    original: TrainableNetwork | None  # where its library can differentiate the heads
    findings: Sequence[Finding]
    choices: np.ndarray | None  # the action of each, where a wrapper turns the policy's choice into another


def with_inner_choices(head: ActionHead, output: StepOutput) -> ActionHead:
    """Count a plain integer as a choice, where a bare network makes it by an argmax."""

    def counted(path: KeyPath, leaf: Leaf) -> Leaf:
        is_integer = isinstance(leaf, Box) and leaf.dtype == "int32"
        scores = (
            scores_behind(spaces.pick(output.action, head.places[path]), leaf.shape) if is_integer else None
        )
        return spaces.choices(np.full(leaf.shape, scores.shape[-1])) if scores else leaf

    return replace(head, space=spaces.map_leaves(head.space, counted))


def training_heads(
    objective: str, outline: Outline, traced: TracedStep, inputs: PolicyInputs
) -> TrainingHeads:
    """Add the heads of `objective` to the graph. Raises InputError where the policy cannot learn by it."""
    _check_memoryless(inputs)
    policy, head, space = outline.policy, outline.head, outline.action_space
    output = head.read(traced.output, ())
    table = _actions_by_choice(outline)
    continuous = [path for path, leaf in spaces.leaves(space).items() if leaf.dtype == "float32"]
    fitted = continuous if objective == "imitation" and table is None else []
    if (
        objective == "imitation"
        and table is None
        and not outline.keeps_choices
        and len(continuous) < len(spaces.leaves(space))
    ):
        raise InputError(
            f"--train imitation finds no gradient through a wrapper that makes choices of numbers. {LEAVE}"
        )
    steps = _without_last_clip(outline.steps, space) if fitted else []

    def heads_of(output: StepOutput, scores_of: Callable[..., Any], action: Tree) -> dict[Head, Any]:
        choices = output.choices(prefer_q_values=objective == "dqn")
        heads: dict[Head, Any] = {("action", *path): spaces.pick(action, path) for path in fitted}
        for path, leaf in spaces.leaves(head.space).items():
            if leaf.dtype != "float32" and path in choices:
                heads[("scores", *path)] = scores_of(choices[path], output.allowed, as_logits=True)
        if objective == "ppo" and isinstance(output.distribution, Gaussian):
            heads |= {("mean",): output.distribution.mean, ("std",): output.distribution.std}
        return heads | {("value",): output.value} if objective == "ppo" else heads

    action = policy.shaped(output.action)
    for step in steps[::-1]:
        action = step.act(action, State())
    shown = heads_of(output, scores_of, action)
    inner = _inner_scores(output, head.space, shown) if policy.is_bare else {}
    _check_fits(objective, head.space, shown | inner, has_q_values=output.q_values is not None or bool(inner))
    tensors = {name: _shaped(name, x.astype(np.float32), head.space) for name, x in (shown | inner).items()}

    def eager_heads(output: StepOutput, library: Any) -> dict[Head, Any]:
        output = head.read(output, ())
        action = Originals(steps).act(output.action, library)
        found = heads_of(output, partial(original_scores, library=library), action)
        return {name: library.reshape(x, (-1, *tensors[name].shape)) for name, x in found.items()}

    if traced.trainable is None:
        return TrainingHeads(
            tensors,
            list(dict.fromkeys(layer_parameters(inputs.builder.graph))),
            None,
            [note("trained-layers", _FOUND_IN_GRAPH)],
            table,
        )
    original = traced.trainable(inputs.builder, objective, eager_heads)
    findings = [note("distributional-training", _DISTRIBUTIONAL)] if policy.is_distributional else []
    # The library does not show scores that only the graph has laid bare, and cannot follow a wrapper's numpy.
    is_hidden = inner or (fitted and any(isinstance(step, WrapperStep) and step.acts for step in steps))
    return TrainingHeads(tensors, original.parameters, None if is_hidden else original, findings, table)


def _actions_by_choice(outline: Outline) -> np.ndarray | None:
    """Ask the wrappers about each of the policy's choices, if they turn those into other actions."""
    own = outline.head.space
    if outline.keeps_choices or all(leaf.dtype == "float32" for leaf in spaces.leaves(own).values()):
        return None
    if not (isinstance(own, spaces.Discrete) and isinstance(outline.action_space, Leaf)):
        raise InputError(
            f"--train follows a single choice through wrappers to a single action, but they take "
            f"{spaces.describe(own)} and give {spaces.describe(outline.action_space)}. {LEAVE}"
        )
    actions = Originals(outline.outer_steps).act(own.start + np.arange(own.n))
    return actions.reshape(own.n, *outline.action_space.shape)


def autodiff_of(
    original: TrainableNetwork, manifest: Manifest, outline: Outline, table: np.ndarray | None
) -> Autodiff:
    """Let the original differentiate batches that are given by the names of the signature."""
    signature = manifest.signature
    leaves = spaces.leaves(manifest.action_space if table is None else outline.head.space)

    def own_action(action: np.ndarray, leaf: Leaf) -> np.ndarray:
        if table is not None:
            return (
                np.square(action[:, np.newaxis] - table)
                .reshape(len(action), len(table), -1)
                .sum(-1)
                .argmin(1)
            )
        return action if leaf.dtype == "float32" else action - leaf.low

    def step_input(arrays: Arrays, prefix: str) -> StepInput:
        parts = {x.path: arrays[prefix + x.name].copy() for x in signature.having(Role.OBSERVATION)}
        observation = Originals(outline.steps).observe(spaces.nest(manifest.observation_space, parts))
        masks = (arrays[prefix + x.name] for x in signature.having(Role.ACTION_MASK))
        return StepInput(observation, action_mask=next(masks, None))

    def autodiff(
        weights: Arrays, target: Arrays, arrays: Arrays, settings: Mapping[str, float]
    ) -> tuple[float, Arrays]:
        action = {
            x.path: own_action(arrays[x.name], leaves[x.path])
            for x in signature.having(Role.ACTION)
            if x.name in arrays
        }
        following = step_input(arrays, "next_") if f"next_{signature.inputs[0].name}" in arrays else None
        batch = TrainingBatch(
            weights, target, step_input(arrays, ""), following, action, leaves, settings, arrays
        )
        return original.loss_and_gradients(batch)

    return autodiff


def _without_last_clip(steps: Sequence[Step], space: Space) -> list[Step]:
    """Leave out a clip that only enforces the bounds of `space`, since it would stop the gradient."""

    def bounds(space: Space) -> Tree:
        return spaces.nest(space, {at: np.array([x.low, x.high]) for at, x in spaces.leaves(space).items()})

    def is_last_clip(place: int, step: Step) -> bool:
        if isinstance(step, WrapperStep) and step.name == "ClipAction":
            step = Clip(step.action_space(space))
        if not isinstance(step, Clip):
            return False
        reached, wanted = (
            trees.arrays(Originals(steps[:place]).act(bounds(step.space))),
            trees.arrays(bounds(space)),
        )
        return all(np.allclose(reached[path], x) for path, x in wanted.items())

    return [step for place, step in enumerate(steps) if not is_last_clip(place, step)]


def _inner_scores(output: StepOutput, space: Space, shown: Collection[Head]) -> dict[Head, Tensor]:
    found = {
        ("scores", *path): scores_behind(spaces.pick(output.action, path), leaf.shape)
        for path, leaf in spaces.leaves(space).items()
        if leaf.dtype != "float32" and ("scores", *path) not in shown
    }
    return {name: scores for name, scores in found.items() if scores}


def _shaped(name: Head, x: Tensor, space: Space) -> Tensor:
    return x.reshape((*spaces.leaves(space)[name[1:]].shape, x.shape[-1])) if name[0] == "scores" else x


def _check_memoryless(inputs: PolicyInputs) -> None:
    if any(spec.role in (Role.STATE, Role.REWARD) for spec in inputs.by_spec):
        raise InputError(
            "--train needs a feed-forward policy, but this one is recurrent: it carries state between steps, "
            "and a training step does not unroll it. If the state is only that of wrappers, such as a frame "
            "stack, apply them yourself and pass --wrappers leave."
        )


def _check_fits(objective: str, space: Space, heads: Mapping[Head, Any], has_q_values: bool) -> None:
    leaves = spaces.leaves(space)
    if objective == "dqn" and any(leaf.dtype == "float32" for leaf in leaves.values()):
        raise InputError(
            f"--train dqn needs discrete actions, but this policy's are continuous: "
            f"{spaces.describe(space)}. If those are Q-values, pass --head argmax. Otherwise, {_INSTEAD}"
        )
    if objective == "dqn" and (not has_q_values or len(leaves) > 1):
        raise InputError(
            "--train dqn needs a policy whose action is the argmax of Q-values, and this one has none. "
            f"--train ppo fits an actor-critic, and {_INSTEAD}"
        )
    if objective == "ppo" and heads["value",] is None:
        raise InputError(
            "--train ppo needs an actor-critic, but this policy has no critic of state values. "
            f"--train dqn fits a Q-network, and {_INSTEAD}"
        )
    if objective == "ppo" and not heads.keys() & {("mean",), ("scores",)}:
        raise InputError(f"--train ppo covers Normal, Categorical and Bernoulli, and no other. {_INSTEAD}")
    if any(leaf.dtype != "float32" and ("scores", *path) not in heads for path, leaf in leaves.items()):
        raise InputError(
            "--train found no scores behind this policy's discrete action, so nothing has a gradient. "
            "Have the network return the scores, and pass --head argmax."
        )
