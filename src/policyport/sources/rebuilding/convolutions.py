"""Convolutional layers, from their tensors and the options that those do not show."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from policyport.contract import spaces
from policyport.contract.errors import as_input_error
from policyport.contract.settings import OBSERVATION_GROUPS, flag
from policyport.contract.spaces import KeyPath, Space
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.layers import activation, norm
from policyport.sources.rebuilding.tensors import SavedTensors

_POOLS = {"none": nn.Identity, "max": nn.AdaptiveMaxPool2d, "avg": nn.AdaptiveAvgPool2d}


def convolution(tensors: SavedTensors, **options: Any) -> nn.Conv2d:
    """Build a Conv2d, with the `options` that its weights do not show, such as the stride."""
    outputs, inputs, *kernel = tensors["weight"].take(4).shape
    with as_input_error(f"The config's options for {tensors.name} are not valid", "Correct them."):
        channels = inputs * options.get("groups", 1)
        layer = nn.Conv2d(channels, outputs, tuple(kernel), bias=bool(tensors["bias"]), **options)
    return tensors.fill(layer)


def encoder(tensors: SavedTensors, config: Config, space: Space, path: KeyPath) -> nn.Module:
    """Build the Sequential that takes the image at `path` of an observation to a vector.

    Each block is a convolution, any norm that the tensors show, an activation, and perhaps a pooling that
    halves. An option of `config` holds for all blocks, or is a list. Padding lets only the stride shrink.
    """
    layers, fix = nn.Sequential(), f"Give its channels, height and width, like {OBSERVATION_GROUPS}."
    with as_input_error(f"{tensors.name} in {tensors.origin} does not fit its observation", fix):
        image = torch.zeros(1, *spaces.leaves(space)[path].shape)
        for index in config["output_channels"].parts():
            block = {name: (x[index] if x.parts() else x).value() for name, x in config.parts().items() if x}
            layers.append(_padded(tensors[len(layers)], layers.eval()(image).shape[2:], block))
            if tensors[len(layers)]:
                layers.append(norm(tensors[len(layers)], axes=2))
            layers.append(activation(block.get("activation", "elu")))
            if flag(block.get("max_pool", False)):
                layers.append(nn.MaxPool2d(3, 2, 1))
        return layers.extend([_POOLS[config["global_pool"].value("none")](1), nn.Flatten()])


def _padded(tensors: SavedTensors, size: Sequence[int], options: dict[str, Any]) -> nn.Conv2d:
    stride, dilation = options.get("stride", 1), options.get("dilation", 1)
    if (padding := options.get("padding", "none")) == "none":
        return convolution(tensors, stride=stride, dilation=dilation)
    reach = dilation * (tensors["weight"].take(4).shape[-1] - 1) + 1
    margins = tuple((reach - stride - length % stride + 1) // 2 for length in size)
    return convolution(tensors, stride=stride, dilation=dilation, padding=margins, padding_mode=padding)
