"""The least and the greatest number that each value of a program can hold, found by interval arithmetic."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from policyport.graph.primitives import BOOL, FLOAT
from policyport.graph.program import Node, Value

Range = tuple[Any, Any]  # integers are Python's own, which never overflow
NEVER, ALWAYS, EITHER = (0, 0), (1, 1), (0, 1)
_ANY = (-math.inf, math.inf)
_LARGEST_READ = 4096  # larger constants of floats are weights, whose range leads nowhere


class Ranges:
    """Look up any value that `nodes` read or make. An input that is not `given` may hold anything."""

    def __init__(self, nodes: Iterable[Node], given: Mapping[Value, Range]) -> None:
        self._known = dict(given)
        for node in nodes:
            if node.op in _RULES and node.output not in given:
                low, high = _RULES[node.op](node, *map(self.__getitem__, node.inputs))
                # Beyond its type's range, an integer wraps around to anything.
                if holds(whole_range(node.output.dtype), (low, high)):
                    self._known[node.output] = low, high

    def __getitem__(self, x: Value) -> Range:
        if x not in self._known:
            self._known[x] = whole_range(x.dtype)
            if x.const is not None and x.size and (x.dtype != FLOAT or x.size <= _LARGEST_READ):
                low, high = x.const.min().item(), x.const.max().item()
                self._known[x] = (low, high) if low <= high else _ANY
        return self._known[x]


def whole_range(dtype: np.dtype) -> Range:
    if dtype == FLOAT:
        return _ANY
    return EITHER if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def holds(outer: Range, inner: Range) -> bool:
    return bool(outer[0] <= inner[0] and inner[1] <= outer[1])


def hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _at_corners(combine: Callable[[Any, Any], Any]) -> Callable[[Node, Range, Range], Range]:
    def rule(node: Node, a: Range, b: Range) -> Range:
        corners = list(itertools.starmap(combine, itertools.product(a, b)))
        return _ANY if any(map(math.isnan, corners)) else (min(corners), max(corners))

    return rule


def _magnitude(x: Range) -> Any:
    return max(map(abs, x))


def _divide(node: Node, a: Range, b: Range) -> Range:
    is_float = node.output.dtype == FLOAT
    if b[0] <= 0 <= b[1]:
        return _ANY if is_float else (-_magnitude(a), _magnitude(a))
    if is_float:
        return _at_corners(operator.truediv)(node, a, b)
    return _at_corners(lambda x, y: x // y if x * y >= 0 else -(-x // y))(node, a, b)


def _cast(node: Node, x: Range) -> Range:
    if node.output.dtype == BOOL:
        return (
            NEVER if x == NEVER else EITHER if x[0] <= 0 <= x[1] or node.inputs[0].dtype == FLOAT else ALWAYS
        )
    if node.output.dtype == FLOAT or node.inputs[0].dtype != FLOAT:
        return x
    return (int(x[0]) - 1, int(x[1]) + 1) if math.isfinite(_magnitude(x)) else _ANY  # with room for rounding


def _comparison(is_sure: Callable[[Range, Range], bool], is_out: Callable[[Range, Range], bool]) -> Any:
    def rule(node: Node, a: Range, b: Range) -> Range:
        if node.inputs[0].dtype == FLOAT:  # which may be NaN
            return EITHER
        return ALWAYS if is_sure(a, b) else NEVER if is_out(a, b) else EITHER

    return rule


def _select(node: Node, condition: Range, then: Range, otherwise: Range) -> Range:
    return then if condition == ALWAYS else otherwise if condition == NEVER else hull(then, otherwise)


def _sum(node: Node, x: Range) -> Range:
    count = node.inputs[0].size // node.output.size
    return count * x[0], count * x[1]


_MOVING = ("reshape", "transpose", "broadcast_to", "slice", "gather", "reduce_max", "decision", "no_action")
_RULES: dict[str, Callable[..., Range]] = {
    **dict.fromkeys(_MOVING, lambda node, x, *_: x),
    **dict.fromkeys(("tanh", "sin", "cos"), lambda node, x: (-1, 1)),
    **dict.fromkeys(("sigmoid", "softmax"), lambda node, x: (0, 1)),
    **dict.fromkeys(("floor", "round"), lambda node, x: (x[0] - 1, x[1] + 1)),
    **dict.fromkeys(("maximum", "logical_or"), _at_corners(max)),
    **dict.fromkeys(("minimum", "logical_and"), _at_corners(min)),
    **dict.fromkeys(("select", "choose"), _select),
    "add": _at_corners(operator.add),
    "sub": _at_corners(operator.sub),
    "mul": _at_corners(operator.mul),
    "div": _divide,
    "mod": lambda node, a, b: (min(b[0] + 1, 0), max(b[1] - 1, 0)),
    "neg": lambda node, x: (-x[1], -x[0]),
    "abs": lambda node, x: (0, _magnitude(x)),
    "relu": lambda node, x: (max(x[0], 0), max(x[1], 0)),
    "less": _comparison(lambda a, b: a[1] < b[0], lambda a, b: a[0] >= b[1]),
    "less_equal": _comparison(lambda a, b: a[1] <= b[0], lambda a, b: a[0] > b[1]),
    "equal": _comparison(lambda a, b: len({*a, *b}) == 1, lambda a, b: a[1] < b[0] or b[1] < a[0]),
    "logical_not": lambda node, x: (1 - x[1], 1 - x[0]),
    "cast": _cast,
    "concat": lambda node, *parts: hull(*parts),
    "pad": lambda node, x: hull(x, (node.attrs["value"],) * 2),
    "reduce_sum": _sum,
    "argmax": lambda node, x: (0, node.inputs[0].shape[node.attrs["axis"]] - 1),
}
