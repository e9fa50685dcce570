"""The wasm target from Python: its kernels, its stack, and the commands that take a target."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import policyport
from policyport import targets
from policyport.runtime.runners import open_program
from policyport.targets.wasm.compiler import compile_module
from tests.policies.modules import mlp
from tests.serving.servers import client, play, running
from tests.support import STORED_BUNDLE, manifest_of, snapshot
from tests.targets.c import graphs
from tests.targets.c import test_instruction_sets as primitives

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wasm")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("primitives")
    targets.write_program("wasm", primitives.PROGRAM, folder, "all")
    return open_program("wasm", folder, "all")


test_agrees_with_numpy = primitives.test_agrees_with_numpy
test_functions_are_accurate = primitives.test_functions_are_accurate_over_the_whole_range
test_nan_reaches_what_depends_on_it = primitives.test_nan_reaches_exactly_the_results_that_depend_on_it
test_wild_inputs_stay_in_bounds = primitives.test_wild_inputs_stay_in_bounds


def test_a_large_batch_and_many_threads_agree_with_onnxruntime(tmp_path):
    graph = graphs.recurrent()
    run, reference = (graphs.runner(graph, tmp_path, target) for target in ("wasm", "onnx"))
    batches = [graphs.random_rows(graph, rows, seed=rows) for rows in (12_000, *range(1, 40))]
    with ThreadPoolExecutor(4) as threads:
        for batch, found in zip(batches, threads.map(run, batches), strict=True):
            for name, expected in reference(batch).items():
                np.testing.assert_allclose(found[name], expected, atol=1e-5, strict=True)


def instantiated(source, folder):
    import wasmtime

    store = wasmtime.Store()
    module = wasmtime.Module(store.engine, compile_module(source, folder))
    return store, wasmtime.Instance(store, module, []).exports(store)


def test_an_overflow_of_the_stack_traps(tmp_path):
    import wasmtime

    source = """static volatile char data[1 << 20];
    __attribute__((export_name("use"))) void use(int bytes) {
        volatile char frame[bytes];
        frame[0] = data[bytes];
    }"""
    store, exports = instantiated(source, tmp_path)
    exports["use"](store, 60_000)
    with pytest.raises(wasmtime.Trap, match="out of bounds"):
        exports["use"](store, 70_000)


def test_policy_act_is_right_in_a_users_own_build_with_a_workspace_beyond_the_stack(tmp_path):
    graph = graphs.feed_forward(width=20_000, depth=1)
    graphs.write(graph, tmp_path)
    source = """#include "policy.c"
    #if POLICY_WORKSPACE_BYTES <= 65536 || POLICY_LANES != 4
    #error this should need more than the stack, and use SIMD
    #endif
    __attribute__((export_name("act"))) float act(void) {
        const policy_inputs in = {{1, 2, 3, 4, 5}};
        policy_outputs out;
        policy_act(&in, NULL, &out);
        return out.action[2];
    }"""
    store, exports = instantiated(source, tmp_path / "c")
    expected = graphs.policy(graph, tmp_path, "onnx").act([1, 2, 3, 4, 5])[2]
    assert exports["act"](store) == pytest.approx(expected, abs=1e-4)


def test_is_added_to_a_stored_bundle_and_verified_timed_and_served(tmp_path):
    assert policyport.export(STORED_BUNDLE, tmp_path, to=["wasm"]).passed
    files = {name for name in manifest_of(tmp_path)["files"] if name.startswith("wasm/")}
    assert files == {f"wasm/{x}" for x in ("policy.wasm", "policy.mjs", "policy.d.mts", "index.html")}
    assert {check.target for check in policyport.verify(tmp_path, target="wasm").checks} == {"wasm"}
    (timing,) = policyport.bench(tmp_path, target="wasm", seconds=0.01).timings
    assert timing.size_bytes == sum((tmp_path / name).stat().st_size for name in files)
    with running(tmp_path, "--target", "wasm") as server, client(server, tmp_path.name, "v2") as act:
        play(act, tmp_path)

    module = (tmp_path / "wasm/policy.wasm").read_bytes()
    policyport.export(tmp_path, tmp_path, to=["wasm"])
    assert (tmp_path / "wasm/policy.wasm").read_bytes() == module


def test_plays_episodes_as_onnx_does(tmp_path):
    policyport.export(mlp(4, 8, 2), tmp_path, obs_shape=(4,), head="argmax", to=["wasm"])
    wasm, onnx = (policyport.run(tmp_path, "CartPole-v1", target=x, episodes=3) for x in ("wasm", "onnx"))
    assert wasm.returns == onnx.returns


def test_trains_and_leaves_the_prefix_to_c(tmp_path):
    options = {"obs_shape": (3,), "train": "imitation", "prefix": "walker"}
    report = policyport.export(mlp(3, 8, 2), tmp_path, to=["c", "wasm"], **options)
    checks = {name: {x.name for x in report.checks if x.target == name} for name in ("c", "wasm")}
    assert checks["wasm"] == checks["c"] and any("train" in name for name in checks["wasm"])
    policyport.export(tmp_path, tmp_path, to=["c"])
    assert "walker_act" in (tmp_path / "c/policy.h").read_text()
    assert policyport.verify(tmp_path).passed


@pytest.mark.parametrize("missing", ["ziglang", "wasmtime"])
def test_without_the_extra_it_says_what_to_install(missing, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(policyport.InputError, match=rf"needs {missing}.*\.\[wasm\]"):
        policyport.export(STORED_BUNDLE, tmp_path, to=["wasm"])
    assert not snapshot(tmp_path)
