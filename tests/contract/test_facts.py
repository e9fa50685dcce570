"""A fact comes from the files, the user or evidence. Otherwise the export asks."""

import json
import logging
import os
import pickle
import shlex
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from torch import nn

import policyport
from policyport.contract import settings
from policyport.contract.facts import Facts, as_typed
from tests.policies.environments import Toy
from tests.support import assert_same_action, manifest_of, open_facts

ROWS = np.random.default_rng(0).normal(0, 2, (40, 4)).astype(np.float32)


def record(path, actions, rows=ROWS):
    np.savez(path, obs=rows, action=actions, episode_start=np.ones(len(rows), bool))
    return path


def origins(bundle):
    return {fact["name"]: (fact["value"], fact["origin"]) for fact in manifest_of(bundle)["facts"]}


@pytest.fixture
def checkpoint(tmp_path):
    """Of rl_games with no config, and its actions: ReLU layers, and a range of ±2."""
    torch.manual_seed(0)
    layers = nn.ModuleDict({"actor_mlp": nn.Sequential(nn.Linear(4, 8), nn.ReLU()), "mu": nn.Linear(8, 2)})
    weights = {
        f"a2c_network.{name}": x for name, x in {"sigma": torch.zeros(2), **layers.state_dict()}.items()
    }
    torch.save({"model": weights}, tmp_path / "walker.pth")
    with torch.no_grad():
        return tmp_path / "walker.pth", 2 * layers["mu"](layers["actor_mlp"](torch.tensor(ROWS))).clamp(
            -1, 1
        ).numpy()


USUAL = {"activation": "elu", "mu_activation": "none", "action_bounds": "-1,1", "clip_observations": "inf"}
TRUE = USUAL | {"activation": "relu", "action_bounds": "-2,2"}


def test_one_question_names_every_open_fact_before_anything_is_traced(checkpoint, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "policyport"), pytest.raises(policyport.MissingFacts) as caught:
        policyport.export(checkpoint[0], tmp_path / "out")
    assert caught.value.facts == pickle.loads(pickle.dumps(caught.value)).facts == USUAL
    flags = shlex.split(str(caught.value).splitlines()[-1])
    assert dict(flag.split("=") for flag in flags[1::2]) == USUAL
    assert "network.mlp.activation" in str(caught.value)
    assert "Tracing the policy" not in caplog.messages
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_recording_settles_what_only_one_value_explains(checkpoint, tmp_path):
    (file, actions), out = checkpoint, tmp_path / "out"
    trace = record(tmp_path / "real.npz", actions)
    assert open_facts(file, out, trace=trace) == {"clip_observations": "inf"}  # which it never reached
    report = policyport.export(file, out, trace=trace, settings={"clip_observations": "inf"})
    assert origins(out) == {
        name: (value, "user" if name == "clip_observations" else "evidence") for name, value in TRUE.items()
    }
    assert "activation=relu, as real.npz shows" in map(str, report.facts)
    assert_same_action(policyport.load(out).predict(ROWS)[0], actions)


def test_a_recording_that_no_value_explains_settles_nothing(checkpoint, tmp_path):
    with pytest.raises(policyport.MissingFacts, match=r"None of the values .* real\.npz") as caught:
        policyport.export(
            checkpoint[0], tmp_path / "out", trace=record(tmp_path / "real.npz", -checkpoint[1])
        )
    assert caught.value.facts == USUAL


def test_an_environment_does_not_show_that_rl_games_rescaled(checkpoint, tmp_path):
    env = Toy(spaces.Box(-9, 9, (4,)), spaces.Box(-2, 2, (2,)))
    assert open_facts(checkpoint[0], tmp_path / "out", env=env)["action_bounds"] == "[-2,-2],[2,2]"


def test_a_recording_of_one_action_is_no_evidence(checkpoint, tmp_path):
    trace = record(tmp_path / "real.npz", checkpoint[1][[0] * 40], ROWS[[0] * 40])
    assert open_facts(checkpoint[0], tmp_path / "out", trace=trace) == USUAL


def test_what_the_config_says_is_listed_and_not_asked_for(checkpoint, tmp_path):
    (tmp_path / "config.yaml").write_text(
        "params: {network: {mlp: {activation: relu}, space: {continuous: {fixed_sigma: true}}}}"
    )
    policyport.export(checkpoint[0], tmp_path / "out", settings={"action_bounds": (-2, 2)})
    assert origins(tmp_path / "out") == {"activation": ("relu", "files"), "action_bounds": ("-2,2", "user")}
    assert (
        json.loads((tmp_path / "out/report.json").read_text())["facts"]
        == manifest_of(tmp_path / "out")["facts"]
    )


