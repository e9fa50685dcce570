"""--train for a source that is only a network, whose outputs are already its heads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.graph.builder import IR_VERSION, Tensor, op
from policyport.graph.tidy import tidy
from policyport.sources.learning import Offer, check_actor_critic, check_q_learning
from policyport.sources.pipeline import Acted, Pipeline
from policyport.spec.spaces import Box, Discrete, KeyPath, Leaf, MultiDiscrete, Space, leaves, map_leaves
from policyport.spec.training import Head

_REARRANGING = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose")
# The inputs of each kind of layer that are its parameters.
_PARAMETERS = {
    "MatMul": (1,),
    "PRelu": (1,),
    "Gather": (0,),
    **dict.fromkeys(("Gemm", "Conv", "ConvTranspose", "BatchNormalization", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), (1, 2)),
}
_GUESSED = (
    "The source does not say which of its constants are parameters. Those of its dense, convolutional, "
    "embedding and normalising layers learn: `layout` in policy.json lists them."
)


@dataclass(frozen=True)
class Bare:
    """How a network's outputs became its action."""

    heads: dict[Head, Tensor]
    root: KeyPath  # where the action stands among the outputs
    space: Space


# An adapter's own way to make the offer, where its framework knows its parameters and can differentiate.
Teach = Callable[[Bare], Offer]


def offer_network(
    pipeline: Pipeline, acted: Acted, root: KeyPath, space: Space, teach: Teach | None
) -> Offer:
    heads = {("scores", *path): scores for path, scores in acted.scores.items()}
    for path, leaf in leaves(space).items():
        if leaf.dtype == "float32":
            heads[("action", *path)] = acted.action[path].astype("float32").reshape(leaf.shape)
        elif path not in acted.scores and (scores := _scores_behind(acted.action[path], leaf)):
            heads[("scores", *path)] = scores
    objective = str(pipeline.options.train)
    check_q_learning(objective, space, has_q_values=bool(heads))
    check_actor_critic(objective, has_critic=False)
    if teach is None:
        return Offer(list(dict.fromkeys(_layer_parameters(pipeline.builder.graph))), heads, notes=(_GUESSED,))
    offer = teach(Bare(heads, root, space))
    inside = any(head[0] == "scores" and head[1:] not in acted.scores for head in heads)
    return Offer(offer.parameters, heads) if inside else offer  # the framework does not show such scores


def with_choices(space: Space, action: Mapping[KeyPath, Tensor]) -> Space:
    """`space`, in which a plain integer that the network makes by an argmax is a choice."""

    def counted(path: KeyPath, leaf: Leaf) -> Leaf:
        if not (
            isinstance(leaf, Box) and leaf.dtype == "int32" and (scores := _scores_behind(action[path], leaf))
        ):
            return leaf
        choices = np.full(leaf.shape, scores.shape[-1])
        return MultiDiscrete(choices, np.zeros_like(choices)) if leaf.shape else Discrete(int(choices))

    return map_leaves(space, counted)


def _scores_behind(action: Tensor, leaf: Leaf) -> Tensor | None:
    """Where the network takes the argmax itself, over the last axis, perhaps of probabilities."""
    node = _before_rearranging(action.value).producer()
    if node is None or node.op_type != "ArgMax" or (scores := node.inputs[0]) is None:
        return None
    shape = _shape_of(scores, action.builder.graph)
    last = (-1, len(shape) - 1)
    if len(shape) < 2 or not isinstance(shape[-1], int) or node.attributes.get_int("axis", 0) not in last:
        return None
    if (
        (earlier := scores.producer())
        and earlier.op_type == "Softmax"
        and earlier.attributes.get_int("axis", -1) in last
    ):
        scores = earlier.inputs[0] or scores
    row = (*leaf.shape, shape[-1])
    return op("Reshape", Tensor(action.builder, scores), [-1, *row]).astype("float32").typed(row)


def _shape_of(value: ir.Value, graph: ir.Graph) -> list[Any]:
    """Inner shapes are known only once constants are folded, so that is done on a copy."""
    graph.outputs.append(value)
    model = ir.Model(graph.clone(), ir_version=IR_VERSION)
    graph.outputs.pop()
    return list(tidy(model).graph.outputs[-1].shape or ())


def _before_rearranging(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in _REARRANGING and node.inputs[0]:
        value = node.inputs[0]
    return value


def _layer_parameters(graph: ir.Graph) -> Iterator[str]:
    for node in graph:
        sources = [_before_rearranging(value) if value else None for value in node.inputs]
        places = _PARAMETERS.get(node.op_type, ())
        if node.op_type == "Add" and any(map(_is_product, sources)):
            places = (0, 1)
        for value in filter(None, (sources[place] for place in places if place < len(sources))):
            is_table = node.op_type != "Gather" or (value.shape is not None and len(value.shape) > 1)
            if value.is_initializer() and value.dtype == ir.DataType.FLOAT and is_table:
                yield str(value.name)


def _is_product(value: ir.Value | None) -> bool:
    """Of a layer that has no bias yet."""
    node = value.producer() if value else None
    return node is not None and node.op_type in ("MatMul", "Conv", "Gemm") and not any(node.inputs[2:])
