"""ONNX files beyond the table of policies: names, batches, opsets and what is refused."""

import re
import shutil

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import policyport
from policyport import InputError, inspect
from tests.policies.onnx_files import LSTM, first_output, lstm_episode, lstm_file, mlp_file, write
from tests.support import manifest_of, names_of

ROWS = np.random.default_rng(0).normal(size=(4, 5)).astype("f4")


def export(source, folder, **options):
    policyport.export(source, folder / "out", **options)
    return policyport.load(folder / "out")


def in_one_call(folder, rows):
    return first_output(folder / "out/policy.onnx", obs=rows)


def row_by_row(file, rows, copies=1):
    return np.array([first_output(file, x=np.stack([row] * copies))[0] for row in rows])


@pytest.mark.parametrize("opset", [7, 9, 12, 17, 18, 20, 23, onnx.defs.onnx_opset_version()])
def test_opsets(opset, tmp_path):
    file = mlp_file(tmp_path, opset=opset)
    export(file, tmp_path)
    expected = ReferenceEvaluator(str(file)).run(None, {"x": ROWS})[0]
    np.testing.assert_allclose(in_one_call(tmp_path, ROWS), expected, atol=1e-5)


def test_a_live_model_and_a_file_of_any_name(tmp_path):
    file = mlp_file(tmp_path).rename(tmp_path / "weights.bin")
    assert inspect(str(file))["in x"] == "FLOAT, 1x5"
    for source in (file, onnx.load(file)):
        np.testing.assert_allclose(
            export(source, tmp_path).predict(ROWS)[0], row_by_row(file, ROWS), atol=1e-5
        )


CENTRED = "(float[{0}, 5] x) => (float[{0}, 5] y) {{ mean = ReduceMean(x) y = Sub(x, mean) }}"


def test_rows_stay_apart_in_a_file_written_for_one(tmp_path):
    export(write(tmp_path, CENTRED.format(1)), tmp_path)
    np.testing.assert_allclose(in_one_call(tmp_path, ROWS), ROWS - ROWS.mean(1, keepdims=True), atol=1e-6)


def test_a_dynamic_batch_whose_rows_mix_acts_row_by_row(tmp_path):
    export(write(tmp_path, CENTRED.format("n")), tmp_path)
    assert re.search("rows of a batch affect each other", " ".join(manifest_of(tmp_path / "out")["notes"]))
    np.testing.assert_allclose(in_one_call(tmp_path, ROWS), ROWS - ROWS.mean(1, keepdims=True), atol=1e-6)


def test_a_fixed_first_axis_whose_rows_mix_is_part_of_the_observation(tmp_path):
    policy = export(write(tmp_path, CENTRED.format(4)), tmp_path)
    assert re.search(r"one observation of Box\(.*\(4, 5\)", " ".join(manifest_of(tmp_path / "out")["notes"]))
    np.testing.assert_allclose(policy.act(ROWS), ROWS - ROWS.mean(), atol=1e-6)


def test_a_batch_of_three_in_constants_is_freed(tmp_path, recwarn):
    graph = """(float[3, 5] x) => (float[3, 3] y) {
        wide = Concat<axis = 1>(x, ones) h = MatMul(wide, w) y = Reshape(h, shape)
    }"""
    file = write(tmp_path, graph, ones=np.ones((3, 1), "f4"), w=(6, 3), shape=[3, 3])
    export(file, tmp_path)
    assert not recwarn
    np.testing.assert_allclose(in_one_call(tmp_path, ROWS), row_by_row(file, ROWS, 3), atol=1e-5)


def test_a_batch_that_is_unrolled_is_filled_with_copies(tmp_path):
    graph = "(float[2, 5] x) => (float[2, 5] y) { a, b = Split(x) c = Concat<axis = 0>(a, b) y = Neg(c) }"
    export(write(tmp_path, graph), tmp_path)
    assert re.search("each row costs as much as 2", " ".join(manifest_of(tmp_path / "out")["notes"]))
    np.testing.assert_array_equal(in_one_call(tmp_path, ROWS), -ROWS)


