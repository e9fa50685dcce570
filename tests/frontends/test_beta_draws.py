import numpy as np
import pytest
import scipy.stats
import torch

from policyport.frontends.patches import Patch, patched
from policyport.frontends.pytorch.beta_draws import BETA_DRAWS


@pytest.mark.parametrize("shape", [(1, 1), (1, 100), (2, 5), (300, 1.2), (2000, 3000)])
def test_draws_invert_the_distribution_function(shape):
    levels = torch.linspace(0, 1, 2000)[1:-1]
    with patched(*BETA_DRAWS, Patch(torch, "rand_like", lambda like: levels)):
        draws = torch.distributions.Beta(*(torch.full_like(levels, x) for x in shape)).sample()
    np.testing.assert_allclose(scipy.stats.beta(*shape).cdf(draws), levels, atol=0.002)
