"""Matrix products and convolutions in floats: which kernel runs each, and how its weights are laid out."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from policyport.graph.primitives import INT
from policyport.graph.program import Value
from policyport.graph.weights import Float16Weights
from policyport.targets.c import text
from policyport.targets.c.body import Body
from policyport.targets.c.fusion import Group
from policyport.targets.c.product_shapes import (
    AXES,
    activation_field,
    axes_field,
    bias_of,
    follows_relu,
    padded_images,
    shape_constant,
    windows,
)
from policyport.targets.c.views import View, merge_axes

PANEL = 64  # as PP_PANEL in product.h
_PACKED = "PP_PACKED"
_PARAMETERS = "float *y, const float *a, const void *b, const float *bias"
_FEW_COLUMNS = 8  # fewer would leave most of a vector empty, so each becomes a dot product
_LONG_ROW = 32  # from which dot products also beat pp_gemm on many rows
_PREFETCH_ROWS = 6


def matmul(body: Body, group: Group) -> View:
    a, b = group.first.inputs
    narrow = b.const is not None and b.shape[-1] < _FEW_COLUMNS and b.shape[-2] >= _LONG_ROW
    one_row = a.size == math.prod(b.shape[:-1])  # for each matrix in b
    return (_row_by_row if narrow or one_row else _rows_together)(body, group)


def _row_by_row(body: Body, group: Group) -> View:
    a, b = group.first.inputs
    at = text.counters(a.shape[:-1])
    x = body.view(a) if a.const is None and body.view(a).strides[-1] == 1 else body.dense(a)
    bias, by_column = bias_of(body, group), _by_column(body, b)
    weights, stride = (by_column, by_column.strides[-1]) if by_column else _by_row(body, b)
    if weights.dtype == text.HALF_BITS and a.size > math.prod(b.shape[:-1]):
        weights = _widened(body, weights)  # once, for all the rows that read them
    y = body.new(group.first.output.shape)
    pointers = [body.pointer(y, at), body.pointer(x, at), body.pointer(weights, at[: b.rank - 2])]
    pointers.append(body.pointer(bias) if bias else "NULL")
    call = (_dots if by_column else _gemv)(body, group, pointers, weights, stride)
    body.add(group.remark, text.loops(a.shape[:-1], [call]))
    return View.whole(y.buffer, group.output.shape)


def _widened(body: Body, halves: View) -> View:
    body.kernels.add("halves.h")
    floats = body.new((halves.size,))
    body.add("widen float16", [f"pp_widen({body.pointer(floats)}, {body.pointer(halves)}, {halves.size});"])
    return replace(halves, buffer=floats.buffer)


def _dots(body: Body, group: Group, pointers: Sequence[str], weights: View, stride: int | str) -> str:
    body.kernels.add("dots.h")
    depth, columns = group.first.inputs[1].shape[-2:]
    shape = shape_constant(
        "pp_columns",
        depth,
        columns,
        _type_field(weights.dtype == text.HALF_BITS),
        stride,
        activation_field(group),
    )
    function = body.function("product", _PARAMETERS, [shape, "pp_dots(y, a, b, bias, &shape);"])
    return f"{function}({', '.join(pointers)});"


def _gemv(body: Body, group: Group, pointers: Sequence[str], weights: View, stride: int | str) -> str:
    body.kernels.add("gemv.h")
    a, b = group.first.inputs
    (depth, columns), skips = b.shape[-2:], _skips_zeros(a, b)
    prefetch = _PREFETCH_ROWS if body.streams_weights else 0
    fields = [
        depth,
        columns,
        _type_field(weights.dtype == text.HALF_BITS),
        stride,
        activation_field(group),
        prefetch,
        int(skips),
    ]
    shape = shape_constant("pp_layer", *fields)
    lines = [shape, "pp_gemv(y, a, b, bias, live, &shape);"]
    function = body.function("product", f"{_PARAMETERS}, int32_t *live", lines)
    live = body.pointer(body.new((depth + prefetch,), INT)) if skips else "NULL"
    return f"{function}({', '.join(pointers)}, {live});"


def _rows_together(body: Body, group: Group) -> View:
    a, b = group.first.inputs
    at, row_axes = text.counters(b.shape[:-2]), range(b.rank - 2, a.rank - 1)
    x = body.view(a) if a.const is None else body.dense(a)
    if len(merge_axes(x.axes(row_axes))[0].shape) > AXES:
        x = body.dense(a)
    bias, (weights, stride) = bias_of(body, group), _by_row(body, b)
    y = body.new(group.first.output.shape)
    pointers = [*(body.pointer(view, at) for view in (y, x, weights)), body.pointer(bias) if bias else "NULL"]
    call = _gemm(body, group, pointers, x.axes(row_axes), x.axes([a.rank - 1]), b.shape[-1], stride)
    body.add(group.remark, text.loops(b.shape[:-2], [call]))
    return View.whole(y.buffer, group.output.shape)


def conv2d(body: Body, group: Group) -> View:
    filters, groups = group.first.inputs[1], group.first.attrs["groups"]
    (count, *window), x = filters.shape, padded_images(body, group)
    corners, taps = windows(group, x)
    order = sorted(range(3), key=lambda axis: -taps.strides[axis])  # walk the window as it lies in memory
    bias, (weights, stride) = bias_of(body, group), _filters(body, filters, groups, order)
    result, columns = body.new(group.output.shape), count // groups
    at = text.counters([groups])

    def part(view: View, step: int) -> str:
        return body.pointer(replace(view, strides=(step,)), at)

    pointers = [part(result, columns), part(x, window[2] * x.strides[3]), body.pointer(weights, at)]
    pointers.append(part(bias, columns) if bias else "NULL")
    call = _gemm(body, group, pointers, corners, taps.axes(order), columns, stride)
    body.add(group.remark, text.loops([groups], [call]))
    return result


def _filters(body: Body, filters: Value, groups: int, order: Sequence[int]) -> tuple[View, int | str]:
    """A matrix [depth, columns] for each group, and the distance between its rows."""
    split = (groups, filters.shape[0] // groups, *filters.shape[1:])
    axes = (0, *(2 + axis for axis in order), 1)
    if filters.const is not None:
        matrices = filters.const.reshape(split).transpose(axes).reshape(groups, -1, split[1])
        return _packed(body, filters, matrices), _PACKED
    view = body.view(filters).reshape(split)
    assert view is not None  # splitting an axis moves nothing
    return body.contiguous(view.axes(axes)), split[1]


def _gemm(
    body: Body,
    group: Group,
    pointers: Sequence[str],
    rows: View,
    depth: View,
    columns: int,
    stride: int | str,
) -> str:
    body.kernels.add("gemm.h")
    layout = [
        _type_field(isinstance(group.first.inputs[1], Float16Weights)),
        stride,
        group.first.output.shape[-1],
        activation_field(group),
    ]
    shape = shape_constant("pp_product", axes_field(rows), axes_field(depth), columns, *layout)
    function = body.function("product", _PARAMETERS, [shape, "pp_gemm(y, a, b, bias, &shape);"])
    return f"{function}({', '.join(pointers)});"


def _by_row(body: Body, b: Value) -> tuple[View, int | str]:
    """`b` with consecutive columns, and the distance between its rows."""
    if b.const is not None:
        return _packed(body, b, b.const), _PACKED
    view = body.view(b)
    if view.strides[-1] != 1 and b.shape[-1] > 1:
        view = body.dense(b)
    return view, view.strides[-2]


def _by_column(body: Body, b: Value) -> View | None:
    """`b` with consecutive rows, if it lies so already or is better off that way."""
    if b.const is None:
        view = body.view(b)
        return view if view.strides[-2] == 1 and (view.strides[-1] != 1 or b.shape[-1] == 1) else None
    if b.shape[-1] >= _FEW_COLUMNS:
        return None
    view = body.weights(b, b.const.swapaxes(-1, -2), f"{b.name or 'weights'} {list(b.shape)}, by column")
    return view.axes((*range(b.rank - 2), b.rank - 1, b.rank - 2))


def _packed(body: Body, weights: Value, matrices: np.ndarray) -> View:
    *outer, _, columns = matrices.shape
    panels = [matrices[..., start : start + PANEL].reshape(*outer, -1) for start in range(0, columns, PANEL)]
    remark = f"{weights.name or 'weights'} {list(matrices.shape)}, packed"
    return body.weights(weights, np.concatenate(panels, axis=-1), remark)


def _type_field(in_halves: bool) -> str:
    return "PP_FLOAT16" if in_halves else "PP_FLOAT32"


def _skips_zeros(a: Value, b: Value) -> bool:
    """After a ReLU about half of `a` is zero. Listing the rest pays if a row of `b` is long enough."""
    # Zero times infinity is NaN, which skipping would hide.
    return (
        follows_relu(a) and b.shape[-1] >= PANEL and b.const is not None and bool(np.isfinite(b.const).all())
    )
