"""Every kind of layer, from PyTorch's exporter to each target's engine, against PyTorch."""

import pytest

pytest.importorskip("torch")

from policyport.graph.lower import lower
from policyport.graph.rows import repeat_rows
from tests.graph.layers import FAMILIES, ROWS, family
from tests.graph.programs import assert_agree
from tests.targets.engines import run_in

pytestmark = pytest.mark.xdist_group("layers")  # one worker builds the cached cases, once


@pytest.mark.parametrize("target", ["tflite", "savedmodel", "c"])
@pytest.mark.parametrize("name", FAMILIES)
def test_layers_act_as_in_pytorch(name, target, tmp_path):
    exported = family(name)
    # A SavedModel gets its rows by stacking the program for one. The others are lowered for all of them.
    program = (
        repeat_rows(lower(exported.model, 1), ROWS) if target == "savedmodel" else lower(exported.model, ROWS)
    )
    actual = run_in(target, program, exported.feeds, tmp_path)
    assert_agree(actual, exported.expected, atol=1e-6 if name == "activations" else 1e-5)


def test_small_results_keep_their_relative_accuracy(tmp_path):
    """A softplus is often a standard deviation, whose logarithm is taken next."""
    exported = family("activations")
    actual = run_in("tflite", lower(exported.model, ROWS), exported.feeds, tmp_path)
    names = ("Softplus", "Mish", "erf", "atan", "asinh")
    assert_agree(*({name: side[name] for name in names} for side in (actual, exported.expected)), atol=1e-30)


@pytest.mark.parametrize("rows", [1, ROWS])
def test_an_image_network_needs_no_transpose_and_no_batch_norm(rows):
    program = lower(family("vision").model, rows)
    assert "transpose" not in {node.op for node in program.nodes}
    assert {"layers.network.2", "layers.network.13"}.isdisjoint(
        node.layer for node in program.nodes if node.op != "add"
    )
