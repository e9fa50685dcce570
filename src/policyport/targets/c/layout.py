"""The ops that only choose and arrange elements. Most of them cost nothing."""

import math

from policyport.graph.primitives import Pads, padded_shape
from policyport.targets.c import text
from policyport.targets.c.body import Body, describe
from policyport.targets.c.fusion import Group
from policyport.targets.c.views import View, merge_axes


def reshape(body: Body, group: Group) -> View:
    (x,), shape = group.first.inputs, group.output.shape
    view = body.view(x).reshape(shape) or body.dense(x).reshape(shape)
    assert view is not None
    return view


def transpose(body: Body, group: Group) -> View:
    return body.view(group.first.inputs[0]).axes(group.first.attrs["perm"])


def broadcast_to(body: Body, group: Group) -> View:
    return body.view(group.first.inputs[0]).broadcast(group.output.shape)


def slice_(body: Body, group: Group) -> View:
    return body.view(group.first.inputs[0]).slice(**group.first.attrs)


def concat(body: Body, group: Group) -> View:
    axis = group.first.attrs["axis"]
    parts = [body.view(part) for part in group.first.inputs if part.size]
    result = body.new(group.output.shape, group.output.dtype)
    start, lines = 0, []
    for part in parts:
        lines += body.copy(result.along(axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    body.add(group.remark, lines)
    return result


def pad(body: Body, group: Group) -> View:
    return padded(body, body.view(group.first.inputs[0]), **group.first.attrs)


def padded(body: Body, x: View, pads: Pads, value: float) -> View:
    if not any(map(any, pads)):
        return x
    result = body.new(padded_shape(x.shape, pads), x.dtype)
    inside, lines, parts = result, [], body.tasks_for(elements=result.size)
    for axis, (before, after) in enumerate(pads):
        for start, length in ((0, before), (before + x.shape[axis], after)):
            if length:
                (border,) = merge_axes(inside.along(axis, start, length))
                fill = (
                    f"{body.element(border, text.counters(border.shape))} = {text.literal(value, x.dtype)};"
                )
                lines += text.loops(border.shape, [fill], is_shared=parts > 1)
        inside = inside.along(axis, before, x.shape[axis])
    body.add(f"pad to {list(result.shape)}", lines + body.copy(inside, x, parts), parts)
    return result


def gather(body: Body, group: Group) -> View:
    body.kernels.add("integers.h")
    axis, (entries, picks) = group.first.attrs["axis"], group.first.inputs
    table = (
        body.dense(entries)
        if entries.const is None
        else body.weights(entries, entries.const, describe(entries))
    )
    indices = body.dense(picks)
    outer, count, inner = math.prod(table.shape[:axis]), table.shape[axis], math.prod(table.shape[axis + 1 :])
    result = body.new(group.output.shape, group.output.dtype)
    row, position = text.counters((outer, indices.size))
    index = body.element(indices.flat(), [position])
    to = body.pointer(View.whole(result.buffer, (outer, indices.size, inner)), [row, position])
    rows = View(table.buffer, (outer, count), (count * inner, inner), table.offset)
    source = body.pointer(rows, [row, f"pp_within({index}, {count})"])
    copy = f"memcpy({to}, {source}, {inner} * sizeof({text.C_TYPES[table.dtype]}));"
    if table.dtype == text.HALF_BITS:
        body.kernels.add("halves.h")
        copy = f"pp_widen({to}, {source}, {inner});"
    body.add(group.remark, text.loops((outer, indices.size), [copy]))
    return result
