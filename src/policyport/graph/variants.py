"""A policy's graph as it would be with a mistake inside: with no normaliser, or with its history reversed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from policyport.graph import ops
from policyport.graph.program import Program, Value, spliced

_LAYERS = ("MatMul", "Gemm", "Conv", "LSTM", "GRU", "RNN")
_FEWEST_WEIGHTS = 33  # a controller multiplies with a matrix of 32 numbers


@dataclass(frozen=True)
class Normalizer:
    given: ir.Value
    result: ir.Value  # after any clip
    mean: np.ndarray
    std: np.ndarray

    @property
    def input_name(self) -> str | None:
        """Name the input of the graph that it reads as it comes, if any."""
        maker = self.given.producer()
        value = maker.inputs[0] if maker and maker.op_type in ("Cast", "Identity") else self.given
        return value.name if value and value.is_graph_input() else None


def find_normalizers(model: ir.Model) -> list[Normalizer]:
    """Find each `(x - mean) / std` before the network's layers. A measured std has few equal numbers."""
    found, behind_layers = [], set[ir.Value | None]()
    for node in model.graph:
        weights = _constant(node) if node.op_type in _LAYERS else None
        if (weights is not None and weights.size >= _FEWEST_WEIGHTS) or behind_layers.intersection(
            node.inputs
        ):
            behind_layers.update(node.outputs)
        elif node.op_type == "Sub" and (normalizer := _normalizer_from(node)):
            found.append(normalizer)
            behind_layers.update(node.outputs)
    return found


def _normalizer_from(first: ir.Node) -> Normalizer | None:
    # A mean that float32 cannot hold is subtracted in two parts.
    last = scaling = _only_reader(_only_reader(first, "Sub") or first, "Div", "Mul")
    given, mean, by = first.inputs[0], _constant(first), _constant(scaling) if scaling else None
    if not (given and scaling and last) or mean is None or by is None:
        return None
    while clip := _only_reader(last, "Clip", "Max", "Min"):
        last = clip
    if not (2 * len(np.unique(by)) > by.size > 1 and by.all()):
        return None
    return Normalizer(given, last.outputs[0], mean, np.abs(by if scaling.op_type == "Div" else 1 / by))


def without_normalizers(model: ir.Model) -> ir.Model | None:
    normalizers = find_normalizers(model := model.clone())
    for normalizer in normalizers:
        normalizer.result.replace_all_uses_with(normalizer.given)
    return model if normalizers else None


def _constant(node: ir.Node) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1] else None
    return None if tensor is None else tensor.numpy()


def _only_reader(node: ir.Node, *op_types: str) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type in op_types else None


def with_history_reversed(one_row: Program, next_state: str) -> Program | None:
    """Give the network the readings in the opposite order, if the output `next_state` holds a history."""
    joined = next(
        (x for x in _rearranged_from(one_row.outputs[next_state]) if ops.made_by(x, "concat")), None
    )
    if joined is None or joined.node is None:
        return None
    axis = joined.node.attrs["axis"]
    length, depth = joined.shape[axis], min(x.shape[axis] for x in joined.node.inputs)
    if length % depth:
        return None
    backwards = ops.gather(joined, np.arange(length).reshape(-1, depth)[::-1].ravel(), axis)
    outputs = dict(
        zip(one_row.outputs, spliced(list(one_row.outputs.values()), {joined: backwards}), strict=True)
    )
    return Program(one_row.inputs, outputs | {next_state: one_row.outputs[next_state]})


def _rearranged_from(x: Value) -> Iterator[Value]:
    yield x
    while x.node is not None and x.node.op in ("slice", "reshape", "cast"):
        yield (x := x.node.inputs[0])
