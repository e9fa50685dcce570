"""Turn random draws into functions of noise inputs.

The framework's own sampling code is traced, with its squashing and its masks. Only the three distributions
that everything else is built on are replaced, and the random ops that some code calls directly.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributions import Bernoulli, Categorical, Normal

from policyport.frontends.patches import Patch, patched
from policyport.frontends.pytorch.distributions import for_each_sample
from policyport.frontends.pytorch.formulas import Replacing
from policyport.frontends.step import Noise
from policyport.graph.builder import Tensor

_DRAWS = ((Normal, "sample"), (Normal, "rsample"), (Categorical, "sample"), (Bernoulli, "sample"))
_NEUTRAL = {"normal": 0.0, "gumbel": 0.0, "uniform": 0.5}  # by the method of `Noise` that makes such noise


@dataclass(frozen=True)
class Draw:
    kind: str  # the method of `Noise` that makes its noise
    shape: tuple[int, ...]


class Sampler:
    """A sampler notes each draw in a rehearsal, and afterwards serves them in order from the noise inputs."""

    def __init__(self) -> None:
        self.drawn: list[Draw] = []  # in the latest rehearsal
        self._inputs: list[Draw] = []  # each with the shape of one row
        self._axes: list[int | None] = []  # where each draw has its batch axis, if it has one
        self._whole: list[Draw] | None = None  # for one row: the draws, of which a way makes only some
        self._noise: dict[int, torch.Tensor] | None = None  # what this pass has not used, by place

    def begin(self, noise: Sequence[torch.Tensor]) -> None:
        """Start a forward pass. Without noise it is a rehearsal."""
        self._noise = dict(enumerate(noise)) if noise else None
        if not noise:
            self.drawn = []

    def find_batch_axes(self, earlier: Sequence[Draw], earlier_rows: int, rows: int) -> bool:
        """Compare the latest rehearsal with an earlier one. Return whether each draw has a batch axis.

        One rehearsal would not do, since a number of samples may happen to equal that of the rows.
        """
        if len(earlier) != len(self.drawn):
            return False
        axes: list[int | None] = []
        for before, now in zip(earlier, self.drawn, strict=True):
            lengths = list(zip(before.shape, now.shape, strict=False))
            changed = [pair for pair in lengths if pair[0] != pair[1]]
            if len(before.shape) != len(now.shape) or changed != [(earlier_rows, rows)]:
                return False
            axes.append(lengths.index(changed[0]))
        self._settle(axes, self.drawn)
        return True

    def take_as_one_row(self) -> None:
        """Give one row all that the latest rehearsal drew. The ways through a policy share their noise."""
        earlier = self._whole or []
        self._whole = (
            [*earlier, *(Counter(self.drawn) - Counter(earlier)).elements()] if earlier else self.drawn
        )
        self._settle([0 if draw.shape[:1] == (1,) else None for draw in self._whole], self._whole)

    def neutral(self) -> list[torch.Tensor]:
        """Give an example row of each noise input."""
        return [torch.full((1, *draw.shape), 0.5) for draw in self._inputs]

    def declare(self, noise: Noise, names: Sequence[str] = ()) -> list[Tensor]:
        """Ask for a noise input for each draw, under the `names` if there is one for each."""
        if len(names) != (count := len(self._inputs)):
            names = ["action"] if count == 1 else [f"action_{i}" for i in range(count)]
        return [getattr(noise, x.kind)(name, x.shape) for name, x in zip(names, self._inputs, strict=True)]

    def _settle(self, axes: list[int | None], draws: Sequence[Draw]) -> None:
        self._axes = axes
        self._inputs = [
            Draw(draw.kind, tuple(length for at, length in enumerate(draw.shape) if at != axis))
            for draw, axis in zip(draws, axes, strict=True)
        ]

    @contextmanager
    def installed(self) -> Iterator[None]:
        def draw(distribution: Any, sample_shape: Sequence[int] = ()) -> torch.Tensor:
            each = partial(for_each_sample, sample_shape)
            if isinstance(distribution, Normal):
                return _normal(self._next, each(distribution.loc), each(distribution.scale))
            if isinstance(distribution, Bernoulli):
                return _bernoulli(self._next, each(distribution.probs))
            return _choice(self._next, each(distribution.probs), each(distribution.logits))

        random_ops = {name: partial(function, self._next) for name, function in RANDOM_OPS.items()}
        with patched(*(Patch(kind, method, draw) for kind, method in _DRAWS)), Replacing(random_ops):
            yield

    def _next(self, kind: str, like: torch.Tensor) -> torch.Tensor:
        if self._noise is not None:
            whole = self._whole
            at = next(x for x in self._noise if whole is None or whole[x] == Draw(kind, tuple(like.shape)))
            noise, axis = self._noise.pop(at), self._axes[at]
            return noise[0] if axis is None else noise.movedim(0, axis) if axis else noise
        self.drawn.append(Draw(kind, tuple(like.shape)))
        # Made outside PyTorch, so that a branch on it is seen to vary.
        return torch.from_numpy(np.full(tuple(like.shape), _NEUTRAL[kind], np.float32)).to(like.dtype)


_NextNoise = Callable[[str, torch.Tensor], torch.Tensor]


def _blank(*lengths: Any, size: Any = None, **_: Any) -> torch.Tensor:
    """Make a tensor of the size that a random op is given, in any of the ways that it takes one."""
    return torch.empty(*lengths) if size is None else torch.empty(size)


def _normal(noise: _NextNoise, mean: Any, std: Any = 1.0, size: Any = None, **_: Any) -> torch.Tensor:
    return mean + std * noise("normal", mean + std if size is None else torch.empty(size))


def _bernoulli(noise: _NextNoise, like: torch.Tensor, p: Any = None, **_: Any) -> torch.Tensor:
    return (noise("uniform", like.float()) < (like if p is None else p)).to(like.dtype)


def _integers(noise: _NextNoise, *arguments: Any, dtype: Any = None, **named: Any) -> torch.Tensor:
    *bounds, size = [*arguments, *(named[name] for name in ("low", "high", "size") if name in named)]
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    steps = (noise("uniform", torch.empty(size)) * (high - low)).floor().clamp(max=high - low - 1)
    return (low + steps).to(dtype or torch.int64)


def _perturbed(noise: _NextNoise, probabilities: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    # Given as probabilities, an impossible choice has a finite logit, which noise could overcome.
    logits = torch.where(probabilities > 0, logits, torch.finfo(logits.dtype).min)
    return logits + noise("gumbel", logits)


def _choice(noise: _NextNoise, probabilities: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return _perturbed(noise, probabilities, logits).argmax(dim=-1)


def _multinomial(
    noise: _NextNoise, weights: torch.Tensor, num_samples: int, replacement: bool = False, **_: Any
) -> torch.Tensor:
    if num_samples == 1:
        return _choice(noise, weights, weights.log()).unsqueeze(-1)
    if not replacement:  # the order of the perturbed logits is that of successive draws
        return _perturbed(noise, weights, weights.log()).topk(num_samples).indices
    repeated = weights.unsqueeze(-2).expand(*weights.shape[:-1], num_samples, -1)
    return _choice(noise, repeated, repeated.log())


def _gumbel_softmax(
    noise: _NextNoise, logits: torch.Tensor, tau: float = 1, hard: bool = False, dim: int = -1, **_: Any
) -> torch.Tensor:
    scores = ((logits + noise("gumbel", logits)) / tau).movedim(dim, -1)
    is_best = scores.argmax(-1, keepdim=True) == torch.arange(scores.shape[-1])
    return (is_best.to(scores.dtype) if hard else scores.softmax(-1)).movedim(-1, dim)


RANDOM_OPS: dict[str, Callable[..., torch.Tensor]] = {
    "randn_like": lambda noise, like, **_: noise("normal", like),
    "rand_like": lambda noise, like, **_: noise("uniform", like),
    "randn": lambda noise, *size, **named: noise("normal", _blank(*size, **named)),
    "rand": lambda noise, *size, **named: noise("uniform", _blank(*size, **named)),
    "randint": _integers,
    "normal": _normal,
    "normal_": lambda noise, x, mean=0.0, std=1.0: x.copy_(mean + std * noise("normal", x)),
    "uniform_": lambda noise, x, low=0.0, high=1.0: x.copy_(low + (high - low) * noise("uniform", x)),
    "exponential_": lambda noise, x, lambd=1.0: x.copy_(-torch.log1p(-noise("uniform", x)) / lambd),
    "gumbel_softmax": _gumbel_softmax,
    "bernoulli": _bernoulli,
    "bernoulli_": lambda noise, x, p=0.5, **_: x.copy_(_bernoulli(noise, x, p)),
    "multinomial": _multinomial,
}
