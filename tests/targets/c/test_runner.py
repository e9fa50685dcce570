"""The C target from Python, against onnxruntime."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import policyport
from policyport import targets
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.graph import ops
from policyport.graph.builder import op
from policyport.graph.primitives import BOOL, FLOAT, INT
from policyport.graph.program import Program, Value, constant
from policyport.runtime.c import compiler
from policyport.runtime.runners import open_policy, open_program
from tests.support import STORED_BUNDLE
from tests.targets.c import graphs

pytestmark = pytest.mark.usefixtures("c_compiler")

ANSWER = b"int answer(void) { return 42; }"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POLICYPORT_CACHE", str(tmp_path / "cache"))
    return compiler.cache_folder()


@pytest.mark.parametrize("make", [graphs.feed_forward, graphs.recurrent, graphs.mixed])
def test_any_number_of_rows_agrees_with_onnxruntime(make, tmp_path):
    graph = make()
    run, reference = (graphs.runner(graph, tmp_path, target) for target in ("c", "onnx"))
    assert "policy_act_tile" in (tmp_path / "c/policy.c").read_text()
    for rows in (1, 2, 21, 22, 64, 65, 170):  # on both sides of a tile, and of the rest that is worth one
        inputs = graphs.random_rows(graph, rows, seed=rows)
        outputs, expected = run(inputs), reference(inputs)
        assert list(outputs) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(outputs[name], array, atol=1e-5, err_msg=name, strict=True)
        np.testing.assert_equal(inputs, graphs.random_rows(graph, rows, seed=rows))


@pytest.mark.parametrize("fixed", [1, 3])
def test_a_graph_with_a_fixed_batch_takes_any_number_of_rows(fixed, tmp_path):
    def compute(x):
        return [graphs.dense(op("Reshape", x, [fixed, 4]).typed((4,)), 9, 0)]

    graph = graphs.graph_of(spaces.box((2, 2)), spaces.box((9,)), {}, compute)
    graph = replace(graph, fixed_batch=fixed)
    run, reference = (graphs.runner(graph, tmp_path, target) for target in ("c", "onnx"))
    inputs = graphs.random_rows(graph, 70)
    np.testing.assert_allclose(run(inputs)["action"], reference(inputs)["action"], atol=1e-5)


def test_act_and_step_share_one_episode(tmp_path):
    policy, reference = (graphs.policy(graphs.recurrent(), tmp_path, target) for target in ("c", "onnx"))
    ways = [
        policy.act,
        lambda obs: policy.act(obs.astype(np.float64)),
        lambda obs: policy.act(obs.tolist()),
        lambda obs: policy.act(np.repeat(obs, 2)[::2]),
        lambda obs: policy.step(obs)["action"],
    ]
    actions = set()
    for step, obs in enumerate(np.random.default_rng(0).standard_normal((60, 5), np.float32)):
        if step % 17 == 0:
            policy.reset(), reference.reset()
        with pytest.raises(InputError, match="NaN"):  # and a refused step leaves no mark
            policy.act(obs * np.nan)
        action, expected = ways[step % len(ways)](obs), reference.act(obs)
        assert action == expected and type(action) is type(expected)
        actions.add(action)
    assert len(actions) > 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("obs", "keywords", "message"),
    [
        (np.zeros(4, np.float32), {}, r"shape \(4,\), expected \(5,\)"),
        (np.zeros(1, np.float32), {}, r"shape \(1,\), expected \(5,\)"),
        (np.zeros((1, 5), np.float32), {}, "predict takes a batch"),
        (np.array([0, 0, 0, 0, np.nan], np.float32), {}, "holds NaN"),
        (np.array([-np.inf, 0, 0, 0, 0], np.float32), {}, "would not be finite"),
        (np.array([0, 0, 1e300, 0, 0]), {}, "too large for float32"),
        (np.array(list("abcde")), {}, "must hold numbers"),
        (np.zeros(5, np.float32), {"action_mask": [True] * 3}, "no action_mask input"),
    ],
)
def test_act_refuses_what_it_refuses_in_every_target(obs, keywords, message, tmp_path):
    with pytest.raises(InputError, match=message):
        graphs.policy(graphs.feed_forward(), tmp_path).act(obs, **keywords)


def test_images_must_be_bytes(tmp_path):
    graph = graphs.graph_of(
        spaces.box((4,), "uint8"), spaces.box((4,)), {}, lambda x: [x.astype(np.float32) / 2]
    )
    policy = graphs.policy(graph, tmp_path)
    assert policy.act(np.array([0, 1, 2, 255], np.uint8)).tolist() == [0, 0.5, 1, 127.5]
    with pytest.raises(InputError, match="unscaled"):
        policy.act(np.full(4, 0.5, np.float32))


def test_threads_get_their_own_results(tmp_path):
    graph = graphs.feed_forward()
    run, policy = graphs.runner(graph, tmp_path), graphs.policy(graph, tmp_path)
    batches = [graphs.random_rows(graph, 300, seed) for seed in range(16)]
    expected = [graphs.runner(graph, tmp_path, "onnx")(inputs)["action"] for inputs in batches]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda inputs: run(inputs)["action"], batches))
        singly = list(pool.map(lambda inputs: [policy.act(obs) for obs in inputs["obs"]], batches))
    np.testing.assert_allclose(together, expected, atol=1e-5)
    np.testing.assert_allclose(singly, expected, atol=1e-5)  # so later calls overwrote no earlier action


def test_a_program_takes_and_returns_tensors_of_any_rank(tmp_path):
    x, rate, on = Value((2, 3), FLOAT), Value((), FLOAT), Value((3,), BOOL)
    outputs = {"x": ops.select(on, x * rate, x), "count": ops.reduce_sum(ops.cast(on, INT), keepdims=False)}
    targets.write_program("c", Program({"on": on, "x": x, "learning rate": rate}, outputs), tmp_path, "train")
    run = open_program("c", tmp_path, "train")
    first = run(
        {"on": np.array([True, False, True]), "x": np.ones((2, 3), FLOAT), "learning rate": np.float32(3)}
    )
    second = run({"on": np.zeros(3, bool), "x": first["x"], "learning rate": np.float32(0)})
    assert first["x"].tolist() == second["x"].tolist() == [[3, 1, 3]] * 2
    assert (first["count"].shape, first["count"], second["count"]) == ((), 2, 0)


@pytest.mark.parametrize("count", [100, 20_000], ids=["as numbers", "as a string"])
def test_constants_keep_every_bit(count, tmp_path):
    numbers = np.frombuffer(np.random.default_rng(0).bytes(4 * count), FLOAT)
    edges = [0.0, -0.0, np.inf, -np.inf, 1e-45, 3.4028235e38, 16777216]
    floats = np.concatenate([numbers[~np.isnan(numbers)], edges]).astype(FLOAT)
    arrays = {"floats": floats, "integers": floats.view(INT), "bytes": floats.view(np.uint8)}
    with np.printoptions(legacy="1.13"):  # under which `str` gives too few digits
        program = Program({}, {name: constant(array) for name, array in arrays.items()})
        targets.write_program("c", program, tmp_path, "table")
    assert [array.tobytes() for array in open_program("c", tmp_path, "table")({}).values()] == [
        floats.tobytes()
    ] * 3


def test_a_zero_input_does_not_hide_an_infinite_weight(tmp_path):
    x, weights = Value((1, 2), FLOAT), np.ones((2, 64), FLOAT)
    weights[0, 5] = np.inf
    targets.write_program("c", Program({"x": x}, {"y": ops.relu(x) @ weights}), tmp_path, "layer")
    y = open_program("c", tmp_path, "layer")({"x": np.array([[-1, 2]], FLOAT)})["y"]
    np.testing.assert_array_equal(y[0], np.where(np.arange(64) == 5, np.nan, 2))


def test_source_that_does_not_fit_the_manifest_is_refused(tmp_path):
    manifest = graphs.write(graphs.feed_forward(), tmp_path)
    with pytest.raises(InputError, match="not those of its signature"):
        open_policy("c", tmp_path, replace(graphs.recurrent().manifest, targets=manifest.targets))


def test_compiles_once_for_each_source_compiler_and_processor(cache, monkeypatch):
    def libraries_after(source):
        assert compiler.load_library(source).answer() == 42
        return {(file.name, file.stat().st_ino) for file in cache.iterdir()}

    first = libraries_after(ANSWER)
    assert len(first) == 1 and libraries_after(ANSWER) == first
    assert len(libraries_after(ANSWER + b"\n")) == 2
    monkeypatch.setenv("CC", f"{compiler.find_compiler()[0]} -g")
    assert len(libraries_after(ANSWER)) == 3
    monkeypatch.setattr(compiler, "_cpu", lambda: "another")
    assert len(libraries_after(ANSWER)) == 4


def load_in_processes(count):
    script = f"from policyport.runtime.c.compiler import *; print(load_library({ANSWER!r}).answer())"
    started = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(count)]
    return [process.communicate()[0] for process in started]


def test_processes_share_the_cache_and_mend_it(cache):
    assert load_in_processes(3) == [b"42\n"] * 3
    (library,) = cache.iterdir()
    library.write_bytes(library.read_bytes()[:5000])
    assert load_in_processes(1) == [b"42\n"]


def test_the_cache_drops_what_was_used_longest_ago(cache, monkeypatch):
    compiler.load_library(ANSWER)
    (oldest,) = cache.iterdir()
    os.utime(oldest, (0, 0))
    monkeypatch.setattr(compiler, "MAX_CACHE_BYTES", oldest.stat().st_size * 2.5)
    compiler.load_library(ANSWER + b"\n"), compiler.load_library(ANSWER + b"\n\n")
    assert len(list(cache.iterdir())) == 2 and not oldest.exists()


def test_works_without_a_usable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POLICYPORT_CACHE", str(tmp_path / "file"))
    assert compiler.load_library(ANSWER).answer() == 42


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": "", "CC": ""}, "needs a C compiler, but cc, gcc and clang were not found. Install"),
        ({"CC": "no-such-cc -O1"}, "CC names 'no-such-cc'"),
        ({"CC": "'gcc"}, "CC cannot be read as a command"),
        ({"CC": "false"}, "could not compile the policy .exit status 1"),
    ],
)
def test_says_so_when_there_is_no_compiler(variables, message, cache, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(InputError, match=message):
        graphs.runner(graphs.feed_forward(), tmp_path)


def test_cc_may_be_a_path_with_spaces(cache, tmp_path, monkeypatch):
    link = tmp_path / "my tools" / "cc"
    link.parent.mkdir()
    link.symlink_to(compiler.find_compiler()[0])
    for value, words in ((str(link), ()), (f'"{link}" -O1', ("-O1",))):
        monkeypatch.setenv("CC", value)
        assert compiler.find_compiler() == (str(link), *words)


@pytest.mark.slow
def test_falls_back_on_the_compiler_of_the_wasm_extra(cache, tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert compiler.find_compiler() == compiler.ZIG_CC
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    assert "c" in {check.target for check in policyport.export(bundle, bundle, to=["c"]).checks}
