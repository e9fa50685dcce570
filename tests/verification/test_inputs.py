"""Verification tries the inputs on which exports go wrong, and only those that the original can take."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import policyport
from tests.policies.formulas import Formula, Walk, assert_acts_like
from tests.support import AVAILABLE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GRID = np.array([[0, -3], [0, 3], [-2, 0], [2, 0], [0, 0], [-1, -1]], "f4")


def test_atan2_is_right_on_the_axes_and_for_negative_zero(tmp_path):
    module = Formula(lambda x: torch.cat([torch.atan2(s * x[:, :1], s * x[:, 1:]) for s in (1, -1)], 1))
    policyport.export(module, tmp_path, obs_shape=(2,), to=AVAILABLE)
    assert_acts_like(tmp_path, module, GRID)


def test_a_fault_at_exact_zeros_is_caught(tmp_path, monkeypatch):
    from policyport.frontends.pytorch import formulas

    monkeypatch.setitem(formulas.FORMULAS, "sign", lambda x: torch.where(x < 0, -1.0, 1.0))
    with pytest.raises(policyport.VerificationError):
        policyport.export(Formula(torch.sign), tmp_path, obs_shape=(3,))


@pytest.mark.parametrize("bounds", [{}, {"observation_bounds": "0,30000"}])
def test_integers_are_as_wide_as_their_bounds_need(bounds, tmp_path):
    module = Formula(lambda x: (x * 70001 % 97).float())
    policyport.export(module, tmp_path, example=np.array([4]), to=["tflite"], settings=bounds)
    assert_acts_like(tmp_path, module, np.array([[29999], [0], [30000 if bounds else 2**31 - 1]]))


def test_the_original_is_asked_in_float64(tmp_path):
    np.savez(tmp_path / "statistics.npz", mean=[6e6, 0.0], std=[1.0, 1.0])
    env = Walk(gymnasium.spaces.Box(6e6 - 2, 6e6 + 2, (2,), np.float64))
    with pytest.raises(policyport.VerificationError, match="float64"):
        policyport.export(
            Formula(torch.tanh), tmp_path / "out", env=env, normalizer=tmp_path / "statistics.npz"
        )


@pytest.mark.parametrize("shown_by", ["example", "tensor", "trace", "statistics"])
def test_float64_is_tried_without_an_environment(shown_by, tmp_path):
    """At 30,000, float32's steps are 0.002, which is small but past the tolerance."""
    np.savez(statistics := tmp_path / "statistics.npz", mean=[3e4, 0.0], std=[1.0, 1.0])
    rows = np.random.default_rng(0).normal([3e4, 0], 1, (30, 2))
    np.savez(
        tmp_path / "trace.npz", obs=rows, action=np.tanh(rows - [3e4, 0]), episode_start=np.ones(30, bool)
    )
    options = {
        "example": {"example": rows[0]},
        "tensor": {"example": torch.tensor(rows[0])},
        "trace": {"trace": tmp_path / "trace.npz"},
        "statistics": {"obs_shape": (2,)},
    }
    with pytest.raises(policyport.VerificationError, match=r"float64.*--tolerance"):
        policyport.export(Formula(torch.tanh), tmp_path / "out", normalizer=statistics, **options[shown_by])


class Surveyor(nn.Linear):
    def __init__(self, spread):
        super().__init__(2, 1)
        self.spread = spread

    def forward(self, obs):
        origin = torch.tensor([5.4e6, 4.5e5], dtype=torch.float64)
        return super().forward(((obs - origin) / self.spread).float())


@pytest.mark.parametrize("form", ["module", "onnx", "program"])
def test_an_origin_inside_the_network_shows_where_float64_observations_lie(form, tmp_path):
    def export(source):
        example = (torch.zeros(1, 2).double(),)
        if form == "onnx":
            torch.onnx.export(source, example, tmp_path / "map.onnx", dynamo=False)
            source = tmp_path / "map.onnx"
        elif form == "program":
            source = torch.export.export(source, example)
        return policyport.export(source, tmp_path / "out", obs_shape=2)

    with pytest.raises(policyport.VerificationError, match="float64"):
        export(Surveyor(spread=1))
    assert export(Surveyor(spread=1e5)).passed


