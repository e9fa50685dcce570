"""Read what the wiring of a graph shows about its inputs and outputs, by their names."""

import math
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from policyport.graph.tidy import RANDOM_OPS

_RECURRENT = ("LSTM", "GRU", "RNN")
_INITIAL_H = 5  # its place among such an op's inputs
_MOVES = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather")


class Wiring:
    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        self.inputs, self.outputs = ({str(x.name): x for x in side} for side in (graph.inputs, graph.outputs))
        observing, drawing = _downstream(graph, graph.inputs, ()), _downstream(graph, (), RANDOM_OPS)
        self.constant = {name for name, x in self.outputs.items() if x not in observing}
        self.random = {name for name, x in self.outputs.items() if x in drawing}

    def starts_recurrence(self, name: str) -> bool:
        """Tell whether the input `name` is the initial state of a recurrent op."""
        return any(_final_states(self.inputs[name]))

    def final_states(self, name: str) -> list[str]:
        """List the outputs that hold the final state of a recurrent op which starts from the input `name`."""
        finals = set(_final_states(self.inputs[name]))
        return [other for other, x in self.outputs.items() if finals.intersection(_before_moves(x))]

    def row_size(self, output_name: str) -> int | None:
        """Count the numbers that an output has beside its first axis, if the file says."""
        shape = self.outputs[output_name].shape
        lengths = [None] if shape is None else list(shape)[1:]
        return math.prod(lengths) if all(isinstance(length, int) for length in lengths) else None  # type: ignore[arg-type]

    def is_float(self, output_name: str) -> bool:
        dtype = self.outputs[output_name].dtype
        return dtype is not None and dtype.is_floating_point()

    def may_be_alike(self, input_name: str, output_name: str) -> bool:
        """Tell whether an input and an output have one type, and no length that is known to differ."""
        a, b = self.inputs[input_name], self.outputs[output_name]
        if a.dtype != b.dtype or a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return False
        lengths = zip(a.shape, b.shape, strict=True)
        return all(x == y for x, y in lengths if isinstance(x, int) and isinstance(y, int))


def _final_states(value: ir.Value) -> Iterator[ir.Value]:
    """Yield the final states of the recurrent ops that start from `value`."""
    for node, index in value.uses():
        if node.op_type in _RECURRENT and index >= _INITIAL_H:
            yield from node.outputs[index - _INITIAL_H + 1 :][:1]
        elif node.op_type in _MOVES and index == 0:
            yield from (state for moved in node.outputs for state in _final_states(moved))


def _before_moves(value: ir.Value | None) -> Iterator[ir.Value | None]:
    """Yield the values that `value` only rearranges."""
    node = None if value is None else value.producer()
    if node is None or node.op_type not in (*_MOVES, "Concat"):
        yield value
        return
    for source in node.inputs if node.op_type == "Concat" else node.inputs[:1]:
        yield from _before_moves(source)


def _downstream(graph: ir.Graph, values: Iterable[ir.Value], op_types: Sequence[str]) -> set[ir.Value]:
    """Collect `values`, the results of the ops of `op_types`, and all that is computed from them."""
    reached = set(values)
    for node in graph:
        if any(part.op_type in op_types or not reached.isdisjoint(part.inputs) for part in _with_inner(node)):
            reached.update(node.outputs)
    return reached


def _with_inner(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from ir.traversal.RecursiveGraphIterator(attribute.value)
