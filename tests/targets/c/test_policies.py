"""One policy of each kind from the table, as a C program in each instruction set, against its framework."""

import subprocess

import numpy as np
import pytest

import policyport
from tests.policies import all_policies
from tests.support import assert_same_action, manifest_of
from tests.targets.c.toolchains import CORTEX_M4, HERE, TOOLCHAINS

KINDS = [
    "torchscript-lstm-in-buffers",
    "module-cnn-in-train-mode",
    "module-nested",
    "decision-transformer-past-its-context",
]
# test_parity.py runs the whole table in this machine's own instruction set.
CHOSEN = ["avx2-sanitized", "portable-sanitized", "avx512-simde", "neon-qemu"]
STEPS = 70  # more than a tile of the batched entry point


@pytest.fixture(scope="module", params=[pytest.param(x, marks=pytest.mark.xdist_group(x)) for x in KINDS])
def bundle(request, tmp_path_factory, c_compiler):
    folder = tmp_path_factory.mktemp("c")
    subject = all_policies()[request.param](folder)
    policyport.export(subject.source, folder / "bundle", to=["c"], **subject.options)
    return folder / "bundle"


def struct_of(tensors):
    """By the contract: plain arrays in the signature's order, naturally aligned, without the state."""
    kept = [x for x in tensors if x["role"] not in ("state", "next_state")]
    return np.dtype([(x["name"], x["dtype"], tuple(x["shape"])) for x in kept], align=True)


@pytest.mark.parametrize("name", CHOSEN)
def test_replays_the_trace(bundle, name, tmp_path):
    toolchain, trace = TOOLCHAINS[name], np.load(bundle / "trace.npz")
    sources = "-I", bundle / "c", bundle / "c/policy.c", HERE / "run_policy.c"
    executable = toolchain.build(tmp_path / "replay", *sources)
    given, returned = (struct_of(manifest_of(bundle)["signature"][side]) for side in ("inputs", "outputs"))
    starts = trace["episode_start"][:STEPS]
    steps = np.zeros(len(starts), [("start", "u1"), ("inputs", given)])
    steps["start"] = starts
    for tensor in given.names:
        steps["inputs"][tensor] = trace[tensor][:STEPS]
    singly, batched = np.frombuffer(toolchain.run(executable, steps.tobytes()), returned).reshape(2, -1)
    for tensor in returned.names:
        assert_same_action(singly[tensor], trace[tensor][:STEPS])
        assert_same_action(batched[tensor], trace[tensor][:STEPS])


def test_links_for_a_cortex_m4(bundle, tmp_path):
    (tmp_path / "main.c").write_text(
        '#include "policy.h"\n'
        "policy_inputs in; policy_state state; policy_outputs out;\n"
        "int main(void) { policy_act(&in, &state, &out); }\n"
    )
    firmware = CORTEX_M4.build(
        tmp_path / "firmware", "-I", bundle / "c", bundle / "c/policy.c", tmp_path / "main.c"
    )
    symbols = subprocess.check_output(["arm-none-eabi-nm", "--defined-only", firmware], text=True)
    assert "policy_act" in symbols and "malloc" not in symbols
