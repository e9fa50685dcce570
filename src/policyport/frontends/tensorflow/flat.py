"""Write traced values as one plain TensorFlow graph: without functions or variables, in float32."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from policyport.contract.errors import InputError
from policyport.frontends.tensorflow.kernels import AttrValue, attributes_for
from policyport.frontends.tensorflow.saved_model import open_session
from policyport.frontends.tensorflow.values import SELECTS, Node, Value, ancestors, same_numbers

_BROADCASTING = (
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Pow", "Maximum", "Minimum", "SquaredDifference", *SELECTS),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "LogicalAnd", "LogicalOr"),
)
_RESHAPING = ("Reshape", "ExpandDims", "Squeeze", "BroadcastTo", "Transpose")
_WIDE_OR_NARROW = [dtype.as_datatype_enum for dtype in (tf.float64, tf.float16, tf.bfloat16)]


@dataclass(frozen=True)
class FlatGraph:
    """A flat graph holds the original's own ops, with each variable as a constant of the same name."""

    graph_def: Any
    inputs: tuple[str, ...]  # tensor names, as are the next two
    outputs: tuple[str, ...]
    weights: tuple[str, ...]
    rows: int | None = None  # where it works for only this many

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(list(self.outputs), dict(zip(self.inputs, inputs, strict=True)))

    @cached_property
    def _session(self) -> Any:
        return open_session(self.graph_def)


def flatten(inputs: Sequence[Value], outputs: Sequence[Value]) -> FlatGraph:
    """Write the graph, freed from a batch size that it was saved for if that is seen to change nothing."""
    free = _Writer(inputs, None).write(outputs)
    if len(inputs[0].samples) > 1 or _takes_any_batch(free, inputs, outputs):
        return free
    return _Writer(inputs, len(inputs[0].sample)).write(outputs)


