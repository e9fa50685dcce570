"""Each kind of TFLite file in old runtimes, one of which the Android module depends on."""

import re

import pytest

from policyport.targets import tflite
from tests.conftest import ROOT
from tests.graph.programs import assert_agree, random_control_flow
from tests.targets.c.programs import program_of, random_inputs
from tests.targets.c.test_lower_precision import float16, int8, wide
from tests.targets.engines import run_client

pytestmark = pytest.mark.consumers

CLIENTS = {
    "tflite-runtime-2.14": "tflite_runtime_client",
    "litert-1.0.1": "litert_client",
    "litert-1.4.0": "litert_client",
}
KINDS = {
    "branches and loops": lambda: random_control_flow(3),
    "float16": lambda: program_of(float16),
    "int8 weights": lambda: program_of(wide),
    "int8": lambda: program_of(int8),
}


@pytest.mark.parametrize("runtime", CLIENTS)
@pytest.mark.parametrize("kind", KINDS)
def test_runs_or_is_refused(kind, runtime, side_python, tmp_path):
    feeds = random_inputs(program := KINDS[kind](), 0)
    tflite.write_program(program, tmp_path, "all")
    arguments = side_python(runtime), CLIENTS[runtime], tmp_path / "all.tflite", feeds, tmp_path
    if (kind, runtime) == ("int8", "tflite-runtime-2.14"):
        with pytest.raises(AssertionError, match="'FULLY_CONNECTED' version '12'"):
            run_client(*arguments)
    else:
        actual = run_client(*arguments)[0]
        for name, expected in program.run(feeds).items():
            share = 0.03 if kind == "int8" else 1e-5  # only int8 rounds its inputs, to bytes
            assert_agree({name: actual[name]}, {name: expected}, atol=share * max(1, abs(expected).max()))


def test_the_android_module_depends_on_a_release_that_was_tried():
    gradle = (ROOT / "src/policyport/packaging/android/templates/build.gradle.kts").read_text()
    series = re.search(r"litert:litert:(\d+\.\d+\.)", gradle)[1]
    assert any(runtime.startswith(f"litert-{series}") for runtime in CLIENTS)
