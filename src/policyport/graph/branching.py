"""Forming real branches: what only one side of a `choose` needs moves into the body of a `cond`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

from policyport.graph import control
from policyport.graph.program import (
    Node,
    Program,
    Value,
    copy,
    in_every_body,
    in_layer,
    needed_by,
    rebuild,
    replay,
)

_DEEPEST = 12  # protobuf reads graphs only so far down. Below this, both sides are computed.
Group = tuple[Node, ...]  # the chooses that become one cond, or any other node alone


def form_branches(program: Program, depth: int = 0) -> Program:
    if not any(node.op == "choose" for node in program.nodes):
        return program.with_bodies(lambda body: form_branches(body, depth + 1))
    if depth >= _DEEPEST:
        return _with_selects(program)
    always, groups = _plan(program)
    new: dict[Value, Value] = {}
    for group in groups:
        if group[0].op != "choose":
            replay(group, new, copy)
            continue
        inside = dict(new)
        optional = _optional(group, always)
        replay(optional, inside, copy)
        made = {inside[node.output].node for node in optional}
        condition, *sides = (
            [inside.get(node.inputs[at], node.inputs[at]) for node in group] for at in range(3)
        )
        with in_layer(group[0].layer):
            results = control.close_cond(condition[0], sides, made.__contains__)
        new.update(zip((node.output for node in group), results, strict=True))
    formed = Program(program.inputs, {name: new.get(x, x) for name, x in program.outputs.items()})
    return formed.with_bodies(lambda body: form_branches(body, depth + 1))


@in_every_body
def _with_selects(program: Program) -> Program:
    return program.rewrite(
        lambda node, inputs: control.select_whole(*inputs) if node.op == "choose" else rebuild(node, inputs)
    )


def _optional(group: Group, always: set[Node]) -> list[Node]:
    return needed_by((x for node in group for x in node.inputs), lambda node: node not in always)


def _plan(program: Program) -> tuple[set[Node], list[Group]]:
    """Find the nodes that run whichever way the branches go, and order them in groups."""
    certain, apart = _Certain(program), set[Node]()
    always = certain.nodes_of(program.outputs.values())
    while True:
        by_condition = defaultdict[Value | Node, list[Node]](list)
        for node in filter(always.__contains__, program.nodes):
            by_condition[node.inputs[0] if node.op == "choose" and node not in apart else node].append(node)
        groups = list(map(tuple, by_condition.values()))
        optional = {group: _optional(group, always) for group in groups}
        # Work that separate branches share is done ahead of them, and not once in each.
        uses = Counter(node for nodes in optional.values() for node in nodes)
        read = (x for node in program.nodes if uses[node] < 2 for x in node.inputs)
        if shared := [x for x in read if x.node and uses[x.node] > 1]:
            always |= certain.nodes_of(shared)
            continue
        group_of = {node: group for group in groups for node in group}
        earlier = {
            group: [group_of[x.node] for node in (*group, *nodes) for x in node.inputs if x.node in group_of]
            for group, nodes in optional.items()
        }
        try:
            TopologicalSorter(earlier).prepare()
        except CycleError as error:  # one choose needs the result of another on the same condition
            apart.update(node for group in error.args[1] for node in group)
            continue
        return always, _depth_first(groups, earlier)


def _depth_first(groups: Sequence[Group], earlier: dict[Group, list[Group]]) -> list[Group]:
    """Keep the program's own order as far as the groups allow, since that keeps few values alive."""
    ordered: dict[Group, None] = {}
    pending = list(reversed(groups))
    while pending:
        if missing := [group for group in earlier[pending[-1]] if group not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


class _Certain:
    """For each node, those that it needs whichever way the branches go. A set is an integer's bits."""

    def __init__(self, program: Program) -> None:
        self._nodes = program.nodes
        self._bits: dict[Node | None, int] = {None: 0}
        for place, node in enumerate(self._nodes):
            needs = [self._bits[x.node] for x in node.inputs]
            if node.op == "choose":
                needs = [needs[0], needs[1] & needs[2]]
            self._bits[node] = 1 << place
            for bits in needs:
                self._bits[node] |= bits

    def nodes_of(self, values: Iterable[Value]) -> set[Node]:
        bits = 0
        for x in values:
            bits |= self._bits[x.node]
        return {node for place, node in enumerate(self._nodes) if bits >> place & 1}
