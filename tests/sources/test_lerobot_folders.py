"""What is said of LeRobot's folders where LeRobot is not installed. `make test-lerobot` has the rest."""

import json
import sys

import pytest

import policyport

ACT = {"type": "act", "chunk_size": 100, "input_features": {"observation.state": {}}}


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(
            (ACT | {"type": name}, f"type '{name}', which .* does not")
            for name in ("smolvla", "pi05", "tdmpc")
        ),
        (ACT | {"type": ["act"]}, "takes act, diffusion, vqbet"),
        (ACT | {"use_peft": True}, "Merge it"),
        ({"input_shapes": {}, "output_shapes": {}}, "a LeRobot of 2024"),
    ],
)
def test_other_policies_are_refused_by_name(config, message, tmp_path):
    with pytest.raises(policyport.InputError, match=message):
        policyport.export(saved(tmp_path, config), tmp_path / "out")


def test_inspecting_needs_no_lerobot(tmp_path):
    found = policyport.inspect(saved(tmp_path, ACT))
    assert (found["kind"], found["chunk_size"], found["observes"]) == (
        "a LeRobot policy",
        "100",
        "observation.state",
    )


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="LeRobot runs on this Python")
def test_an_older_python_is_named_as_the_cause(tmp_path):
    with pytest.raises(policyport.InputError, match=r"needs Python 3\.12.*\[lerobot\]"):
        policyport.export(saved(tmp_path, ACT), tmp_path / "out")
