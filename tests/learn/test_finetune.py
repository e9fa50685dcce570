"""`policyport finetune`, and the example in C."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import policyport
from policyport import finetune
from policyport.files.reading import sha256
from policyport.learn.ppo import discounted
from tests.learn import tasks
from tests.policies import all_policies
from tests.support import AVAILABLE, HAS_COMPILER, manifest_of, snapshot

BARE = [sys.executable, Path(__file__).with_name("without_frameworks.py")]
EXAMPLE = Path(__file__).parents[2] / "examples" / "learn_in_c"


def test_dqn_learns_without_a_framework_and_resumes_after_a_kill(dqn, tmp_path):
    command = [*BARE, "finetune", dqn.bundle, "-o", tmp_path, "--env", "CartPole-v1", "--target", "tflite"]
    command += ["--steps", "8000", "--json"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as killed:
        while killed.poll() is None and not any(tmp_path.glob(".policyport-finetune-*.npz")):
            time.sleep(0.05)
        killed.kill()
    assert not (tmp_path / "policy.json").exists()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "step 8,000 of 8,000: return" in done.stderr

    result, manifest = json.loads(done.stdout), manifest_of(tmp_path)
    origin = manifest["tuned_from"]
    assert 0 < result["resumed_at"] < origin["steps"] == 8000
    assert origin["score"]["before"] < 30 < 100 < origin["score"]["after"]
    assert min(result["mean_returns"].values()) > 100
    assert origin["manifest_sha256"] == sha256(dqn.bundle / "policy.json")
    assert "tflite" in origin["checked_against"]
    assert list(manifest["targets"]) == [target for target in AVAILABLE if target != "savedmodel"]
    assert "savedmodel was left out" in result["warnings"][0]
    assert {x.as_posix() for x, data in snapshot(tmp_path).items() if data} == {
        *manifest["files"],
        "policy.json",
    }
    assert policyport.verify(tmp_path).passed


def test_ppo_learns_into_every_format_and_can_be_tuned_again(ppo, tmp_path):
    tuned = finetune(ppo.bundle, tmp_path, env=tasks.Aim, steps=6000, learning_rate=3e-3, discount=0)
    score = tuned.tuned_from["score"]
    assert score["after"] > score["before"] / 3
    assert set(tuned.report.returns) == set(AVAILABLE)
    assert min(tuned.report.mean_returns.values()) > score["before"] / 3

    trainer, obs = policyport.load_trainer(tmp_path), np.ones(6)
    value = trainer.act(trainer.initial()[0], obs)["value"]
    assert policyport.load(tmp_path, "tflite").step(obs)["value"] == pytest.approx(value, abs=1e-5)
    again = finetune(tmp_path, tmp_path, env=tasks.Aim, steps=100, target="tflite").tuned_from["score"]
    assert again["after"] >= again["before"] == pytest.approx(score["after"], rel=1e-3)


def test_dqn_explores_only_what_the_mask_allows(tmp_path):
    from tests.policies.tianshou import MASKED

    subject = all_policies()["tianshou-dqn-masked"](tmp_path)
    policyport.export(subject.source, tmp_path / "out", train="dqn", **subject.options)
    tuned = finetune(
        tmp_path / "out", tmp_path / "new", env=partial(tasks.Strict, MASKED), steps=1500, discount=0
    )
    score = tuned.tuned_from["score"]
    assert score["before"] < 25 < score["after"] <= 28  # ten steps of 3, but it is forbidden at two


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    policyport.export(f"{EXAMPLE}/policy.py:network", folder, obs_shape=(4,), head="argmax", train="dqn")
    return folder


def test_only_the_same_run_resumes(small, tmp_path, caplog):
    def interrupt(record):
        if "step 1,000" in record.getMessage():
            raise KeyboardInterrupt

    run = partial(finetune, small, tmp_path, env="CartPole-v1", steps=1500)
    caplog.handler.addFilter(interrupt)
    with caplog.at_level("INFO", "policyport"), pytest.raises(KeyboardInterrupt):
        run(seed=1)
    caplog.handler.removeFilter(interrupt)
    assert [run(seed=seed).resumed_at > 0 for seed in (2, 1, 1)] == [False, True, False]


def test_a_seed_fixes_the_result(small, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        finetune(small, tmp_path / name, env="CartPole-v1", steps=1500, seed=seed)
    a, b, c = ((tmp_path / name / "train/weights.bin").read_bytes() for name in "abc")
    assert a == b != c


def test_skipped_updates_are_reported(small, tmp_path):
    tuned = finetune(small, tmp_path, env=tasks.sometimes_nan, steps=1000)
    assert 0 < tuned.tuned_from["skipped_updates"] < tuned.tuned_from["updates"]
    assert "were skipped" in tuned.report.warnings[0]
    assert np.isfinite(policyport.load_trainer(tmp_path).initial()[0]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs an environment. Pass --env"),
        ({"env": "Pendulum-v1"}, "Pendulum-v1 returns"),
        ({"trace": "trace.npz"}, "not from --trace"),
        ({"env": "CartPole-v1", "target": "tflite"}, "but not tflite"),
        ({"env": "CartPole-v1", "learning_rate": float("nan")}, "--learning-rate"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(small, tmp_path, options, message):
    with pytest.raises(policyport.InputError, match=message):
        finetune(small, tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_imitation_needs_a_trace_of_this_policy(imitation, dqn, tmp_path):
    for trace, message in ((None, "Pass --trace"), (dqn.bundle / "trace.npz", "not a trace of this policy")):
        with pytest.raises(policyport.InputError, match=message):
            finetune(imitation.bundle, tmp_path, trace=trace)


def test_discounted_sums_stop_at_an_episode_s_end():
    assert discounted(np.array([1, 2, np.nan, 4]), np.array([0.5, 0, 0, 0]))[[0, 1, 3]].tolist() == [2, 2, 4]


@pytest.mark.skipif(not HAS_COMPILER, reason="needs a C compiler")
def test_the_c_example_learns_to_balance(small, tmp_path):
    policyport.export(small, tmp_path, to=["c"])
    train, program = tmp_path / "train", tmp_path / "cartpole"
    sources = [EXAMPLE / "cartpole.c", *train.glob("*.c")]
    subprocess.run(["cc", "-O2", "-march=native", f"-I{train}", *sources, "-lm", "-o", program], check=True)
    command = [program, train / "weights.bin", tmp_path / "progress.bin"]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2))
    returns = [[float(line.split()[-1]) for line in run.stdout.splitlines()] for run in (first, second)]
    assert returns[0][0] < 200 and returns[0][-1] >= 475 and returns[1][0] > 400
