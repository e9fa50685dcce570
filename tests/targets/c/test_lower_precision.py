"""The kernels for float16 and int8 weights, in every instruction set, against numpy."""

import functools

import numpy as np
import pytest

from policyport.graph import ops
from policyport.graph.precision.rounding import to_float16, to_int8
from policyport.graph.primitives import FLOAT, INT
from policyport.graph.weights import Float16Weights, Int8Weights, by_channel, shaped_like
from policyport.runtime.runners import open_program
from policyport.targets import wasm
from tests.targets.c.programs import program_of, random_inputs
from tests.targets.c.toolchains import FOR_LOWER_PRECISION, TOOLCHAINS, program_runner

pytestmark = pytest.mark.slow


def halves(new, *shape):
    return Float16Weights(shape, FLOAT, to_float16(new.weights(*shape).const, None))


def integers(new, *shape, wide_inputs=False):
    original = new.weights(*shape)
    weights = by_channel(original.const).copy()
    weights[0], weights[1], weights[2, ::2] = 1, -1, 0  # the largest sums that 16 bits must hold
    rounded, scales = to_int8(weights, np.zeros((1, weights.shape[1])), wide_inputs)
    values = shaped_like(original, rounded * scales[:, np.newaxis])
    return Int8Weights(shape, FLOAT, values, integers=rounded, scales=scales, wide_inputs=wide_inputs)


def products(new, weights):
    """Each reads an input of its own, whose first axis counts what is rounded together."""

    def dense(x, columns):
        return x @ weights(new, x.shape[-1], columns) + new.weights(columns)

    geometry = {"strides": (2, 1), "dilations": (1, 2), "pads": [(1, 2), (0, 1)]}
    return {
        "one_row": ops.elu(dense(new(1, 131), 139)),
        "after_relu": ops.relu(dense(ops.relu(new(1, 256)), 128)),
        "narrow": ops.tanh(dense(new(1, 17), 12)),
        "few_columns": dense(new(1, 37), 3),
        "rows_of_few_columns": dense(new(5, 37), 3),
        "no_bias": new(1, 9) @ weights(new, 9, 33),
        "rows": ops.relu(dense(new(13, 18), 123)),
        "rows_after_relu": ops.sigmoid(dense(ops.relu(new(7, 70)), 64)),
        "strided": ops.relu(ops.conv2d(new(2, 9, 8, 6), weights(new, 35, 3, 2, 6), (2, 2)) + new.weights(35)),
        "dilated": ops.conv2d(new(2, 9, 8, 3), weights(new, 9, 2, 3, 3), **geometry),
        "one_channel": ops.conv2d(new(1, 9, 8, 1), weights(new, 8, 3, 3, 1), **geometry),
        "pointwise": ops.conv2d(new(1, 3, 5, 8), weights(new, 70, 1, 1, 8)),
    }


def float16(new):
    return products(new, halves) | {
        "table": ops.gather(halves(new, 9, 21), new(3, dtype=INT)),
        "depthwise": ops.conv2d(new(1, 5, 4, 11), halves(new, 11, 3, 3, 1), groups=11),
    }


def int8(new):
    return products(new, integers)


def wide(new):
    chosen = products(new, functools.partial(integers, wide_inputs=True))
    return {
        name: chosen[name] for name in ("one_row", "after_relu", "narrow", "rows", "strided", "one_channel")
    }


PROGRAM = program_of(float16, int8, wide)
STEP = 1 / 64


@pytest.fixture(scope="module", params=[*TOOLCHAINS, *FOR_LOWER_PRECISION, "wasm"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    if request.param == "wasm":
        wasm.write_program(PROGRAM, folder, "policy")
        return open_program("wasm", folder, "policy")
    return program_runner(PROGRAM, (TOOLCHAINS | FOR_LOWER_PRECISION)[request.param], folder)


def with_floats(change):
    inputs = random_inputs(PROGRAM, 0)
    return {name: change(x).astype(FLOAT) if x.dtype == FLOAT else x for name, x in inputs.items()}


def assert_same(run, inputs):
    outputs = run(inputs)
    for name, expected in PROGRAM.run(inputs).items():
        if not name.startswith("wide"):
            np.testing.assert_allclose(outputs[name], expected, 1e-5, 1e-4, err_msg=name, strict=True)


@pytest.mark.parametrize("change", [np.positive, np.abs, np.zeros_like, np.ones_like, lambda x: -np.abs(x)])
def test_wide_inputs_keep_14_bits(run, change):
    inputs = with_floats(change)
    outputs, span = run(inputs), max(np.ptp(np.append(x, 0)) for x in inputs.values() if x.dtype == FLOAT)
    span = span or 1e-3  # zeros leave only float32's own rounding of the activation
    for name, expected in PROGRAM.run(inputs).items():
        if name.startswith("wide"):  # whose first channel adds up to 256 errors of half a step, all at worst
            errors = np.abs(outputs[name] - expected)
            assert errors.max() <= 256 * span / 126**2 / 2 and np.median(errors) <= span / 2**13, name


def on_the_grid(x, lowest):
    """Each row spans 254 steps from `lowest`, and holds only whole ones."""
    rows = np.round(x * 100 + lowest + 127).clip(lowest, lowest + 254).reshape(len(x), -1)
    rows[:, 0], rows[:, -1] = lowest, lowest + 254
    return rows.reshape(x.shape) * STEP


@pytest.mark.parametrize("lowest", [0, -127, -254])
def test_is_exact_on_inputs_that_bytes_can_hold(run, lowest):
    assert_same(run, with_floats(lambda x: on_the_grid(x, lowest)))


@pytest.mark.parametrize("value", [0, 1, -1])
def test_is_exact_on_inputs_that_are_all_alike(run, value):
    assert_same(run, with_floats(lambda x: np.full_like(x, value)))


def test_any_input_is_rounded_to_the_nearest_step(run):
    def off_the_grid(x):
        grid = on_the_grid(x, 0)
        return grid + np.where(grid % (254 * STEP), 0.45 * STEP * np.sin(1000 * x), 0)

    outputs = run(with_floats(off_the_grid))
    for name, expected in run(with_floats(lambda x: on_the_grid(x, 0))).items():
        assert np.array_equal(outputs[name], expected) == (name.startswith("int8") or "table" in name), name


@pytest.mark.parametrize("wild", [np.nan, np.inf])
def test_a_row_that_is_not_finite_never_looks_like_one(run, wild):
    def spoil_first_row(x):
        x = x.copy()
        x[0].flat[x[0].size // 2] = wild
        return x

    outputs = run(with_floats(spoil_first_row))
    for name in (name for name in outputs if name.startswith(("int8", "wide"))):
        assert np.isnan(outputs[name][0]).all() and np.isfinite(outputs[name][1:]).all(), name
