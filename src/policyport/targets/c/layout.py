"""The ops that only choose and arrange elements. Most of them cost nothing."""

import math

from policyport.graph.primitives import Pads
from policyport.graph.program import Value
from policyport.targets.c import text
from policyport.targets.c.body import Body
from policyport.targets.c.fusion import Group
from policyport.targets.c.views import View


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
    starts, lines = [0] * len(result.shape), []
    for part in parts:
        lines += body.copy(result.slice(starts, part.shape), part)
        starts[axis] += part.shape[axis]
    body.add(group.remark, lines)
    return result


def pad(body: Body, group: Group) -> View:
    return padded(body, body.view(group.first.inputs[0]), **group.first.attrs)


def padded(body: Body, x: View, pads: Pads, value: float) -> View:
    if not any(map(any, pads)):
        return x
    result = body.new(tuple(size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)), x.dtype)
    element = body.element(View.whole(result.buffer, (result.size,)), ["i0"])
    fill = text.loops([result.size], [f"{element} = {text.literal(value, x.dtype)};"])
    inside = result.slice([before for before, _ in pads], x.shape)
    body.add(f"pad to {list(result.shape)}", fill + body.copy(inside, x))
    return result


def gather(body: Body, group: Group) -> View:
    body.kernels.add("integers.h")
    axis, (entries, picks) = group.first.attrs["axis"], group.first.inputs
    table, indices = _table(body, entries), body.dense(picks)
    outer, count, inner = math.prod(table.shape[:axis]), table.shape[axis], math.prod(table.shape[axis + 1 :])
    result = body.new(group.output.shape, group.output.dtype)
    row, position = text.counters((outer, indices.size))
    index = body.element(View(indices.buffer, (indices.size,), (1,), indices.offset), [position])
    to = body.pointer(View.whole(result.buffer, (outer, indices.size, inner)), [row, position])
    rows = View(table.buffer, (outer, count), (count * inner, inner), table.offset)
    source = body.pointer(rows, [row, f"pp_within({index}, {count})"])
    copy = f"memcpy({to}, {source}, {inner} * sizeof({text.C_TYPES[table.dtype]}));"
    if table.dtype == text.HALF_BITS:
        body.kernels.add("halves.h")
        copy = f"pp_widen({to}, {source}, {inner});"
    body.add(group.remark, text.loops((outer, indices.size), [copy]))
    return result


def _table(body: Body, table: Value) -> View:
    if table.const is None:
        return body.dense(table)
    return body.weights(table, table.const, f"{table.name or 'constant'} {list(table.shape)}")
