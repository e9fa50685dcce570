"""Stand-ins for Python's functions of numbers, while a tensor stands for what `.item()` gives."""

import builtins
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from policyport.frontends.patches import Patch

Numbers = dict[int, torch.Tensor]  # the tensors that stand for Python numbers, by id
_SAME_NAME = (
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "tanh",
    "exp",
    "log",
    "sqrt",
    "isnan",
    "isinf",
    "isfinite",
)
# By name in `math`: the function of tensors, and how many numbers it takes.
_MATH: dict[str, tuple[Callable[..., torch.Tensor], int]] = {
    **{name: (getattr(torch, name), 1) for name in _SAME_NAME},
    **{name: (getattr(torch, name), 2) for name in ("atan2", "hypot", "copysign", "pow")},
    "fabs": (torch.abs, 1),
    "floor": (lambda x: x.floor().long(), 1),
    "ceil": (lambda x: x.ceil().long(), 1),
}


def _math(name: str, numbers: Numbers) -> Callable[..., Any]:
    own, (on_tensors, count) = getattr(math, name), _MATH[name]

    def function(*args: Any) -> Any:
        if len(args) != count or not any(id(x) in numbers for x in args):
            return own(*args)
        result = on_tensors(*(torch.as_tensor(x).reshape(()).float() for x in args))
        return numbers.setdefault(id(result), result)

    return function


def _round(number: Any, ndigits: int | None = None, own: Callable[..., Any] = round) -> Any:
    if not torch.is_tensor(number):
        return own(number, ndigits)
    if not number.is_floating_point() and not ndigits:
        return number
    return number.round().long() if ndigits is None else number.round(decimals=ndigits)


def _extreme(name: str, numbers: Numbers) -> Callable[..., Any]:
    """Make a stand-in for `max` or `min` that compares tensors without a branch."""
    builtin = getattr(builtins, name)

    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 else args
        is_listed = isinstance(items, (list, tuple)) and all(
            isinstance(x, (torch.Tensor, int, float)) for x in items
        )
        if kwargs or not is_listed or not any(map(torch.is_tensor, items)):
            return builtin(*args, **kwargs)
        result = reduce(torch.maximum if name == "max" else torch.minimum, map(torch.as_tensor, items))
        is_number = all(id(x) in numbers for x in items if torch.is_tensor(x))
        return numbers.setdefault(id(result), result) if is_number else result

    return extreme


def scalar_functions(numbers: Numbers) -> list[Patch]:
    """`math` takes no other tensor than `numbers`. The sine of a Python counter would drift in float32."""
    return [
        *(Patch(builtins, name, _extreme(name, numbers)) for name in ("max", "min")),
        *(Patch(math, name, _math(name, numbers)) for name in _MATH),
        Patch(builtins, "round", _round),
    ]
