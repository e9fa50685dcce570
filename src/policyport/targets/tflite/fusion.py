"""Moves biases and activations into the builtins that have room for them."""

from collections.abc import Sequence

from policyport.graph import ops
from policyport.graph.primitives import FLOAT
from policyport.graph.program import Node, Program, Value, in_every_body, in_layer, record

_ACTIVATION = "fusedActivationFunction"
_RELU, _RELU_N1_TO_1, _RELU6 = 1, 2, 3
_TAKE_A_BIAS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")
_TAKE_AN_ACTIVATION = (*_TAKE_A_BIAS, "ADD", "SUB", "MUL", "MAX_POOL_2D", "AVERAGE_POOL_2D")
# Each activation as a run of ops, with the number that each compares with. Longest first.
_ACTIVATIONS: dict[tuple[tuple[str, float | None], ...], int] = {
    (("MAXIMUM", -1), ("MINIMUM", 1)): _RELU_N1_TO_1,
    (("MAXIMUM", 0), ("MINIMUM", 6)): _RELU6,
    (("RELU", None), ("MINIMUM", 6)): _RELU6,
    (("RELU", None),): _RELU,
    (("MAXIMUM", 0),): _RELU,
}


def _next(program: Program, node: Node) -> Node | None:
    """Find the only op that reads the result, past any reshapes, provided that it does not enlarge it."""
    reader = program.only_reader(node.output)
    while reader is not None and reader.op == "reshape":
        reader = program.only_reader(reader.output)
    return reader if reader is not None and reader.output.size == node.output.size else None


def _bias(program: Program, layer: Node) -> tuple[Node, Value | None]:
    """Return the ADD that follows `layer` and the bias that it adds, or else `layer` and None."""
    reader, channels = _next(program, layer), layer.output.shape[-1:]
    if layer.op in _TAKE_A_BIAS and reader and reader.op == "ADD" and reader.output.shape[-1:] == channels:
        for x in reader.inputs:
            if x.const is not None and x.shape[-1:] in ((), (x.size,)):
                return reader, ops.broadcast_to(ops.reshape(x, [-1]), channels)
    return layer, None


def _step(node: Node) -> tuple[str, float | None]:
    numbers = [x.const.item() for x in node.inputs if x.const is not None and x.size == 1]
    return node.op, numbers[0] if numbers else None


def _activation(program: Program, node: Node) -> tuple[Node, int]:
    """Return the last node and the code of the activation that follows `node`, or else `node` and 0."""
    first = _next(program, node)
    following = [reader for reader in (first, first and _next(program, first)) if reader]
    for run, code in _ACTIVATIONS.items():
        if tuple(map(_step, following[: len(run)])) == run:
            return following[len(run) - 1], code
    return node, 0


@in_every_body
def fuse(program: Program) -> Program:
    runs: dict[Node, tuple[Node, Value | None, int]] = {}  # by their last node: the first, bias, activation
    for node in program.nodes:
        if node.op in _TAKE_AN_ACTIVATION and node.output.dtype == FLOAT:
            biased, bias = _bias(program, node)
            last, activation = _activation(program, biased)
            runs.setdefault(last, (node, bias, activation))
    operands: dict[Node, Sequence[Value]] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        operands[node] = inputs
        if node.op == "reshape":
            return ops.reshape(inputs[0], node.output.shape)
        first, bias, activation = runs.get(node, (node, None, 0))
        inputs = operands[first] if bias is None else [*operands[first][:2], bias]
        options = {**first.attrs, _ACTIVATION: activation} if activation else first.attrs
        with in_layer(first.layer):
            y = record(first.op, tuple(inputs), options, first.output.shape, first.output.dtype)
        return ops.reshape(y, node.output.shape)

    return program.rewrite(rule)
