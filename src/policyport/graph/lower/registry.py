"""The table of ONNX ops that can be lowered, and what their rules share.

A rule is a function from an op's inputs (by position; None where left out) and attributes (by keyword) to
its results. An attribute that later opsets turned into an input thus lands in the same parameter. A rule
that names a parameter `opset` or `outputs` gets the model's opset or the node's number of outputs.
It raises Uncovered, with the reason, for a use of the op that it does not cover.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from policyport.graph.origins import Line, layer_of, line_of
from policyport.graph.program import Value

Function = TypeVar("Function", bound=Callable[..., Any])
Static = Value | list[int] | int | float  # an attribute, or an input that has to be a constant


@dataclass(frozen=True)
class OpRule:
    lower: Callable[..., Any]
    limit: str  # what it does not cover, for the manual


RULES: dict[str, OpRule] = {}


class Uncovered(ValueError):
    """The op is valid, but its rule does not go that far."""


@dataclass(frozen=True)
class Problem:
    op: str
    layer: str
    reason: str = ""
    line: Line | None = None

    @classmethod
    def of(cls, node: ir.Node, reason: str = "") -> "Problem":
        domain = "" if node.domain == "ai.onnx" else node.domain
        return cls(f"{domain}.{node.op_type}".lstrip("."), layer_of(node), reason, line_of(node))


class Unsupported(Exception):
    """The problems that a graph's outputs rest on. Inside a graph it stands for a value not made."""

    def __init__(self, problems: Sequence[Problem], stand_in: Any = None) -> None:
        self.stand_in = stand_in  # of the right shape, so that later nodes can still be tried
        self.problems = list(dict.fromkeys(problems))


def rule(op_type: str, limit: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES[op_type] = OpRule(function, limit)
        return function

    return register


def rules(**functions: Callable[..., Any]) -> None:
    RULES.update({op_type: OpRule(function, "") for op_type, function in functions.items()})


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Uncovered(otherwise)


def static(x: Static) -> np.ndarray:
    if not isinstance(x, Value):
        return np.asarray(x)
    if x.const is None:
        raise ValueError("a size or setting depends on the input's values")
    return x.const


def ints(x: Static) -> list[int]:
    return [int(number) for number in static(x).flat]


def scalar(x: Static) -> Any:
    return static(x).item()
