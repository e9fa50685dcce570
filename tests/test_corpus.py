"""Real checkpoints, against the actions that their own frameworks and loaders took."""

import json
import os
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import policyport
from tests.policies.tianshou_kinds import MAJOR
from tests.support import (
    AVAILABLE,
    CHOSEN,
    assert_as_released,
    assert_same_action,
    manifest_of,
    open_facts,
    replay_in_onnxruntime,
    steps_of,
)

_FOLDER = os.environ.get("POLICYPORT_CORPUS")
_FILES = [
    path
    for group in ("", "robots/", "controllers/", "frameworks/")
    for path in Path(_FOLDER or "none").glob(f"{group}*/case.json")
]
CASES = sorted(path.parent.relative_to(_FOLDER).as_posix() for path in _FILES) or ["none"]
# Bare weights do not show their activation either. The case's trace bears this one out.
UNLISTED_ANSWERS = {"d3rlpy-loans-save-model": {"activation": "relu"}}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in CASES]
)
def exported(request, corpus, tmp_path_factory, with_d3rlpy, long_episode_in_full):
    folder, bundle = corpus / request.param, tmp_path_factory.mktemp("corpus") / "bundle"
    case = json.loads((folder / "case.json").read_text())
    source, options = (
        folder / case["checkpoint"],
        {"obs_shape": case.get("obs_shape"), **case.get("options", {})},
    )
    options |= {key: folder / options[key] for key in options.keys() & {"controller", "config", "normalizer"}}
    trace = {**np.load(folder / "trace.npz"), "file": folder / "trace.npz"}
    trace["tie"] = np.zeros(len(trace["action"]), bool)
    if request.param.startswith("tianshou"):
        from tests.policies.tianshou_kinds import corpus_policy, rounding_ties

        if case["kind"] == "rainbow":
            trace["tie"] = rounding_ties(corpus_policy("rainbow"), source, trace["obs"])
        source, options = corpus_policy(case["kind"]), {"weights": source, "env": case["env"], "episodes": 1}
    answers = dict(case.get("answers", {}))
    answers = {**answers.pop("settings", {}), **answers, **UNLISTED_ANSWERS.get(folder.name, {})}
    with with_d3rlpy() if folder.name.startswith("d3rlpy") else nullcontext(), long_episode_in_full():
        if answers:
            assert open_facts(source, bundle, **options).keys() == answers.keys()
        options["settings"] = options.get("settings", {}) | answers
        policyport.export(source, bundle, to=[target for target in CHOSEN if target in AVAILABLE], **options)
    return bundle, trace


def assert_replays(actions, trace):
    """Where Tianshou's Q-values are four float32 steps apart or less, its own rounding picks the action."""
    for actual, expected, tie in zip(actions, trace["action"], trace["tie"], strict=True):
        if not tie:
            assert_same_action(actual, expected)


def test_trace_replays_in_bare_onnxruntime(exported):
    bundle, trace = exported
    assert_replays(replay_in_onnxruntime(bundle / "policy.onnx", trace)["action"], trace)


@pytest.mark.parametrize("target", CHOSEN)
def test_trace_replays_in_every_target(exported, target):
    if target not in AVAILABLE:
        pytest.skip("needs a C compiler")
    bundle, trace = exported
    policy, actions = policyport.load(bundle, target), []
    for index, step in enumerate(steps_of(manifest_of(bundle), trace)):
        if trace["episode_start"][index]:
            policy.reset(**{key: trace[key][index] for key in trace.keys() & {"target_return"}})
        actions.append(policy.act(**step))
    assert_replays(actions, trace)


def test_the_signature_is_as_released(exported):
    bundle, trace = exported
    name = trace["file"].parent.name
    if name.startswith("tianshou") and MAJOR < 2:
        pytest.skip("the golden data names the classes of Tianshou 2")
    assert_as_released(bundle, "corpus", name)


def test_verify_accepts_the_true_trace(exported):
    bundle, trace = exported
    assert policyport.verify(bundle, trace=trace["file"], target=["onnx"]).passed


def test_half_cheetah_keeps_its_return(corpus, cli, tmp_path):
    result = cli(
        "export", corpus / "sb3-ppo-halfcheetah-v3/model.zip", "-o", tmp_path, "--env", "HalfCheetah-v4"
    )
    assert result.returncode == 0, result.stderr
    returns = dict(re.findall(r"(original|onnx) .* (\d+\.\d) *$", result.stdout, re.MULTILINE))
    assert {name: float(value) for name, value in returns.items()} == pytest.approx(
        {"original": 5900, "onnx": 5900}, rel=0.05
    )
    assert "vecnormalize.pkl" in result.stdout
