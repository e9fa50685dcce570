"""Telling from a module's code that a number which it keeps, such as a count of calls, is only logged."""

from collections.abc import Iterator
from typing import Any

import torch

_PLAIN_TYPES = ("IntType", "FloatType", "NumberType", "BoolType", "StringType")
_REPORTS = ("prim::Print", "aten::warn")


def is_only_logged(module: torch.jit.ScriptModule, name: str) -> bool:
    """Whether the attribute `name` leads nowhere but to its own next value, and to messages."""
    graph, own = module.inlined_graph, name.rpartition(".")[2]
    reads = [node.output() for node in graph.findAllNodes("prim::GetAttr") if node.s("name") == own]

    def is_harmless(value: Any) -> bool:
        return value.type().kind() in _PLAIN_TYPES and all(leads_nowhere(use.user) for use in value.uses())

    def leads_nowhere(node: Any) -> bool:
        if node.kind() == "prim::SetAttr":
            return bool(node.s("name") == own)
        if node.kind() == "prim::If":
            return all(map(_is_silent, _inside(node))) and all(map(is_harmless, node.outputs()))
        return node.kind() in _REPORTS or (_is_pure(node) and all(map(is_harmless, node.outputs())))

    return all(map(is_harmless, reads))


def _inside(node: Any) -> Iterator[Any]:
    for block in node.blocks():
        for inner in block.nodes():
            yield inner
            yield from _inside(inner)


def _is_pure(node: Any) -> bool:
    return node.kind().startswith("aten::") and node.outputsSize() > 0 and "!" not in node.schema()


def _is_silent(node: Any) -> bool:
    return node.kind() in (*_REPORTS, "prim::Constant", "prim::GetAttr", "prim::If") or _is_pure(node)
