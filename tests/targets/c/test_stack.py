"""`policy_act` and `_run` keep their workspace on the stack only where that has room."""

import subprocess

import pytest

from policyport import targets
from tests.targets.c import graphs
from tests.targets.c.toolchains import CORTEX_M4, Toolchain

HOST = Toolchain("gcc", ("-std=c99", "-O1"))
CALLS = {"act": "policy_act(&in, NULL, &out)", "run": "policy_run(&in, &out)"}
CALLS_WITH = {"act": "policy_act_with(&in, NULL, &out, space)", "run": "policy_run_with(&in, &out, space)"}
MAIN = """#include "policy.h"
policy_inputs in; policy_outputs out; char space[POLICY_WORKSPACE_BYTES];
int main(void) { %s; return 0; }
"""


@pytest.fixture(scope="module", params=CALLS)
def entry(request):
    return request.param


@pytest.fixture(scope="module")
def build(entry, tmp_path_factory):
    """Builds a program around a call of a policy whose workspace is 4 kB or more."""
    folder, graph = tmp_path_factory.mktemp("stack") / "c", graphs.feed_forward(width=1024, depth=1)
    if entry == "act":
        graphs.write(graph, folder.parent)
    else:
        targets.write_program("c", graph.program(1), folder, "policy")

    def build(toolchain, call, *flags):
        (folder / "main.c").write_text(MAIN % call)
        return toolchain.build(folder / "main", *flags, folder / "main.c", folder / "policy.c")

    return build


def test_a_device_refuses_a_large_workspace_and_says_what_to_do(entry, build):
    with pytest.raises(AssertionError, match=rf"Call policy_{entry}_with.*-DPOLICY_STACK_BYTES=\d+"):
        build(CORTEX_M4, CALLS[entry])


@pytest.mark.slow
def test_a_device_takes_the_callers_buffer_or_word(entry, build):
    build(CORTEX_M4, CALLS_WITH[entry])
    build(CORTEX_M4, CALLS[entry], "-DPOLICY_STACK_BYTES=16384")


@pytest.mark.slow
def test_a_host_has_no_limit_but_the_callers(entry, build):
    symbols = subprocess.check_output(["nm", build(HOST, CALLS[entry])], text=True)
    assert f"policy_{entry}\n" in symbols and "workspace" not in symbols
    with pytest.raises(AssertionError, match="bytes of stack"):
        build(HOST, CALLS[entry], "-DPOLICY_STACK_BYTES=1024")
