"""Finding the loops that tracing has unrolled, so that each body is written once.

A loop shows in one of two ways. One that may stop early is a chain of chooses from the same line. One of
fixed length uses the same weights again and again. Either way the nodes are cut into iterations, and the
longest run of iterations that do the same becomes a `loop`. What differs between them becomes a table.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from policyport.graph import control, ops
from policyport.graph.primitives import BOOL
from policyport.graph.program import (
    PRODUCTS,
    Node,
    Program,
    Value,
    constant,
    in_layer,
    needed_by,
    rebuild,
    spliced,
)
from policyport.graph.simplify import simplify

FEWEST_FIXED = 32  # iterations. A shorter loop stays unrolled, which more engines take.
_FEWEST_STOPPING = 3
_MOST_EXITS = 3  # of one iteration, such as a `break` and a `return`
_MOST_CALLS = 4  # of one network in an iteration, as a Runge-Kutta step makes


def roll_loops(program: Program) -> Program:
    while replaced := next(itertools.chain(_stopping_loops(program), _fixed_loops(program)), None):
        outputs = spliced(list(program.outputs.values()), replaced)
        program = simplify(Program(program.inputs, dict(zip(program.outputs, outputs, strict=True))))
    return program


@dataclass(frozen=True, eq=False)
class _Iteration:
    nodes: Sequence[Node]
    results: Sequence[Value] = ()  # of one that may stop: whether it does, and what the loop then gives

    @cached_property
    def places(self) -> dict[Value, int]:
        return {node.output: at for at, node in enumerate(self.nodes)}

    @cached_property
    def operands(self) -> list[Value]:
        return [*(x for node in self.nodes for x in node.inputs), *self.results]

    @cached_property
    def pattern(self) -> Any:
        """Describe what it does, whatever it reads from outside."""
        steps = [(node.op, node.attrs, node.bodies, len(node.inputs)) for node in self.nodes]
        weights = [node.inputs[1] for node in self.nodes if node.op in PRODUCTS]
        wiring = [(x.shape, x.dtype, self.places.get(x)) for x in self.operands]
        return steps, wiring, [x for x in weights if x.const is not None]

    def taken_from(self, previous: "_Iteration") -> list[int | None]:
        return [previous.places.get(x) for x in self.operands]


def _longest_run(iterations: Sequence[_Iteration]) -> range:
    """Find the most iterations in a row that do the same, and hand on the same values."""
    links = [b.taken_from(a) if a.pattern == b.pattern else None for a, b in itertools.pairwise(iterations)]
    best, start = range(0), 0
    for link, run in itertools.groupby(links):
        count = len(list(run))
        if link is not None and count >= len(best):
            best = range(start, start + count + 1)
        start += count
    return best


def _is_closed(run: Sequence[_Iteration], later: Sequence[Value]) -> bool:
    """Say whether each iteration's values reach only the next one, and only the last one's reach `later`."""
    number = {node: at for at, iteration in enumerate(run) for node in iteration.nodes}
    for at, iteration in enumerate(run):
        if any(number.get(x.node, at) not in (at - 1, at) for x in iteration.operands if x.node):
            return False
    outside = [x for iteration in run for x in iteration.operands if x.node not in number]
    if any(node in number for node in needed_by(outside)):
        return False
    last = set(run[-1].nodes)
    reads_earlier = any(node in number for node in needed_by(later, lambda node: node not in last))
    return not reads_earlier and not any(node.bodies for node in last)


def _as_loop(run: Sequence[_Iteration]) -> tuple[dict[Value, Value], Sequence[Value]]:
    """Build the loop. Gives what stands for the last iteration's values, and for its results."""
    first, last, sources = run[0], run[-1], run[1].taken_from(run[0])
    handed = {at: source for at, source in enumerate(sources) if source is not None}
    columns = list(zip(*(iteration.operands for iteration in run), strict=True))
    # Every value is carried, in case something after the loop reads it. `simplify` drops the rest.
    going = [constant(True)] if last.results else []
    zeros = [ops.full(x.shape, 0, x.dtype) for x in (*last.results[1:], *last.places)]

    def body(iteration: Value, carried: Sequence[Value]) -> list[Value]:
        given = dict(zip(handed, carried[len(carried) - len(handed) :], strict=True))
        made: list[Value] = []

        def operand(at: int) -> Value:
            if (place := first.places.get(first.operands[at])) is not None:
                return made[place]
            return given.get(at) or _from_table(columns[at], iteration)

        slots = iter(range(len(columns)))
        for node in first.nodes:
            with in_layer(node.layer):
                made.append(rebuild(node, [operand(next(slots)) for _ in node.inputs]))
        results = [operand(at) for at in slots]
        if results:
            stops = ops.reshape(results[0], ())
            results = [
                ~stops,
                *(ops.choose(stops, *pair) for pair in zip(results[1:], carried[1:], strict=False)),
            ]
        return [*results, *made, *(made[source] for source in handed.values())]

    initial = [*going, *zeros, *(first.operands[at] for at in handed)]
    outputs, count = control.loop(len(run), initial, body, bool(going)), len(last.results)
    return dict(zip(last.places, outputs[count:], strict=False)), outputs[:count]


