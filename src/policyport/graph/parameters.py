"""Finding and naming the initializers of a graph that may learn, and the scores behind its argmax."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from policyport.graph.builder import IR_VERSION, Builder, Tensor, op

_REARRANGING = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose")

# The inputs of each kind of layer that are its parameters.
_PARAMETERS = {
    "MatMul": (1,),
    "PRelu": (1,),
    "Gather": (0,),
    **dict.fromkeys(("Gemm", "Conv", "ConvTranspose", "BatchNormalization", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), (1, 2)),
}


def adopt_parameters(builder: Builder, name_of: Callable[[str], str | None]) -> list[str]:
    """Give each parameter one initializer, under its own name. `name_of` gives None for other constants."""
    initializers, adopted = builder.graph.initializers, dict[str, ir.Value]()
    for key, value in list(initializers.items()):
        name = name_of(key)
        if name is not None and value.dtype == ir.DataType.FLOAT:
            del initializers[key]
            if adopted.setdefault(name, value) is not value:
                value.replace_all_uses_with(adopted[name])
    for name, value in adopted.items():
        value.name = name
        builder.graph.register_initializer(value)
    return list(adopted)


def layer_parameters(graph: ir.Graph) -> Iterator[str]:
    """Guess the parameters of a graph whose source does not name them, from the layers that read them."""
    for node in graph:
        sources = [_before_rearranging(value) if value else None for value in node.inputs]
        places = _PARAMETERS.get(node.op_type, ())
        if node.op_type == "Add" and any(map(_is_product, sources)):
            places = (0, 1)
        for value in filter(None, (sources[place] for place in places if place < len(sources))):
            is_table = node.op_type != "Gather" or (value.shape is not None and len(value.shape) > 1)
            is_of_a_step = str(value.name).startswith(("constant/", "policy/constant/"))
            if value.is_initializer() and value.dtype == ir.DataType.FLOAT and is_table and not is_of_a_step:
                yield str(value.name)


def _is_product(value: ir.Value | None) -> bool:
    """Return whether `value` comes from a layer that has no bias yet."""
    node = value.producer() if value else None
    return node is not None and node.op_type in ("MatMul", "Conv", "Gemm") and not any(node.inputs[2:])


def scores_behind(action: Tensor, action_shape: tuple[int, ...]) -> Tensor | None:
    """Find the scores of a network that takes their argmax itself, perhaps after a softmax."""
    node = _before_rearranging(action.value).producer()
    if node is None or node.op_type != "ArgMax" or (scores := node.inputs[0]) is None:
        return None
    shape = _shape_of(scores, action.builder.graph)
    last = (-1, len(shape) - 1)
    if len(shape) < 2 or not isinstance(shape[-1], int) or node.attributes.get_int("axis", 0) not in last:
        return None
    earlier = scores.producer()
    if earlier and earlier.op_type == "Softmax" and earlier.attributes.get_int("axis", -1) in last:
        scores = earlier.inputs[0] or scores
    row = (*action_shape, shape[-1])
    return op("Reshape", Tensor(action.builder, scores), [-1, *row]).astype("float32").typed(row)


def _shape_of(value: ir.Value, graph: ir.Graph) -> list[Any]:
    """Find the shape of `value` on a copy of the graph, since that needs its constants folded."""
    from policyport.graph.tidy import tidy

    graph.outputs.append(value)
    model = ir.Model(graph.clone(), ir_version=IR_VERSION)
    graph.outputs.pop()
    return list(tidy(model).graph.outputs[-1].shape or ())


def _before_rearranging(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in _REARRANGING and node.inputs[0]:
        value = node.inputs[0]
    return value
