"""saved_model/ as its clients see it, in today's TensorFlow and in 2.15."""

import json

import numpy as np
import pytest

pytest.importorskip("tensorflow")
pytest.importorskip("torch")

import tensorflow as tf

from policyport.graph.lower import lower
from policyport.graph.primitives import FLOAT, PRIMITIVES
from policyport.graph.program import Program, Value
from policyport.runtime.runners import open_program
from policyport.targets import savedmodel
from tests.graph.layers import FAMILIES, ROWS, family
from tests.graph.programs import assert_agree, random_feeds, random_program, row_by_row
from tests.targets.engines import run_client, run_in, side_by_side
from tests.targets.small_policies import bundle

pytestmark = pytest.mark.xdist_group("layers")  # one worker builds the cached cases, once


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """Random programs and every kind of layer, in one model with a dynamic batch."""
    program = random_program(7, chains=60)
    feeds = random_feeds(program, ROWS)
    layers = {n: (lower(family(n).model, 1), family(n).feeds, family(n).expected) for n in FAMILIES}
    program, feeds, expected = side_by_side(
        {"random": (program, feeds, row_by_row(program, feeds)), **layers}
    )
    folder = tmp_path_factory.mktemp("savedmodel")
    savedmodel.write_program(program, folder, "all", dynamic_batch=True)
    return folder, feeds, expected


def serve(kind, tmp_path_factory):
    folder = bundle(kind, "savedmodel", tmp_path_factory.getbasetemp())
    return folder, tf.saved_model.load(str(folder / "saved_model")).signatures["serving_default"]


def test_the_batch_is_dynamic(everything):
    assert set(savedmodel.KERNELS) == set(PRIMITIVES)
    folder, feeds, expected = everything
    run = open_program("savedmodel", folder, "all")
    for rows in ([1], [2, 0, 1, 1, 2]):
        assert_agree(run({k: v[rows] for k, v in feeds.items()}), {k: v[rows] for k, v in expected.items()})


def test_everything_runs_in_tensorflow_2_15(everything, side_python):
    folder, feeds, expected = everything
    actual, notes = run_client(
        side_python("tensorflow-2.15"), "tensorflow_client", folder / "all", feeds, folder
    )
    assert notes["version"].startswith("2.15")
    assert_agree(actual, expected)


def test_the_signature_is_the_manifests(tmp_path_factory):
    folder, function = serve("lstm", tmp_path_factory)
    signature = json.loads((folder / "policy.json").read_text())["signature"]
    for side, found in (
        ("inputs", function.structured_input_signature[1]),
        ("outputs", function.structured_outputs),
    ):
        wanted = {x["name"]: ([None, *x["shape"]], x["dtype"]) for x in signature[side]}
        assert {name: (x.shape.as_list(), x.dtype.name) for name, x in found.items()} == wanted
    carried = json.loads((folder / "saved_model" / "assets.extra" / "policy.json").read_text())
    assert carried["signature"] == signature


def test_renamed_tensors_are_verbatim(tmp_path_factory):
    folder, function = serve("renamed", tmp_path_factory)
    trace = np.load(folder / "trace.npz")
    found = function(s_t=tf.constant(trace["s_t"]))["Q(s_t, a)"]
    np.testing.assert_allclose(found, trace["Q(s_t, a)"], rtol=1e-5, atol=1e-4)


def test_tensorflow_does_not_regroup_a_careful_sum(tmp_path):
    x = Value((1, 2), FLOAT)
    program = Program({"_x": x}, {"inner": x + np.float32([-1000, -2000]) + 1e-8})
    actual = run_in("savedmodel", program, {"_x": np.float32([[1000, 2000]])}, tmp_path)
    assert actual["inner"].tolist() == [[np.float32(1e-8)] * 2]
