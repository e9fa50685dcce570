"""The function behind each command, and what they all leave as it was."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import policyport
from policyport.cli import app
from policyport.frontends.pytorch import tracing
from tests.policies.modules import mlp


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api") / "cartpole"
    policyport.export(mlp(4, 8, 2), folder, obs_shape=(4,), head="argmax")
    return folder


def test_each_command_is_a_function_that_returns_data_and_prints_nothing(bundle, tmp_path, capfd):
    assert policyport.verify(bundle, target="onnx").passed
    assert policyport.inspect(bundle)["action_space"]["n"] == 2
    played = policyport.run(bundle, "CartPole-v1", episodes=2)
    assert played.returns == [episode.steps for episode in played.episodes]
    assert played.mean_return == sum(played.returns) / 2
    assert [timing.target for timing in policyport.bench(bundle, seconds=0.01).timings] == ["onnx"]
    assert (policyport.package(bundle, "triton", tmp_path).folder / "config.pbtxt").exists()
    with pytest.raises(policyport.InputError, match="cannot learn"):
        policyport.finetune(bundle, tmp_path / "tuned", env="CartPole-v1")
    assert capfd.readouterr() == ("", "")


def test_stages_are_logged_and_other_libraries_are_not(bundle, caplog):
    def factory():
        import gymnasium

        logging.getLogger("a framework").warning("chatter")
        return gymnasium.make("CartPole-v1")

    with caplog.at_level("INFO"):
        policyport.run(bundle, factory, episodes=1)
    assert caplog.messages == ["Making the environment", "Playing episode 1 of 1"]


def test_verbose_times_each_stage(bundle, cli):
    assert " s  Loading onnx" in cli("verify", bundle, "--verbose").stderr


@pytest.fixture
def network_file(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef make():\n    return torch.nn.Linear(4, 2)\ndef broken():\n    return {}['oops']\n"
    )
    return tmp_path / "net.py"


def invoke(source, folder, **keywords):
    return CliRunner().invoke(
        app, ["export", source, "-o", str(folder / "out"), "--obs-shape", "4"], **keywords
    )


def test_debugging_shows_where_the_users_code_failed(network_file, tmp_path):
    plain, debugged = (
        invoke(f"{network_file}:broken", tmp_path, env={"POLICYPORT_DEBUG": x}) for x in ("", "1")
    )
    assert (plain.exit_code, "in broken" in plain.output) == (2, False)
    assert (debugged.exit_code, "line 5, in broken" in debugged.output) == (2, True)


def test_our_own_exception_is_our_bug(network_file, tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "_as_tensor", None)
    result = invoke(f"{network_file}:make", tmp_path)
    assert (result.exit_code, "a bug in policyport" in result.output) == (3, True)
    with pytest.raises(TypeError):
        policyport.export(mlp(4, 2), tmp_path / "out", obs_shape=(4,))


@pytest.mark.slow
def test_overlapping_exports_succeed_and_leave_the_process_as_it_was(tmp_path):
    from tests.policies.environments import CHOICE
    from tests.policies.tianshou_kinds import make_policy, net

    class Failing(torch.nn.Linear):
        def forward(self, obs):
            return obs if obs.sum() > 0 else obs[:, :2]

    def shared():
        config, normal = torch.fx.experimental._config, torch.distributions.Normal
        return (
            *(logging.Logger.isEnabledFor, np.array, sys.stderr, list(sys.path), dict(vars(torch.Tensor))),
            *(config.backed_size_oblivious, normal.sample, normal._validate_args),
        )

    policies = [make_policy("dqn", net(6, 4), CHOICE), Failing(6, 2), make_policy("dqn", net(6, 4), CHOICE)]
    policyport.export(
        policies[0], tmp_path / "first", obs_shape=(6,), normalizer=False
    )  # the imports change things for good
    before = shared()
    with ThreadPoolExecutor(3) as pool:
        jobs = [
            pool.submit(policyport.export, x, tmp_path / str(id(x)), obs_shape=(6,), normalizer=False)
            for x in policies
        ]
    assert [type(job.exception()) for job in jobs] == [type(None), policyport.InputError, type(None)]
    assert shared() == before


def test_a_tilde_is_the_home_folder_in_every_path(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(bundle)
    policyport.export(bundle, "~/copy")
    assert policyport.verify("~/copy", trace="~/copy/trace.npz").passed
    assert policyport.load("~/copy/policy.onnx").manifest["kind"] == policyport.inspect("~/copy")["kind"]
    policyport.package("~/copy", "triton", "~/models")
    assert (tmp_path / "models/copy/config.pbtxt").exists() and not (bundle / "~").exists()
