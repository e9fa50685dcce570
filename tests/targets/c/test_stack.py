"""`policy_act` and `_run` keep their workspace on the stack only where that has room."""

import subprocess
from dataclasses import replace

import pytest

from policyport import targets
from tests.targets.c import graphs
from tests.targets.c.toolchains import CORTEX_M4, Toolchain

pytestmark = pytest.mark.slow

HOST = Toolchain("gcc", ("-std=c99", "-O1"))
CORTEX_M0 = replace(CORTEX_M4, flags=(*CORTEX_M4.flags, "-mcpu=cortex-m0", "-mfloat-abi=soft"))
CALLS = {"act": "policy_act(in, NULL, out)", "run": "policy_run(in, out)"}
ONE_CALL = "policy_inputs in[1]; policy_outputs out[1]; int main(void) { CALL; return 0; }"
# Each thread's result must stay what it was alone.
TWO_THREADS = """
#include <pthread.h>
#include <string.h>

static policy_inputs given[2] = {{{1, 2, 3, 4, 5}}, {{-5, 1, 0, 2, 9}}};
static policy_outputs alone[2];

static void step(const policy_inputs *in, policy_outputs *out) { CALL; }

static void *repeat(void *in) {
    for (int i = 0; i < 20000; i++) {
        policy_outputs out;
        step(in, &out);
        if (memcmp(&out, &alone[(policy_inputs *)in - given], sizeof out)) return in;
    }
    return NULL;
}

int main(void) {
    pthread_t other;
    void *theirs, *ours;
    for (int i = 0; i < 2; i++) step(&given[i], &alone[i]);
    pthread_create(&other, NULL, repeat, &given[1]);
    ours = repeat(&given[0]);
    pthread_join(other, &theirs);
    return ours || theirs;
}
"""


@pytest.fixture(scope="module", params=CALLS)
def build(request, tmp_path_factory):
    """Builds a program around a call of a policy whose workspace is 4 kB or more."""
    folder, graph = tmp_path_factory.mktemp("stack") / "c", graphs.feed_forward(width=1024, depth=1)
    if request.param == "act":
        graphs.write(graph, folder.parent)
    else:
        targets.write_program("c", graph.program(1), folder, "policy")

    def build(toolchain, main, *flags):
        (folder / "main.c").write_text(f'#include "policy.h"\n{main.replace("CALL", CALLS[request.param])}\n')
        return toolchain.build(folder / "main", *flags, folder / "main.c", folder / "policy.c")

    return build


def has_static_workspace(program):
    return "workspace" in subprocess.check_output(["nm", program], text=True)


def test_a_device_keeps_a_large_workspace_off_its_stack(build):
    assert has_static_workspace(build(CORTEX_M4, ONE_CALL))
    assert not has_static_workspace(build(CORTEX_M4, ONE_CALL, "-DPOLICY_STACK_BYTES=16384"))


def test_without_atomics_no_call_can_share_a_workspace(build):
    assert not has_static_workspace(build(CORTEX_M0, ONE_CALL, "-DPOLICY_STACK_BYTES=16384"))
    assert not has_static_workspace(build(CORTEX_M0, "int main(void) { return 0; }", "-Wl,--no-gc-sections"))
    with pytest.raises(AssertionError, match=r"no_atomics_so_call_policy_(act|run)_with. undeclared"):
        build(CORTEX_M0, ONE_CALL)


def test_a_host_has_no_limit_but_the_callers(build):
    assert not has_static_workspace(build(HOST, ONE_CALL))
    assert has_static_workspace(build(HOST, ONE_CALL, "-DPOLICY_STACK_BYTES=1024"))


def test_two_threads_never_share_the_static_workspace(build):
    program = build(HOST, TWO_THREADS, "-DPOLICY_STACK_BYTES=1024", "-pthread")
    assert subprocess.run([program], check=False).returncode == 0
