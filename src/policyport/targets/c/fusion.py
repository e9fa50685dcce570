"""Which nodes become one piece of C: a known pattern, a product with what follows it, or element-wise ops."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from policyport.graph.primitives import BYTE, ELEMENTWISE, INTEGERS
from policyport.graph.program import PRODUCTS, Node, Program, Value
from policyport.targets.c.body import Body, without_repeats
from policyport.targets.c.views import View

ACTIVATIONS = ("relu", "tanh", "sigmoid", "elu")


@dataclass
class Group:
    """A run of nodes, of which only the last one's result is needed elsewhere."""

    nodes: list[Node]
    bias: Value | None = None
    activation: str = "linear"

    @property
    def first(self) -> Node:
        return self.nodes[0]

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def remark(self) -> str:
        ops = ", ".join(dict.fromkeys(node.op for node in self.nodes if node.op != "reshape"))
        layer = self.first.layer[-80:]
        result = f"{ops} -> {list(self.output.shape)}"
        return f"{layer}: {result}" if layer else result


class Pattern(Group, ABC):
    """Primitives that together are a known layer, for which there is a kernel."""

    @classmethod
    @abstractmethod
    def starting_at(cls, program: Program, node: Node) -> "Pattern | None": ...

    @abstractmethod
    def emit(self, body: Body) -> View: ...


def fuse(program: Program, patterns: Sequence[type[Pattern]], kept: Sequence[Value]) -> list[Group]:
    """Cover the program with groups, each after those that it reads. Each value in `kept` ends a group."""
    needed = [*program.outputs.values(), *kept]
    program = Program(program.inputs, {str(number): value for number, value in enumerate(needed)})
    group_of: dict[Node, Group] = {}
    for node, pattern in itertools.product(program.nodes, patterns):
        if (found := pattern.starting_at(program, node)) and group_of.keys().isdisjoint(found.nodes):
            group_of |= dict.fromkeys(found.nodes, found)
    for node in reversed(program.nodes):  # so of two products that are added, the later takes the sum
        if node.op in PRODUCTS and node not in group_of:
            group = _product(program, node, group_of)
            group_of |= dict.fromkeys(group.nodes, group)
    outputs = set(program.outputs.values())
    for node in reversed(program.nodes):
        if node.bodies:
            group_of[node] = Group([node])
        if node in group_of:
            continue
        readers = [group_of[reader] for reader in program.readers[node.output]]
        shared = node.output in outputs or any(reader is not readers[0] for reader in readers)
        group_of[node] = readers[0] if not shared and _joins(node, readers[0]) else Group([])
        group_of[node].nodes.insert(0, node)
    return [group_of[node] for node in program.nodes if group_of[node].nodes[-1] is node]


def single_number(value: Value) -> np.generic | None:
    """Return the number that every element of `value` is, if it is such a constant."""
    distinct = None if value.const is None else without_repeats(value.const)
    return distinct.reshape(-1)[0] if distinct is not None and distinct.size == 1 else None


def needs_integers(node: Node) -> bool:
    """Return whether `node` must go one number at a time. Vectors hold only floats and booleans."""
    return node.output.dtype == BYTE or any(value.dtype in INTEGERS for value in (*node.inputs, node.output))


def _joins(node: Node, group: Group) -> bool:
    return (
        node.op in ELEMENTWISE
        and group.first.op in ELEMENTWISE
        and node.output.size == group.output.size  # or it would be computed again for each repeat
        and needs_integers(node) == needs_integers(group.first)
    )


def _product(program: Program, product: Node, taken: dict[Node, Group]) -> Group:
    group = Group([product])
    columns = product.output.shape[-1]
    value, passed = product.output, []
    while (node := program.only_reader(value)) and node not in taken and group.activation == "linear":
        passed.append(node)
        if node.op in ACTIVATIONS:
            group.activation = node.op
        elif (
            node.op == "add"
            and group.bias is None
            and _is_bias(other_operand(node, value), node, value, columns)
        ):
            group.bias = other_operand(node, value)
        elif node.op != "reshape":
            break
        group.nodes, value = [product, *passed], node.output
    return group


def other_operand(node: Node, operand: Value) -> Value:
    return node.inputs[1] if node.inputs[0] is operand else node.inputs[0]


def _is_bias(bias: Value, node: Node, value: Value, columns: int) -> bool:
    is_row = bias.size == columns and bias.shape[-1:] == value.shape[-1:] == (columns,)
    return node.output.size == value.size and (is_row or bias.size == columns == 1)
