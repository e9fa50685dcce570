"""Turn random draws into functions of noise inputs.

The framework's own sampling code is traced, with its squashing and its masks. Only the three distributions
that everything else is built on are replaced, and the random ops that some code calls directly.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributions import Bernoulli, Categorical, Normal

from policyport.contract.errors import InputError
from policyport.frontends.patches import Patch, patched
from policyport.frontends.pytorch.formulas import Replacing
from policyport.frontends.step import Noise
from policyport.graph.builder import Tensor

_DRAWS = ((Normal, "sample"), (Normal, "rsample"), (Categorical, "sample"), (Bernoulli, "sample"))
_NEUTRAL = {"normal": 0.0, "gumbel": 0.0, "uniform": 0.5}  # by the method of `Noise` that makes such noise


class Sampler:
    """A sampler notes each draw in a rehearsal, and afterwards serves them in order from the noise inputs."""

    def __init__(self) -> None:
        self._draws: list[tuple[str, tuple[int, ...]]] = []
        self._noise: Iterator[torch.Tensor] | None = None

    def begin(self, noise: Sequence[torch.Tensor]) -> None:
        """Start a forward pass. Without noise it is a rehearsal."""
        self._noise = iter(noise) if noise else None
        if not noise:
            self._draws = []

    def declare(self, noise: Noise) -> list[Tensor]:
        """Ask for a noise input for each draw of the rehearsal."""
        names = ["action"] if len(self._draws) == 1 else [f"action_{i}" for i in range(len(self._draws))]
        drawn = zip(names, self._draws, strict=True)
        return [getattr(noise, kind)(name, shape) for name, (kind, shape) in drawn]

    @contextmanager
    def installed(self) -> Iterator[None]:
        def draw(distribution: Any, sample_shape: Sequence[int] = ()) -> torch.Tensor:
            _require_one(len(sample_shape) + 1)
            if isinstance(distribution, Normal):
                return _normal(self._next, distribution.loc, distribution.scale)
            if isinstance(distribution, Bernoulli):
                return _bernoulli(self._next, distribution.probs)
            return _choice(self._next, distribution.probs, distribution.logits)

        random_ops = {name: partial(function, self._next) for name, function in _RANDOM_OPS.items()}
        with patched(*(Patch(kind, method, draw) for kind, method in _DRAWS)), Replacing(random_ops):
            yield

    def _next(self, kind: str, like: torch.Tensor) -> torch.Tensor:
        if self._noise is not None:
            return next(self._noise)
        self._draws.append((kind, tuple(like.shape[1:])))
        return torch.full_like(like, _NEUTRAL[kind])


_NextNoise = Callable[[str, torch.Tensor], torch.Tensor]


def _normal(noise: _NextNoise, mean: Any, std: Any = 1.0) -> torch.Tensor:
    return mean + std * noise("normal", mean + std)


def _bernoulli(noise: _NextNoise, probability: torch.Tensor) -> torch.Tensor:
    return (noise("uniform", probability) < probability).to(probability.dtype)


def _choice(noise: _NextNoise, probabilities: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    # Given as probabilities, an impossible choice has a finite logit, which noise could overcome.
    logits = torch.where(probabilities > 0, logits, torch.finfo(logits.dtype).min)
    return (logits + noise("gumbel", logits)).argmax(dim=-1)


def _multinomial(
    noise: _NextNoise, weights: torch.Tensor, num_samples: int, replacement: bool = False
) -> torch.Tensor:
    _require_one(num_samples)
    return _choice(noise, weights, weights.log()).unsqueeze(-1)


def _gumbel_softmax(
    noise: _NextNoise, logits: torch.Tensor, tau: float = 1, hard: bool = False, dim: int = -1, **_: Any
) -> torch.Tensor:
    scores = ((logits + noise("gumbel", logits)) / tau).movedim(dim, -1)
    is_best = scores.argmax(-1, keepdim=True) == torch.arange(scores.shape[-1])
    return (is_best.to(scores.dtype) if hard else scores.softmax(-1)).movedim(-1, dim)


def _require_one(samples: int) -> None:
    if samples != 1:
        raise InputError("The policy draws several samples per observation, which --sample does not cover.")


_RANDOM_OPS: dict[str, Callable[..., torch.Tensor]] = {
    "randn_like": lambda noise, like, **_: noise("normal", like),
    "rand_like": lambda noise, like, **_: noise("uniform", like),
    "randn": lambda noise, *size, **_: noise("normal", torch.empty(*size)),
    "rand": lambda noise, *size, **_: noise("uniform", torch.empty(*size)),
    "normal": _normal,
    "normal_": lambda noise, x, mean=0.0, std=1.0: x.copy_(mean + std * noise("normal", x)),
    "uniform_": lambda noise, x, low=0.0, high=1.0: x.copy_(low + (high - low) * noise("uniform", x)),
    "exponential_": lambda noise, x, lambd=1.0: x.copy_(-torch.log1p(-noise("uniform", x)) / lambd),
    "gumbel_softmax": _gumbel_softmax,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
