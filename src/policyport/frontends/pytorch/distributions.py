"""Read the objects of torch.distributions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributions

from policyport.frontends import trees
from policyport.frontends.patches import Patch, patched
from policyport.frontends.step import Bernoulli, Categorical, Distribution, Gaussian


def describe_distribution(distribution: Any) -> Distribution | None:
    """Take the parameters out of a PyTorch distribution, or out of a list of categorical ones."""
    if isinstance(distribution, list):
        logits = [part.logits for part in distribution]
        return Categorical(torch.cat(logits, dim=1), tuple(int(part.shape[-1]) for part in logits))
    while isinstance(distribution, distributions.Independent):
        distribution = distribution.base_dist
    if isinstance(distribution, distributions.Normal):
        return Gaussian(distribution.loc, distribution.scale)
    if isinstance(distribution, distributions.Categorical):
        return Categorical(distribution.logits)
    if isinstance(distribution, distributions.Bernoulli):
        return Bernoulli(distribution.logits, distribution.probs)
    return None


def with_actions(output: Any, sample: bool) -> Any:
    """Replace each distribution in `output` by PyTorch's own mode of it, or by a draw."""
    chosen = {
        path: leaf.sample() if sample else _mode(leaf)
        for path, leaf in trees.leaves(output).items()
        if isinstance(leaf, distributions.Distribution)
    }
    return trees.filled(output, chosen) if chosen else output


@contextmanager
def noting_draws(sample: bool) -> Iterator[list[Any]]:
    """List each Normal and Categorical that code draws from. Unless `sample`, it gets the mode instead."""
    drawn = []

    def noting(kind: Any, method: str) -> Patch:
        original = getattr(kind, method)

        def draw(distribution: Any, sample_shape: Sequence[int] = ()) -> Any:
            drawn.append(distribution)
            if sample:
                return original(distribution, sample_shape)
            return for_each_sample(sample_shape, distribution.mode)

        return Patch(kind, method, draw)

    normal, categorical = distributions.Normal, distributions.Categorical
    with patched(noting(normal, "sample"), noting(normal, "rsample"), noting(categorical, "sample")):
        yield drawn


def for_each_sample(sample_shape: Sequence[int], x: torch.Tensor) -> torch.Tensor:
    """Repeat a distribution's parameter along the axes that `sample(sample_shape)` puts in front."""
    return x.expand(*sample_shape, *x.shape) if len(sample_shape) else x


def _mode(distribution: Any) -> Any:
    """Return the mode. A squashed Gaussian states none, so its squashed mean stands in."""
    if isinstance(distribution, distributions.Independent):
        return _mode(distribution.base_dist)
    has_mode = type(distribution).mode is not distributions.Distribution.mode
    if isinstance(distribution, distributions.TransformedDistribution) and not has_mode:
        return distributions.ComposeTransform(distribution.transforms)(_mode(distribution.base_dist))
    return distribution.mode