def test_an_op_that_is_newer_than_our_opset(tmp_path):
    graph = """(float[1, 4, 6] x) => (float[1, 4, 6] y) {
        y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x)
    }"""
    file, rows = write(tmp_path, graph, opset=23), np.sin(np.arange(48, dtype="f4")).reshape(2, 4, 6)
    export(file, tmp_path)
    np.testing.assert_allclose(in_one_call(tmp_path, rows), row_by_row(file, rows), atol=1e-5)


def test_rows_with_weights_of_their_own_are_one_observation(tmp_path):
    file = write(tmp_path, "(float[4, 5] x) => (float[4, 5] y) { y = Add(x, bias) }", bias=(4, 5))
    np.testing.assert_allclose(export(file, tmp_path).act(ROWS), first_output(file, x=ROWS), atol=1e-6)
    assert re.search("one observation", " ".join(manifest_of(tmp_path / "out")["notes"]))


@pytest.mark.parametrize(("rows", "batch"), [("1", 1), ("n", None)])
def test_an_op_that_only_onnx_has_keeps_the_batch_that_it_came_with(rows, batch, tmp_path):
    file = write(tmp_path, f"(float[{rows}, 2, 2] x) => (float[{rows}] y) {{ y = Det(x) }}", opset=11)
    policy, squares = export(file, tmp_path), ROWS[:, :4].reshape(4, 2, 2)
    assert policy.manifest["targets"]["onnx"]["batch"] == batch
    np.testing.assert_allclose(policy.predict(squares)[0], np.linalg.det(squares), atol=1e-5)
    with pytest.raises(InputError, match="Det"):
        export(file, tmp_path, to=["tflite"])


@pytest.mark.parametrize(
    ("shape", "given", "row"),
    [
        ("5", None, [5]),
        ("n, width", (5,), [5]),
        ("steps, n, 5", (5,), [5]),
        ("1, n, 5", (5,), [5]),
        ("1, 1, 5", (5,), [5]),
    ],
)
def test_layouts_of_the_observation(shape, given, row, tmp_path):
    result = shape.replace("5", "2").replace("width", "2")
    weights = ROWS[:2].T
    file = write(tmp_path, f"(float[{shape}] x) => (float[{result}] y) {{ y = MatMul(x, w) }}", w=weights)
    export(file, tmp_path, obs_shape=given)
    assert manifest_of(tmp_path / "out")["signature"]["inputs"][0]["shape"] == row
    np.testing.assert_allclose(in_one_call(tmp_path, ROWS), ROWS @ weights, atol=1e-5)


@pytest.mark.parametrize(
    ("names", "states"),
    [
        (("h_in", "c_in", "h_out", "c_out"), ["state_h", "state_c"]),
        (("h0", "c0", "hn", "cn"), ["state_h", "state_c"]),
        (("state_in_0", "state_in_1", "state_out_0", "state_out_1"), ["state_0", "state_1"]),
        (
            ("hiddenState", "cellState", "nextHiddenState", "nextCellState"),
            ["state_hidden_state", "state_cell_state"],
        ),
        (("hx", "cx", "o1", "o2"), ["state_h", "state_c"]),
    ],
)
def test_state_pairs_by_name_or_wiring(names, states, tmp_path):
    graph = LSTM
    for old, new in zip(("h_in", "c_in", "h_out", "c_out"), names, strict=True):
        graph = graph.replace(old, new)
    file = lstm_file(tmp_path, "n", graph)
    policy = export(file, tmp_path)
    assert names_of(tmp_path / "out", "inputs") == ["obs", *states]
    assert names_of(tmp_path / "out", "outputs") == [*(f"next_{name}" for name in states), "action"]
    expected = list(lstm_episode(file)([{"obs": row} for row in ROWS]))
    np.testing.assert_allclose([policy.act(row) for row in ROWS], expected, atol=1e-5)


def test_a_mask_and_outputs_that_are_random_or_constant(tmp_path):
    graph = """(float[n, 5] obs_0, float[n, 5] action_masks)
        => (float[1] version, float[n, 5] discrete_actions, int64[n] deterministic_discrete_actions) {
        version = Identity(three)
        shares = Sigmoid(obs_0)
        allowed = Mul(shares, action_masks)
        noise = RandomUniformLike(allowed)
        discrete_actions = Mul(allowed, noise)
        deterministic_discrete_actions = ArgMax<axis = 1, keepdims = 0>(allowed)
    }"""
    policy = export(write(tmp_path, graph, three=np.float32([3])), tmp_path)
    assert names_of(tmp_path / "out", "inputs") + names_of(tmp_path / "out", "outputs") == [
        "obs",
        "action_mask",
        "action",
    ]
    assert policy.act(np.arange(5), action_mask=[1, 1, 1, 0, 0]) == 2


