"""What --train needs from a source: which weights may learn, the network's heads, and its own gradients."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir

from policyport.graph.builder import Builder, Tensor
from policyport.spec.errors import InputError
from policyport.spec.manifest import Manifest
from policyport.spec.signature import Role
from policyport.spec.spaces import Box, KeyPath, Leaf, Space, describe, leaves, nest
from policyport.spec.trace import Arrays
from policyport.spec.training import Autodiff, Head

if TYPE_CHECKING:
    from policyport.sources.pipeline import Preprocessor

_REPEATED = re.compile(r"/\d+$")  # how the builder renames a weight that it meets again
_INSTEAD = "--train imitation fits any feed-forward policy."
DISTRIBUTIONAL = (
    "Training fits the mean of this policy's return distribution, which is what its action follows. "
    "The distribution's spread is not kept up."
)


class Seen(NamedTuple):
    observation: Any  # nested, and as it is after the preprocessors
    action_mask: np.ndarray | None


@dataclass(frozen=True)
class Lesson:
    """One batch of a training step, in a framework's terms."""

    weights: Arrays
    target: Arrays
    seen: Seen
    after: Seen | None
    action: dict[KeyPath, np.ndarray]  # choices count from zero
    spaces: dict[KeyPath, Leaf]
    batch: Arrays  # for the rest: reward, discount, sample, log_prob, advantage and returns


Differentiate = Callable[[Lesson], tuple[float, Arrays]]


@dataclass(frozen=True)
class Offer:
    """What an adapter hands over. A parameter without a slope in the loss is left out later."""

    parameters: Sequence[str]  # initializers of the pipeline's graph
    heads: Mapping[Head, Tensor]
    framework: str = ""
    differentiate: Differentiate | None = None
    notes: tuple[str, ...] = ()

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {f"head {index}": x.astype(np.float32) for index, x in enumerate(self.heads.values())}

    def finished(
        self, graph: ir.Model, manifest: Manifest, steps: Sequence[Preprocessor], one_row_only: bool
    ) -> Learnable:
        parameters = [name for name in self.parameters if name in graph.graph.initializers]
        heads = {
            head: str(x.name)
            for head, x in zip(self.heads, list(graph.graph.outputs)[-len(self.heads) :], strict=True)
        }
        autodiff = _in_step_terms(self.differentiate, manifest, steps) if self.differentiate else None
        return Learnable(graph, parameters, heads, one_row_only, self.framework, autodiff, self.notes)


@dataclass(frozen=True)
class Learnable:
    """An offer, once its graph is finished."""

    graph: ir.Model  # with the heads as its last outputs, and no parameter folded away
    parameters: Sequence[str]
    heads: Mapping[Head, str]
    one_row_only: bool
    framework: str
    autodiff: Autodiff | None
    notes: tuple[str, ...]


def check_memoryless(has_state: bool) -> None:
    if has_state:
        raise InputError(
            "--train needs a feed-forward policy, but this one is recurrent: it carries state between steps, "
            "and a training step does not unroll it. If the state is only a frame stack, stack the frames "
            "in the environment instead."
        )


def check_q_learning(objective: str, space: Space, has_q_values: bool) -> None:
    if objective != "dqn":
        return
    if any(leaf.dtype == "float32" for leaf in leaves(space).values()):
        raise InputError(
            f"--train dqn needs discrete actions, but this policy's are continuous: {describe(space)}. "
            f"If those are Q-values, pass --head argmax. Otherwise, {_INSTEAD}"
        )
    if not has_q_values or len(leaves(space)) > 1:
        raise InputError(
            "--train dqn needs a policy whose action is the argmax of Q-values, and this one has none. "
            f"--train ppo fits an actor-critic, and {_INSTEAD}"
        )


def check_actor_critic(objective: str, has_critic: bool, hint: str = "") -> None:
    if objective == "ppo" and not has_critic:
        raise InputError(
            "--train ppo needs a Stable-Baselines3 or Tianshou actor-critic, but this policy has no "
            f"critic of state values. {hint}--train dqn fits a Q-network, and {_INSTEAD}"
        )


def check_heads(heads: Mapping[Head, Tensor], space: Space) -> None:
    for path, leaf in leaves(space).items():
        is_choice = not isinstance(leaf, Box)
        if ("scores" if is_choice else "action", *path) not in heads or not (
            is_choice or leaf.dtype == "float32"
        ):
            raise InputError(
                "--train found no scores behind this policy's discrete action, so nothing has a slope. "
                "Have the network return the scores, and pass --head argmax."
            )


def adopt_parameters(builder: Builder, name_of: Callable[[str], str | None]) -> list[str]:
    """Give each parameter one initializer, under its own name. `name_of` gives None for other constants."""
    initializers, adopted = builder.graph.initializers, dict[str, ir.Value]()
    for key, value in list(initializers.items()):
        name = name_of(key) or name_of(_REPEATED.sub("", key))
        if name is not None and value.dtype == ir.DataType.FLOAT:
            del initializers[key]
            if adopted.setdefault(name, value) is not value:
                value.replace_all_uses_with(adopted[name])
    for name, value in adopted.items():
        value.name = name
        builder.graph.register_initializer(value)
    return list(adopted)


def _in_step_terms(
    differentiate: Differentiate, manifest: Manifest, steps: Sequence[Preprocessor]
) -> Autodiff:
    signature, spaces = manifest.signature, leaves(manifest.action_space)

    def seen(batch: Arrays, prefix: str) -> Seen:
        parts = {spec.path: batch[prefix + spec.name].copy() for spec in signature.having(Role.OBSERVATION)}
        masks = [batch[prefix + spec.name] for spec in signature.having(Role.ACTION_MASK)]
        observation = nest(manifest.observation_space, parts)
        for step in steps:
            observation, _ = step.apply(observation, None)
        return Seen(observation, masks[0] if masks else None)

    def autodiff(weights: Arrays, target: Arrays, batch: Arrays) -> tuple[float, Arrays]:
        action = {
            spec.path: batch[spec.name] - (0 if spec.dtype == "float32" else spaces[spec.path].low)
            for spec in signature.having(Role.ACTION)
            if spec.name in batch
        }
        after = seen(batch, "next_") if f"next_{signature.inputs[0].name}" in batch else None
        return differentiate(Lesson(weights, target, seen(batch, ""), after, action, spaces, batch))

    return autodiff
