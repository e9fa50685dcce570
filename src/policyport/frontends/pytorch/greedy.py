"""Take the chance out of the reference's draws: for its deterministic action, or to give it known noise.

This works beneath Python, on PyTorch's own random ops, so it shares nothing with how capture samples.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from policyport.contract.noise import GivenNoise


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


class WithNoise(TorchDispatchMode):
    """In this mode each random op follows from the given noise, if an input fits it."""

    def __init__(self, noise: GivenNoise) -> None:
        super().__init__()
        self._noise = noise

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        # Attention and recurrent layers count as random for their dropout, which is off.
        if (
            torch.Tag.nondeterministic_seeded not in func.tags
            or not torch.is_tensor(result)
            or "dropout" in name
        ):
            return result
        kinds, compute = _FROM_NOISE.get(name, ((), None))
        shape = _noise_shape(*args) if name == "multinomial" else result.shape if kinds else ()
        if compute and (taken := self._noise.take(shape, *kinds)):
            noise = torch.from_numpy(taken[1].copy())
            # One draw from an exponential distribution is what the Gumbel trick and a race both rest on.
            race = -(noise.clamp(1e-30, 1 - 2**-24).log() if taken[0] == "gumbel" else torch.log1p(-noise))
            return result.copy_(compute(race if "gumbel" in kinds else noise, *args))
        self._noise.lacked_some = True
        return result


def _noise_shape(weights: torch.Tensor, count: int, replacement: bool = False) -> tuple[int, ...]:
    if not replacement or count == 1:
        return tuple(weights.shape)
    # For several rows of weights, a Categorical and a direct call lay their noise out differently.
    return (*weights.shape[:-1], count, weights.shape[-1]) if weights[..., 0].numel() == 1 else (0,)


def _winners(
    race: torch.Tensor, weights: torch.Tensor, count: int, replacement: bool = False
) -> torch.Tensor:
    if replacement and count > 1:
        return (weights.unsqueeze(-2) / race).argmax(-1)
    return (weights / race).topk(count).indices


def _whole_number(uniform: torch.Tensor, *bounds_and_size: Any) -> torch.Tensor:
    low, high = (0, *bounds_and_size[:-1])[-2:]
    return low + (uniform * (high - low)).floor().clamp(max=high - low - 1)


# The kinds of noise that an op can take, and from that noise and the op's arguments, its result.
_FROM_NOISE: dict[str, tuple[tuple[str, ...], Callable[..., torch.Tensor] | None]] = {
    **dict.fromkeys(("randn", "randn_like"), (("normal",), lambda noise, *_: noise)),
    **dict.fromkeys(("rand", "rand_like"), (("uniform",), lambda noise, *_: noise)),
    "normal": (("normal",), lambda noise, mean, std=1.0, *_: mean + std * noise),
    "normal_": (("normal",), lambda noise, _, mean=0.0, std=1.0: mean + std * noise),
    "uniform_": (("uniform",), lambda noise, _, low=0.0, high=1.0: low + (high - low) * noise),
    "exponential_": (("uniform", "gumbel"), lambda race, _, rate=1.0: race / rate),
    "randint": (("uniform",), _whole_number),
    "bernoulli": (("uniform",), lambda noise, x, p=None: noise < (x if p is None else p)),
    "bernoulli_": (("uniform",), lambda noise, _, p=0.5: noise < p),
    "multinomial": (("gumbel",), _winners),
}


class _NoChoiceAmongNan(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.overloadpacket.__name__) in _CHOICES and args[0].isnan().any():
            raise FloatingPointError(f"it takes the {name} of NaN")
        return func(*args, **(kwargs or {}))


def refusing_nan(active: bool) -> AbstractContextManager[Any]:
    """Raise where a choice is made among NaN, which a whole number as the action would hide."""
    return _NoChoiceAmongNan() if active else nullcontext()
