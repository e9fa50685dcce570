"""Follow a TensorFlow graph through its calls, branches and loops, down to plain ops on values."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from policyport.contract.branches import LoopLimit
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_NESTING
from policyport.frontends.tensorflow import branches, graph_defs, kernels
from policyport.frontends.tensorflow.graph_defs import CALLS, WRITES, in_order, producer, reached
from policyport.frontends.tensorflow.values import Node, Site, Value, apply, op

_MOST_ITERATIONS = 1024


@dataclass(eq=False)
class Variable:
    value: Value
    written: Value | None = None  # what acting stores in it
    is_read: bool = False


@dataclass(frozen=True)
class _Scope:
    """A scope is a graph or a function's body, with the place that it was called from."""

    nodes: Mapping[str, Any]
    site: Site
    function: str = ""
    depth: int = 0

    def inner(self, function: Any, call: str | None) -> _Scope:
        if self.depth > MAX_NESTING:
            raise InputError(f"The graph's calls are nested deeper than the limit of {MAX_NESTING} levels.")
        site = None if call is None or self.site is None else (*self.site, call)
        nodes = {node.name: node for node in function.node_def}
        return _Scope(nodes, site, function.signature.name, self.depth + 1)


class Tracer:
    """`variable` gives the value of a variable by its node's name. `batches` are the sizes of the probes."""

    def __init__(
        self, graph: Any, variable: Callable[[str], np.ndarray], batches: Sequence[int], limit: LoopLimit
    ) -> None:
        self._limit = limit
        self._scope = _Scope({node.name: node for node in graph.node}, ())
        self._functions = {function.signature.name: function for function in graph.library.function}
        self._read, self._batches = variable, batches
        self._variables: list[Variable] = []
        self._literals: dict[bytes, Value] = {}
        self.has_correlated_noise = False

    def trace(self, inputs: Mapping[str, Value | Variable], outputs: Sequence[str]) -> list[Value]:
        """Compute `outputs` from `inputs`, which are both named like tensors: `node:0`."""
        self._variables = [given for given in inputs.values() if isinstance(given, Variable)]
        known = {producer(name): [given] for name, given in inputs.items()}
        results = self._evaluate(self._scope, known, outputs)
        if kept := [v.value.name for v in self._variables if v.written is not None and v.is_read]:
            raise InputError(
                f"The policy keeps memory in variables that it changes while acting: {', '.join(kept)}. Take "
                "that memory as an input and return it as an output; in Keras, leave out stateful=True."
            )
        return results

    def constant(self, array: np.ndarray, name: str = "") -> Value:
        return Value((np.asarray(array),) * len(self._batches), name=name)

    def _evaluate(self, scope: _Scope, known: dict[str, Any], wanted: Sequence[str]) -> list[Any]:
        """Compute only what `wanted` needs, and what is stored in variables."""

        def needs(name: str) -> Iterable[str]:
            return () if name in known else map(producer, _data_inputs(scope.nodes[name]))

        def fetch(reference: str) -> Any:
            return known[producer(reference)][_position(scope, reference)]

        # A function runs all of its effects. A graph runs those that its results wait for.
        running = scope.nodes if scope.depth else reached(scope.nodes, wanted)
        writes = [name for name in running if self._writes(scope.nodes[name])]
        order = [name for name in in_order([*writes, *map(producer, wanted)], needs) if name not in known]
        used: dict[str, set[int]] = {name: set() for name in order}
        for reference in (*wanted, *(x for name in order for x in _data_inputs(scope.nodes[name]))):
            used.get(producer(reference), set()).add(_position(scope, reference))
        for name in order:
            node = scope.nodes[name]
            problem = f"TensorFlow cannot run {name} ({node.op})"
            with as_input_error(problem, "Check the observation's shape."):
                known[name] = self._node(scope, node, [fetch(x) for x in _data_inputs(node)], used[name])
        return [fetch(reference) for reference in wanted]

    def _writes(self, node: Any) -> bool:
        return any(inner.op in WRITES for inner in graph_defs.with_callees([node], self._functions))

    def _node(self, scope: _Scope, node: Any, inputs: list[Any], used: Collection[int]) -> Any:
        if node.op in CALLS:
            return self._call(scope, node.attr["f"].func.name, inputs, node.name, sorted(used))
        if node.op in self._functions:
            return self._call(scope, node.op, inputs, node.name, sorted(used))
        if node.op in _SPECIAL:
            return _SPECIAL[node.op](self, scope, node, inputs)
        if node.op in _LISTS:
            return [_LISTS[node.op](*inputs)]
        if node.op == "Const":
            return [self._literal(node.attr["value"].tensor)]
        if node.op in ("Identity", "IdentityN", "PlaceholderWithDefault"):
            return inputs
        site = None if scope.site is None else (*scope.site, node.name)
        return apply(Node(node.op, node.name, tuple(inputs), kernels.attributes_of(node), site))

    def _literal(self, tensor: Any) -> Value:
        """Give equal constants one value, so that the iterations of a loop share their weights."""
        digest = hashlib.sha256(tensor.SerializeToString()).digest()
        if digest not in self._literals:
            self._literals[digest] = self.constant(tf.make_ndarray(tensor))
        return self._literals[digest]

    def _call(
        self, scope: _Scope, name: str, inputs: Sequence[Any], call: str | None, used: Sequence[int] | None
    ) -> dict[int, Any]:
        function = self._functions[name]
        signature = function.signature
        positions = range(len(signature.output_arg)) if used is None else used
        known = {arg.name: [given] for arg, given in zip(signature.input_arg, inputs, strict=True)}
        wanted = [function.ret[signature.output_arg[position].name] for position in positions]
        return dict(zip(positions, self._evaluate(scope.inner(function, call), known, wanted), strict=True))

    def _block(self, scope: _Scope, node: Any, attribute: str, inputs: Sequence[Any]) -> list[Any]:
        return list(self._call(scope, node.attr[attribute].func.name, inputs, None, None).values())

    def _if(self, scope: _Scope, node: Any, inputs: list[Any]) -> list[Any]:
        condition, *arguments = inputs
        if condition.is_constant:
            return self._block(scope, node, "then_branch" if condition.sample else "else_branch", arguments)
        then, otherwise = (
            self._block(scope, node, name, arguments) for name in ("then_branch", "else_branch")
        )
        return _either("if", node.name, condition, then, otherwise)

    def _case(self, scope: _Scope, node: Any, inputs: list[Any]) -> list[Any]:
        """Choose a branch by its index. The last one also takes every index that is out of range."""
        index, *arguments = inputs

        def from_side(side: int, first: Any, *later: Any) -> list[Any]:
            is_it = op("Equal", index, index.constant(side, np.int32))
            if later and is_it.is_constant and not is_it.sample:
                return from_side(side + 1, *later)
            results = list(self._call(scope, first.name, arguments, None, None).values())
            if not later or is_it.is_constant:
                return results
            return _either("case", f"{node.name}.{side}", is_it, results, from_side(side + 1, *later))

        return from_side(0, *node.attr["branches"].list.func)

    def _while(self, scope: _Scope, node: Any, carried: list[Any]) -> list[Any]:
        """Unroll a loop. Where it may stop early, each iteration is a branch."""
        exits: list[tuple[Value, list[Any]]] = []
        for iteration in itertools.count():
            (going,) = self._block(scope, node, "cond", carried)
            if going.is_constant and not going.sample:
                break
            if not going.is_constant and not _is_counted(going) and len(exits) >= self._limit(node.name):
                carried = _either("limit", node.name, going, carried, carried)
                break
            if iteration == _MOST_ITERATIONS:
                raise InputError(
                    f"The loop {node.name} runs more than the limit of {_MOST_ITERATIONS} times."
                )
            exits += [] if going.is_constant else [(going, carried)]
            carried = self._block(scope, node, "body", carried)
        for going, before in reversed(exits):
            carried = _either("while", node.name, going, carried, before)
        return carried

    def _handle(self, scope: _Scope, node: Any, inputs: list[Any]) -> list[Any]:
        value = self.constant(self._read(node.name), node.name)
        if node.op != "VarHandleOp":  # TensorFlow 1's variables are read without an op
            return [value]
        self._variables.append(Variable(value))
        return [self._variables[-1]]

    def _write(self, scope: _Scope, node: Any, inputs: list[Any]) -> list[Any]:
        variable, value = inputs
        if value.origins and all(origin.is_draw for origin in value.origins):
            # An Ornstein-Uhlenbeck process, which rests at zero without its noise.
            self.has_correlated_noise = True
            variable.value = value.filled(0)
        else:
            variable.written = value
        return []

    def _read_variable(self, scope: _Scope, node: Any, inputs: list[Any]) -> list[Value]:
        variable, *indices = inputs
        variable.is_read = True
        if not indices:
            return [variable.value]
        return [op("GatherV2", variable.value, indices[0], self.constant(np.array(0, np.int32)))]


