"""What --train adds to a captured policy: the heads that the losses read, and the original's gradients."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from policyport.capture import choosing, reference
from policyport.capture.heads import ActionHead
from policyport.capture.inputs import PolicyInputs
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import Box, KeyPath, Leaf, Space
from policyport.contract.trace import Arrays
from policyport.contract.training import Autodiff, Head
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
from policyport.sources.base import LoadedPolicy
from policyport.steps.actions import ActionStep, Clip
from policyport.steps.preprocessing import Preprocessing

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
    objective: str, policy: LoadedPolicy, head: ActionHead, traced: TracedStep, inputs: PolicyInputs
) -> TrainingHeads:
    """Add the heads of `objective` to the graph. Raises InputError where the policy cannot learn by it."""
    _check_memoryless(inputs)
    output, steps = head.read(traced.output, ()), (*policy.action_steps, *head.steps)

    def heads_of(
        output: StepOutput, scores_of: Callable[..., Any], take: Callable[..., Any]
    ) -> dict[Head, Any]:
        choices = output.choices(prefer_q_values=objective == "dqn")
        heads: dict[Head, Any] = {}
        for path, leaf in spaces.leaves(head.space).items():
            if leaf.dtype == "float32":
                action = output.action[path]
                for step in _without_last_clip(steps, path, leaf):
                    action = take(step, action, path)
                heads[("action", *path)] = action
            elif path in choices:
                heads[("scores", *path)] = scores_of(choices[path], output.allowed, as_logits=True)
        if objective == "ppo" and isinstance(output.distribution, Gaussian):
            heads |= {("mean",): output.distribution.mean, ("std",): output.distribution.std}
        return heads | {("value",): output.value} if objective == "ppo" else heads

    shaped = dict(output.action)
    shaped |= {
        at: shaped[at].reshape(x.shape) for at, x in spaces.leaves(head.space).items() if x.dtype == "float32"
    }
    shown = heads_of(
        replace(output, action=shaped), choosing.scores_of, lambda step, *given: step.build(*given)
    )
    inner = _inner_scores(output, head.space, shown) if policy.is_bare else {}
    _check_fits(objective, head.space, shown | inner, has_q_values=output.q_values is not None or bool(inner))
    tensors = {name: _shaped(name, x.astype(np.float32), head.space) for name, x in (shown | inner).items()}

    def eager_heads(output: StepOutput, library: Any) -> dict[Head, Any]:
        found = heads_of(
            head.read(output, ()),
            partial(reference.scores_of, library=library),
            lambda step, *given: step.apply(*given, library),
        )
        return {name: library.reshape(x, (-1, *tensors[name].shape)) for name, x in found.items()}

    if traced.trainable is None:
        return TrainingHeads(
            tensors,
            list(dict.fromkeys(layer_parameters(inputs.builder.graph))),
            None,
            [note("trained-layers", _FOUND_IN_GRAPH)],
        )
    original = traced.trainable(inputs.builder, objective, eager_heads)
    findings = [note("distributional-training", _DISTRIBUTIONAL)] if policy.is_distributional else []
    # The library does not show scores that only the graph has laid bare.
    return TrainingHeads(tensors, original.parameters, None if inner else original, findings)


def autodiff_of(original: TrainableNetwork, manifest: Manifest, preprocessing: Preprocessing) -> Autodiff:
    """Let the original differentiate batches that are given by the names of the signature."""
    signature, leaves = manifest.signature, spaces.leaves(manifest.action_space)

    def step_input(arrays: Arrays, prefix: str) -> StepInput:
        parts = {x.path: arrays[prefix + x.name].copy() for x in signature.having(Role.OBSERVATION)}
        observation, _ = preprocessing.apply(spaces.nest(manifest.observation_space, parts), None)
        masks = (arrays[prefix + x.name] for x in signature.having(Role.ACTION_MASK))
        return StepInput(observation, action_mask=next(masks, None))

    def autodiff(weights: Arrays, target: Arrays, arrays: Arrays) -> tuple[float, Arrays]:
        action = {
            x.path: arrays[x.name] - (0 if x.dtype == "float32" else leaves[x.path].low)
            for x in signature.having(Role.ACTION)
            if x.name in arrays
        }
        following = step_input(arrays, "next_") if f"next_{signature.inputs[0].name}" in arrays else None
        batch = TrainingBatch(weights, target, step_input(arrays, ""), following, action, leaves, arrays)
        return original.loss_and_gradients(batch)

    return autodiff


def _without_last_clip(steps: Sequence[ActionStep], path: KeyPath, leaf: Leaf) -> Iterator[ActionStep]:
    """Leave out a clip that only enforces the bounds of the space, since it would stop the gradient."""
    for at, step in enumerate(steps):
        if isinstance(step, Clip):
            own = spaces.leaves(step.space)[path]
            bounds = np.array([own.low, own.high])
            for later in steps[at + 1 :]:
                bounds = later.apply(bounds, path, np)
            if np.allclose(bounds, [leaf.low, leaf.high]):
                continue
        yield step


def _inner_scores(output: StepOutput, space: Space, shown: Collection[Head]) -> dict[Head, Tensor]:
    found = {
        ("scores", *path): scores_behind(output.action[path], leaf.shape)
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
            "and a training step does not unroll it. If the state is only a frame stack, stack the frames "
            "in the environment instead."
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
