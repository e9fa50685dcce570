"""Sums, maxima, pooling, argmax and softmax."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from policyport.graph.primitives import INTEGERS, NO_PADS, Shape, nhwc_pads
from policyport.targets.c import text
from policyport.targets.c.body import Body
from policyport.targets.c.elementwise import load, store
from policyport.targets.c.fusion import Group
from policyport.targets.c.layout import padded
from policyport.targets.c.views import View, merge_axes

# The kernel for a row, the op that combines two numbers, and the start.
_SUM = ("pp_row_sum", "add", 0.0)
_MAX = ("pp_row_max", "maximum", -math.inf)
_KINDS = {"reduce_sum": _SUM, "avg_pool": _SUM, "reduce_max": _MAX, "max_pool": _MAX}


def reduce(body: Body, group: Group) -> View:
    x, axes = body.view(group.first.inputs[0]), group.first.attrs["axes"]
    kept, reduced = x.split(axes)
    if x.dtype in INTEGERS:
        return _integers(body, group, kept, reduced)
    if kept.size > 1 and merge_axes(kept)[0].strides[-1] == 1:
        return _columns(body, group, kept, reduced)
    return _rows(body, group, _KINDS[group.first.op][0], x, axes)


def argmax(body: Body, group: Group) -> View:
    return _rows(body, group, "pp_row_argmax", body.view(group.first.inputs[0]), [group.first.attrs["axis"]])


def pool(body: Body, group: Group) -> View:
    attrs, shape = group.first.attrs, group.output.shape
    window, pads = attrs["window"], attrs.get("pads", NO_PADS)
    x = body.dense(group.first.inputs[0])
    if any(map(any, pads)) and all(max(sides) < size for sides, size in zip(pads, window, strict=True)):
        # Only a maximum is padded. To that, a border read twice is as good as a padded copy.
        body.kernels.add("integers.h")
        (image, *corner), tap = text.counters(shape[:3]), text.counters(window, "k")
        axes = zip(corner, attrs["strides"], tap, pads, x.shape[1:3], strict=True)
        place = [
            f"pp_within({i} * {stride} + {k} - {before}, {size})" for i, stride, k, (before, _), size in axes
        ]
        return _combine_vectors(body, group, shape, window, load(body, x, [image, *place]))
    x = padded(body, x, nhwc_pads(pads), -math.inf)
    corners = x.slice((0, 0, 0, 0), shape, (1, *attrs["strides"], 1))
    return _columns(body, group, corners, replace(x.axes((1, 2)), shape=window))


def softmax(body: Body, group: Group) -> View:
    body.kernels.add("softmax.h")
    x, y = body.dense(group.first.inputs[0]), body.new(group.output.shape)
    count, parts = y.shape[-1], body.tasks_for(elements=y.size)
    sizes = f"{y.size // count}, {count}, {text.part(parts)}"
    body.add(group.remark, [f"pp_softmax({body.pointer(y)}, {body.pointer(x)}, {sizes});"], parts)
    return y


def _joined(outer: View, inner: View) -> View:
    return replace(outer, shape=outer.shape + inner.shape, strides=outer.strides + inner.strides)


def _flat_result(body: Body, group: Group, shape: Shape) -> tuple[View, View]:
    """Return the result in its own shape, and in that of the loops that fill it."""
    result = body.new(group.output.shape, group.output.dtype)
    return result, View.whole(result.buffer, shape)


def _rows(body: Body, group: Group, kernel: str, x: View, axes: Sequence[int]) -> View:
    """Reduce consecutive numbers into each result."""
    body.kernels.add("rows.h")
    kept, reduced = x.split(axes)
    if not reduced.is_contiguous:
        kept = body.copied(_joined(kept, reduced)).axes(range(len(kept.shape)))
    (kept,) = merge_axes(kept)
    result, to = _flat_result(body, group, kept.shape)
    at = text.counters(kept.shape)
    line = f"{body.element(to, at)} = {kernel}({body.pointer(kept, at)}, {reduced.size});"
    parts = body.tasks_for(elements=x.size) if kept.size > 1 else 1
    body.add(group.remark, text.loops(kept.shape, [line], is_shared=parts > 1), parts)
    return result


def _columns(body: Body, group: Group, kept: View, reduced: View) -> View:
    """Reduce into a vector of neighbouring results at a time."""
    (kept,), (reduced,) = merge_axes(kept), merge_axes(reduced)
    if kept.strides[-1] != 1:  # one channel, pooled with a stride
        kept = replace(kept, shape=(*kept.shape, 1), strides=(*kept.strides, 1))
    at = text.counters(reduced.shape, "k") + text.counters(kept.shape[:-1])
    return _combine_vectors(body, group, kept.shape, reduced.shape, load(body, _joined(reduced, kept), at))


def _combine_vectors(body: Body, group: Group, shape: Shape, reduced: Shape, operand: str) -> View:
    """For each vector of `shape`, combine what `operand` is at each position of `reduced`."""
    _, combine, start = _KINDS[group.first.op]
    result, to = _flat_result(body, group, shape)
    mean = f"pp_div(total, pp_splat({text.literal(math.prod(reduced))}))"
    lines = [
        f"pp_vec total = pp_splat({text.literal(start)});",
        *text.window_loops(reduced, [f"total = pp_{combine}({operand}, total);"]),
        store(body, to, text.counters(shape[:-1]), mean if group.first.op == "avg_pool" else "total"),
    ]
    body.add_vector_loops(group.remark, shape, lines, math.prod(reduced))
    return result


def _integers(body: Body, group: Group, kept: View, reduced: View) -> View:
    kind, kernel = text.integer_kernel(kept.dtype)
    body.kernels.add(kernel)
    _, combine, lowest = _KINDS[group.first.op]
    start = max(lowest, np.iinfo(kept.dtype).min)
    result, to = _flat_result(body, group, kept.shape)
    at = text.counters(kept.shape)
    total = body.element(to, at)
    operand = body.element(_joined(kept, reduced), at + text.counters(reduced.shape, "k"))
    combined = text.loops(reduced.shape, [f"{total} = {kind}_{combine}({total}, {operand});"], "k")
    body.add(
        group.remark, text.loops(kept.shape, [f"{total} = {text.literal(start, kept.dtype)};", *combined])
    )
    return result