_SPECIAL: dict[str, Callable[[Tracer, _Scope, Any, list[Any]], Any]] = {
    **dict.fromkeys(branches.IFS, Tracer._if),
    **dict.fromkeys(("Case", "StatelessCase"), Tracer._case),
    **dict.fromkeys(("While", "StatelessWhile"), Tracer._while),
    **dict.fromkeys(("VarHandleOp", "VariableV2"), Tracer._handle),
    **dict.fromkeys(("ReadVariableOp", "ResourceGather"), Tracer._read_variable),
    **dict.fromkeys(WRITES, Tracer._write),
}


def _unstacked(stacked: Value, _: Value) -> tuple[Value, ...]:
    axis = stacked.constant(0, np.int32)
    return tuple(op("GatherV2", stacked, axis.constant(i), axis) for i in range(len(stacked.sample)))


def _place(index: Value) -> int:
    if not index.is_constant:
        raise InputError("The policy indexes a TensorArray by the observation. Use tf.gather instead.")
    return int(index.sample)


# The loops of recurrent layers keep their steps in tensor lists, which are plain tuples here.
_LISTS: dict[str, Callable[..., Any]] = {
    "EmptyTensorList": lambda *_: (),
    "TensorListReserve": lambda _, count: (None,) * _place(count),
    "TensorListFromTensor": _unstacked,
    "TensorListGetItem": lambda items, index, _: items[_place(index)],
    "TensorListSetItem": lambda items, index, x: (*items[: _place(index)], x, *items[_place(index) + 1 :]),
    "TensorListPushBack": lambda items, x: (*items, x),
    "TensorListStack": lambda items, _: op("Pack", *items),
}


