"""Walk a GraphDef and its library of functions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


def in_order(outputs: Iterable[Item], needs: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """List `outputs` and all that they need, each after what it needs."""
    ordered: list[Item] = []
    seen = set()
    stack = [(output, False) for output in reversed(list(outputs))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            ordered.append(item)
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *((need, False) for need in reversed(list(needs(item))))]
    return ordered


def producer(reference: str) -> str:
    """Name the node that `node:1` or `^node` refers to."""
    return reference.lstrip("^").partition(":")[0]


def reached(nodes: Mapping[str, Any], outputs: Iterable[str]) -> list[str]:
    """Name the nodes that run for `outputs`."""
    return in_order(map(producer, outputs), lambda name: map(producer, nodes[name].input))


def with_callees(nodes: Sequence[Any], functions: Mapping[str, Any]) -> list[Any]:
    """List `nodes`, and every node of every function that they may call."""

    def called(body: Sequence[Any]) -> list[str]:
        attributes = (value for node in body for value in node.attr.values())
        names = [function.name for value in attributes for function in (value.func, *value.list.func)]
        return [name for name in (*names, *(node.op for node in body)) if name in functions]

    callees = in_order(called(nodes), lambda name: called(functions[name].node_def))
    return [*nodes, *(node for name in callees for node in functions[name].node_def)]
