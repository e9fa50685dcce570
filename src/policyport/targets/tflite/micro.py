"""Exact rewrites around what TFLite Micro's kernels lack: most of them take float32 and little else."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from policyport.graph import ops
from policyport.graph.primitives import BOOL, BYTE, FLOAT, INT, LONG
from policyport.graph.program import Node, Program, Value, in_every_body, rebuild, rebuild_control

_MOST_JOINED = 10
_EXACT_IN_FLOAT = 2**24
_FLOAT_ONLY = ("transpose", "gather", "reduce_sum", "reduce_max")
_KEEP_MAGNITUDES = ("cast", "neg", "reshape", "transpose", "slice")


def _select(condition: Value, then: Value, otherwise: Value) -> Value:
    chosen = ops.cast(condition, INT)
    return chosen * then + (1 - chosen) * otherwise


def _mod(a: Value, b: Value) -> Value:
    rest = a - a / b * b
    is_opposite = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return rest + ops.cast(is_opposite, INT) * b


def _divide_long(a: Value, b: Value) -> Value:
    """Divide by estimates in float32, which fall just short and each settle 19 more bits."""
    quotient, rest, divisor = ops.full((), 0, LONG), a, ops.cast(b, FLOAT)
    for _ in range(4):
        estimate = ops.cast(ops.cast(rest, FLOAT) / divisor * (1 - 2.0**-20), LONG)
        quotient, rest = quotient + estimate, rest - estimate * b
    is_short = ops.minimum(rest, 0 - rest) <= ops.minimum(b, 0 - b)
    is_negative = ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))
    return quotient + ops.cast(is_short, LONG) * (1 - 2 * ops.cast(is_negative, LONG))


_FOR_INTEGERS: dict[str, Callable[..., Value]] = {
    "neg": lambda x: 0 - x,
    "abs": lambda x: ops.maximum(x, 0 - x),
    "select": _select,
    "mod": _mod,
    "reduce_sum": lambda x, axes: ops.reduce_by_halves(x, axes, operator.add),
    "reduce_max": lambda x, axes: ops.reduce_by_halves(x, axes, ops.maximum),
}


# No TFLite has these for int64.
_FOR_LONGS: dict[str, Callable[..., Value]] = {"abs": _FOR_INTEGERS["abs"], "div": _divide_long}


def _fits_in_floats(x: Value) -> bool:
    """Return whether `x`, and any sum of its elements, is known to be exact in float32."""
    if x.const is not None:
        return bool(np.abs(x.const.astype(np.int64)).sum() < _EXACT_IN_FLOAT)
    while x.node is not None and x.node.op in _KEEP_MAGNITUDES and x.dtype != BOOL:
        x = x.node.inputs[0]
    return x.dtype == BOOL and x.size < _EXACT_IN_FLOAT


def _rule(node: Node, operands: Sequence[Value]) -> Value:
    inputs = [ops.cast(x, FLOAT) if x.dtype == BYTE else x for x in operands]  # bytes travel as floats
    if node.op in _FLOAT_ONLY and inputs[0].dtype != FLOAT and _fits_in_floats(node.inputs[0]):
        return ops.cast(rebuild(node, [ops.cast(inputs[0], FLOAT), *inputs[1:]]), node.output.dtype)
    if node.op in _FOR_INTEGERS and node.output.dtype == INT:
        return _FOR_INTEGERS[node.op](*inputs, **node.attrs)
    if node.op in _FOR_LONGS and node.output.dtype == LONG:
        return _FOR_LONGS[node.op](*inputs)
    while len(inputs) > _MOST_JOINED:
        runs = range(0, len(inputs), _MOST_JOINED)
        inputs = [ops.concat(inputs[start : start + _MOST_JOINED], node.attrs["axis"]) for start in runs]
    return rebuild(node, inputs)


def _control(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    return rebuild_control(node, [ops.cast(x, old.dtype) for x, old in zip(inputs, node.inputs, strict=True)])


@in_every_body
def suit_micro(program: Program) -> Program:
    results = program.call({}, _rule, _control)
    outputs = {name: ops.cast(x, program.outputs[name].dtype) for name, x in results.items()}
    return Program(program.inputs, outputs)
