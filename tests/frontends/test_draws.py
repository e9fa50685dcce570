"""Draws of any shape. The export's own check compares their distribution with PyTorch's."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.distributions import Bernoulli, Categorical, MultivariateNormal, Normal

import policyport
from tests.policies.formulas import Formula
from tests.support import codes_of

pytestmark = pytest.mark.slow
ROWS = np.float32([[0.5, -1, 2], [1, 0.25, -0.5]])


def run(bundle, **noise):
    session = onnxruntime.InferenceSession(str(bundle / "policy.onnx"))
    return session.run(["action"], {"obs": ROWS, **noise})[0]


def test_several_samples_each_get_their_own_noise(tmp_path):
    # As many as the rows of a trace, for which they must not be taken.
    policy = Formula(lambda obs: Normal(obs, 2.0).rsample((5,)).cumsum(0)[3])
    report = policyport.export(policy, tmp_path, obs_shape=(3,), sample=True)
    noise = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("f4")
    np.testing.assert_allclose(
        run(tmp_path, noise_action=noise), 4 * ROWS + 2 * noise[:, :4].sum(1), atol=1e-5
    )
    assert "rows-act-alone" not in codes_of(report)


def test_a_draw_that_the_rows_share_is_made_for_each(tmp_path):
    policy = Formula(lambda obs: obs + torch.randn(3) * torch.rand(()))
    report = policyport.export(policy, tmp_path, obs_shape=(3,), sample=True)
    shift, scale = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([0.25, 0.5])
    actions = run(tmp_path, noise_action_0=shift, noise_action_1=scale)
    np.testing.assert_allclose(actions, ROWS + shift * scale[:, None])
    assert "rows-act-alone" in codes_of(report)


def choices(obs):
    odds = (obs + torch.arange(3)).sin().softmax(1)
    drawn = [
        Categorical(odds).sample((2,)).T,
        Bernoulli(odds).sample((2, 1)).sum((0, 1)).long(),
        torch.multinomial(odds, 2, replacement=True),
        torch.multinomial(odds, 2),
        torch.randint(2, 5, (obs.shape[0], 1)),
    ]
    return torch.cat(drawn, 1)


def numbers(obs):
    correlated = MultivariateNormal(obs, scale_tril=torch.ones(3, 3).tril()).sample((2,)).mean(0)
    by_row = Normal(torch.zeros(3), 1.0).sample((obs.shape[0],))
    return correlated + by_row * torch.normal(1.0, 0.5, size=(3, obs.shape[0])).T


@pytest.mark.parametrize("formula", [choices, numbers])
def test_draws_follow_the_original(formula, tmp_path):
    with pytest.raises(policyport.InputError, match=r"(?s)draws random numbers.*Pass --sample"):
        policyport.export(Formula(formula), tmp_path, obs_shape=(3,))
    report = policyport.export(Formula(formula), tmp_path, obs_shape=(3,), sample=True)
    assert "distribution" in [check.name for check in report.checks]


def test_an_onnx_file_that_draws_several_choices(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        policy (float[N, 3] obs) => (int32[N, 2] action) { action = Multinomial<sample_size = 2>(obs) }""")
    policyport.export(model, tmp_path, sample=True)
    noise = np.full((2, 2, 3), 0.3, "f4")
    noise[:, 1, 1] = 0.9999
    assert run(tmp_path, noise_action=noise).tolist() == [[2, 1], [0, 1]]
