"""policy.tflite as its clients see it: LiteRT, the old tflite-runtime, and TFLite Micro."""

import json
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
pytest.importorskip("torch")

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import policyport
from policyport.graph import ops
from policyport.graph.lower import lower
from policyport.graph.primitives import FLOAT, INT, LONG, PRIMITIVES
from policyport.graph.program import Program, Value, constant
from policyport.targets import tflite
from policyport.targets.tflite.kernels import KERNELS, to_builtins
from tests.graph.layers import FAMILIES, ROWS, family
from tests.graph.programs import assert_agree, random_feeds, random_program
from tests.targets.engines import run_client, run_in, side_by_side
from tests.targets.small_policies import bundle

pytestmark = pytest.mark.xdist_group("layers")  # one worker builds the cached cases, once

BUILTINS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


@pytest.fixture
def exported(tmp_path_factory):
    return lambda kind: bundle(kind, "tflite", tmp_path_factory.getbasetemp())


def read(folder):
    return schema.ModelT.InitFromPackedBuf((folder / "policy.tflite").read_bytes())


def signature_of(folder):
    signature = json.loads((folder / "policy.json").read_text())["signature"]
    return [[tensor["name"] for tensor in signature[side]] for side in ("inputs", "outputs")]


def random_case():
    program = random_program(7, chains=150)
    feeds = random_feeds(program)
    return program, feeds, program.run(feeds)


def layer_case(name):
    return lower(family(name).model, ROWS), family(name).feeds, family(name).expected


def in_micro(path):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=2**22)

    def run(arrays, output_names):
        for index, array in enumerate(arrays):
            interpreter.set_input(array, index)
        interpreter.invoke()
        return {name: interpreter.get_output(index) for index, name in enumerate(output_names)}

    return run


def test_random_programs_with_and_without_xnnpack(tmp_path):
    assert set(KERNELS) == set(PRIMITIVES)
    program, feeds, expected = random_case()
    assert_agree(run_in("tflite", program, feeds, tmp_path), expected)
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(tmp_path / "program.tflite"), experimental_op_resolver_type=plain)
    assert_agree(interpreter.get_signature_runner()(**feeds), expected)


def test_outputs_that_are_inputs_constants_or_twins(tmp_path):
    x, unused = Value((1, 2), FLOAT), Value((1,), FLOAT)
    y = x + 1
    program = Program({"unused": unused, "x": x}, {"a": x, "b": constant([[7]]), "c": y, "d": y})
    actual = run_in("tflite", program, {"x": np.float32([[1, 2]]), "unused": np.float32([0])}, tmp_path)
    assert {k: v.tolist() for k, v in actual.items()} == {
        "a": [[1, 2]],
        "b": [[7]],
        "c": [[2, 3]],
        "d": [[2, 3]],
    }


def test_a_sigmoid_is_clipped_after_a_mask_and_not_in_an_lstm(exported, tmp_path):
    x = Value((1, 2), FLOAT)
    program = Program({"x": x}, {"y": ops.sigmoid(ops.select(x > 0, x, -1e38))})
    assert run_in("tflite", program, {"x": np.float32([[-1, 1e30]])}, tmp_path)["y"].tolist() == [[0, 1]]
    # Only some processors give NaN without the clip.
    assert [node.op for node in to_builtins(program).nodes][-3:] == ["MAXIMUM", "MINIMUM", "LOGISTIC"]
    model = read(exported("lstm"))
    used = {BUILTINS[code.builtinCode] for code in model.operatorCodes}
    assert "LOGISTIC" in used and "MINIMUM" not in used


def test_everything_runs_in_tflite_runtime_2_14(side_python, tmp_path):
    python = side_python("tflite-runtime-2.14")
    program, feeds, expected = side_by_side({"random": random_case(), **{n: layer_case(n) for n in FAMILIES}})
    tflite.write_program(program, tmp_path, "all")
    actual, notes = run_client(python, "tflite_runtime_client", tmp_path / "all.tflite", feeds, tmp_path)
    assert notes["version"].startswith("2.14")
    assert_agree(actual, expected)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_layers_run_in_tflite_micro(name, tmp_path):
    program, feeds, expected = layer_case(name)
    # As in a policy's signature, which holds no int64.
    outputs = {key: ops.cast(x, INT) if x.dtype == LONG else x for key, x in program.outputs.items()}
    tflite.write_program(Program(program.inputs, outputs), tmp_path, name)
    assert_agree(in_micro(tmp_path / f"{name}.tflite")(feeds.values(), expected), expected)


