"""The verdict says what it covers, and a recording covers what a hand-made wrapper forgot."""

import json

import gymnasium
import pytest
import torch
from typer.testing import CliRunner

import policyport
from policyport.cli import app
from tests.policies.formulas import Formula

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NETWORK = Formula(lambda x: x.sum(1, keepdim=True).tanh())


def _act(obs):
    return NETWORK(torch.as_tensor(obs)[None])[0]


def test_a_recording_exposes_a_forgotten_normaliser(tmp_path):
    env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))
    for seed in range(20):
        env.reset(seed=seed)
    policyport.record(_act, env, trace := tmp_path / "real.npz", episodes=2, max_steps=30)
    with pytest.raises(policyport.VerificationError, match=r"\(recording\).*normaliser"):
        policyport.export(NETWORK, tmp_path / "out", trace=trace)
    report = policyport.export(
        NETWORK, tmp_path / "out", env=env, trace=trace, episodes=1, rename={"obs": "x"}
    )
    assert report.coverage == "Witness: your own module or file and a recording."
    assert policyport.verify(tmp_path / "out", trace=trace).witness == ["a recording"]
    assert policyport.export(tmp_path / "out", tmp_path / "more", to=["tflite"], trace=trace).passed


def test_the_last_line_and_both_reports_name_the_witness_and_what_is_left(tmp_path):
    env = gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1"))
    policyport.export(NETWORK, tmp_path, env=env, episodes=1)
    last_line = CliRunner().invoke(app, ["verify", str(tmp_path)]).stdout.splitlines()[-1]
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["witness"], report["left_to_user"]) == (
        ["your own module or file"],
        ["the wrappers ClipAction"],
    )
    for text in (last_line, (tmp_path / "report.html").read_text()):
        assert all(
            part in text for part in ("your own module", "policyport.record", "Left to you: the wrappers")
        )


def test_a_policy_that_returns_more_than_its_action_cannot_be_recorded(tmp_path):
    with pytest.raises(policyport.InputError, match="only the action"):
        policyport.record(lambda obs: (_act(obs).numpy(), None), "Pendulum-v1", tmp_path / "real.npz")
