"""Finishing a graph that was traced for one row: its branches and loops, and then any number of rows."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from policyport.contract.branches import LoopLimit
from policyport.graph.joining import join_ways
from policyport.graph.limits import limit_loops
from policyport.graph.lower import finish, translate
from policyport.graph.markers import CONTROL_OPS
from policyport.graph.program import Program
from policyport.graph.rolling import FEWEST_FIXED, roll_loops
from policyport.graph.simplify import simplify
from policyport.graph.tidy import tidy
from policyport.graph.to_onnx import to_onnx


def has_control_flow(model: ir.Model) -> bool:
    """Say whether the graph branches or loops, also where tracing has unrolled a long loop."""
    uses = Counter(node.inputs[1] for node in model.graph if node.op_type in ("MatMul", "Gemm", "Conv"))
    return max(uses.values(), default=0) >= FEWEST_FIXED or any(x.op_type in CONTROL_OPS for x in model.graph)


def with_structure(one_row: Program, actions: Sequence[str], limit: LoopLimit) -> tuple[Program, bool]:
    """Bound the loops, join the ways and roll up what was unrolled. Says if a step may give no action."""
    limited, may_give_none = limit_loops(one_row, actions, limit)
    return roll_loops(join_ways(simplify(limited) if may_give_none else limited)), may_give_none


def for_any_rows(one_row: Program) -> ir.Model:
    """Return a graph that does for each row what a translated program does for one.

    Relabelling the batch axis would not do: a reshape or a mean over all axes would then mix the rows.
    """
    return tidy(to_onnx(finish(one_row), dynamic_batch=True))


def free_batch(model: ir.Model) -> ir.Model:
    """Do all of that for a graph whose loops are known to have bounds."""
    return for_any_rows(roll_loops(join_ways(translate(model, 1))))


def pin_batch(model: ir.Model, rows: int) -> None:
    """Declare that the graph takes only `rows` rows, so that an engine refuses any other number."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape([rows, *value.shape[1:]])
