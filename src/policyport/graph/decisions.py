"""Watching and forcing the decisions of a program, so that the checks can cover each side of each branch."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from policyport.contract.branches import Decision, Forced
from policyport.contract.trace import Arrays
from policyport.graph import control, ops
from policyport.graph.branching import form_branches
from policyport.graph.integers import narrow_integers
from policyport.graph.lower import finish
from policyport.graph.primitives import BOOL, FLOAT, INT
from policyport.graph.program import Node, Program, Value, rebuild
from policyport.graph.ranges import Range, Ranges, holds
from policyport.graph.simplify import simplify

_IS_FORCED, _FORCED_SIDE = "is forced", "forced side"
_Read = Callable[[Value], np.ndarray]


class Decisions:
    """A translated program for one row, with the `decision` markers that its frontend left in it."""

    def __init__(self, program: Program, spaces: Mapping[str, Range]) -> None:
        self._program, self._spaces = simplify(narrow_integers(program, spaces)), spaces
        ranges = Ranges(self._program.nodes, {program.inputs[name]: x for name, x in spaces.items()})
        self.sides: dict[str, tuple[int, ...]] = {}
        for node in self._program.all_nodes():
            if node.op == "decision":
                possible = (x for x in node.attrs["sides"] if holds(ranges[node.inputs[0]], (x, x)))
                self.sides[node.attrs["name"]] = tuple(
                    dict.fromkeys([*self.sides.get(node.attrs["name"], ()), *possible])
                )

    def follow(self, inputs: Arrays, forced: Forced) -> tuple[Arrays, list[Decision]]:
        """Take one step in numpy. Gives its outputs, and the decisions on the way that it took."""
        taken: list[Decision] = []

        def observe(node: Node, read: _Read) -> None:
            if node.op == "decision":
                margin = _margin(_unforced(node.inputs[0]), read) if node.output.dtype == BOOL else None
                closest = None if margin is None else float(margin.item())
                taken.append(Decision(node.attrs["name"], int(read(node.output).item()), closest))

        return self._formed.run(inputs | self.forcing(forced), observe), taken

    def forcing(self, forced: Forced) -> Arrays:
        """Give the further inputs of `forceable`."""
        return {
            _IS_FORCED: np.array([name in forced for name in self.sides]),
            _FORCED_SIDE: np.array([forced.get(name, 0) for name in self.sides], INT),
        }

    def forceable(self) -> Program:
        """Give the program for a target to write, in which further inputs can override each decision."""
        return finish(self._with_switches, self._spaces)

    @cached_property
    def _formed(self) -> Program:
        return form_branches(self._with_switches)

    @cached_property
    def _with_switches(self) -> Program:
        names = list(self.sides)
        is_forced, side = Value((len(names),), BOOL), Value((len(names),), INT)

        def rule(node: Node, inputs: Sequence[Value]) -> Value:
            if node.op != "decision":
                return rebuild(node, inputs)
            at, (x,) = names.index(node.attrs["name"]), inputs
            chosen = ops.select(ops.gather(is_forced, at), ops.gather(side, at), ops.cast(x, INT))
            return rebuild(node, [ops.cast(chosen, x.dtype)])

        def loop(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            count = len(node.outputs)

            def body(iteration: Value, carried: Sequence[Value]) -> list[Value]:
                return node.bodies[0].inline([*carried, *inputs[count:], iteration], rule, loop)

            return control.loop(node.attrs["bound"], inputs[:count], body, node.attrs["stops_early"])

        inputs = {**self._program.inputs, _IS_FORCED: is_forced, _FORCED_SIDE: side}
        return Program(inputs, self._program.call({}, rule, loop))


def _unforced(condition: Value) -> Value:
    """Look through the switch that `_with_switches` put before a decision."""
    switch = ops.made_by(condition, "cast")
    return switch.node.inputs[2] if switch and switch.node else condition


def _margin(x: Value, read: _Read) -> np.ndarray | None:
    """Measure, for each element of a condition, how far it is above the point where it turns true."""
    if (node := x.node) is None:
        return None
    if node.op in ("less", "less_equal", "equal") and node.inputs[0].dtype == FLOAT:
        with np.errstate(invalid="ignore"):
            gap = read(node.inputs[1]).astype(float) - read(node.inputs[0])
        return -abs(gap) if node.op == "equal" else gap
    if node.op in ("logical_and", "logical_or"):
        known = [margin for operand in node.inputs if (margin := _margin(operand, read)) is not None]
        join = np.minimum if node.op == "logical_and" else np.maximum
        return np.broadcast_to(join(known[0], known[-1]), x.shape) if known else None
    if node.op not in ("cast", "reshape", "reduce_max", "logical_not", "neg"):
        return None
    if (inner := _margin(node.inputs[0], read)) is None:
        return None
    if node.op == "reduce_max":  # any(); all() is the same between two negations
        return inner.max(node.attrs["axes"], keepdims=True)
    return -inner if node.op in ("logical_not", "neg") else inner.reshape(x.shape)