def _takes_any_batch(graph: FlatGraph, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    saved = len(inputs[0].sample)
    rng = np.random.default_rng(0)
    others = (x.sample * rng.random(x.sample.shape) if x.dtype.kind == "f" else x.sample for x in inputs)
    rows = [np.concatenate([x.sample, other]) for x, other in zip(inputs, others, strict=True)]
    chosen = np.array([2 * saved - 1, *range(saved), *range(saved + 1)])
    try:
        together = graph.run([x[chosen] for x in rows])
        alone = [graph.run([x[[row]] for x in rows]) for row in chosen]
    except (tf.errors.OpError, ValueError):
        return False
    return all(
        _close(whole, np.concatenate(parts)) and _close(whole[1 : saved + 1], traced.sample)
        for whole, parts, traced in zip(together, zip(*alone, strict=True), outputs, strict=True)
    )


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(_single(a), _single(b), rtol=1e-4, atol=1e-4)


def _single(array: np.ndarray) -> np.ndarray:
    """Cast floats to float32. A finite one stays finite, such as the lowest float64 that masks an action."""
    if not tf.as_dtype(array.dtype).is_floating or array.dtype == np.float32:
        return array
    wide, most = array.astype(np.float64), float(np.finfo(np.float32).max)
    return np.where(np.isfinite(wide), np.clip(wide, -most, most), wide).astype(np.float32)


def _before_reshaping(value: Value) -> Value:
    """Find the earliest value that holds the same numbers in the same order."""
    while value.op in _RESHAPING and value.inputs[0].sample.size == value.sample.size:
        source = value.inputs[0]
        if value.op == "Transpose":
            long_axes = [axis for axis in value.inputs[1].sample if source.sample.shape[axis] > 1]
            if long_axes != sorted(long_axes) or source.shapes[0] == source.shapes[-1]:
                break
        value = source
    return value


class _Writer:
    def __init__(self, inputs: Sequence[Value], rows: int | None) -> None:
        self._graph = tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
        self._rows = rows
        self._batches = np.array([len(sample) for sample in inputs[0].samples])
        self._taken: set[str] = set()
        self._weights: list[str] = []
        self._nodes: dict[Node, str] = {}
        self._names = {value: self._placeholder(value) for value in inputs}
        self._inputs = tuple(self._names.values())

    def write(self, outputs: Sequence[Value]) -> FlatGraph:
        for value in ancestors(outputs):
            self._name(value)
        names = tuple(self._op("Identity", [self._name(x)], [x.dtype], "output") for x in outputs)
        return FlatGraph(self._graph, self._inputs, names, tuple(self._weights), self._rows)

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self._computed(value) if value.origins else self._given(value)
        return self._names[value]

    def _given(self, value: Value) -> str:
        """Write a constant, or a value that follows from the batch size alone."""
        if value.is_constant:
            name = self._constant(value.sample, value.name or "constant")
            if value.name and value.dtype.kind == "f":
                self._weights.append(name)
            return name
        if (arithmetic := self._from_batch_size(value.samples)) is not None:
            return arithmetic
        if (row := self._repeated_row(value)) is not None:
            shape = self._from_batch_size([np.array(shape, np.int32) for shape in value.shapes])
            return self._op("BroadcastTo", [self._constant(row), str(shape)], [row.dtype, np.int32])
        return self._computed(value)

    def _computed(self, value: Value) -> str:
        node = value.node
        if node is None:
            fix = "Act on each row alone."
            raise InputError(f"A shape in the graph does not grow in step with the batch. {fix}")
        source = _before_reshaping(value)
        if source.shapes == value.shapes and source is not value:
            return self._name(source)
        if source is not value and (shape := self._shape(value)).count(-1) <= 1:
            return self._reshaped(source, shape)
        if node not in self._nodes:
            inputs = [self._operand(used, value) for used in node.inputs]
            if node.op == "Select":  # its condition is per row, where SelectV2's broadcasts from the right
                condition = node.inputs[0]
                if 0 < condition.sample.ndim < value.sample.ndim:
                    inputs[0] = self._reshaped(condition, [-1] + [1] * (value.sample.ndim - 1))
            kind = "SelectV2" if node.op == "Select" else node.op
            self._nodes[node] = self._add(kind, node.name, inputs, node.attributes)
        return f"{self._nodes[node]}:{value.index}"

    def _operand(self, operand: Value, result: Value) -> str:
        """Write `operand`. Where the op broadcasts anyway, one row stands for a constant that repeats it."""
        if result.op in _BROADCASTING and not operand.origins and operand.sample.ndim == result.sample.ndim:
            batch_axes = [axis for axis, length in enumerate(self._shape(result)) if length == -1]
            from_the_right = [result.sample.ndim - 1 - axis for axis in batch_axes]
            others = (self._shape(x)[::-1] for x in result.inputs if x.origins)
            covered = any(all(shape[at : at + 1] == [-1] for at in from_the_right) for shape in others)
            by_rows = result.op == "Select" and bool(result.inputs[0].origins)
            if (covered or by_rows) and (row := self._repeated_row(operand)) is not None:
                return self._constant(row)
        return self._name(operand)

    def _shape(self, value: Value) -> list[int]:
        """Return the shape with -1 where the batch is. In a graph of one batch size, that is a guess."""
        shape = list(value.sample.shape)
        if len(self._batches) > 1:
            return [n if len(set(seen)) == 1 else -1 for n, *seen in zip(shape, *value.shapes, strict=False)]
        if self._rows is None and self._batches[0] in shape:
            shape[shape.index(self._batches[0])] = -1
        return shape

    def _repeated_row(self, value: Value) -> np.ndarray | None:
        shape = self._shape(value)
        if value.name or -1 not in shape:
            return None
        row = value.sample[tuple(slice(1 if length == -1 else None) for length in shape)]
        return row if all(same_numbers(x, np.broadcast_to(row, x.shape)) for x in value.samples) else None

    def _from_batch_size(self, samples: Sequence[np.ndarray]) -> str | None:
        """Write a length or a shape, if each of its numbers is `a + b * batch`."""
        first, last = samples[0], samples[-1]
        if first.dtype.kind != "i" or first.ndim > 1 or len({sample.shape for sample in samples}) > 1:
            return None
        factors = (last - first) // int(self._batches[-1] - self._batches[0])
        offsets = first - factors * int(self._batches[0])
        if any((offsets + factors * int(n) != x).any() for n, x in zip(self._batches, samples, strict=True)):
            return None
        parts = [self._length(a, b) for a, b in zip(np.ravel(offsets), np.ravel(factors), strict=True)]
        return self._op("Pack", parts, [first.dtype] * len(parts)) if first.ndim else parts[0]

    def _length(self, offset: Any, factor: Any) -> str:
        if not factor:
            return self._constant(np.asarray(offset))
        length, dtype = self._batch_size, offset.dtype
        if dtype != np.int32:
            length = self._op("Cast", [length], [np.int32], DstT=dtype)
        if factor != 1:
            length = self._op("Mul", [length, self._constant(np.asarray(factor, dtype))], [dtype])
        return self._op("AddV2", [length, self._constant(np.asarray(offset))], [dtype]) if offset else length

    @cached_property
    def _batch_size(self) -> str:
        first = next(iter(self._names))
        shape = self._op("Shape", [self._inputs[0]], [first.dtype])
        zero = self._constant(np.array(0, np.int32))
        return self._op("GatherV2", [shape, zero, zero], [np.int32] * 3)

    def _reshaped(self, value: Value, shape: Sequence[int]) -> str:
        inputs = [self._name(value), self._constant(np.array(shape, np.int32))]
        return self._op("Reshape", inputs, [value.dtype, np.int32])

    def _placeholder(self, value: Value) -> str:
        shape = tf.TensorShape([self._rows, *value.sample.shape[1:]]).as_proto()
        dtype = tf.as_dtype(value.dtype).as_datatype_enum
        attributes = {"dtype": AttrValue(type=dtype), "shape": AttrValue(shape=shape)}
        return f"{self._add('Placeholder', 'input', [], attributes)}:0"

    def _constant(self, array: np.ndarray, name: str = "constant") -> str:
        tensor = tf.make_tensor_proto(_single(array))
        attributes = {"dtype": AttrValue(type=tensor.dtype), "value": AttrValue(tensor=tensor)}
        return f"{self._add('Const', name, [], attributes)}:0"

    def _op(self, kind: str, inputs: Sequence[str], types: Sequence[Any], name: str = "", **more: Any) -> str:
        return f"{self._add(kind, name or kind, inputs, attributes_for(kind, types, more))}:0"

    def _add(self, kind: str, name: str, inputs: Sequence[str], attributes: Mapping[str, Any]) -> str:
        name = re.sub(r"^[^A-Za-z0-9]+|[^A-Za-z0-9_./-]", "", name) or kind
        while name in self._taken:
            name = f"{name}_{len(self._taken)}"
        self._taken.add(name)
        node = self._graph.node.add(name=name, op=kind, input=inputs, attr=attributes)
        for attribute in node.attr.values():
            if attribute.type in _WIDE_OR_NARROW:
                attribute.type = tf.float32.as_datatype_enum
        return name