def test_a_constant_float64_feature_is_not_magnified_by_its_normaliser(tmp_path):
    mass = 8.90746237
    np.savez(statistics := tmp_path / "statistics.npz", mean=[mass, 0.0], var=[0.0, 1.0])
    env = Walk(gymnasium.spaces.Box(np.array([mass, -1]), np.array([mass, 1]), dtype=np.float64))
    policyport.export(Formula(torch.tanh), tmp_path / "out", env=env, normalizer=statistics, to=AVAILABLE)
    for target in AVAILABLE:
        action = policyport.load(tmp_path / "out", target).act([mass, 0.5])
        assert action == pytest.approx([0, np.tanh(0.5)], abs=1e-5)


def test_coarse_features_pass_if_they_always_were_float32(tmp_path):
    np.savez(statistics := tmp_path / "statistics.npz", mean=[3e4, 0.0], std=[1.0, 1.0])
    example = np.float32([3e4, 0])
    assert policyport.export(
        Formula(torch.tanh), tmp_path / "out", normalizer=statistics, example=example
    ).passed


class Lookup(nn.Embedding):
    def forward(self, obs):
        return super().forward(obs[:, 0].long()) * obs[:, 1:].log().sum(1, keepdim=True)


def test_inputs_near_the_example_stand_in_for_those_outside_the_domain(tmp_path):
    module, example = Lookup(7, 2), np.array([5, *np.linspace(0.5, 2.5, 12)], "f4")
    report = policyport.export(module, tmp_path, example=example)
    assert "fails or gives NaN" in report.not_checked[0]
    assert report.checks[0].steps > 50
    assert_acts_like(tmp_path, module, example[None] * np.float32([0.4, *[3] * 12]))


def test_a_choice_among_nan_is_outside_the_domain(tmp_path):
    module = Formula(lambda x: x.log().argmax(1))
    policyport.export(module, tmp_path, obs_shape=(2,), to=["tflite"])
    assert_acts_like(tmp_path, module, np.float32([[1, 2], [3, 0.5]]))


def test_too_few_usable_inputs_are_a_refusal_whose_advice_works(tmp_path):
    module = Formula(lambda x: (x - 100).log())
    with pytest.raises(policyport.VerificationError, match=r"Only 0 inputs.*--env"):
        policyport.export(module, tmp_path, obs_shape=(2,))
    assert policyport.export(module, tmp_path, env=Walk(gymnasium.spaces.Box(101, 102, (2,)))).passed


def test_padding_in_a_transformer_encoder_is_as_in_eval_mode(tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    module = Formula(lambda x, net: net(x[..., 1:], src_key_padding_mask=x[..., 0] > 0).mean(1), encoder)
    policyport.export(module, tmp_path, obs_shape=(3, 5))
    rows = np.random.default_rng(0).normal(size=(3, 3, 5)).astype("f4")
    rows[..., 0] = [[0, 0, 1], [0, 1, 0], [0, 0, 0]]
    assert_acts_like(tmp_path, module, rows)


def test_a_saturated_log_probability_raises_no_alarm_but_a_wrong_one_does(tmp_path):
    from stable_baselines3 import SAC

    from policyport.bundle.reading import open_bundle
    from policyport.verification.compare import differences
    from policyport.workflows.checking import stored_report

    model = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, seed=1, policy_kwargs={"net_arch": [8]})
    model.actor.mu.bias.data += 5
    policyport.export(model, tmp_path, sample=True, outputs=["log_prob"], to=["tflite"])
    with open_bundle(tmp_path) as bundle:
        trace, tolerance = bundle.trace(), stored_report(bundle).tolerance
        wrong = trace.outputs | {"log_prob": trace.outputs["log_prob"] + 0.05}
        assert differences(bundle.manifest, trace, wrong, tolerance).differs.mean() > 0.5
