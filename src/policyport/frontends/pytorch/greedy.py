"""Give the reference the deterministic action of a network that always draws.

This works beneath Python, on PyTorch's own random ops, so it shares nothing with how capture samples.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def _likeliest(probabilities: torch.Tensor, count: int, replacement: bool = False) -> torch.Tensor:
    if replacement or count == 1:
        return probabilities.argmax(-1, keepdim=True)
    return probabilities.argsort(dim=-1, descending=True, stable=True)[..., :count]


# From an op's arguments to what every element of its result becomes.
_NEUTRAL: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("randn", "randn_like"), lambda *_: 0.0),
    **dict.fromkeys(("rand", "rand_like"), lambda *_: 0.5),
    "normal": lambda mean, *_: mean,
    "normal_": lambda _, mean=0.0, *rest: mean,
    "uniform_": lambda _, low=0.0, high=1.0: (low + high) / 2,
    "exponential_": lambda _, rate=1.0: math.log(2) / rate,  # the median
    "randint": lambda *bounds_and_size: sum(bounds_and_size[:-1]) // 2,
    "bernoulli": lambda x, probability=None: (x if probability is None else probability) > 0.5,
    "bernoulli_": lambda _, probability=0.5: probability > 0.5,
    "multinomial": _likeliest,
}
_CHOICES = ("argmax", "argmin", "max", "min", "topk", "sort")


class _Neutral(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        neutral = _NEUTRAL.get(func.overloadpacket.__name__)
        return result.copy_(torch.as_tensor(neutral(*args))) if neutral else result


def neutral_draws(active: bool) -> AbstractContextManager[Any]:
    return _Neutral() if active else nullcontext()


class _NoChoiceAmongNan(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.overloadpacket.__name__) in _CHOICES and args[0].isnan().any():
            raise FloatingPointError(f"it takes the {name} of NaN")
        return func(*args, **(kwargs or {}))


def refusing_nan(active: bool) -> AbstractContextManager[Any]:
    """Raise where a choice is made among NaN, which a whole number as the action would hide."""
    return _NoChoiceAmongNan() if active else nullcontext()
