"""Branches, loops and a file of weights, wherever a bundle goes."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import policyport
from policyport import InputError, package, targets
from policyport.serving.model import Model
from policyport.targets.c import constants
from tests.frontends.test_ways import OBSERVATIONS, Clock, assert_acts_like, ops_in
from tests.graph.programs import assert_agree, random_control_flow, random_feeds
from tests.packaging.android import Built, must
from tests.packaging.test_embedded import build_firmware, emulate
from tests.packaging.test_triton import session_of
from tests.policies import branching
from tests.support import HAS_COMPILER, manifest_of
from tests.targets.c.toolchains import Toolchain
from tests.targets.engines import run_client
from tests.targets.test_tflite import BUILTINS, in_micro, read
from tests.targets.wasm.engines import NODE, run_in_node
from tests.targets.wasm.scripts import js, write_script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("control"),
    pytest.mark.skipif(not HAS_COMPILER, reason="needs cc"),
]

NEAR, TOO_FAR = np.full(6, 20, "f"), np.full(6, 1e4, "f")


def action_of(module, obs):
    return module(torch.tensor(obs)[None])[0].detach().numpy()


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    """A policy whose loop reaches its limit on TOO_FAR. Its weights count as large."""
    folder = tmp_path_factory.mktemp("with space") / "limited"
    options = {"obs_shape": 6, "to": ["c", "wasm"], "settings": {"max_iterations": 8}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "LARGEST_IN_SOURCE", 0)
        policyport.export(branching.Converges(), folder, **options)
        yield folder


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("start", ["..", "c"])
def test_the_documented_line_builds_from_any_folder(limited, compiler, start, tmp_path, monkeypatch):
    (tmp_path / "main.c").write_text("""#include <stdio.h>
    #include "policy.h"
    int main(void) {
        policy_inputs near = {{20, 20, 20, 20, 20, 20}}, far = {{1e4f, 1e4f, 1e4f, 1e4f, 1e4f, 1e4f}};
        policy_outputs out;
        printf("%d ", policy_act(&far, NULL, &out) == POLICY_STATUS_NO_ACTION);
        printf("%d ", policy_act(&near, NULL, &out));
        printf("%.9g %.9g", (double)out.action[0], (double)out.action[1]);
        return 0;
    }\n""")
    monkeypatch.chdir(limited / start)
    folder, toolchain = Path("limited/c" if start == ".." else "."), Toolchain(compiler, ("-O2",))
    program = toolchain.build(tmp_path / "main", "-I", folder, tmp_path / "main.c", folder / "policy.c")
    expected = [1, 0, *action_of(branching.Converges(), NEAR)]
    np.testing.assert_allclose([*map(float, toolchain.run(program).split())], expected, atol=1e-5)


def test_other_weights_are_refused(limited, tmp_path):
    assert manifest_of(limited)["format_version"] == 3
    assert policyport.verify(limited).passed
    copy = shutil.copytree(limited, tmp_path / "copy")
    (copy / "c/policy.c.weights").write_bytes(bytes(64))
    with pytest.raises(InputError, match=r"policy\.c\.weights"):
        policyport.load(copy, "c")
    for compiler, message in (("gcc", "belongs to another policy"), ("clang", "invalid .org")):
        built = subprocess.run([compiler, "-c", "c/policy.c"], cwd=copy, capture_output=True, check=False)
        assert message in built.stderr.decode()


def test_on_a_cortex_m4(limited, tmp_path):
    package(limited, "embedded", tmp_path / "library")
    assert "passed all" in emulate(build_firmware(tmp_path / "library", tmp_path)).stdout


def test_java_throws_where_there_is_no_action(limited, tmp_path):
    package(limited, "android", tmp_path / "module")
    built = Built.of(tmp_path / "module", tmp_path / "build")
    must("javac", "-d", tmp_path, Path(__file__).parents[1] / "packaging/Replay.java")
    error, action = built.call(tmp_path, "Policy", [("act", TOO_FAR), ("act", NEAR)])
    assert "no action" in error
    np.testing.assert_allclose(action, action_of(branching.Converges(), NEAR), atol=1e-5)


@pytest.mark.skipif(NODE is None, reason="needs node")
def test_javascript_throws_where_there_is_no_action(limited):
    calls = (f"results.push(attempt(() => policy.act({js(obs)})));" for obs in (TOO_FAR, NEAR))
    error, action = run_in_node(write_script(limited.parent, "policy = await open('limited');", *calls))
    assert "no action" in error
    np.testing.assert_allclose(action, action_of(branching.Converges(), NEAR), atol=1e-5)


def test_servers_refuse_the_row_that_has_no_action(limited, tmp_path):
    rows = {"obs": np.stack([NEAR, TOO_FAR])}
    with pytest.raises(InputError, match="no action"):
        Model("policy", limited, "onnx").act(rows)
    action, status = session_of(limited, tmp_path).run(["action", "status"], rows)
    assert status.tolist() == [0, 5]
    np.testing.assert_allclose(action[0], action_of(branching.Converges(), NEAR), atol=1e-5)


def test_game_engines_take_branches_but_no_limit_and_no_int64(limited, tmp_path):
    policyport.export(nn.Sequential(branching.Breaks(), nn.Tanh()), tmp_path / "breaks", obs_shape=6)
    assert package(tmp_path / "breaks", "unity", tmp_path / "unity").folder.is_dir()
    with pytest.raises(InputError, match="limit of a loop"):
        package(limited, "unity", tmp_path / "refused")
    policyport.export(Clock(1), tmp_path / "clock", obs_shape=6, example_state=torch.zeros(1).long())
    with pytest.raises(InputError, match="may pass 32 bits"):
        package(tmp_path / "clock", "unity", tmp_path / "refused")


def test_unrolled_for_tflite_micro(tmp_path):
    def codes():
        return {BUILTINS[x.builtinCode] for x in read(tmp_path).operatorCodes}

    module = nn.Sequential(branching.Breaks(), nn.Linear(2, 6), branching.Fallback())
    policyport.export(module, tmp_path, obs_shape=6, to=["tflite"])
    assert {"IF", "WHILE"} <= codes()
    policyport.export(tmp_path, tmp_path, to=["tflite"], unroll=True)
    assert not {"IF", "WHILE"} & codes()
    run = in_micro(tmp_path / "policy.tflite")
    for obs in OBSERVATIONS:
        np.testing.assert_allclose(
            run([obs[None]], ["action"])["action"][0], action_of(module, obs), atol=1e-5
        )


def test_tflite_runtime_2_14(side_python, tmp_path):
    program = random_control_flow(3)
    feeds = random_feeds(program)
    targets.write_program("tflite", program, tmp_path, "all")
    python = side_python("tflite-runtime-2.14")
    actual, _ = run_client(python, "tflite_runtime_client", tmp_path / "all.tflite", feeds, tmp_path)
    assert_agree(actual, program.run(feeds), atol=1e-4)


class Deep(branching.Base):
    def forward(self, obs):
        if obs[0, 0] > 0:
            return self.skills[0](obs)
        for _ in range(32):
            obs = 0.5 * obs + self.skills[1](obs).repeat(1, 3)
        return obs[:, :2]


@pytest.mark.parametrize(("precision", "share"), [("float16", 0.8), ("int8", 0.7)])
def test_lower_precision_reaches_the_layers_of_a_body(precision, share, tmp_path):
    rows, out = np.random.default_rng(0).normal(size=(200, 6)).astype("f"), tmp_path / "out"
    actions = np.stack([action_of(Deep(), obs) for obs in rows])
    np.savez(tmp_path / "trace.npz", obs=rows, action=actions, episode_start=np.arange(200) % 50 == 0)
    options = {"precision": precision, "trace": tmp_path / "trace.npz", "max_error": 0.05}
    report = policyport.export(Deep(), out, obs_shape=6, to=["tflite", "c"], **options)
    assert {"If", "Loop"} <= set(ops_in(out))
    assert (out / "policy.tflite").stat().st_size < share * report.precision["tflite"]["float32_bytes"]


def test_a_policy_that_branches_can_learn(tmp_path):
    policyport.export(branching.ChosenSkill(), tmp_path, obs_shape=6, train="imitation", to=["tflite"])
    assert_acts_like(branching.ChosenSkill, tmp_path, ["onnx", "tflite"])


@pytest.mark.parametrize("make", [branching.Cond, branching.WhileLoop])
def test_an_exported_program(make, tmp_path):
    torch.export.save(torch.export.export(make(), (torch.zeros(1, 6),)), tmp_path / "policy.pt2")
    assert policyport.export(tmp_path / "policy.pt2", tmp_path / "out", trust=True).branches
    assert_acts_like(make, tmp_path / "out")