def test_our_own_file_keeps_its_meaning(tmp_path):
    first = export(lstm_file(tmp_path), tmp_path, head="argmax", rename={"obs": "s"}, opset=13)
    alone = shutil.move(tmp_path / "out/policy.onnx", tmp_path / "alone.onnx")
    policyport.export(alone, tmp_path / "again", to=["tflite"])
    second = policyport.load(tmp_path / "again", "tflite")
    for key in ("signature", "action_space", "built_in"):
        assert second.manifest[key] == first.manifest[key]
    assert [second.act(row) for row in ROWS] == [first.act(row) for row in ROWS]
    with pytest.raises(InputError, match="--head cannot change"):
        policyport.export(alone, tmp_path / "again", head="tanh")


@pytest.fixture
def external(tmp_path):
    """Gives a model whose weights are said to be at a location. They really are in tmp_path/weights.data."""
    file = mlp_file(tmp_path)
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights.data", size_threshold=0)

    def moved(location):
        model = onnx.load(file, load_external_data=False)
        for weight in model.graph.initializer:
            next(entry for entry in weight.external_data if entry.key == "location").value = str(location)
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/actor.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "model/actor.onnx"

    return moved


def test_external_data_outside_the_folder_is_not_read(external, tmp_path):
    external("")
    (tmp_path / "model/link").symlink_to(tmp_path / "weights.data")
    (tmp_path / "model/parent").symlink_to(tmp_path)
    for location in ("../weights.data", tmp_path / "weights.data", "link", "parent/weights.data"):
        with pytest.raises(InputError, match="outside its folder"):
            export(external(location), tmp_path)


def test_external_data_that_is_missing_or_short(external, tmp_path):
    file = external("weights.data")
    with pytest.raises(InputError, match=r"'weights\.data', which is missing"):
        export(file, tmp_path)
    (tmp_path / "model/weights.data").write_bytes((tmp_path / "weights.data").read_bytes()[:-4])
    with pytest.raises(InputError, match="truncated"):
        export(file, tmp_path)


ONE_TO_ONE = "(float[1, 5] x) => (float[1, 5] y) {{ {} }}"


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (ONE_TO_ONE.format("y = ai.onnx.contrib.PyOp(x)"), {}, r"call Python: ai\.onnx\.contrib\.PyOp"),
        (ONE_TO_ONE.format("n = RandomNormalLike(x) y = Add(x, n)"), {}, "draws random numbers"),
        (ONE_TO_ONE.format("y = Add(x, nowhere)"), {}, "not a valid ONNX model"),
        (ONE_TO_ONE.format("y = Add(x, nan)"), {"nan": np.full(5, np.nan, "f4")}, "weights hold NaN"),
        (ONE_TO_ONE.format("y = Relu(x)"), {"opset": 6}, "at opset 6"),
        ("(string[1] x) => (string[1] y) { y = Identity(x) }", {}, "not a tensor of numbers"),
        ("(float[n, width] x) => (float[n, width] y) { y = Relu(x) }", {}, "--obs-shape"),
        (
            "(float[1, 5] x, float[1, 5] h_in) => (float[1, 5] y, float[2, 5] h_out)"
            "{ y = Add(x, h_in) h_out = Concat<axis = 0>(h_in, x) }",
            {},
            "state of one size",
        ),
    ],
)
def test_refusals(graph, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(write(tmp_path, graph, **options), tmp_path)


def test_a_wrong_shape_and_a_damaged_file(tmp_path):
    file = mlp_file(tmp_path)
    with pytest.raises(InputError, match=r"--obs-shape is \(7,\)"):
        export(file, tmp_path, obs_shape=(7,))
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match="truncated, damaged or not an ONNX file"):
        export(file, tmp_path)
