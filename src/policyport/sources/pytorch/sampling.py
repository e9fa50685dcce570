"""Turning draws from torch.distributions into functions of noise inputs.

The framework's own sampling code is traced, with its squashing and its masks. Only the three distributions
that everything else is built on are replaced.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributions import Bernoulli, Categorical, Normal

from policyport.graph.builder import Tensor
from policyport.sources.pipeline import Pipeline
from policyport.spec.errors import InputError

DRAWS = ((Normal, "sample"), (Normal, "rsample"), (Categorical, "sample"), (Bernoulli, "sample"))
_NEUTRAL = {"gaussian": 0.0, "categorical": 0.0, "bernoulli": 0.5}


class Sampler:
    """In a rehearsal it notes each draw; afterwards it serves them, in order, from the noise inputs."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._draws: list[tuple[str, tuple[int, ...]]] = []
        self._noise: Iterator[torch.Tensor] | None = None

    def begin(self, noise: Sequence[torch.Tensor]) -> None:
        """Start a forward pass. Without noise it is a rehearsal."""
        self._noise = iter(noise) if noise else None
        if not noise:
            self._draws = []

    def declare(self, pipeline: Pipeline) -> list[Tensor]:
        """A noise input for each draw of the rehearsal."""
        makers = {
            "gaussian": lambda name, shape: pipeline.noise(name, shape, "normal"),
            "bernoulli": lambda name, shape: pipeline.noise(name, shape, "uniform", _NEUTRAL["bernoulli"]),
            "categorical": pipeline.gumbel_noise,
        }
        names = ["action"] if len(self._draws) == 1 else [f"action_{i}" for i in range(len(self._draws))]
        return [makers[kind](name, shape) for name, (kind, shape) in zip(names, self._draws, strict=True)]

    @contextmanager
    def installed(self) -> Iterator[None]:
        def draw(distribution: Any, sample_shape: Sequence[int] = ()) -> torch.Tensor:
            return self._draw(distribution, sample_shape)

        with ExitStack() as patches:
            for kind, method in DRAWS if self._enabled else ():
                patches.enter_context(mock.patch.object(kind, method, draw))
            yield

    def _draw(self, distribution: Any, sample_shape: Sequence[int]) -> torch.Tensor:
        if len(sample_shape):
            raise InputError(
                "The policy draws several samples per observation, which --sample does not cover."
            )
        if isinstance(distribution, Normal):
            return distribution.loc + distribution.scale * self._next("gaussian", distribution.loc)
        probs = distribution.probs
        if isinstance(distribution, Bernoulli):
            return (self._next("bernoulli", probs) < probs).to(probs.dtype)
        # Given as probabilities, an impossible choice has a finite logit, which noise could overcome.
        logits = torch.where(probs > 0, distribution.logits, torch.finfo(probs.dtype).min)
        return (logits + self._next("categorical", logits)).argmax(dim=-1)

    def _next(self, kind: str, like: torch.Tensor) -> torch.Tensor:
        if self._noise is not None:
            return next(self._noise)
        self._draws.append((kind, tuple(like.shape[1:])))
        return torch.full_like(like, _NEUTRAL[kind])
