"""Winograd's convolution against numpy's direct one, in every instruction set."""

import numpy as np
import pytest

from policyport.targets.c import winograd
from tests.targets.c.programs import by_winograd, program_of, random_inputs
from tests.targets.c.toolchains import TOOLCHAINS, program_runner

PROGRAM = program_of(by_winograd)


@pytest.mark.parametrize("name", TOOLCHAINS)
def test_agrees_with_numpy(name, tmp_path, monkeypatch):
    monkeypatch.setattr(winograd, "SMALLEST", 0)
    run, inputs = program_runner(PROGRAM, TOOLCHAINS[name], tmp_path), random_inputs(PROGRAM, 0)
    assert (tmp_path / "policy.c").read_text().count("const policy_convolution shape") == len(PROGRAM.outputs)
    outputs = run(inputs)
    for output, expected in PROGRAM.run(inputs).items():
        np.testing.assert_allclose(outputs[output], expected, rtol=1e-5, atol=1e-5, err_msg=output)