@pytest.mark.parametrize("kind", ["mlp", "cnn", "lstm"])
def test_a_policy_replays_its_trace_in_tflite_micro(kind, exported):
    """Micro knows no names, so this also shows that positions follow the manifest."""
    folder = exported(kind)
    (inputs, outputs), trace = signature_of(folder), dict(np.load(folder / "trace.npz"))
    run, results, actions = in_micro(folder / "policy.tflite"), {}, []
    for obs, start in zip(trace["obs"], trace["episode_start"], strict=True):
        state = [np.zeros((1, 8), "f") if start else results[f"next_{name}"] for name in inputs[1:]]
        results = run([obs[None], *state], outputs)
        actions.append(results["action"][0])
    assert_agree({"action": np.stack(actions)}, {"action": trace["action"]}, atol=1e-4)


@pytest.mark.parametrize("kind", ["lstm", "renamed"])
def test_names_and_positions_are_the_manifests(kind, exported):
    folder = exported(kind)
    interpreter, (inputs, outputs) = Interpreter(str(folder / "policy.tflite")), signature_of(folder)
    assert interpreter.get_signature_list() == {
        "serving_default": {"inputs": sorted(inputs), "outputs": sorted(outputs)}
    }
    assert [detail["name"] for detail in interpreter.get_input_details()] == inputs
    assert [detail["name"] for detail in interpreter.get_output_details()] == outputs


def test_a_cnn_is_only_fused_builtins_of_version_1(exported):
    model = read(exported("cnn"))
    operators = model.subgraphs[0].operators
    names = [BUILTINS[model.operatorCodes[op.opcodeIndex].builtinCode] for op in operators]
    assert names == ["DEQUANTIZE", "DIV", "CONV_2D", "MAX_POOL_2D", "CONV_2D", "RESHAPE", "FULLY_CONNECTED"]
    fused = [operators[at].builtinOptions.fusedActivationFunction for at in (2, 4, 6)]
    assert fused == [schema.ActivationFunctionType.RELU] * 2 + [schema.ActivationFunctionType.NONE]
    assert {code.version for code in model.operatorCodes} == {1}


def test_the_file_carries_its_manifest_and_aligns_its_buffers(exported):
    folder = exported("mlp")
    data = (folder / "policy.tflite").read_bytes()
    model = schema.ModelT.InitFromPackedBuf(data)
    (entry,) = model.metadata
    carried = json.loads(model.buffers[entry.buffer].data.tobytes())
    assert entry.name == b"policyport"
    assert carried["signature"] == json.loads((folder / "policy.json").read_text())["signature"]
    start = np.frombuffer(data, np.uint8).ctypes.data
    assert {(buffer.data.ctypes.data - start) % 16 for buffer in model.buffers[1:]} == {0}


@pytest.mark.parametrize("rows", [1, 4, 6])
def test_a_fixed_batch_serves_any_number_of_rows(rows, exported):
    folder = exported("renamed")
    assert read(folder).subgraphs[0].tensors[0].shape.tolist() == [4, 4]
    trace = np.load(folder / "trace.npz")
    actions, _ = policyport.load(folder, target="tflite").predict(trace["s_t"][:rows])
    np.testing.assert_allclose(actions, trace["Q(s_t, a)"][:rows], rtol=1e-5, atol=1e-5)


def test_adding_tflite_needs_neither_tensorflow_nor_torch_and_is_silent(exported, tmp_path):
    script = f"""
import sys
sys.modules.update(tensorflow=None, torch=None)
import policyport
policyport.export({str(exported("mlp"))!r}, {str(tmp_path)!r}, to=["tflite"], batch=2)
policyport.load({str(tmp_path)!r}, target="tflite").act([0.0] * 4)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
