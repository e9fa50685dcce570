"""Attention: finding it among the primitives, and writing it as one step."""

from __future__ import annotations

import math
from dataclasses import dataclass

from policyport.graph.primitives import Shape
from policyport.graph.program import Node, Program, Value, multiplications
from policyport.targets.c import products, text
from policyport.targets.c.body import Body
from policyport.targets.c.fusion import Pattern, other_operand, single_number
from policyport.targets.c.views import View

_MOST_QUERIES_AT_ONCE = 6  # as PP_GEMM_ROWS in gemm.h
_FEWEST_KEYS = 64  # with fewer, the scores fit the cache anyway, and one softmax of them all is quicker


@dataclass(kw_only=True)
class Attention(Pattern):
    """softmax(q k scale + mask) v, for each head."""

    scale: float
    mask: Value | None
    masked_shape: Shape  # to which the mask is broadcast

    @classmethod
    def starting_at(cls, program: Program, scoring: Node) -> Attention | None:
        if not _is_between_activations(scoring):
            return None
        queries, keys = scoring.output.shape[-2:]
        nodes = [scoring]

        def take(*ops: str) -> Node | None:
            """Add the next node but for reshapes of the heads, if it has one of these ops."""
            while (node := program.only_reader(nodes[-1].output)) and node.op in ("reshape", *ops):
                keeps_scores = (
                    node.output.shape[-2:] == (queries, keys) and node.output.size == scoring.output.size
                )
                if node.op != "matmul" and not keeps_scores:
                    break
                nodes.append(node)
                if node.op != "reshape":
                    return node
            return None

        scale = 1.0
        if scaling := take("mul", "div"):
            if not (factor := single_number(scaling.inputs[1])):
                return None
            scale = 1 / float(factor) if scaling.op == "div" else float(factor)
        masking = take("add")
        mask = other_operand(masking, nodes[-2].output) if masking else None
        if not (take("softmax") and (mixing := take("matmul")) and mixing.inputs[0] is nodes[-2].output):
            return None
        if queries == 1 or keys < _FEWEST_KEYS or not _is_between_activations(mixing):
            return None
        return cls(nodes, scale=scale, mask=mask, masked_shape=(masking or scoring).output.shape)

    def emit(self, body: Body) -> View:
        scoring, mixing = self.first, self.nodes[-1]
        *heads, queries, _ = self.output.shape
        keys = scoring.output.shape[-1]

        def by_head(view: View) -> View:
            shape = (*heads, *view.shape[-2:])
            return view.reshape(shape) or View.whole(body.copied(view).buffer, shape)

        q, k, v = (by_head(_in_rows(body, x)) for x in (*scoring.inputs, mixing.inputs[1]))
        mask = by_head(_in_rows(body, self.mask, self.masked_shape)) if self.mask else None
        # Each query's heads lie side by side, as the layer that follows reads them.
        order = [*range(len(heads) - 1), len(heads), len(heads) - 1, len(heads) + 1] if heads else [0, 1]
        y = body.new(tuple(self.output.shape[axis] for axis in order)).axes(order)
        scratch = body.new((2, _MOST_QUERIES_AT_ONCE, keys))
        fields = [
            _product_field(q, k, y_stride=keys),
            _product_field(View.whole(scratch.buffer, (queries, keys)), v, y_stride=y.strides[-2]),
            text.literal(self.scale),
            mask.strides[-2] if mask else 0,
        ]
        at, parts = text.counters(heads), body.tasks_for(multiplications(scoring) + multiplications(mixing))
        pointers = [*(body.pointer(view, at) for view in (y, q, k, v, mask)), body.pointer(scratch)]
        call = products.kernel_call(body, "attention", fields, pointers, parts)
        body.add(self.remark, text.loops(heads, [call]), parts, scratch)
        return y


def _is_between_activations(node: Node) -> bool:
    """Return whether `node` is a product with a computed matrix for each head."""
    if node.op != "matmul":
        return False
    a, b = node.inputs
    return b.const is None and math.prod(a.shape[:-2]) == math.prod(b.shape[:-2])


def _in_rows(body: Body, value: Value, shape: Shape | None = None) -> View:
    """View `value`, broadcast to `shape`, with consecutive columns."""
    view = body.view(value).broadcast(shape or value.shape)
    return view if view.strides[-1] == 1 or view.shape[-1] == 1 else body.copied(view)


def _product_field(a: View, b: View, y_stride: int) -> str:
    rows, depth = (products.axes_field(a.axes([axis])) for axis in (-2, -1))
    return f"{{{rows}, {depth}, {b.shape[-1]}, PP_FLOAT32, {b.strides[-2]}, {y_stride}, PP_LINEAR}}"
