"""From the graph as it was traced to the one that every target is written from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import onnx_ir as ir

from policyport.contract.branches import LoopLimit
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, not_checked, note
from policyport.contract.signature import Role, Signature, index_ranges
from policyport.contract.spaces import Space
from policyport.graph import markers
from policyport.graph.decisions import Decisions
from policyport.graph.free_batch import for_any_rows, has_control_flow, pin_batch, with_structure
from policyport.graph.integers import overflowing_states
from policyport.graph.lower import translate

_BATCH_FIXED = note(
    "batch-fixed", "The batch is fixed at 1, as the network is written. `predict` runs row by row."
)
_BRANCHES_UNSEEN = not_checked(
    "branches", "Which sides of the policy's branches were compared: it has ops that only onnx takes."
)


@dataclass(frozen=True)
class Finished:
    graph: ir.Model
    fixed_batch: int | None = None
    decisions: Decisions | None = None  # where the policy's own code branches
    may_give_no_action: bool = False
    findings: Sequence[Finding] = field(default_factory=list)


def finished(
    graph: ir.Model, signature: Signature, observation_space: Space, one_row_only: bool, limit: LoopLimit
) -> Finished:
    """Give the graph real branches and loops, and any number of rows, as far as its ops can be lowered."""
    if not (one_row_only or has_control_flow(graph)):
        return Finished(graph)
    marked = {node.op_type for node in graph.graph.all_nodes() if node.domain == markers.DOMAIN}
    try:
        program = translate(graph, 1)
    except InputError:
        if marked - {"Decision"}:
            raise
        markers.remove_markers(graph)
        findings = [_BRANCHES_UNSEEN] if marked else []
        if not one_row_only:
            return Finished(graph, findings=findings)
        pin_batch(graph, 1)
        return Finished(graph, 1, findings=[*findings, _BATCH_FIXED])
    actions = [spec.name for spec in signature.having(Role.ACTION)]
    program, may_give_no_action = with_structure(program, actions, limit)
    decisions = Decisions(program, index_ranges(signature, observation_space)) if marked else None
    return Finished(
        for_any_rows(program), None, decisions if decisions and decisions.sides else None, may_give_no_action
    )


def states_to_widen(graph: ir.Model, signature: Signature, observation_space: Space) -> list[str]:
    with suppress(InputError):  # the long episode is then all that can show an overflow
        return overflowing_states(translate(graph, 1), index_ranges(signature, observation_space))
    return []
