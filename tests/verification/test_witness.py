"""The verdict says what it covers, and a recording covers what a hand-made wrapper forgot."""

import hashlib
import json

import gymnasium
import pytest
import torch
from typer.testing import CliRunner

import policyport
from policyport.cli import app
from tests.policies.formulas import Formula
from tests.support import HAS_COMPILER, STORED_BUNDLE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NETWORK = Formula(lambda x: x.sum(1, keepdim=True).tanh())
STORED = "the trace that was stored at export"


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
    assert policyport.verify(tmp_path / "out").witness == [STORED]
    extended = policyport.export(tmp_path / "out", tmp_path / "more", to=["tflite"], trace=trace)
    assert extended.witness == [STORED, "a recording"]
    assert policyport.export(tmp_path / "more", tmp_path / "more", opset=18).witness == [STORED]


def test_the_last_line_and_both_reports_name_the_witness_and_what_is_left(tmp_path):
    env = gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1"))
    policyport.export(NETWORK, tmp_path, env=env, episodes=1, wrappers="leave")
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


@pytest.mark.skipif(not HAS_COMPILER, reason="needs a C compiler")
def test_verify_fails_on_a_target_that_it_cannot_run_or_trust(tmp_path, monkeypatch):
    policyport.export(STORED_BUNDLE, out := tmp_path / "out", to=["c"])
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        with pytest.raises(policyport.InputError, match=r"c cannot be verified.*pass --target onnx"):
            policyport.verify(out)
        assert "c: left out by --target." in policyport.verify(out, target="onnx").not_checked

    source, manifest = out / "c/policy.c", json.loads((out / "policy.json").read_text())
    source.write_bytes(source.read_bytes() + b"int a_stranger_wrote_this;\n")
    manifest["files"]["c/policy.c"] = hashlib.sha256(source.read_bytes()).hexdigest()
    (out / "policy.json").write_text(json.dumps(manifest))
    with pytest.raises(policyport.InputError, match="--trust"):
        policyport.verify(out)
    assert CliRunner().invoke(app, ["verify", str(out), "--trust"]).exit_code == 0


def test_the_report_names_a_factory_without_its_folder_and_leaves_the_bounds_to_the_user(tmp_path):
    factory = tmp_path / "envs.py"
    factory.write_text(
        "import gymnasium\ndef make(): return gymnasium.make('Pendulum-v1', max_episode_steps=9)"
    )
    out, network = tmp_path / "out", Formula(lambda x: 9 * x[:, :1])
    report = policyport.export(network, out, env=f"{factory}:make", episodes=1)
    assert report.env == "envs.py:make"
    assert (report.left_to_user, report.warnings) == (["keeping action within its bounds"], [])
    assert not [file for file in out.iterdir() if tmp_path.name.encode() in file.read_bytes()]
