"""Wrapping a policy's graph for an engine that deals only in floats."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from policyport.contract.signature import TensorSpec
from policyport.graph import stages
from policyport.graph.builder import Tensor, op
from policyport.targets.base import PolicyGraph


def call_policy(policy: PolicyGraph, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Inline the policy's graph. One whose batch is fixed then serves a single row."""
    signature, rows = policy.manifest.signature, policy.fixed_batch or 1
    given = [inputs[spec.name] for spec in signature.inputs]
    if rows > 1:
        given = [op("Concat", *[tensor] * rows, axis=0) for tensor in given]
    results = given[0].builder.inline(policy.onnx, given)
    if rows > 1:
        results = [stages.window(tensor, 0, 0, 1) for tensor in results]
    return {
        spec.name: tensor.typed(spec.shape, spec.dtype)
        for spec, tensor in zip(signature.outputs, results, strict=True)
    }


def from_floats(x: Tensor, spec: TensorSpec) -> Tensor:
    """Give `x` the type and shape of `spec`. An integer is the nearest one."""
    x = x.reshape(spec.shape)
    if spec.dtype in ("int32", "uint8"):
        x = op("Round", x)
    if spec.dtype == "uint8":
        x = stages.clip(x, 0, 255)
    return x.astype(spec.dtype)


def join(tensors: Sequence[Tensor]) -> Tensor:
    """Flatten each row of each tensor, and lay them end to end."""
    parts = [tensor.reshape((math.prod(tensor.shape),)) for tensor in tensors]
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=1)


def split(joined: Tensor, specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
    """Take the tensors of `specs` from floats in which they lie end to end."""
    return {
        spec.name: from_floats(joined if len(specs) == 1 else stages.window(joined, 1, *span), spec)
        for spec, span in zip(specs, spans(specs), strict=True)
    }


def spans(specs: Sequence[TensorSpec]) -> list[tuple[int, int]]:
    """List where each tensor starts and stops when they lie end to end."""
    return list(pairwise(accumulate((math.prod(spec.shape) for spec in specs), initial=0)))


def filled(rows_of: Tensor, shape: Sequence[int], value: float) -> Tensor:
    """Make a tensor of `shape` that holds `value`, with as many rows as `rows_of`."""
    rows = stages.window(op("Shape", rows_of), 0, 0, 1)
    return op("Expand", np.float32(value), op("Concat", rows, np.array(shape, np.int64), axis=0)).typed(shape)
