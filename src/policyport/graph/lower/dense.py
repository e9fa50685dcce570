"""Matrix products and normalisation layers."""

import math
from collections.abc import Iterable

import numpy as np

from policyport.graph import ops
from policyport.graph.lower.registry import expect, rule
from policyport.graph.lower.shapes import unsqueeze
from policyport.graph.primitives import FLOAT
from policyport.graph.program import Value


@rule("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if a.rank == 1:
        return ops.reduce_sum(matmul(unsqueeze(a, [0]), b), [-2 if b.rank > 1 else -1], keepdims=False)
    if b.rank == 1:
        return ops.reduce_sum(matmul(a, unsqueeze(b, [1])), [-1], keepdims=False)
    if a.dtype != FLOAT:
        return ops.reduce_sum(unsqueeze(a, [-1]) * unsqueeze(b, [-3]), [-2], keepdims=False)
    if math.prod(b.shape[:-2]) == 1:
        return ops.expand_rank(a, b.rank) @ ops.reshape(b, b.shape[-2:])
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return ops.broadcast_to(a, leading + a.shape[-2:]) @ ops.broadcast_to(b, leading + b.shape[-2:])


@rule("Gemm")
def _gemm(
    a: Value,
    b: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = matmul(ops.transpose(a, (1, 0)) if transA else a, ops.transpose(b, (1, 0)) if transB else b) * alpha
    return y if bias is None or beta == 0 else y + bias * beta


Term = tuple[Value, list[str]]  # a tensor, and the label of each of its axes


def _labels(term: str, rank: int) -> list[str]:
    """Label each axis. Those that an ellipsis covers are numbered from the right, as they broadcast."""
    before, _, after = term.partition("...")
    return [*before, *map(str, range(rank - len(before + after))[::-1]), *after]


def _diagonals(x: Value, labels: list[str]) -> Term:
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = [axis for axis, other in enumerate(labels) if other == label][:2]
            rest = [axis for axis in range(x.rank) if axis not in pair]
            flat = ops.reshape(ops.transpose(x, rest + pair), [*(x.shape[axis] for axis in rest), -1])
            x = ops.slice_axis(flat, -1, 0, None, x.shape[pair[0]] + 1)
            labels = [*(labels[axis] for axis in rest), label]
    return x, labels


def _arrange(term: Term, wanted: list[str]) -> Value:
    """Sum away the axes that are not wanted, and put the others in order."""
    x, labels = term
    x = ops.reduce_sum(x, [axis for axis, label in enumerate(labels) if label not in wanted], keepdims=False)
    kept = [label for label in labels if label in wanted]
    return ops.transpose(x, [kept.index(label) for label in wanted])


def _contract(a: Term, b: Term, needed: set[str], sizes: dict[str, int]) -> Term:
    shared = [label for label in a[1] if label in b[1]]
    stacked, summed = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([x for x in term[1] if x in needed and x not in shared] for term in (a, b))

    def matrices(term: Term, *groups: list[str]) -> Value:
        order = [label for group in groups for label in group]
        x = ops.broadcast_to(_arrange(term, order), [sizes[label] for label in order])
        return ops.reshape(x, [math.prod(sizes[label] for label in group) for group in groups])

    product = matmul(matrices(a, stacked, rows, summed), matrices(b, stacked, summed, columns))
    labels = stacked + rows + columns
    return ops.reshape(product, [sizes[label] for label in labels]), labels


@rule("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_diagonals(x, _labels(t, x.rank)) for x, t in zip(operands, left.split(","), strict=True)]
    sizes: dict[str, int] = {}
    for x, labels in terms:
        sizes |= {label: max(n, sizes.get(label, 0)) for label, n in zip(labels, x.shape, strict=True)}
    if not arrow:
        right = "..." + "".join(sorted(label for label in sizes if left.count(label) == 1))
    covered = sum(label.isdigit() for label in sizes) if "..." in right else 0
    wanted = _labels(right, len(right.replace("...", "")) + covered)
    result = terms.pop(0)
    while terms:
        term = terms.pop(0)
        result = _contract(result, term, set(wanted).union(*(labels for _, labels in terms)), sizes)
    return _arrange(result, wanted)


def _standardize(x: Value, axes: Iterable[int], epsilon: float) -> tuple[Value, Value, Value]:
    """Return `x` standardised, its mean and its inverse deviation. One pass would lose a small variance."""
    axes = list(axes)
    mean = ops.reduce_mean(x, axes)
    centred = x - mean
    inverse = 1 / ops.sqrt(ops.reduce_mean(centred * centred, axes) + epsilon)
    return centred * inverse, mean, inverse


def _per_channel(vector: Value, rank: int) -> Value:
    return ops.reshape(vector, (-1,) + (1,) * (rank - 2))


@rule("LayerNormalization")
def _layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    y, mean, inverse = _standardize(x, range(x.rank)[axis:], epsilon)
    return y * scale if bias is None else y * scale + bias, mean, inverse


@rule("RMSNormalization")
def _rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    return x * (1 / ops.sqrt(ops.reduce_mean(x * x, range(x.rank)[axis:]) + epsilon)) * scale


@rule("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    y, _, _ = _standardize(x, range(2, x.rank), epsilon)
    return y * _per_channel(scale, x.rank) + _per_channel(bias, x.rank)


@rule("GroupNormalization")
def _group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y, _, _ = _standardize(ops.reshape(x, (x.shape[0], num_groups, -1)), [2], epsilon)
    y = ops.reshape(y, (x.shape[0], scale.size, -1))  # opset 18 scales each group, and 21 each channel
    return ops.reshape(y * _per_channel(scale, 3) + _per_channel(bias, 3), x.shape)


@rule("BatchNormalization", "Not in training mode.")
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    expect(not training_mode, "in training mode it mixes the rows of a batch")
    factor = _per_channel(scale / ops.sqrt(variance + epsilon), x.rank)
    return (x - _per_channel(mean, x.rank)) * factor + _per_channel(bias, x.rank)


@rule("LpNormalization")
def _lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = ops.reduce_sum(ops.absolute(x), [axis]) if p == 1 else ops.sqrt(ops.reduce_sum(x * x, [axis]))
    return x / ops.select(norm > 0, norm, 1)
