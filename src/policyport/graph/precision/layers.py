"""A program's layers, and the ways in which each can be stored in lower precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from policyport.contract.precision import FLOAT16, FLOAT32, INT8, INT8_WEIGHTS
from policyport.graph import ops
from policyport.graph.precision.rounding import LARGEST_HALF, to_float16, to_int8
from policyport.graph.primitives import FLOAT, Shape, windows
from policyport.graph.program import (
    PRODUCTS,
    Node,
    Program,
    Value,
    constant,
    in_every_body,
    multiplications,
    rebuild,
)
from policyport.graph.scales import fold_scales
from policyport.graph.weights import INPUT_STEPS, Float16Weights, Int8Weights, by_channel, shaped_like

_WEIGHT_BYTES = {INT8: 1, INT8_WEIGHTS: 1, FLOAT16: 2, FLOAT32: 4}
_NARROWEST_INT8 = 8  # with fewer inputs or channels, its scales and padding outweigh what int8 saves
_SMALLEST_TABLE = 1024  # a smaller one is more likely to hold settings, or the actions themselves
_WORTH_SMOOTHING = 1.5  # how many times it must lower the layer's error, since it costs a pass over the input
_LEAST_SPREAD = 0.1  # of the usual one, for an input that calibration saw lie still


@dataclass(frozen=True, eq=False)
class WeightLayer:
    """One constant, and the products or lookups that read it. A recurrent layer's may be many."""

    name: str
    weights: Value
    nodes: tuple[Node, ...]
    runs: tuple[int, ...]  # how often each may run in one step

    @property
    def array(self) -> np.ndarray:
        assert self.weights.const is not None
        return self.weights.const

    @property
    def multiplications(self) -> int:
        pairs = zip(self.nodes, self.runs, strict=True)
        return sum(runs * multiplications(node) for node, runs in pairs if node.op in PRODUCTS)

    @property
    def is_matrix(self) -> bool:
        """Return whether every channel reads the same inputs, unlike in a table or a grouped convolution."""
        if self.weights.rank == 2:
            return all(node.op == "matmul" for node in self.nodes)
        return all(node.op == "conv2d" and node.attrs["groups"] == 1 for node in self.nodes)

    def bytes_in(self, precision: str) -> int:
        scales_and_sums = 8 * len(by_channel(self.array)) if _WEIGHT_BYTES[precision] == 1 else 0
        return self.weights.size * _WEIGHT_BYTES[precision] + scales_and_sums

    def input_rows(self, node: Node, given: np.ndarray) -> tuple[np.ndarray, Shape]:
        """View what a matrix's `node` is given as rows. Also gives the leading axes, which count them."""
        if node.op == "matmul":
            return given, given.shape[:-1]
        geometry = {name: value for name, value in node.attrs.items() if name != "groups"}
        patches = np.moveaxis(windows(given, self.weights.shape[1:3], fill=0, **geometry), 3, -1)
        return patches, patches.shape[:3]


@dataclass(frozen=True)
class StoredLayer:
    """A layer in one precision. A smoothed one multiplies (x - centre) * factors, and adds `offset`."""

    precision: str
    weights: Value
    smoothing: Smoothing | None = None


@dataclass(frozen=True)
class Smoothing:
    """A change that brings a layer's inputs to like ranges, so that a large one takes no bits from others."""

    centre: np.ndarray
    factors: np.ndarray
    offset: np.ndarray


def find_layers(program: Program) -> list[WeightLayer]:
    readers: dict[Value, dict[Node, int]] = {}
    for node, runs in _with_runs(program):
        if (weights := _weights_of(node)) is not None:
            readers.setdefault(weights, {})[node] = runs
    learned = {weights: nodes for weights, nodes in readers.items() if not _is_formula(weights)}
    layers, counts = [], Counter[str]()
    for weights, nodes in (learned or readers).items():
        origin = next(node.layer or weights.name or node.op for node in nodes)
        counts[name := origin.removeprefix("policy.")] += 1  # under which a module is traced
        name += f" #{counts[name]}" if counts[name] > 1 else ""
        layers.append(WeightLayer(name, weights, tuple(nodes), tuple(nodes.values())))
    return layers


def _with_runs(program: Program, runs: int = 1) -> Iterator[tuple[Node, int]]:
    for node in program.nodes:
        yield node, runs
        for body in node.bodies:
            yield from _with_runs(body, runs * node.attrs.get("bound", 1))


def _weights_of(node: Node) -> Value | None:
    if node.op in PRODUCTS:
        weights = node.inputs[1]
    elif node.op == "gather" and node.attrs["axis"] == 0 and node.inputs[0].size >= _SMALLEST_TABLE:
        weights = node.inputs[0]
    else:
        return None
    return weights if weights.const is not None and weights.dtype == FLOAT else None


def _is_formula(weights: Value) -> bool:
    """Return whether these are a few whole numbers, as in a controller's sums of a quaternion's products."""
    assert weights.const is not None
    return weights.size < _SMALLEST_TABLE and np.array_equal(weights.const, weights.const.round())


