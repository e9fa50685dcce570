"""Actions as game engines see them: continuous numbers, and discrete branches that count from zero."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from policyport.contract.errors import InputError
from policyport.contract.names import identifiers
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import LARGE_BOUND, Box, Leaf, box, describe, leaves
from policyport.graph.builder import Tensor
from policyport.targets.base import PolicyGraph

Range = tuple[float, float]
_UNKNOWN = (-np.inf, np.inf)
_FIXED = {"Tanh": (-1, 1), "Sigmoid": (0, 1)}
_KEEP_VALUES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_ARITHMETIC = {"Add": np.add, "Mul": np.multiply}


@dataclass(frozen=True)
class ActionHead:
    """One action tensor, flattened. Each element of a discrete one is a branch."""

    spec: TensorSpec
    leaf: Leaf
    label: str  # its name, made safe for code and Markdown

    @property
    def is_continuous(self) -> bool:
        return self.spec.dtype == "float32"

    @property
    def size(self) -> int:
        return math.prod(self.spec.shape)

    @property
    def starts(self) -> np.ndarray:
        """Return the action that the first choice of each branch stands for."""
        return np.ravel(self.leaf.low).astype(np.int32)

    @property
    def branches(self) -> list[int]:
        """Return the number of choices in each branch."""
        if self.is_continuous:
            return []
        return (np.ravel(self.leaf.high).astype(int) - self.starts + 1).tolist()

    def choices(self, action: Tensor) -> Tensor:
        """Give the index of each branch's choice."""
        flat = action.reshape((self.size,)).astype(np.int32)
        return flat - self.starts if self.starts.any() else flat

    def action_of(self, choices: np.ndarray) -> np.ndarray:
        """Turn the indices that an engine hands the game back into the policy's action."""
        return (choices + self.starts).astype(self.spec.dtype).reshape(-1, *self.spec.shape)


def heads_of(policy: PolicyGraph) -> list[ActionHead]:
    specs, spaces = policy.manifest.signature.having(Role.ACTION), leaves(policy.manifest.action_space)
    outputs = {value.name: value for value in policy.onnx.graph.outputs}
    heads = [
        ActionHead(spec, _bounded(spaces[spec.path], outputs[spec.name]), label)
        for spec, label in zip(specs, identifiers(spec.name for spec in specs), strict=True)
    ]
    for head in heads:
        if not head.is_continuous and is_unbounded(head.leaf):
            raise InputError(
                f"A game engine must know how many choices an integer action has, and {head.spec.name!r} is "
                f"{describe(head.leaf)}. Export the policy with --env, or its scores with --head argmax."
            )
    return heads


def is_unbounded(leaf: Leaf) -> bool:
    return isinstance(leaf, Box) and bool(np.abs([leaf.low, leaf.high]).max() > LARGE_BOUND)


def _bounded(leaf: Leaf, output: ir.Value) -> Leaf:
    return box(leaf.shape, leaf.dtype, *_proven_range(output)) if is_unbounded(leaf) else leaf


def _proven_range(value: ir.Value | None) -> Range:
    """Bound every element of `value`, whatever the inputs are."""
    if value is None:
        return _UNKNOWN
    if value.const_value is not None:
        return float(value.const_value.numpy().min()), float(value.const_value.numpy().max())
    if value.dtype == ir.DataType.BOOL:
        return 0, 1
    node = value.producer()
    return _range_of_output(node) if node is not None and node.inputs else _UNKNOWN


def _range_of_output(node: ir.Node) -> Range:
    first, dtype = node.inputs[0], node.outputs[0].dtype
    if node.op_type in _KEEP_VALUES or (node.op_type == "Cast" and dtype == ir.DataType.FLOAT):
        return _proven_range(first)
    if node.op_type == "Cast" and dtype in (ir.DataType.INT32, ir.DataType.INT64):
        low, high = np.trunc(_proven_range(first))
        return low, high
    if node.op_type == "Clip" and len(node.inputs) == 3:
        return _proven_range(node.inputs[1])[0], _proven_range(node.inputs[2])[1]
    if node.op_type == "ArgMax" and first is not None and first.shape is not None:
        count = first.shape[node.attributes.get_int("axis", 0)]
        return (0, count - 1) if isinstance(count, int) else _UNKNOWN
    if node.op_type in _ARITHMETIC:
        left = _proven_range(first)
        if not np.isfinite(left).all() or not np.isfinite(right := _proven_range(node.inputs[1])).all():
            return _UNKNOWN
        corners = _ARITHMETIC[node.op_type].outer(left, right)
        return corners.min(), corners.max()
    return _FIXED.get(node.op_type, _UNKNOWN)
