"""The kinds of network that a robot arm's policy is made of, each with the shape of its observation."""

from itertools import pairwise

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.layers = nn.Sequential(
            *normalized_convolution(before, after, 3, stride),
            nn.ReLU(),
            *normalized_convolution(after, after, 3),
        )
        self.shortcut = nn.Sequential(
            *(normalized_convolution(before, after, 1, stride) if stride > 1 else ())
        )

    def forward(self, x):
        return (self.layers(x) + self.shortcut(x)).relu()


def normalized_convolution(before, after, size, stride=1):
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


def resnet18(outputs=14):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Residual(before, after, after // before) for before, after in pairwise(widths)]
    stem = (*normalized_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, outputs))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True) for _ in range(4)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(256, 14)

    def forward(self, tokens):
        return self.head(self.layers(tokens).mean(1))


class UNetBlocks(nn.Module):
    def __init__(self):
        super().__init__()

        def convolution():
            return nn.Conv1d(256, 256, 5, padding=2), nn.GroupNorm(8, 256), nn.Mish()

        self.blocks = nn.ModuleList(nn.Sequential(*convolution(), *convolution()) for _ in range(6))
        self.head = nn.Conv1d(256, 2, 1)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).flatten(1)


def separable_blocks():
    """As in MobileNet: each depthwise convolution stands between two pointwise ones."""

    def block():
        depthwise = nn.Conv2d(192, 192, 3, padding=1, groups=192)
        return nn.Conv2d(32, 192, 1), nn.ReLU(), depthwise, nn.ReLU(), nn.Conv2d(192, 32, 1)

    return nn.Sequential(*block(), *block(), *block(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def networks():
    torch.manual_seed(0)
    return {
        "ResNet-18": (resnet18().eval(), (3, 192, 256)),
        "Transformer": (Encoder().eval(), (200, 256)),
        "U-Net blocks": (UNetBlocks().eval(), (256, 16)),
        "Depthwise blocks": (separable_blocks().eval(), (32, 28, 28)),
    }
