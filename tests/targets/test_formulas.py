"""Parts of torch.nn and torch.distributions that PyTorch's exporter lacks, against PyTorch itself."""

import numpy as np
import pytest
import torch
from torch import distributions as d
from torch.nn import functional

import policyport
from tests.policies.formulas import Formula, assert_acts_like
from tests.support import AVAILABLE


def _positive(x):
    return x.sigmoid() * 6 + 0.2


def _spread(x):
    return torch.diag_embed(_positive(x[:, :3])) + 0.1


def _resized(x, mode="bilinear", **size):
    return functional.interpolate(x.reshape(-1, 1, 4, 5), mode=mode, antialias=True, **size).flatten(1)


FORMULAS = {
    "layers": lambda x: torch.cat([functional.logsigmoid(x), functional.rrelu(x), x.hypot(x.flip(1))], 1),
    "order": lambda x: torch.cat([x.argsort(stable=True), x.median(1, True)[0], x.copysign(-x.flip(1))], 1),
    "antialiasing": lambda x: torch.cat(
        [_resized(x, size=(3, 2)), _resized(x, "bicubic", scale_factor=0.7)], 1
    ),
    "beta": lambda x: (beta := d.Beta(_positive(x), _positive(-x))).log_prob(x * 0 + 0.3) + beta.entropy(),
    "bernoulli": lambda x: d.Bernoulli(logits=x).log_prob(x * 0 + 1) + d.Bernoulli(logits=x).entropy(),
    "gaussian": lambda x: d.MultivariateNormal(x[:, :3], _spread(x)).log_prob(x[:, 3:6]),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_acts_like_pytorch(name, tmp_path):
    assert not policyport.export(Formula(FORMULAS[name]), tmp_path, obs_shape=(20,), to=AVAILABLE).warnings
    rows = np.random.default_rng(1).normal(0, 2, (5, 20)).round().astype("f4")
    assert_acts_like(tmp_path, Formula(FORMULAS[name]), rows)


def test_further_draws_become_noise_inputs(tmp_path):
    def draws(x):
        return (
            functional.gumbel_softmax(x, hard=True),
            d.Laplace(x, 1.0).sample(),
            d.Exponential(_positive(x)).sample(),
        )

    report = policyport.export(
        Formula(draws), tmp_path, obs_shape=(3,), sample=True, to=["tflite"], settings={"action": "all"}
    )
    assert "distribution" in [check.name for check in report.checks]
    choice, centre, _ = policyport.load(tmp_path).predict(np.float32([1, 3, 2]), deterministic=True)[0]
    assert (choice.tolist(), centre.round(3).tolist()) == ([0, 1, 0], [1, 3, 2])
