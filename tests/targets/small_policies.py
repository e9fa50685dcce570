"""Small policies of the kinds that the TensorFlow formats' own tests need. Each is exported once."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

import policyport


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, obs, state):
        y, state = self.lstm(obs[:, None], tuple(part[None] for part in state))
        return self.head(y[:, 0]), tuple(part[0] for part in state)


class Pixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 4, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)),
        )

    def forward(self, obs):
        return self.layers(obs.permute(0, 3, 1, 2) / 255)


def _mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


_VECTOR, _MEMORY = np.zeros(4, np.float32), np.zeros(8, np.float32)
KINDS = {
    "mlp": (_mlp, {"example": _VECTOR, "head": "argmax"}),
    "cnn": (Pixels, {"example": np.zeros((12, 12, 3), np.uint8)}),
    "lstm": (Recurrent, {"example": _VECTOR, "example_state": (_MEMORY, _MEMORY), "head": "tanh"}),
    "renamed": (_mlp, {"example": _VECTOR, "rename": {"obs": "s_t", "action": "Q(s_t, a)"}, "batch": 4}),
}


@cache
def bundle(kind: str, target: str, base: Path) -> Path:
    make, options = KINDS[kind]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        policyport.export(make().eval(), base / f"{kind}-{target}", to=[target], **options)
    return base / f"{kind}-{target}"
