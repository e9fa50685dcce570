"""Draw from a Beta distribution with one uniform number, for policies whose greedy action is its mean."""

from collections.abc import Sequence

import torch
from torch.distributions import Beta
from torch.nn.functional import softplus

from policyport.frontends.patches import Patch
from policyport.frontends.pytorch.distributions import for_each_sample

_CELLS = 128  # the draws' distribution function is then within 0.002 of the true one


def _draw(distribution: Beta, sample_shape: Sequence[int] = ()) -> torch.Tensor:
    """Invert the distribution function. Unlike rejection, that gives nearly the same draw in every engine."""
    first = for_each_sample(sample_shape, distribution.concentration1)
    second = for_each_sample(sample_shape, distribution.concentration0)
    uniform = torch.rand_like(first)
    # The upper half is mirrored, since float32 resolves a level near zero far better than one near one.
    is_upper = uniform > 0.5
    logit = _quantile_of_logit(
        torch.where(is_upper, second, first).unsqueeze(-1),
        torch.where(is_upper, first, second).unsqueeze(-1),
        torch.where(is_upper, 1 - uniform, uniform).unsqueeze(-1),
    )
    draw = torch.where(is_upper, -logit, logit).sigmoid()
    return torch.where(uniform == 0.5, first / (first + second), draw)  # neutral noise gives the mean


def _quantile_of_logit(first: torch.Tensor, second: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    """Read the quantile off a histogram of a Beta variable's logit, whose density is smooth with one peak."""
    peak, reach = (first / second).log(), 5 * (1 / first + 1 / second).sqrt()
    start = peak - reach - 8 / first
    width = (2 * reach + 8 / first + 8 / second) / _CELLS
    centres = start + width * (torch.arange(_CELLS) + 0.5)
    mass = (-first * softplus(-centres) - second * softplus(centres)).softmax(-1)
    filled = ((level - (mass.cumsum(-1) - mass)) / (mass + 1e-30)).clamp(0, 1)
    return (start + width * filled.sum(-1, keepdim=True)).squeeze(-1)


BETA_DRAWS = (Patch(Beta, "sample", _draw), Patch(Beta, "rsample", _draw))
