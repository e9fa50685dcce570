"""--train for a source that is only a network, whose outputs are already its heads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from policyport.graph.builder import Tensor, op
from policyport.sources.learning import Offer, check_actor_critic, check_q_learning
from policyport.sources.pipeline import Acted, Pipeline
from policyport.spec.spaces import Box, KeyPath, Leaf, Space, leaves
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


def _scores_behind(action: Tensor, leaf: Leaf) -> Tensor | None:
    """Where the network takes the argmax itself."""
    node = _before_rearranging(action.value).producer()
    if (
        isinstance(leaf, Box)
        or leaf.low.any()
        or node is None
        or node.op_type != "ArgMax"
        or not node.inputs[0]
    ):
        return None
    if node.attributes.get_int("axis", 0) not in (-1, len(leaf.shape) + 1):
        return None
    shape = (*leaf.shape, int(leaf.high.max()) + 1)
    scores = Tensor(action.builder, node.inputs[0])
    return op("Reshape", scores, [-1, *shape]).typed(shape, "float32")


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
