"""Cancels transposes, above all those between NHWC layers, by putting each one off for as long as possible.

A transpose or a reshape only changes a View. Ops that do not care about the order of their data run on the
data as it lies. The view is paid for only where an op needs the real thing, and by then it has usually
come full circle.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyport.graph import ops
from policyport.graph.primitives import ELEMENTWISE, Shape
from policyport.graph.program import (
    Node,
    Program,
    Value,
    apply,
    in_every_body,
    in_layer,
    rebuild,
    rebuild_control,
)

Groups = list[list[int]]


@dataclass(frozen=True)
class View:
    """A value that stands for `reshape(transpose(data, perm), shape)`, without having computed it."""

    data: Value
    perm: Shape
    shape: Shape

    @staticmethod
    def of(x: Value) -> View:
        return View(x, tuple(range(x.rank)), x.shape)

    @property
    def in_order(self) -> bool:
        wide = [axis for axis in self.perm if self.data.shape[axis] != 1]
        return wide == sorted(wide)

    def realize(self) -> Value:
        return ops.reshape(self.data if self.in_order else ops.transpose(self.data, self.perm), self.shape)

    def factor(self) -> tuple[Value, Groups] | None:
        """Split the data so that each of the view's axes is a group of its axes, if any split does that."""
        moved = tuple(self.data.shape[axis] for axis in self.perm)
        if moved == self.shape:
            return self.data, [[axis] for axis in self.perm]
        theirs, ours = _running_products(moved), _running_products(self.shape)
        cuts = list(itertools.pairwise(sorted({1, *theirs, *ours})))
        if not self.shape or self.data.size == 0 or any(end % start for start, end in cuts):
            return None
        # A piece is the axis of the data that it comes from, its place among the cuts, and its size.
        pieces = [(self.perm[np.searchsorted(theirs, end)], end, end // start) for start, end in cuts]
        pieces += [(axis, 1, 1) for axis, size in enumerate(self.data.shape) if size == 1]
        pieces.sort()
        groups: Groups = [[] for _ in self.shape]
        for axis in sorted(range(len(pieces)), key=lambda axis: pieces[axis][1]):
            groups[np.searchsorted(ours, pieces[axis][1])].append(axis)
        return ops.reshape(self.data, [size for _, _, size in pieces]), groups

    def transpose(self, perm: Sequence[int]) -> View:
        data, groups = self.factor() or (self.realize(), [[axis] for axis in range(len(self.shape))])
        return View(data, _chain(groups[axis] for axis in perm), tuple(self.shape[axis] for axis in perm))


def _running_products(shape: Shape) -> list[int]:
    return [math.prod(shape[: axis + 1]) for axis in range(len(shape))]


def _chain(groups: Iterable[Sequence[int]]) -> Shape:
    return tuple(itertools.chain.from_iterable(groups))


def _inverse(perm: Sequence[int]) -> Shape:
    return tuple(np.argsort(perm).tolist())


def _is_plain(view: View) -> bool:
    return view.perm == tuple(range(len(view.perm)))


def _elementwise(node: Node, views: Sequence[View]) -> View | None:
    shape = node.output.shape
    leaders = [view for view in views if view.shape == shape and not _is_plain(view)]
    factored = leaders and min(leaders, key=lambda view: view.in_order).factor()
    if not factored:
        return None
    data, groups = factored
    perm = _chain(groups)

    def beside_the_data(view: View) -> Value:
        if math.prod(view.shape) == 1:
            return ops.reshape(view.data, ())
        sizes = (1,) * (len(shape) - len(view.shape)) + view.shape
        split = _chain([data.shape[a] if n > 1 else 1 for a in g] for n, g in zip(sizes, groups, strict=True))
        return replace(view, shape=split).transpose(_inverse(perm)).realize()

    y = rebuild(node, [beside_the_data(view) for view in views])
    return View(ops.reshape(y, data.shape), perm, shape)


def _reduce(node: Node, views: Sequence[View]) -> View | None:
    factored = views[0].factor()
    if not factored:
        return None
    data, groups = factored
    axes = [axis for axis in _chain(groups[axis] for axis in node.attrs["axes"]) if data.shape[axis] > 1]
    y = apply(node.op, data, axes=tuple(sorted(axes))) if axes else data
    return View(y, _chain(groups), node.output.shape)


def _along_axes(node: Node, views: Sequence[View]) -> View | None:
    """Slice, pad, concat or gather by a vector, if the view's axes are the data's in another order."""
    moved = views[:1] if node.op == "gather" else views
    leader = next((view for view in moved if not view.in_order), None)
    factored = leader and leader.factor()
    if not leader or not factored or (node.op == "gather" and len(views[1].shape) != 1):
        return None
    order = sorted(range(len(leader.shape)), key=lambda axis: factored[1][axis][-1:])
    if not leader.transpose(order).in_order:
        return None
    attrs = {
        name: order.index(x) if name == "axis" else x if name == "value" else tuple(x[a] for a in order)
        for name, x in node.attrs.items()
    }
    inputs = [*(view.transpose(order) for view in moved), *views[len(moved) :]]
    return View(apply(node.op, *(x.realize() for x in inputs), **attrs), _inverse(order), node.output.shape)


def _matmul(node: Node, views: Sequence[View]) -> View | None:
    """Reorder the rows of the weights after a flatten, rather than the features."""
    x, weights = views
    if x.in_order or weights.data.const is None or len(weights.shape) != 2 or not (factored := x.factor()):
        return None
    data, (*leading, features) = factored
    as_it_lies = View(data, _chain([*leading, sorted(features)]), x.shape)
    if not as_it_lies.in_order:
        return None
    rows = ops.reshape(weights.realize(), [*(data.shape[axis] for axis in features), -1])
    rows = ops.transpose(rows, [*np.argsort(features), len(features)])
    return View.of(as_it_lies.realize() @ ops.reshape(rows, weights.shape))


_RULES: dict[str, Callable[[Node, Sequence[View]], View | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("slice", "pad", "concat", "gather"), _along_axes),
    "reduce_sum": _reduce,
    "reduce_max": _reduce,
    "matmul": _matmul,
    "reshape": lambda node, views: replace(views[0], shape=node.output.shape),
    "transpose": lambda node, views: views[0].transpose(node.attrs["perm"]),
}


@in_every_body
def cancel_transposes(program: Program) -> Program:
    known: dict[Value, View] = {}
    for node in program.nodes:
        views = [known.get(x) or View.of(x) for x in node.inputs]
        pending = node.op in ("reshape", "transpose") or not all(map(_is_plain, views))
        with in_layer(node.layer):
            if node.bodies:
                results = rebuild_control(node, [x.realize() for x in views])
                known.update(zip(node.outputs, map(View.of, results), strict=True))
                continue
            view = _RULES[node.op](node, views) if pending and node.op in _RULES else None
            known[node.output] = view or View.of(rebuild(node, [x.realize() for x in views]))
    outputs = {name: known[x].realize() if x in known else x for name, x in program.outputs.items()}
    return Program(program.inputs, outputs)
