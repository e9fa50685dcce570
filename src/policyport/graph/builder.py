"""Writing ONNX graphs as expressions: `op("Clip", (x - mean) / std, -5.0, 5.0)`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

OPSET = 18
IR_VERSION = 8
BATCH = "batch"
_SHAPE_DATA_LIMIT = 16  # constants this small may be shapes or axes, whose values inference needs


def _operator(op_type: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(self: Tensor, other: Tensor | ArrayLike) -> Tensor:
        operand = other if isinstance(other, Tensor) else np.asarray(other, self.dtype)
        return op(op_type, *((operand, self) if reflected else (self, operand)))

    return apply


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph that is being built, with the batch axis first."""

    builder: Builder
    value: ir.Value

    @property
    def dtype(self) -> np.dtype:
        assert self.value.dtype is not None
        return self.value.dtype.numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of one row, with -1 for a length that is not fixed."""
        assert self.value.shape is not None
        return tuple(length if isinstance(length, int) else -1 for length in list(self.value.shape)[1:])

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self if self.dtype == dtype else op("Cast", self, to=_onnx_type(dtype))

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """Give each row `shape`."""
        known = self.value.shape is not None and len(self.value.shape) > 0
        if known and self.shape == tuple(shape):
            return self
        return op("Reshape", self, [-1, *shape]).typed(shape)

    def typed(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
        """State what inference cannot work out."""
        self.value.shape = ir.Shape([BATCH, *shape])
        self.value.dtype = _onnx_type(self.dtype if dtype is None else dtype)
        return self

    __array_ufunc__ = None  # so that `array * tensor` comes here
    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__ = _operator("Div")
    __lt__, __gt__ = _operator("Less"), _operator("Greater")


def op(op_type: str, *inputs: Tensor | ArrayLike | None, **attributes: Any) -> Tensor:
    """Apply an ONNX op with one output. Plain floats become float32 constants, and plain integers int64."""
    builder = next(item.builder for item in inputs if isinstance(item, Tensor))
    values = [
        item.value if isinstance(item, Tensor) else None if item is None else builder.constant(item).value
        for item in inputs
    ]
    node = ir.node(op_type, values, attributes)
    builder.graph.append(node)
    _infer(node)
    return Tensor(builder, node.outputs[0])


class Builder:
    """One graph. Declare inputs, compute with `op` and `call`, then `build`."""

    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="policy")
        self._calls = 0

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> Tensor:
        value = ir.Value(name=f"input/{name}")
        self.graph.inputs.append(value)
        return Tensor(self, value).typed(shape, dtype)

    def constant(self, data: ArrayLike) -> Tensor:
        array = np.asarray(data)
        if array.dtype.kind == "f" and not isinstance(data, (np.ndarray, np.generic)):
            array = array.astype(np.float32)
        name = f"constant/{len(self.graph.initializers)}"
        return Tensor(self, add_initializer(self.graph, np.asarray(array, order="C"), name))

    def call(self, model: ir.Model, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Inline a copy of `model`, at opset 18 and without functions. Inputs and outputs go by position."""
        inner = model.graph.clone()
        self._calls += 1
        outputs = list(inner.outputs)
        inner.outputs.clear()
        for formal, actual in zip(inner.inputs, inputs, strict=True):
            formal.replace_all_uses_with(actual.value)
            outputs = [actual.value if value is formal else value for value in outputs]
        for weight in list(inner.initializers.values()):
            del inner.initializers[str(weight.name)]
            if weight.name in self.graph.initializers:
                weight.name = f"{weight.name}/{self._calls}"
            self.graph.register_initializer(weight)
        nodes = list(inner)
        inner.remove(nodes)
        self.graph.extend(nodes)
        for value in (x for node in nodes for x in _values_made_in(node)):
            value.name = f"{self._calls}/{value.name}" if value.name else ""
        self.graph.opset_imports.update({**inner.opset_imports, "": OPSET})
        return [Tensor(self, value) for value in outputs]

    def inline(self, model: ir.Model, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Call a finished policy, keeping the names of its constants apart from those given later."""
        copy = model.clone()
        for name in sorted(copy.graph.initializers, key=len, reverse=True):  # so that each new name is free
            copy.graph.initializers[name].name = f"policy/{name}"
        return self.call(copy, inputs)

    def build(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> ir.Model:
        """Return the finished model, with its inputs and outputs in this order and under these names."""
        self.graph.inputs.clear()
        self.graph.inputs.extend(tensor.value for tensor in inputs.values())
        # An output may also be an input, or another output, and each needs its own name.
        results = [op("Identity", tensor).typed(tensor.shape).value for tensor in outputs.values()]
        self.graph.outputs.extend(results)
        model = ir.Model(self.graph, ir_version=IR_VERSION, producer_name="policyport")
        name_inputs_and_outputs(model, [*inputs, *outputs])
        return model


def _values_made_in(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the node's outputs, and all that its subgraphs define."""
    yield from node.outputs
    for graph in (x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH):
        yield from [*graph.inputs, *graph.initializers.values()]
        for inner in graph:
            yield from _values_made_in(inner)


def add_initializer(graph: ir.Graph, array: np.ndarray, name: str) -> ir.Value:
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(value)
    return value


def name_inputs_and_outputs(model: ir.Model, names: Sequence[str]) -> None:
    """Name the inputs and then the outputs, moving aside any inner value that has one of those names."""
    graph = model.graph
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    for value in inner:
        if value.name in names:
            value.name = f"inner/{value.name}"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name


def _onnx_type(dtype: DTypeLike) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def _infer(node: ir.Node) -> None:
    inputs = {str(value.name): value for value in node.inputs if value is not None}
    types = {name: ir.serde.serialize_value(value).type for name, value in inputs.items()}
    data = {
        name: ir.serde.serialize_tensor(value.const_value)
        for name, value in inputs.items()
        if value.const_value is not None and value.const_value.size <= _SHAPE_DATA_LIMIT
    }
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    proto = ir.serde.serialize_node(node)
    (inferred,) = onnx.shape_inference.infer_node_outputs(schema, proto, types, data).values()
    node.outputs[0].type = ir.serde.deserialize_type_proto_for_type(inferred)
    node.outputs[0].shape = ir.serde.deserialize_type_proto_for_shape(inferred)
