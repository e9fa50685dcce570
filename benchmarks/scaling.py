"""How the time and memory of an export to ONNX, TFLite, SavedModel and C grow with the policy.

    .venv/bin/python benchmarks/scaling.py

Each size is exported in a new process with an empty compile cache. "Over the floor" subtracts what a tiny
network of the same layers costs, which is mostly importing the frameworks.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

# Channels of the three convolutions, and the width of the dense layer.
SIZES = {"tiny": (4, 4, 4, 8), "Atari CNN": (32, 64, 64, 512), "10× Atari": (96, 192, 192, 1728)}


class Atari(nn.Sequential):
    def __init__(self, a, b, c, width):
        super().__init__(
            *(
                nn.Conv2d(4, a, 8, 4),
                nn.ReLU(),
                nn.Conv2d(a, b, 4, 2),
                nn.ReLU(),
                nn.Conv2d(b, c, 3),
                nn.ReLU(),
            ),
            *(nn.Flatten(), nn.Linear(49 * c, width), nn.ReLU(), nn.Linear(width, 6)),
        )

    def forward(self, frames):
        return super().forward(frames.permute(0, 3, 1, 2) / 255)


def export(size, folder):
    import policyport

    example = torch.zeros(84, 84, 4, dtype=torch.uint8)
    policyport.export(Atari(*SIZES[size]), folder, example=example, to=["tflite", "savedmodel", "c"])


def measure(size):
    """Seconds, and the peak megabytes of the largest process."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"POLICYPORT_CACHE": str(Path(folder, "cache"))}
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, __file__, size, f"{folder}/out"], env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, f"exporting {size} failed"
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    rows = {
        size: (sum(w.numel() for w in Atari(*SIZES[size]).parameters()), *measure(size)) for size in SIZES
    }
    print("| Policy | Parameters | Time | Peak memory |\n|---|---|---|---|")
    for size, (parameters, seconds, megabytes) in rows.items():
        print(f"| {size} | {parameters:,} | {seconds:.1f} s | {megabytes:,.0f} MB |")
    columns = list(zip(*rows.values(), strict=True))
    print("| Growth | " + " | ".join(f"{large / small:.1f}×" for _, small, large in columns) + " |")
    growth = (f"{(large - floor) / (small - floor):.1f}×" for floor, small, large in columns)
    print("| Growth over the floor | " + " | ".join(growth) + " |")


if __name__ == "__main__":
    export(*sys.argv[1:]) if sys.argv[1:] else main()
