"""Refuse a graph that could do more than compute, before any of it runs."""

import re
from collections.abc import Iterable
from typing import Any

from policyport.contract.errors import InputError
from policyport.frontends.tensorflow import kernels
from policyport.frontends.tensorflow.graph_defs import CALLS, WRITES, reached, with_callees

_CALLS_PYTHON = re.compile(r"PyFunc")
_TOUCHES_FILES = re.compile(
    r"File(?!name$)|Reader|Dataset|Summary(Db)?Writer|ImmutableConst|^Debug(Identity|Nan|Numeric)"
    r"|Vocab|LoadAndRemap|^(Save|Restore)(Slices?)?$"
)
# Every SavedModel has these, to save and restore its own variables. No signature may reach them.
_CHECKPOINTING = ("SaveV2", "RestoreV2", "MergeV2Checkpoints")
# Of the ops that TensorFlow marks as having effects, these have none outside the session.
_HARMLESS = (
    *CALLS,
    *WRITES,
    *("If", "While", "Assert", "PrintV2", "Print", "CheckNumerics"),
    *("VarHandleOp", "VariableV2", "ReadVariableOp", "ResourceGather", "DisableCopyOnRead"),
)
_FIX = "No exported file can do that, and nothing was run. Save the policy again without them."


def check_graph(graph: Any, acting: Iterable[str], restoring: Iterable[str] = ()) -> None:
    """Refuse an unsafe `graph`. `acting` and `restoring` name the tensors and ops that will be run."""
    everywhere = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    _refuse("calls Python", (node for node in everywhere if _CALLS_PYTHON.search(node.op)))
    _refuse("reads or writes files", filter(_touches_files, everywhere))
    acted = _running(graph, acting)
    run = [*acted, *(node for node in _running(graph, restoring) if node.op not in ("RestoreV2", "Assign"))]
    _refuse("reads or writes files", (node for node in run if node.op in _CHECKPOINTING))
    _refuse(
        "needs custom ops, or a newer TensorFlow",
        (node for node in run if kernels.definition(node.op) is None),
        "Upgrade TensorFlow, or save the policy again with its built-in ops alone.",
    )
    _refuse("has effects or resources beyond its variables", filter(_has_effects, run))


def _touches_files(node: Any) -> bool:
    if node.op == "PrintV2":
        return "output_stream" in node.attr and node.attr["output_stream"].s.startswith(b"file:")
    return bool(_TOUCHES_FILES.search(node.op))


def _has_effects(node: Any) -> bool:
    is_harmless = node.op in _HARMLESS or kernels.is_random(node.op)
    return kernels.definition(node.op).is_stateful and not is_harmless


def _refuse(what: str, nodes: Iterable[Any], fix: str = _FIX) -> None:
    if kinds := sorted({node.op for node in nodes}):
        raise InputError(f"The graph {what}, with these ops: {', '.join(kinds)}. {fix}")


def _running(graph: Any, outputs: Iterable[str]) -> list[Any]:
    nodes = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}
    found = with_callees([nodes[name] for name in reached(nodes, outputs)], functions)
    return [node for node in found if node.op not in functions or kernels.definition(node.op)]