def precisions_for(layer: WeightLayer, lowest: str, has_inputs: bool) -> list[str]:
    """List the precisions that the layer can have, from `lowest` up. A matrix that ran `has_inputs`."""
    largest, is_wide = np.abs(layer.array).max(), min(by_channel(layer.array).shape) >= _NARROWEST_INT8
    takes_int8 = lowest == INT8 and has_inputs and is_wide and np.isfinite(largest)
    integers = [INT8, INT8_WEIGHTS] if takes_int8 else []
    return [*integers, FLOAT16, FLOAT32] if largest <= LARGEST_HALF else [*integers, FLOAT32]


def store(layer: WeightLayer, precision: str, inputs: np.ndarray | None) -> StoredLayer:
    """Round the layer's weights. `inputs` are [rows, depth], for a matrix."""
    if precision == FLOAT32:
        return StoredLayer(FLOAT32, layer.weights)
    if inputs is None:
        rounded = to_float16(layer.array, None)
    elif precision == FLOAT16:
        rounded = shaped_like(layer.weights, to_float16(by_channel(layer.array), inputs))
    else:
        return _int8_layer(layer, precision, inputs)
    return StoredLayer(FLOAT16, Float16Weights(layer.weights.shape, FLOAT, rounded, layer.weights.name))


def _int8_layer(layer: WeightLayer, precision: str, inputs: np.ndarray) -> StoredLayer:
    weights, wide_inputs = by_channel(layer.array), precision == INT8_WEIGHTS
    plain = _int8_weights(layer, weights, inputs, wide_inputs)
    if wide_inputs or layer.weights.rank > 2:  # a convolution's padding must stay zero
        return StoredLayer(precision, plain)
    smoothing = _smoothing(weights, inputs)
    scaled_weights, scaled_inputs = (
        weights / smoothing.factors,
        (inputs - smoothing.centre) * smoothing.factors,
    )
    smoothed = _int8_weights(layer, scaled_weights, scaled_inputs, wide_inputs)
    if _WORTH_SMOOTHING * _error(smoothed, scaled_weights, scaled_inputs) < _error(plain, weights, inputs):
        return StoredLayer(INT8, smoothed, smoothing)
    return StoredLayer(INT8, plain)


def _int8_weights(
    layer: WeightLayer, weights: np.ndarray, inputs: np.ndarray, wide_inputs: bool
) -> Int8Weights:
    (integers, scales), original = to_int8(weights, inputs, wide_inputs), layer.weights
    array = shaped_like(original, integers * scales[:, np.newaxis])
    return Int8Weights(
        original.shape, FLOAT, array, original.name, integers=integers, scales=scales, wide_inputs=wide_inputs
    )


def _error(rounded: Int8Weights, weights: np.ndarray, inputs: np.ndarray) -> float:
    """Measure the error of a dense layer's outputs."""
    return float(np.linalg.norm((_as_bytes(constant(inputs), [1]) @ rounded).const - inputs @ weights.T))


def _smoothing(weights: np.ndarray, inputs: np.ndarray) -> Smoothing:
    """Share each input's size evenly with its weights, as SmoothQuant does (Xiao and others, 2023)."""
    centre = inputs.mean(axis=0)
    spread, strength = (_not_too_small(np.abs(x).max(axis=0)) for x in (inputs - centre, weights))
    return Smoothing(centre, np.sqrt(strength / spread), (weights.astype(float) @ centre).astype(FLOAT))


def _not_too_small(sizes: np.ndarray) -> np.ndarray:
    usual = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    return np.maximum(sizes, _LEAST_SPREAD * usual)


def with_stored(
    program: Program, chosen: Mapping[WeightLayer, StoredLayer], simulated: bool = False
) -> Program:
    """Store each layer as `chosen` says. A `simulated` program also rounds inputs, as the engines do."""
    by_weights = {layer.weights: stored for layer, stored in chosen.items()}

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        if (weights := _weights_of(node)) not in by_weights:
            return rebuild(node, inputs)
        stored, x = by_weights[weights], inputs[0]
        if node.op == "gather":
            return rebuild(node, [stored.weights, inputs[1]])
        if stored.smoothing:
            x = (x - stored.smoothing.centre) * stored.smoothing.factors
        if simulated and stored.precision == INT8:
            x = _as_bytes(x, [1, 2, 3] if node.op == "conv2d" else [-1])
        y = rebuild(node, [x, stored.weights])
        return y + stored.smoothing.offset if stored.smoothing else y

    rounded = in_every_body(lambda body: body.rewrite(rule))(program)
    return fold_scales(rounded)  # which adds each offset to its layer's bias


def _as_bytes(x: Value, axes: Sequence[int]) -> Value:
    high, depth = (ops.relu(ops.reduce_max(side, axes)) for side in (x, -x))
    step = (high + depth + 1e-30) / INPUT_STEPS
    return ops.rint(x / step) * step