@pytest.mark.parametrize("seed", range(20))
def test_evidence_settles_a_fact_exactly_where_all_fitting_values_agree(seed):
    rng, names = np.random.default_rng(seed), ("a", "b", "c")
    fits, facts = rng.random((3, 3, 3)) < 0.1, Facts()
    for name in names:
        facts.settle(settings.Setting(name, "0", int), "", 0, range(3))
    facts.try_against("it", lambda assumed: fits[tuple(assumed.given[name] for name in names)])
    left = dict(zip(names, map(set, np.nonzero(fits)), strict=True))
    assert facts.given == {name: min(values) for name, values in left.items() if len(values) == 1}
    assert facts.open.keys() == set(names) - facts.given.keys()


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        (settings.ACTION_BOUNDS, (np.array([-1.0, 0]), np.array([2.5, np.inf]))),
        (settings.ACTIVATION, ["elu", "tanh"]),
        (settings.OBSERVATION_GROUPS, {"joints": 17, "camera": (3, 8, 8)}),
        (settings.IGNORE_BOUNDS, False),
        (settings.PERIOD, 0.005),
    ],
)
def test_a_listed_value_can_be_typed_again(setting, value):
    assert repr(setting.parse(as_typed(value))) == repr(setting.parse(value))


class Returning(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.actor, self.critic, self.pack = nn.Linear(4, 2), nn.Linear(4, 1), pack

    def forward(self, obs):
        return self.pack(self.critic(obs), self.actor(obs))


@pytest.mark.parametrize(
    ("pack", "usual"),
    [
        (lambda value, action: (value, action), "1"),
        (lambda value, action: {"v": value, "pi": action}, "pi"),
        (lambda value, action: {"statevalue": value, "torque": action}, "torque"),
    ],
)
def test_a_value_is_never_shipped_as_the_action(pack, usual, tmp_path):
    module = Returning(pack)
    assert open_facts(module, tmp_path / "out", obs_shape=4) == {"action": usual}
    actions = module.actor(torch.tensor(ROWS)).detach().numpy()
    policyport.export(module, tmp_path / "out", trace=record(tmp_path / "real.npz", actions))
    assert origins(tmp_path / "out") == {"action": (usual, "evidence")}


def test_one_float_may_be_a_value_whatever_its_name_or_the_environment(tmp_path):
    module = Returning(lambda value, action: {"worth": value, "torque": action})
    assert open_facts(module, tmp_path / "out", obs_shape=4) == {"action": "all"}
    graph = """g (float[B, 3] obs) => (float[B, 3] y1, float[B, 1] y2) {
        y1 = Tanh(obs) y2 = ReduceMean<axes = [1]>(obs)
    }"""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    assert open_facts(model, tmp_path / "out", env="Pendulum-v1") == {"action": None}


def test_an_environment_shows_that_every_output_acts(tmp_path):
    acts = spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,)) for _ in range(2)])
    env = Toy(spaces.Box(-1, 1, (4,)), acts)
    policyport.export(Returning(lambda _, action: (action, -action)), tmp_path, env=env, episodes=1)
    assert len(policyport.load(tmp_path).act(ROWS[0])) == 2


def test_state_that_only_shapes_suggest_is_asked_for_and_shown_by_a_recording(tmp_path):
    graph = """g (float[B, 4] obs, float[B, 4] hidden, float[B, 4] cell)
        => (float[B, 4] action, float[B, 4] y1, float[B, 4] y2) {
        action = Sub(hidden, cell) y1 = Add(cell, obs) y2 = Tanh(obs)
    }"""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {graph}')
    assert open_facts(model, tmp_path / "out") == {"state": "hidden=y1,cell=y2"}
    before = np.vstack([np.zeros((1, 4), np.float32), ROWS[:-1]])
    actions = np.tanh(before) - before.cumsum(0)
    np.savez(tmp_path / "real.npz", obs=ROWS, action=actions, episode_start=np.arange(len(ROWS)) == 0)
    policyport.export(model, tmp_path / "out", trace=tmp_path / "real.npz")
    assert origins(tmp_path / "out") == {"state": ("hidden=y2,cell=y1", "evidence")}


@pytest.mark.slow
def test_json_lists_what_is_missing(checkpoint, cli, tmp_path):
    result = cli("export", checkpoint[0], "-o", tmp_path / "out", "--json")
    assert (result.returncode, json.loads(result.stdout)["missing"]) == (2, USUAL)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("typed", ["relu\n\n2,-2\n-2,2\n\n", "relu\n\x04"])
def test_a_terminal_is_asked_and_told_the_flags(typed, checkpoint, tmp_path):
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-m", "policyport", "export", checkpoint[0], "-o", tmp_path / "out"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        os.write(keyboard, typed.encode())
        shown = b""
        with suppress(OSError):  # which ends a terminal
            while chunk := os.read(keyboard, 4096):
                shown += chunk
    os.close(keyboard)
    if typed.endswith("\x04"):
        assert (process.returncode, b"--set activation=elu" in shown) == (2, True)
        return
    assert process.returncode == 0, shown
    assert (
        b"Next time, pass: --set activation=relu --set mu_activation=none --set action_bounds=-2,2" in shown
    )
    assert_same_action(policyport.load(tmp_path / "out").predict(ROWS)[0], checkpoint[1])
