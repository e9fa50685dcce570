"""Layer and group normalisation: finding one among the primitives, and writing it as one step."""

from __future__ import annotations

from dataclasses import dataclass, replace

from policyport.graph.program import Node, Program, Value
from policyport.targets.c import text
from policyport.targets.c.body import Body
from policyport.targets.c.fusion import Pattern, single_number
from policyport.targets.c.views import Buffer, View, merge_axes

_SHORTEST_RUN = 8  # a shorter one would leave most of a vector empty


@dataclass(kw_only=True)
class Normalization(Pattern):
    """(x - mean) / sqrt(variance + epsilon). The scale and shift that follow join the activation's loop."""

    epsilon: float

    @classmethod
    def starting_at(cls, program: Program, total: Node) -> Normalization | None:
        if total.op != "reduce_sum" or not _lies_in_runs(x := total.inputs[0], total.attrs["axes"]):
            return None
        if not (centring := _followed(program, total, "div", "sub")):
            return None
        mean, centred = centring
        square = next(iter(program.readers[centred.output]), None)
        if square is None or (square.op, square.inputs) != ("mul", (centred.output, centred.output)):
            return None
        if not (scaling := _followed(program, square, "reduce_sum", "div", "add", "sqrt", "div", "mul")):
            return None
        squares, variance, guarded, _, inverse, result = scaling
        count, epsilon = x.size // total.output.size, single_number(guarded.inputs[1])
        is_normalization = (
            centred.inputs[0] is x
            and program.readers[centred.output] == [square, square, result]
            and centred.output not in program.outputs.values()
            and squares.attrs == total.attrs
            and all(node.output.shape == total.output.shape for node in (mean, variance, guarded, inverse))
            and single_number(mean.inputs[1]) == single_number(variance.inputs[1]) == count
            and single_number(inverse.inputs[0]) == 1
        )
        if not is_normalization or epsilon is None:
            return None
        return cls([total, *centring, square, *scaling], epsilon=float(epsilon))

    def emit(self, body: Body) -> View:
        body.kernels.add("standardize.h")
        x, y = body.dense(self.first.inputs[0]), body.new(self.output.shape)
        # Both are dense, so one view gives the positions in either.
        (groups,), (runs,) = map(merge_axes, x.split(sorted(self.first.attrs["axes"])))
        shape = f"{runs.size // runs.shape[-1]}, {runs.shape[-1]}, {runs.strides[0]}"
        call = f"pp_standardize(y, x, {text.literal(self.epsilon)}, &runs);"
        lines = [f"static const pp_runs runs = {{{shape}}};", call]
        function = body.function("normalization", "float *y, const float *x", lines)
        at, parts = text.counters(groups.shape), body.tasks_for(elements=x.size) if groups.size > 1 else 1
        to = replace(groups, buffer=y.buffer, offset=0)
        line = f"{function}({body.pointer(to, at)}, {body.pointer(groups, at)});"
        body.add(self.remark, text.loops(groups.shape, [line], is_shared=parts > 1), parts)
        return y


def _lies_in_runs(x: Value, axes: tuple[int, ...]) -> bool:
    """Return whether the numbers along `axes` are one run in row-major order, or evenly spaced ones."""
    (runs,) = merge_axes(View.whole(Buffer("x", x.dtype, x.size), x.shape).axes(sorted(axes)))
    return len(runs.shape) <= 2 and runs.strides[-1] == 1 and runs.shape[-1] >= _SHORTEST_RUN


def _followed(program: Program, node: Node, *ops: str) -> list[Node] | None:
    """Return the nodes after `node`, if they have these ops and each alone reads the one before."""
    chain = [node]
    for op in ops:
        reader = program.only_reader(chain[-1].output)
        if reader is None or reader.op != op:
            return None
        chain.append(reader)
    return chain[1:]
