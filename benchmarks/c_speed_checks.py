"""What refusing bad readings adds to a 256-256 step in C.

    python benchmarks/c_speed_checks.py

Each policy is written twice: as `policy_act_with`, and as a bare program that checks nothing. The two take
turns as in c_speed.py. Where the weights land in the caches matters more than the checks do, so each is
loaded several times, and its best counts. With valgrind, callgrind also counts their instructions, which a
busy machine cannot disturb. It has no AVX-512, so it counts the AVX2 kernels.
"""

import ctypes
import re
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from c_speed import figure, print_table, processor, race

import policyport
from policyport.bundle.reading import open_bundle
from policyport.runtime.c.compiler import find_compiler
from policyport.targets import write_program
from policyport.targets.base import PolicyGraph
from policyport.targets.onnx import read_graph

GOAL = 0.05
VARIED, COUNTED, COPIES, ROUNDS = 64, 640, 16, 30
# The inputs, the head, and the share of the readings that are infinite.
POLICIES = {
    "17-256-256-6": (17, None, 0),
    "17-256-256-6, argmax": (17, "argmax", 0),
    "376-256-256-6": (376, None, 0),
    "360-256-256-6, a lidar with infinite readings": (360, "argmax", 0.2),
}
LOOPS = """
#include <stdlib.h>
#include "bare.h"
#include "c/policy.h"

static const float readings[] = {READINGS};
static char workspace[POLICY_WORKSPACE_BYTES + BARE_WORKSPACE_BYTES];

int checked(size_t count) {
    policy_outputs out;
    int status = 0;
    for (size_t i = 0; i < count; i++)
        status |= policy_act_with((const policy_inputs *)readings + i % VARIED, NULL, &out, workspace);
    return status;
}

int bare(size_t count) {
    bare_outputs out;
    for (size_t i = 0; i < count; i++)
        bare_run_with((const bare_inputs *)readings + i % VARIED, &out, workspace);
    return 0;
}

int main(int argc, char **argv) { return checked(atoi(argv[1])) + bare(atoi(argv[1])); }
"""


def write_both(folder, inputs, head, infinite):
    torch.manual_seed(0)
    layers = [torch.nn.Hardtanh(-10, 10)] if infinite else []
    layers += [torch.nn.Linear(inputs, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU()]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(256, 6))
    policyport.export(network, folder, obs_shape=(inputs,), head=head, to="c")
    with open_bundle(folder) as bundle:
        graph = PolicyGraph(read_graph(folder / "policy.onnx"), bundle.manifest)
    write_program("c", graph.one_row(), folder, "bare")
    rng = np.random.default_rng(0)
    numbers = ("1 / 0.0f" if rng.random() < infinite else str(x) for x in rng.normal(size=VARIED * inputs))
    (folder / "loops.c").write_text(LOOPS.replace("READINGS", ",".join(numbers)))


def build(folder, name, *flags):
    sources = (folder / source for source in ("loops.c", "bare.c", "c/policy.c"))
    command = [*find_compiler(), "-O2", f"-DVARIED={VARIED}", *flags, *sources, "-lm", "-o", folder / name]
    subprocess.run(command, check=True)
    return folder / name


def times(folder):
    built = build(folder, "loops.so", "-march=native", "-shared", "-fPIC")
    libraries = [ctypes.CDLL(shutil.copy(built, f"{built}.{copy}")) for copy in range(COPIES)]
    if libraries[0].checked(ctypes.c_size_t(VARIED)):
        raise SystemExit("A step was refused, so its time would mean nothing.")

    def run(name, library, count):
        library[name](ctypes.c_size_t(count))

    names = ("checked", "bare")
    best = race({(name, x): partial(run, name, x) for x in libraries for name in names}, ROUNDS)
    return {name: min(best[name, library] for library in libraries) for name in names}


def instructions(folder):
    program, counts = build(folder, "loops", "-mavx2", "-mfma"), {}
    for name, entry in (("checked", "policy_act_with"), ("bare", "bare_run_with")):
        options = ("--tool=callgrind", f"--toggle-collect={entry}", f"--callgrind-out-file={folder / name}")
        subprocess.run(["valgrind", *options, program, str(COUNTED)], check=True, capture_output=True)
        counts[name] = int(re.search(r"^summary: (\d+)", (folder / name).read_text(), re.M)[1]) / COUNTED
    return counts


def cells(costs):
    added = costs["checked"] / costs["bare"] - 1
    return [
        figure(costs["bare"]),
        figure(costs["checked"]),
        f"{added:+.1%}{', missed' if added > GOAL else ''}",
    ]


def main():
    rows = []
    for name, shape in POLICIES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "bundle"
            write_both(folder, *shape)
            counted = cells(instructions(folder)) if shutil.which("valgrind") else ["", "", ""]
            rows.append([name, *cells(times(folder)), *counted])
    print(f"One step on {processor()}. The goal is at most {GOAL:.0%} more.\n")
    print_table(["Policy", "Bare, µs", "Checked", "Added", "Bare, instructions", "Checked", "Added"], rows)


if __name__ == "__main__":
    main()
