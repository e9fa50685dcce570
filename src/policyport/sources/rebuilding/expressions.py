"""Expressions in configs, like `2 * tanh(ACTIONS)`: parsed, and computed by a fixed list of operations."""

import ast
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from policyport.contract.errors import as_input_error
from policyport.sources.rebuilding.layers import ACTIVATIONS

_LONGEST = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: torch.pow,  # which refuses two plain numbers, whose power could fill the memory
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: (lambda x, make=make: make()(x)) for name, make in ACTIVATIONS.items()},
    "concatenate": lambda parts: torch.cat(parts, dim=1),
    "permute": torch.permute,
}
Values = Mapping[str, Any]
Formula = Callable[[Values], Any]


class Expression:
    """An expression is called with the value of each of `names`. An unlisted operation raises InputError."""

    def __init__(self, text: str, names: Collection[str], origin: str) -> None:
        self._known, self.names = names, set[str]()
        allowed = (
            f"Expressions are never run as code. One may hold numbers, {', '.join(names)}, arithmetic, "
            "slices, concatenate, permute and activations. Else export the policy as a live object."
        )
        with as_input_error(f"The expression {text[:100]!r} of {origin} cannot be read", allowed):
            if len(text) > _LONGEST:
                raise ValueError(f"it is over the limit of {_LONGEST} characters")
            tree = ast.parse(text.strip(), mode="eval").body
            self.is_name, self._formula = isinstance(tree, ast.Name), self._parse(tree)

    def __call__(self, values: Values) -> Any:
        return self._formula(values)

    def _parse(self, node: ast.expr | None) -> Formula:
        match node:
            case None:
                return lambda values: None
            case ast.Constant(value=int() | float() as number):
                return lambda values: number
            case ast.Name(id=name) if name in self._known:
                self.names.add(name)
                return lambda values: values[name]
            case ast.List(elts=parts) | ast.Tuple(elts=parts):
                return self._apply(lambda *items: items, parts)
            case ast.Slice(lower=start, upper=stop, step=step):
                return self._apply(slice, (start, stop, step))
            case ast.Subscript(value=whole, slice=ast.Constant(value=str() as key)):
                return self._apply(operator.itemgetter(key), [whole])
            case ast.Subscript(value=whole, slice=index):
                return self._apply(operator.getitem, (whole, index))
            case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
                return self._apply(_OPERATORS[type(sign)], [operand])
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
                return self._apply(partial(_arithmetic, _OPERATORS[type(sign)]), (left, right))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name.lower() in _FUNCTIONS:
                return self._apply(_FUNCTIONS[name.lower()], arguments)
        raise ValueError(f"it uses {ast.unparse(node)}")

    def _apply(self, function: Callable[..., Any], nodes: Iterable[ast.expr | None]) -> Formula:
        arguments = list(map(self._parse, nodes))
        return lambda values: function(*(argument(values) for argument in arguments))


def _arithmetic(operation: Callable[..., Any], left: Any, right: Any) -> Any:
    if isinstance(left, tuple) or isinstance(right, tuple):  # `[x] * 10**9` would repeat it
        raise TypeError("arithmetic on a list")
    return operation(left, right)