def _either(kind: str, name: str, condition: Value, then: list[Any], otherwise: list[Any]) -> list[Any]:
    def chosen(a: Any, b: Any) -> Any:
        if a is b and (kind != "limit" or not isinstance(a, Value) or a.name):
            return a
        if not (isinstance(a, Value) and isinstance(b, Value) and a.shapes == b.shapes):
            raise InputError(
                f"What {name} gives has a shape or a length that depends on the input, which no fixed graph "
                "can hold. Give its results one shape, and keep them out of a TensorArray."
            )
        return (
            branches.choose(kind, name, condition, a, b)
            if condition.origins
            else op("SelectV2", condition, a, b)
        )

    condition = op("Cast", condition, DstT=bool)
    return list(map(chosen, then, otherwise))


def _is_counted(going: Value) -> bool:
    """Say whether a counter has a part in a loop's condition, as in `(i < 10) & (error > tolerance)`."""
    return going.op == "LogicalAnd" and any(x.is_constant or _is_counted(x) for x in going.inputs)


def _data_inputs(node: Any) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]


def _position(scope: _Scope, reference: str) -> int:
    """Find which output `reference` names: `node`, `node:1`, or in a function `node:label:1`."""
    name, _, label = reference.partition(":")
    if ":" not in label:
        return int(label or 0)
    node = scope.nodes[name]
    return kernels.output_labels(node.op, kernels.attributes_of(node)).index(label)
