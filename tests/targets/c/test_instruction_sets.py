"""Every primitive, in every instruction set, against numpy."""

import numpy as np
import pytest

from policyport.graph import ops
from policyport.graph.primitives import FLOAT, INT, PRIMITIVES
from policyport.runtime.runners import open_program
from policyport.targets import c
from tests.targets.c.programs import (
    FAMILIES,
    almost_known_layers,
    known_layers,
    program_of,
    random_chains,
    random_inputs,
)
from tests.targets.c.toolchains import TOOLCHAINS, program_runner

MAGNITUDES = np.concatenate(
    [np.geomspace(1e-37, 3e38, 4000), np.linspace(0, 20, 12000), np.linspace(20, 110, 2000)]
)
WHOLE_RANGE = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.inf, -np.inf, np.nan]]).astype(FLOAT)

# Each function in float64, and how many units in the last place the kernel may be from it.
FUNCTIONS = {
    "exp": (np.exp, 2),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(x)), 3),
    "tanh": (np.tanh, 6),
}
WILD_FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 0.0]
WILD_INTEGERS = [2**31 - 1, -(2**31), -1, 0, 10**6]


def functions(new):
    x = new(len(WHOLE_RANGE))
    return {name: getattr(ops, name)(x) for name in FUNCTIONS}


PROGRAM = program_of(functions, *FAMILIES)


@pytest.fixture(scope="module", params=TOOLCHAINS)
def run(request, tmp_path_factory):
    return program_runner(PROGRAM, TOOLCHAINS[request.param], tmp_path_factory.mktemp("primitives"))


def assert_same(outputs, inputs):
    for name, expected in PROGRAM.run(inputs).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-5, atol=1e-5, err_msg=name, strict=True)


def test_the_programs_use_every_primitive():
    assert {node.op for node in PROGRAM.nodes} == set(PRIMITIVES)


def test_agrees_with_numpy(run):
    for seed in range(2):
        inputs = random_inputs(PROGRAM, seed)
        assert_same(run(inputs), inputs)


@pytest.mark.parametrize(("family", "each"), [(known_layers, 3), (almost_known_layers, 0)])
def test_attention_and_normalization_get_their_kernels(family, each, tmp_path):
    c.write_program(program_of(family), tmp_path, "p")
    source = (tmp_path / "p.c").read_text()
    assert source.count("static const p_head") == source.count("static const p_runs") == each


@pytest.mark.parametrize("family", [random_chains, almost_known_layers])
def test_other_arrangements_agree_with_numpy(family, tmp_path, c_compiler):
    program = program_of(family)
    c.write_program(program, tmp_path, "chains")
    inputs = random_inputs(program, 0)
    outputs = open_program("c", tmp_path, "chains")(inputs)
    for name, expected in program.run(inputs).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-4, err_msg=name, strict=True)


def test_functions_are_accurate_over_the_whole_range(run):
    outputs = run(random_inputs(PROGRAM, 0) | {"x0": WHOLE_RANGE})
    for name, (function, allowed) in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            exact = function(WHOLE_RANGE.astype(np.float64))
            finite = np.isfinite(exact.astype(FLOAT))
        found = outputs[f"functions: {name}"]
        np.testing.assert_array_equal(found[~finite], np.where(np.isnan(exact), np.nan, np.inf)[~finite])
        ulps = np.abs(found[finite] - exact[finite]) / np.spacing(np.abs(exact[finite]).astype(FLOAT))
        assert ulps.max() <= allowed, f"{name}({WHOLE_RANGE[finite][ulps.argmax()]})"
    squashed = outputs["functions: tanh"]
    assert np.nanmax(np.abs(squashed)) == 1 and (np.abs(squashed[np.abs(WHOLE_RANGE) >= 10]) == 1).all()


def test_nan_reaches_exactly_the_results_that_depend_on_it(run):
    inputs, rng = random_inputs(PROGRAM, 2), np.random.default_rng(2)
    for array in inputs.values():
        if array.dtype == FLOAT:
            array.flat[rng.integers(array.size)] = np.nan
    outputs = run(inputs)
    expected = PROGRAM.run(inputs)
    for name, array in expected.items():
        np.testing.assert_array_equal(np.isnan(outputs[name]), np.isnan(array), err_msg=name)
    assert sum(np.isnan(array).any() for array in expected.values()) > len(expected) / 2


def test_wild_inputs_stay_in_bounds(run):
    """The sanitizers judge this: indices, casts and integer arithmetic are defined for every value."""
    inputs, rng = random_inputs(PROGRAM, 3), np.random.default_rng(3)
    for array in inputs.values():
        if array.dtype in (FLOAT, INT):
            array[...] = rng.choice(WILD_FLOATS if array.dtype == FLOAT else WILD_INTEGERS, array.shape)
    outputs, expected = run(inputs), PROGRAM.run(inputs)
    for name in ("layouts: embedded", "layouts: gathered", "reductions: argmax", "integers: sum"):
        np.testing.assert_array_equal(outputs[name], expected[name], err_msg=name)
