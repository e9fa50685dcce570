"""Hold TensorFlow ops as a graph of values, each computed on a few probe batches as it is made.

The probes give every shape, tell constants from shape arithmetic, and confirm patterns by their numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from policyport.contract.errors import InputError
from policyport.contract.spaces import Leaf
from policyport.frontends.tensorflow import kernels
from policyport.frontends.tensorflow.graph_defs import in_order

# The calls that lead to a node of the original graph, and then its name. None inside a loop or a branch.
Site = tuple[str, ...] | None
Item = TypeVar("Item")

SELECTS = ("Select", "SelectV2")
_ALIASES = ("Identity", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics", "EnsureShape")
_FILLS = {"ZerosLike": 0, "OnesLike": 1}
_SHAPE_FOLLOWS_VALUES = ("Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition", "ListDiff")


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    name: str
    inputs: tuple[Value, ...]
    attributes: Mapping[str, Any]
    site: Site = None


@dataclass(eq=False)
class Value:
    samples: tuple[np.ndarray, ...]  # one per probe batch
    node: Node | None = None
    index: int = 0
    origins: frozenset[Value] = field(default_factory=frozenset)  # the inputs and draws that decide it
    name: str = ""  # of an input or a variable

    @property
    def op(self) -> str:
        return self.node.op if self.node else ""

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    @property
    def sample(self) -> np.ndarray:
        """Return the numbers on the largest probe."""
        return self.samples[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.sample.dtype

    @property
    def graph_dtype(self) -> np.dtype:
        """Return the type in the exported graph, where every float is a float32."""
        return np.dtype(np.float32) if tf.as_dtype(self.dtype).is_floating else self.dtype

    @property
    def is_constant(self) -> bool:
        first = self.samples[0]
        return not self.origins and all(s is first or same_numbers(s, first) for s in self.samples)

    @property
    def is_draw(self) -> bool:
        return kernels.is_random(self.op)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(sample.shape for sample in self.samples)

    def constant(self, data: Any, dtype: Any = None) -> Value:
        """Make a constant for the same graph, by default of this value's type."""
        return Value((np.asarray(data, dtype or self.sample.dtype),) * len(self.samples))

    def filled(self, data: Any) -> Value:
        """Make a value of this shape, with `data` everywhere."""
        sizes = Value(tuple(np.array(shape, np.int32) for shape in self.shapes))
        return op("BroadcastTo", self.constant(data), sizes)


