"""A robot's whole controller against its bare network, both in C, on one thread.

    POLICYPORT_CORPUS=... python benchmarks/controller_speed.py

The two take turns in short bursts, and each one's figure is its best burst, as in c_speed.py.
"""

import json
import os
import tempfile
from pathlib import Path

from c_speed import figure, print_table, processor, race
from c_speed_contenders import Contenders, Timer

import policyport
from policyport.contract.manifest import Manifest

GOAL = 1.2


def measure(folder, scratch, timer):
    case = json.loads((folder / "case.json").read_text())
    source, whole, bare = folder / case["checkpoint"], scratch / "whole", scratch / "bare"
    policyport.export(source, whole, to=["c"], controller=folder / case["options"]["controller"])
    width = Manifest.from_json(policyport.inspect(whole)).controller.width
    policyport.export(source, bare, to=["c"], obs_shape=(width,))
    times = race({bundle: Contenders(bundle, timer).ours() for bundle in (whole, bare)}, 200)
    ratio = times[whole] / times[bare]
    return [
        folder.name,
        f"**{ratio:.2f}×**{', missed' * (ratio > GOAL)}",
        figure(times[whole]),
        figure(times[bare]),
    ]


def main():
    cases = sorted(Path(os.environ["POLICYPORT_CORPUS"], "controllers").iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        timer = Timer(Path(scratch))
        rows = [measure(folder, Path(scratch, folder.name), timer) for folder in cases]
    print(f"Microseconds per step, on one thread of {processor()}. The goal is at most {GOAL}×.\n")
    print_table(["Controller", "Against its network", "Whole", "Network"], rows)


if __name__ == "__main__":
    main()
