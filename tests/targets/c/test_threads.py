"""Threads change no bit of a result: those of Python's pool, and those that the manual shows."""

import gc
import multiprocessing
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from policyport.contract import spaces
from policyport.graph import ops
from policyport.graph.primitives import FLOAT
from policyport.graph.program import Program, Value
from policyport.runtime.hardware import Hardware
from policyport.runtime.runners import open_policy
from policyport.targets.c import tasks, winograd
from tests.targets.c import graphs, programs
from tests.targets.c.test_lower_precision import int8
from tests.targets.c.toolchains import SANITIZERS, Toolchain

pytestmark = pytest.mark.usefixtures("c_compiler")
MANUAL = Path(__file__).parents[3] / "docs/hardware.md"
READINGS = 26_000
OBSERVATIONS = {"obs": np.random.default_rng(0).standard_normal((3, READINGS)).astype(FLOAT)}


class FromOneObservation(programs.Maker):
    def __call__(self, *shape, dtype=FLOAT):
        part = ops.slice_axis(self.inputs["obs"], 1, 0, int(np.prod(shape)))
        return ops.reshape(part if dtype == FLOAT else ops.cast(ops.absolute(part) * 2, dtype), shape)


def written(folder, *families):
    """Writes a policy that shares every step it can. Gives its manifest and its program."""
    new = FromOneObservation(0)
    new.inputs["obs"] = Value((1, READINGS), FLOAT, name="obs")
    results = [ops.reshape(ops.cast(y, FLOAT), (1, -1)) for family in families for y in family(new).values()]
    program = Program(new.inputs, {"action": (action := ops.maximum(ops.concat(results, 1), -1e9))})
    graph = graphs.graph_of(spaces.box((READINGS,)), spaces.box(action.shape[1:]), {}, lambda x: [x])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "SMALLEST", 0)
        patch.setattr(tasks, "MULTIPLICATIONS_PER_TASK", 1)
        patch.setattr(tasks, "ELEMENTS_PER_TASK", 1)
        return graphs.write(replace(graph, reduced=program), folder), program


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    return folder, written(folder, programs.by_winograd)[0]


def test_any_number_of_threads_gives_the_same_bits(tmp_path):
    families = (programs.elementwise, programs.reductions, programs.matrix_products, programs.convolutions)
    families += (programs.layouts, programs.known_layers)
    manifest, program = written(tmp_path, *families, programs.one_row_products, programs.by_winograd, int8)
    # A task that ignored its part, and so did all of the step, would leave a variable unused.
    Toolchain("gcc", ("-std=c99", "-c")).build(tmp_path / "policy.o", tmp_path / "c/policy.c")
    alone = open_policy("c", tmp_path, manifest)(OBSERVATIONS)["action"]
    expected = program.run({"obs": OBSERVATIONS["obs"][:1]})["action"]
    in_floats = slice(
        -sum(y.size for y in programs.program_of(int8).outputs.values())
    )  # numpy rounds no inputs
    np.testing.assert_allclose(alone[0, in_floats], expected[0, in_floats], rtol=1e-5, atol=1e-5)
    for threads in (2, np.int64(3), 7):
        # Opened anew, so that no result of an earlier step lies in the workspace.
        run = open_policy("c", tmp_path, manifest, Hardware(threads))
        np.testing.assert_array_equal(run(OBSERVATIONS)["action"], alone)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads as Linux lists them")
def test_a_pool_serves_several_callers_and_a_fork_and_ends_with_its_policy(camera):
    def threads():
        return {task.name for task in Path("/proc/self/task").iterdir()}

    def check(_=None):
        np.testing.assert_array_equal(runners[0](OBSERVATIONS)["action"], alone)

    alone, before = open_policy("c", *camera)(OBSERVATIONS)["action"], threads()
    runners = [open_policy("c", *camera, Hardware(3))]
    workers = threads() - before
    assert len(workers) == 2
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(check, range(40)))
    (child := multiprocessing.get_context("fork").Process(target=check)).start()
    child.join(60)
    assert child.exitcode == 0
    runners.clear()
    gc.collect()
    assert len(threads() & workers) < 2  # Linux may still list the one that was joined last


MAIN = """
#include <string.h>

int main(void) {
    static policy_inputs in;
    static policy_outputs alone, together;
    for (size_t i = 0; i < sizeof in.obs / sizeof *in.obs; i++) in.obs[i] = (float)(i * 7919 % 100) / 50;
    return policy_act_with(&in, NULL, &alone, malloc(POLICY_WORKSPACE_BYTES)) || step(&in, NULL, &together) ||
           memcmp(&alone, &together, sizeof alone);
}
"""


@pytest.mark.parametrize(("library", "flag"), [("omp", "-fopenmp"), ("pthread", "-pthread")])
def test_the_manuals_parallel_for(library, flag, camera, tmp_path):
    blocks = re.findall(r"```c\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (parallel_for,), (step,) = ([x for x in blocks if word in x] for word in (library, "policy_act_on"))
    shutil.copytree(camera[0] / "c", tmp_path, dirs_exist_ok=True)
    (tmp_path / "main.c").write_text(f'#include <stdlib.h>\n#include "policy.h"\n{parallel_for}{step}{MAIN}')
    toolchain = Toolchain("gcc", ("-std=c99", "-O0", flag, *SANITIZERS))
    toolchain.run(toolchain.build(tmp_path / "main", tmp_path / "main.c", tmp_path / "policy.c"))
