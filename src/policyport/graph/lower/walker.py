"""Applies the rules to a graph, going on after a failure so that all failures are reported at once."""

import inspect
from collections import ChainMap
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.graph import markers
from policyport.graph.lower.marked import MARKER_RULES
from policyport.graph.lower.registry import RULES, Problem, Uncovered, Unsupported
from policyport.graph.origins import layer_of
from policyport.graph.primitives import FLOAT
from policyport.graph.program import Value, constant, in_layer

_parameters = cache(lambda function: inspect.signature(function).parameters)


class Walker:
    """A scope, which knows what each ONNX value has become: a Value, a list of them, or Unsupported."""

    def __init__(self, opset: int, known: ChainMap[ir.Value, Any] | None = None) -> None:
        self._opset = opset
        self._known = ChainMap() if known is None else known

    def call(self, graph: ir.Graph, *arguments: Any) -> list[Any]:
        """Return the graph's outputs, given those of its inputs that have no default."""
        inputs = [value for value in graph.inputs if value.const_value is None]
        return self.evaluate(graph, dict(zip(inputs, arguments, strict=True)))

    def evaluate(self, graph: ir.Graph, given: dict[ir.Value, Any]) -> list[Any]:
        scope = Walker(self._opset, self._known.new_child(dict(given)))
        for node in graph:
            scope._visit(node)
        results = [scope._read(value) for value in graph.outputs]
        if problems := _problems_in(results):
            raise Unsupported(problems)
        return results

    def _read(self, value: ir.Value | None) -> Any:
        if value is not None and value not in self._known:
            if value.const_value is None:
                return Unsupported([Problem("A value", value.name or "", "nothing computes it")])
            self._known.maps[-1][value] = _constant(value.const_value, value.name or "")
        return None if value is None else self._known[value]

    def _visit(self, node: ir.Node) -> None:
        inputs = [self._read(value) for value in node.inputs]
        inherited = _problems_in(inputs)
        results, own = self._attempt(node, inputs, on_stand_ins=bool(inherited))
        for index, value in enumerate(node.outputs):
            if index < len(results):
                self._known[value] = Unsupported(inherited, results[index]) if inherited else results[index]
            else:  # an output that a rule leaves out matters only if something needs it
                unmade = [Problem.of(node, "a further output of it is used")]
                self._known[value] = Unsupported(inherited + (unmade if results else own), _stand_in(value))

    def _attempt(
        self, node: ir.Node, inputs: list[Any], on_stand_ins: bool
    ) -> tuple[tuple[Any, ...], list[Problem]]:
        """Return the node's results, or else what is wrong with it."""
        is_standard = node.domain in ("", "ai.onnx") and node.op_type in RULES
        if not is_standard and node.domain != markers.DOMAIN:
            return (), [Problem.of(node)]
        if any(isinstance(x, Unsupported) and x.stand_in is None for x in inputs):
            return (), []
        operands = [x.stand_in if isinstance(x, Unsupported) else x for x in inputs]
        try:
            with in_layer(layer_of(node)):
                return self._lower(node, operands), []
        except Unsupported as inner:
            return (), inner.problems
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            blameless = on_stand_ins and not isinstance(error, Uncovered)
            return (), [] if blameless else [Problem.of(node, str(error))]

    def _lower(self, node: ir.Node, inputs: list[Any]) -> tuple[Any, ...]:
        function = MARKER_RULES[node.op_type] if node.domain == markers.DOMAIN else RULES[node.op_type].lower
        parameters = _parameters(function)
        context = {"opset": self._opset, "outputs": len(node.outputs)}
        keywords = {name: value for name, value in context.items() if name in parameters}
        keywords |= {name: self._attribute(attribute) for name, attribute in node.attributes.items()}
        for index, parameter in zip(range(len(inputs)), parameters.values(), strict=False):
            if inputs[index] is None:
                inputs[index] = parameter.default
        results = function(*inputs, **keywords)
        return results if isinstance(results, tuple) else (results,)

    def _attribute(self, attribute: ir.Attr) -> Any:
        if attribute.type == ir.AttributeType.GRAPH:
            return partial(self.call, attribute.value)
        if attribute.type == ir.AttributeType.TENSOR:
            return _in_own_type(attribute.value.numpy())
        return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


def _constant(tensor: ir.TensorProtocol, name: str) -> Value | Unsupported:
    try:
        return _in_own_type(tensor.numpy(), name)
    except ValueError as error:
        return Unsupported([Problem("A constant", name, str(error))])


def _in_own_type(array: np.ndarray, name: str = "") -> Value:
    return constant(array, array.dtype, name)


def _stand_in(value: ir.Value) -> Value | None:
    if value.shape is None or value.dtype is None or not value.dtype.is_floating_point():
        return None
    return Value(tuple(size if isinstance(size, int) else 1 for size in value.shape), FLOAT)


def _problems_in(values: Sequence[Any]) -> list[Problem]:
    return [problem for value in values if isinstance(value, Unsupported) for problem in value.problems]
