"""Folds the per-channel scale and shift that FOLLOW a dense or convolutional layer, as in batch norm.

Nothing is folded into the layer behind: an observation normaliser has to subtract its mean first, or a
feature of small variance is lost to rounding. Nor is a lone addend, which may be an epsilon.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from policyport.graph.primitives import PRIMITIVES
from policyport.graph.program import Node, Program, Value, constant, in_every_body, in_layer, rebuild

_CHANNEL_AXIS = {"matmul": 1, "conv2d": 0}  # of the weights
_LARGEST = 1e8  # beyond it, a constant is a mask's fill and could overflow


@dataclass(frozen=True)
class _Affine:
    """A layer whose result is multiplied by `scale` and shifted by `bias`, both in float64."""

    layer: Node
    scale: np.ndarray
    bias: np.ndarray

    def then(self, op: str, operand: np.ndarray) -> _Affine:
        evaluate = PRIMITIVES[op].evaluate
        scale = evaluate(self.scale, operand) if op in ("mul", "div") else self.scale
        return _Affine(self.layer, scale, evaluate(self.bias, operand))

    def build(self, x: Value, weights: Value) -> Value:
        assert weights.const is not None
        if (self.scale != 1).any():
            shape = [-1 if axis == _CHANNEL_AXIS[self.layer.op] else 1 for axis in range(weights.rank)]
            scale = self.scale.astype(np.float32).reshape(shape)
            weights = constant(weights.const * scale, name=weights.name)
        with in_layer(self.layer.layer):
            return rebuild(self.layer, [x, weights]) + self.bias


def _channel_operand(node: Node, x: Value) -> np.ndarray | None:
    """Return the constant that `node` scales or shifts `x` by, if it is one that can be folded."""
    if node.op not in ("add", "sub", "mul", "div") or node.output.shape != x.shape:
        return None
    first, second = node.inputs
    operand = second if first is x else first if node.op in ("add", "mul") else x
    if operand.const is None or operand.shape[-1:] not in ((), (operand.size,)):
        return None
    if operand.size == 1 and node.op in ("add", "sub"):
        return None
    sizes = np.abs(operand.const)
    is_moderate = sizes.max() < _LARGEST and (node.op != "div" or sizes.min() > 1 / _LARGEST)
    return operand.const.ravel() if is_moderate else None


def _chain(program: Program, layer: Node) -> tuple[Node, _Affine] | None:
    """Return the last of the steps that fold into `layer`, unless there is no more than a bias."""
    channels = layer.output.shape[-1]
    last, affine, steps = layer, _Affine(layer, np.ones(channels), np.zeros(channels)), []
    while (reader := program.only_reader(last.output)) is not None:
        operand = _channel_operand(reader, last.output)
        if operand is None:
            break
        last, affine = reader, affine.then(reader.op, operand)
        steps.append(reader.op)
    return None if steps in ([], ["add"]) else (last, affine)


@in_every_body
def fold_scales(program: Program) -> Program:
    layers = [
        node
        for node in program.nodes
        if node.op in _CHANNEL_AXIS
        and node.inputs[1].const is not None
        and program.only_reader(node.inputs[1])
        and (node.op == "conv2d" or node.inputs[1].rank == 2)
    ]
    folds = dict(filter(None, (_chain(program, layer) for layer in layers)))
    operands: dict[Node, Sequence[Value]] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        operands[node] = inputs
        return folds[node].build(*operands[folds[node].layer]) if node in folds else rebuild(node, inputs)

    return program.rewrite(rule) if folds else program
