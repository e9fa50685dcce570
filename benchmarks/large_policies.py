"""The time, the peak memory and the size of policy.c when a large policy goes to ONNX, TFLite and C.

    .venv/bin/python benchmarks/large_policies.py [--against OTHER/src] [MILLIONS ...]

Each export runs in a new process with an empty compile cache. The peak is that of the largest process, the
compiler included. `--against` times another checkout in the same run.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS, INPUTS, ACTIONS = 8, 64, 12


def export(millions, folder):
    from torch import nn

    import policyport

    width = round(math.sqrt(millions * 1e6 / LAYERS))
    hidden = (part for _ in range(LAYERS) for part in (nn.Linear(width, width), nn.ELU()))
    network = nn.Sequential(nn.Linear(INPUTS, width), nn.ELU(), *hidden, nn.Linear(width, ACTIONS))
    policyport.export(network, folder, obs_shape=(INPUTS,), to=["tflite", "c"])


def measure(millions, source=None):
    """Seconds, peak gigabytes, and the megabytes of policy.c."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"POLICYPORT_CACHE": f"{folder}/cache"} | ({"PYTHONPATH": source} if source else {})
        command = [sys.executable, __file__, "--into", f"{folder}/out", str(millions)]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, env=os.environ | variables).pid, 0)
        assert status == 0, f"exporting {millions}M parameters failed"
        seconds = time.perf_counter() - start
        return seconds, usage.ru_maxrss * 1024 / 1e9, Path(folder, "out/c/policy.c").stat().st_size / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=int, default=[50, 250])
    parser.add_argument("--against", help="the src folder of another checkout")
    parser.add_argument("--into", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.into:
        export(arguments.millions[0], arguments.into)
        return
    print("| Parameters | Checkout | Time | Peak memory | policy.c |\n|---|---|---:|---:|---:|")
    for millions in arguments.millions:
        for source in dict.fromkeys([None, arguments.against]):
            seconds, peak, size = measure(millions, source)
            cells = f"{seconds:.0f} s | {peak:.2f} GB | {size:.2f} MB"
            print(f"| {millions}M | {'other' if source else 'this'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
