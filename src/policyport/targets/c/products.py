"""Matrix products in floats: which kernel runs each, and how its weights are laid out."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from policyport.graph.primitives import INT, Shape
from policyport.graph.program import Value, multiplications
from policyport.graph.weights import Float16Weights
from policyport.targets.c import text
from policyport.targets.c.body import Body
from policyport.targets.c.fusion import Group
from policyport.targets.c.views import View, merge_axes

_PANEL = 64  # as PP_PANEL in product.h
PACKED = "PP_PACKED"
_FEW_COLUMNS = 8  # fewer would leave most of a vector empty, so each becomes a dot product
_LONG_ROW = 32  # from which dot products also beat pp_gemm on many rows
_PREFETCH_ROWS = 6
_AXES = 3  # into which a kernel splits the rows, and the depth
_KEEPS_VALUES = ("reshape", "transpose", "slice", "max_pool")

_FLOAT_PARAMETERS = "float *y, const float *a, const void *b, const float *bias"
_INT8_PARAMETERS = (
    "float *y, const uint8_t *a, const float *ranges, "
    "const int8_t *b, const float *channels, const float *bias"
)
_ATTENTION_PARAMETERS = (
    "float *y, const float *q, const float *k, const float *v, const float *mask, float *scratch"
)
# For each kernel: the struct that holds its shape, the parameters of its wrapper, and their names.
_KERNELS = {
    "attention": ("pp_head", _ATTENTION_PARAMETERS, "y, q, k, v, mask, scratch"),
    "dots": ("pp_columns", _FLOAT_PARAMETERS, "y, a, b, bias"),
    "gemv": ("pp_layer", f"{_FLOAT_PARAMETERS}, int32_t *live", "y, a, b, bias, live"),
    "gemm": ("pp_product", _FLOAT_PARAMETERS, "y, a, b, bias"),
    "gemm_int8": ("pp_int8_product", _INT8_PARAMETERS, "y, a, ranges, b, channels, bias"),
    "winograd": ("pp_convolution", f"{_FLOAT_PARAMETERS}, float *scratch", "y, a, b, bias, scratch"),
}


def matmul(body: Body, group: Group) -> View:
    a, b = group.first.inputs
    narrow = b.const is not None and b.shape[-1] < _FEW_COLUMNS and b.shape[-2] >= _LONG_ROW
    one_row = a.size == math.prod(b.shape[:-1])  # for each matrix in b
    return _row_by_row(body, group) if narrow or one_row else _rows_together(body, group)


def _row_by_row(body: Body, group: Group) -> View:
    a, b = group.first.inputs
    at = text.counters(a.shape[:-1])
    x = body.view(a) if a.const is None and body.view(a).strides[-1] == 1 else body.dense(a)
    bias, by_column = bias_of(body, group), _by_column(body, b)
    weights, stride = (by_column, by_column.strides[-1]) if by_column else _by_row(body, b)
    if weights.dtype == text.HALF_BITS and a.size > math.prod(b.shape[:-1]):
        weights = widened(body, weights)  # once, for all the rows that read them
    y = body.new(group.first.output.shape)
    pointers = [body.pointer(y, at), body.pointer(x, at), body.pointer(weights, at[: b.rank - 2])]
    pointers.append(body.pointer(bias))
    fields = [*b.shape[-2:], type_field(weights.dtype == text.HALF_BITS), stride, activation_field(group)]
    live = None
    if not by_column:
        skips, prefetch = _skips_zeros(a, b), _PREFETCH_ROWS if body.streams_weights else 0
        live = body.new((b.shape[-2] + prefetch,), INT) if skips else None
        fields += [prefetch, int(skips)]
        pointers.append(body.pointer(live))
    add_products(body, group, "dots" if by_column else "gemv", fields, pointers, a.shape[:-1], live)
    return View.whole(y.buffer, group.output.shape)


def widened(body: Body, halves: View) -> View:
    body.kernels.add("halves.h")
    floats = body.new((halves.size,))
    body.add("widen float16", [f"pp_widen({body.pointer(floats)}, {body.pointer(halves)}, {halves.size});"])
    return replace(halves, buffer=floats.buffer)


def _rows_together(body: Body, group: Group) -> View:
    a, b = group.first.inputs
    at, row_axes = text.counters(b.shape[:-2]), range(b.rank - 2, a.rank - 1)
    x = body.view(a) if a.const is None else body.dense(a)
    if len(merge_axes(x.axes(row_axes))[0].shape) > _AXES:
        x = body.dense(a)
    bias, (weights, stride) = bias_of(body, group), _by_row(body, b)
    y = body.new(group.first.output.shape)
    pointers = [*(body.pointer(view, at) for view in (y, x, weights)), body.pointer(bias)]
    fields = gemm_fields(group, x.axes(row_axes), x.axes([a.rank - 1]), b.shape[-1], stride)
    add_products(body, group, "gemm", fields, pointers, b.shape[:-2])
    return View.whole(y.buffer, group.output.shape)


def gemm_fields(group: Group, rows: View, depth: View, columns: int, stride: int | str) -> list[object]:
    weight_type = type_field(isinstance(group.first.inputs[1], Float16Weights))
    strides = [stride, group.first.output.shape[-1]]  # between rows of the weights, and of the result
    return [axes_field(rows), axes_field(depth), columns, weight_type, *strides, activation_field(group)]


def _by_row(body: Body, b: Value) -> tuple[View, int | str]:
    """Return `b` with consecutive columns, and the distance between its rows."""
    if b.const is not None:
        return packed(body, b, b.const), PACKED
    view = body.view(b)
    if view.strides[-1] != 1 and b.shape[-1] > 1:
        view = body.dense(b)
    return view, view.strides[-2]


def _by_column(body: Body, b: Value) -> View | None:
    """Return `b` with consecutive rows, if it lies so already or is better off that way."""
    if b.const is None:
        view = body.view(b)
        return view if view.strides[-2] == 1 and (view.strides[-1] != 1 or b.shape[-1] == 1) else None
    if b.shape[-1] >= _FEW_COLUMNS:
        return None
    view = body.weights(b, b.const.swapaxes(-1, -2), f"{b.name or 'weights'} {list(b.shape)}, by column")
    return view.axes((*range(b.rank - 2), b.rank - 1, b.rank - 2))


def packed(body: Body, weights: Value, matrices: np.ndarray) -> View:
    *outer, _, columns = matrices.shape
    panels = [
        matrices[..., start : start + _PANEL].reshape(*outer, -1) for start in range(0, columns, _PANEL)
    ]
    remark = f"{weights.name or 'weights'} {list(matrices.shape)}, packed"
    return body.weights(weights, np.concatenate(panels, axis=-1), remark)


def type_field(in_halves: bool) -> str:
    return "PP_FLOAT16" if in_halves else "PP_FLOAT32"


def _skips_zeros(a: Value, b: Value) -> bool:
    """Return whether to skip the zeros that a ReLU leaves in `a`, which pays if `b` has long rows."""
    pays = follows_relu(a) and b.shape[-1] >= _PANEL
    # Zero times infinity is NaN, which skipping would hide.
    return pays and b.const is not None and bool(np.isfinite(b.const).all())


def add_products(
    body: Body,
    group: Group,
    kernel: str,
    fields: Sequence[object],
    pointers: Sequence[str],
    outer: Shape = (),
    scratch: View | None = None,
) -> None:
    """End a step that calls `kernel` at each position of `outer`. Tasks share those, or the one call."""
    parts = body.tasks_for(multiplications(group.first))
    shares_calls = parts > 1 and math.prod(outer) > 1
    call = kernel_call(body, kernel, fields, pointers, 1 if shares_calls else parts)
    body.add(group.remark, text.loops(outer, [call], is_shared=shares_calls), parts, scratch)


def kernel_call(
    body: Body, kernel: str, fields: Sequence[object], pointers: Sequence[str], parts: int
) -> str:
    """Write a call of `kernel`, through a function in which the fields of its shape are constants."""
    body.kernels.add(f"{kernel}.h")
    struct, parameters, arguments = _KERNELS[kernel]
    if parts > 1:
        parameters, pointers = f"{parameters}, pp_part part", [*pointers, "part"]
    shape = f"static const {struct} shape = {{{', '.join(map(str, fields))}}};"
    function = body.function(
        "product", parameters, [shape, f"pp_{kernel}({arguments}, {text.part(parts)}, &shape);"]
    )
    return f"{function}({', '.join(pointers)});"


def axes_field(view: View) -> str:
    (view,) = merge_axes(view)
    pairs = [(1, 0)] * (_AXES - len(view.shape)) + list(zip(view.shape, view.strides, strict=True))
    return "{" + ", ".join(f"{{{count}, {stride}}}" for count, stride in pairs) + "}"


def activation_field(group: Group) -> str:
    return f"PP_{group.activation.upper()}"


def bias_of(body: Body, group: Group) -> View | None:
    return body.dense(group.bias) if group.bias else None


def follows_relu(x: Value) -> bool:
    while x.node is not None and x.node.op in _KEEPS_VALUES:
        x = x.node.inputs[0]
    return x.node is not None and x.node.op == "relu"
