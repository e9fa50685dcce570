"""A robot's whole controller against its bare network, both in C, on one thread.

    POLICYPORT_CORPUS=... python benchmarks/controller_speed.py

The two take turns in short bursts, and each one's figure is its best burst in any of its copies.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from c_speed import figure, print_table, processor, race
from c_speed_contenders import Contenders, Timer

import policyport
from policyport.contract.manifest import Manifest

GOAL = 1.2
COPIES = 12  # of each library, since weights that nearly fill a cache are read faster from some pages


def measure(folder, scratch, timer):
    case = json.loads((folder / "case.json").read_text())
    source, whole, bare = folder / case["checkpoint"], scratch / "whole", scratch / "bare"
    policyport.export(source, whole, to=["c"], controller=folder / case["options"]["controller"])
    width = Manifest.from_json(policyport.inspect(whole)).controller.width
    policyport.export(source, bare, to=["c"], obs_shape=(width,))
    copies = {x: [shutil.copytree(x, f"{x}-{n}") for n in range(COPIES)] for x in (whole, bare)}
    times = race({x: Contenders(Path(x), timer).ours() for x in (*copies[whole], *copies[bare])}, 100)
    best = {bundle: min(times[copy] for copy in copies[bundle]) for bundle in copies}
    ratio = best[whole] / best[bare]
    missed = ", missed" if ratio > GOAL else ""
    return [folder.name, f"**{ratio:.2f}×**{missed}", figure(best[whole]), figure(best[bare])]


def main():
    cases = sorted(Path(os.environ["POLICYPORT_CORPUS"], "controllers").iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        timer = Timer(Path(scratch))
        rows = [measure(folder, Path(scratch, folder.name), timer) for folder in cases]
    print(f"Microseconds per step, on one thread of {processor()}. The goal is at most {GOAL}×.\n")
    print_table(["Controller", "Against its network", "Whole", "Network"], rows)


if __name__ == "__main__":
    main()