def _from_table(column: Sequence[Value], iteration: Value) -> Value:
    if len(set(column)) == 1:
        return column[0]
    return ops.gather(ops.concat([ops.expand_rank(x, x.rank + 1) for x in column], 0), iteration)


def _fixed_loops(program: Program) -> Iterator[Mapping[Value, Value]]:
    uses = defaultdict[Value, list[Node]](list)
    for node in program.nodes:
        if node.op in PRODUCTS and node.inputs[1].const is not None:
            uses[node.inputs[1]].append(node)
    for calls, products in itertools.product(range(1, _MOST_CALLS + 1), uses.values()):
        if len(products) >= FEWEST_FIXED:
            iterations = _from_each(program, products[::calls])
            run = [iterations[at] for at in _longest_run(iterations)]
            if 2 * len(run) > len(iterations) and _is_closed(run, list(program.outputs.values())):
                with in_layer(products[0].layer):
                    replaced = _as_loop(run)[0]
                yield replaced


def _from_each(program: Program, starts: Sequence[Node]) -> list[_Iteration]:
    """Give each node to the last of `starts` that it depends on."""
    number: dict[Node | None, int] = {node: at for at, node in enumerate(starts)}
    nodes: list[list[Node]] = [[] for _ in starts]
    for node in program.nodes:
        if (at := max([number.get(node, -1), *(number.get(x.node, -1) for x in node.inputs)])) >= 0:
            number[node] = at
            nodes[at].append(node)
    return list(map(_Iteration, nodes))


def _stopping_loops(program: Program) -> Iterator[Mapping[Value, Value]]:
    chooses = defaultdict[Value, list[Value]](list)
    for node in reversed(program.nodes):  # a choice is made after all those beneath it
        if node.op == "choose":
            chooses[node.inputs[0]].append(node.output)
    tried: set[Value] = set()
    for condition in chooses:
        if condition in tried or not (sides := _way_to_the_next(chooses[condition])):
            continue
        values, results = _chain(chooses[condition], sides)
        tried.update(node.inputs[0] for node in map(_first_choice, values) if node)
        iterations = _up_to_each(results)
        span = _longest_run(iterations)
        run, rest = [iterations[at] for at in span], values[span.stop]
        if len(run) >= _FEWEST_STOPPING and _is_closed(run, rest):
            with in_layer(_place(chooses[condition])):
                replaced, (going, *stopped) = _as_loop(run)
            ends = zip(values[span.start], spliced(rest, replaced), stopped, strict=True)
            yield {x: ops.choose(going, a, b) for x, a, b in ends if ops.made_by(x, "choose")}


def _first_choice(values: Sequence[Value]) -> Node | None:
    chooses = [x.node for x in values if x.node and x.node.op == "choose"]
    return max(chooses, key=lambda node: node.serial, default=None)


def _place(values: Sequence[Value]) -> str:
    """Name the line on which `values` first branch."""
    return node.layer if (node := _first_choice(values)) else ""


def _on_side(values: Sequence[Value], side: bool) -> list[Value]:
    node = _first_choice(values)
    return [ops.on_side(x, node.inputs[0], side) for x in values] if node else []


def _way_to_the_next(values: Sequence[Value]) -> tuple[bool, ...]:
    """Find the sides that lead from a branch to the same line again, if any do."""
    for count in range(1, _MOST_EXITS + 1):
        for sides in itertools.product((True, False), repeat=count):
            rest = values
            for side in sides:
                rest = _on_side(rest, side)
            if _place(rest) and _place(rest) == _place(values):
                return sides
    return ()


def _chain(values: Sequence[Value], sides: Sequence[bool]) -> tuple[list[Sequence[Value]], list[list[Value]]]:
    """Follow a loop. Gives the values that stand for it from each iteration on, and each one's results."""
    place, remaining, results = _place(values), [values], list[list[Value]]()
    while _place(values) == place:
        exits = []
        for side in sides:
            if not (node := _first_choice(values)):
                return remaining, results
            exits.append((~node.inputs[0] if side else node.inputs[0], _on_side(values, not side)))
            values = _on_side(values, side)
        stops, given = exits[-1]
        for earlier, its_values in reversed(exits[:-1]):
            stops = ops.choose(earlier, ops.full(stops.shape, True, BOOL), stops)
            given = [ops.choose(earlier, *pair) for pair in zip(its_values, given, strict=True)]
        remaining.append(values)
        results.append([stops, *given])
    return remaining, results


def _up_to_each(results: Sequence[Sequence[Value]]) -> list[_Iteration]:
    """Give each node to the first iteration that needs it, unless later ones read it as it is."""
    number: dict[Node, int] = {}
    for at, values in enumerate(results):
        number.update(dict.fromkeys(needed_by(values, lambda node: node not in number), at))
    reads = [(x, at) for node, at in number.items() for x in node.inputs]
    reads += [(x, at) for at, values in enumerate(results) for x in values]
    unchanging = set(needed_by(x for x, at in reads if x.node and number[x.node] < at - 1))
    nodes: list[list[Node]] = [[] for _ in results]
    for node in filter(lambda node: node not in unchanging, number):
        nodes[number[node]].append(node)
    return list(map(_Iteration, nodes, results))
