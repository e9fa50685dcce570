"""The file for Godot, in Godot 4, under the scripts of the Godot RL Agents plug-in.

No registry has that plug-in, so POLICYPORT_GODOT_PLUGIN names a checkout of it.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import release_folder
from tests.packaging.games import GODOT_CASES, assert_close, finder, for_godot, joined, names
from tests.policies.bundles import trace_of
from tests.support import manifest_of

pytestmark = pytest.mark.consumers


@pytest.fixture(scope="module")
def bundle(bundles, tmp_path_factory):
    return finder(bundles, tmp_path_factory.mktemp("games"))


@pytest.fixture(scope="module")
def godot(side_python, tmp_path_factory):
    home = tmp_path_factory.mktemp("godot-home")
    variables = {"HOME": str(home), "ONNXRUNTIME_PYTHON": str(side_python("onnxruntime-1.15"))}

    def run(project, *arguments):
        command = [release_folder("debian") / "bin/godot", "--headless", "--path", project, *arguments]
        result = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | variables, timeout=120
        )
        assert result.returncode == 0 and "SCRIPT ERROR" not in result.stderr, result.stderr

    return run


@pytest.fixture(scope="module")
def game(godot, tmp_path_factory):
    """A project with the plug-in, which the editor has opened once to find its classes."""
    plugin = os.environ.get("POLICYPORT_GODOT_PLUGIN") or pytest.skip("POLICYPORT_GODOT_PLUGIN is not set")
    project = shutil.copytree(Path(__file__).with_name("godot"), tmp_path_factory.mktemp("godot") / "game")
    shutil.copytree(Path(plugin, "addons"), project / "addons")
    godot(project, "--import")
    return project


@pytest.fixture
def play(godot, game, tmp_path):
    """Gives the actions that a game gets on some steps of a bundle's trace, set up as the package says."""

    def actions(bundle, steps=slice(None), *, draw=False):
        project = shutil.copytree(game, tmp_path / "game")
        written, observations, action_space = for_godot(bundle, tmp_path / "package")
        shutil.copy(written.folder / f"{bundle.name}.onnx", project / "policy.onnx")
        (project / "observations.json").write_text(json.dumps(observations[steps].tolist()))
        with (project / "agent.gd").open("a") as agent:
            agent.write(action_space)
        godot(project, "--fixed-fps", "60", "--", "--draw" if draw else "--best")
        return np.array([np.hstack(step) for step in json.loads((project / "actions.json").read_text())])

    return actions


@pytest.mark.parametrize(("name", "times", "plus"), [case[:3] for case in GODOT_CASES])
def test_a_game_gets_the_originals_actions(bundle, play, name, times, plus):
    expected = joined(trace_of(bundle(name)), names(bundle(name), "action"))
    assert_close(play(bundle(name)) * times + plus, expected)


def test_a_deterministic_policy_stays_so_when_the_plug_in_draws(bundle, play):
    expected = joined(trace_of(bundle("masked")), ["action"])
    np.testing.assert_array_equal(play(bundle("masked"), draw=True), expected)


def test_the_plug_in_draws_with_the_originals_odds(bundle, play):
    draws = play(bundle("logits"), [0] * 5000, draw=True).astype(int)
    odds = np.exp(trace_of(bundle("logits"))["logits"][0])
    sizes = manifest_of(bundle("logits"))["action_space"]["nvec"]
    shares = np.hstack([np.bincount(x, minlength=n) / len(x) for x, n in zip(draws.T, sizes, strict=True)])
    np.testing.assert_allclose(shares, odds, atol=0.03)  # four standard errors
    assert not shares[odds < 1e-9].any() and np.sort(odds)[-len(sizes) - 1] > 0.1