def same_numbers(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def placeholder(name: str, samples: Iterable[np.ndarray]) -> Value:
    value = Value(tuple(samples), name=name)
    value.origins = frozenset([value])
    return value


def op(kind: str, *inputs: Value, **types: Any) -> Value:
    """Add an op with one output. `types` are the type attributes that its inputs do not imply."""
    attributes = kernels.attributes_for(kind, [value.dtype for value in inputs], types)
    return apply(Node(kind, kind, inputs, attributes))[0]


def apply(node: Node) -> list[Value]:
    """Compute the outputs of `node`, or simpler values that are equal to them."""
    if (simpler := _simplified(node)) is not None:
        return [simpler]
    origins = frozenset[Value]().union(*(value.origins for value in node.inputs))
    if origins and node.op in _SHAPE_FOLLOWS_VALUES:
        raise InputError(
            f"The result of {node.name} ({node.op}) has a size that depends on the observation, which no "
            "fixed graph can hold. Select with tf.where(condition, a, b) instead."
        )
    if node.op in ("Shape", "ShapeN", "Size", "Rank"):
        return [Value(samples) for samples in _run(node)]
    outputs = [Value(samples, node, index, origins) for index, samples in enumerate(_run(node))]
    if kernels.is_random(node.op):
        outputs[0].origins |= {outputs[0]}
    return [Value(value.samples) if value.is_constant else value for value in outputs]


def _run(node: Node) -> list[tuple[np.ndarray, ...]]:
    probes = list(zip(*(value.samples for value in node.inputs), strict=True))
    if not kernels.is_random(node.op) and all(value.is_constant for value in node.inputs):
        return [(array,) * len(probes) for array in kernels.run(node.op, node.attributes, probes[0])]
    return list(zip(*(kernels.run(node.op, node.attributes, probe) for probe in probes), strict=True))


# Ops that tf2onnx lacks, in terms of ops that it has.
_COMPOSED: dict[str, Callable[..., Value]] = {
    "Erfc": lambda x: op("Sub", x.constant(1), op("Erf", x)),
    "Expm1": lambda x: op("Sub", op("Exp", x), x.constant(1)),
    "Log1p": lambda x: op("Log", op("AddV2", x, x.constant(1))),
    **dict.fromkeys(("Reciprocal", "Inv"), lambda x: op("RealDiv", x.constant(1), x)),
    "MulNoNan": lambda x, y: op("SelectV2", op("Equal", y, y.constant(0)), y.constant(0), op("Mul", x, y)),
    "Xlogy": lambda x, y: op("MulNoNan", op("Log", y), x),
}


def _simplified(node: Node) -> Value | None:
    first = node.inputs[0]
    if node.op in _ALIASES:
        return first
    if node.op in _COMPOSED and any(value.origins for value in node.inputs):
        return _COMPOSED[node.op](*node.inputs)
    if node.op in _FILLS:
        return first.filled(_FILLS[node.op])
    if node.op == "Cast" and tf.as_dtype(node.attributes["DstT"].type) == tf.as_dtype(first.dtype):
        return first
    if node.op == "LogicalAnd" and not any(x.sample.ndim for x in node.inputs):
        return next((x for x in node.inputs if x.is_constant and not x.sample), None)
    if node.op in ("Mul", "AddV2"):
        return _without_zeros(node)
    if node.op in SELECTS and not first.origins:
        for branch, wanted in zip(node.inputs[1:], (True, False), strict=True):
            taken = all((condition == wanted).all() for condition in first.samples)
            if taken and branch.shapes == tuple(result.shape for result in _run(node)[0]):
                return branch
    return None


def _without_zeros(node: Node) -> Value | None:
    """Drop what a greedy policy would compute only to scale noise that is zero. A weight of zeros stays."""
    for zeros, other in (node.inputs, node.inputs[::-1]):
        if other.origins and not (zeros.origins or zeros.name or any(x.any() for x in zeros.samples)):
            result = Value(_run(node)[0])
            if node.op == "Mul":
                return result.filled(0)
            return other if other.shapes == result.shapes else None
    return None


def ancestors(outputs: Iterable[Value]) -> list[Value]:
    """List the values that depend on an input or a draw, and on which `outputs` depend."""
    return in_order((x for x in outputs if x.origins), lambda v: (x for x in v.inputs if x.origins))


def users_within(outputs: Iterable[Value]) -> dict[Value, list[Value]]:
    users: dict[Value, list[Value]] = {}
    for value in ancestors(outputs):
        users.setdefault(value, [])
        for used in dict.fromkeys(value.inputs):
            users.setdefault(used, []).append(value)
    return users


def substitute(outputs: Mapping[Item, Value], changes: Mapping[Value, Value]) -> dict[Item, Value]:
    """Compute `outputs` again, with each key of `changes` replaced."""
    new = dict(changes)
    redone: dict[Node, Sequence[Value]] = {}
    for value in ancestors(outputs.values()):
        if value.node and value not in new and any(used in new for used in value.inputs):
            if value.node not in redone:
                inputs = tuple(new.get(used, used) for used in value.inputs)
                redone[value.node] = apply(replace(value.node, inputs=inputs))
            new[value] = redone[value.node][value.index]
    return {key: new.get(value, value) for key, value in outputs.items()}


def batch_sizes(saved_rows: int | None) -> tuple[int, ...]:
    """Choose the probes' sizes. Two would show what follows the batch, and the third confirms it."""
    return (saved_rows,) if saved_rows else (1, 3, 7)


def probe(name: str, leaf: Leaf, dtype: Any, batches: Sequence[int], rng: np.random.Generator) -> Value:
    """Make an input whose samples are small numbers within the bounds of `leaf`."""

    def draw(rows: int) -> np.ndarray:
        shape = (rows, *leaf.shape)
        numbers = rng.standard_normal(shape) if leaf.dtype == "float32" else rng.integers(2, size=shape)
        return np.clip(numbers, leaf.low, leaf.high).astype(dtype)

    return placeholder(name, map(draw, batches))
