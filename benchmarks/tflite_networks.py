"""The networks of tflite_speed.py. Run as a script, in litert-torch's environment, it converts them.

python benchmarks/tflite_networks.py FOLDER
"""

import sys
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn


def mlp(sizes, activation):
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]), torch.randn(1, sizes[0])


class Atari(nn.Module):
    def __init__(self, channels_last):
        super().__init__()
        self.channels_last = channels_last
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(
                nn.Conv2d(64, 64, 3),
                nn.ReLU(),
                nn.Flatten(),
                nn.Linear(3136, 512),
                nn.ReLU(),
                nn.Linear(512, 6),
            ),
        )

    def forward(self, frames):
        return self.layers((frames.permute(0, 3, 1, 2) if self.channels_last else frames).float() / 255)


def networks():
    """{name: (network, one observation with a batch axis)}, the same in every process."""
    torch.manual_seed(0)
    return {
        "17-64-64-6 tanh": mlp([17, 64, 64, 6], nn.Tanh),
        "17-256-256-6 ReLU": mlp([17, 256, 256, 6], nn.ReLU),
        "48-512-256-128-12 ELU": mlp([48, 512, 256, 128, 12], nn.ELU),
        "Atari CNN, 4×84×84": (Atari(False), torch.randint(256, (1, 4, 84, 84), dtype=torch.uint8)),
        "Atari CNN, 84×84×4": (Atari(True), torch.randint(256, (1, 84, 84, 4), dtype=torch.uint8)),
    }


if __name__ == "__main__":
    import litert_torch

    for index, (network, example) in enumerate(networks().values()):
        litert_torch.convert(network.eval(), (example,)).export(str(Path(sys.argv[1]) / f"{index}.tflite"))
