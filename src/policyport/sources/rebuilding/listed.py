"""A Sequential that a config lists layer by layer, as widths or as `{kind: options}`."""

from collections.abc import Sequence

from torch import nn

from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.convolutions import convolution
from policyport.sources.rebuilding.layers import activations, linear
from policyport.sources.rebuilding.run import Run
from policyport.sources.rebuilding.tensors import SavedTensors


def listed_layers(run: Run, tensors: SavedTensors, config: Config, names: Sequence[str]) -> nn.Sequential:
    """Each layer but `flatten` has its activation from `names`, which takes a place unless it is none."""
    layers, stated = nn.Sequential(), list(config.parts().values())
    for layer, after in zip(stated, activations(names, len(stated)), strict=True):
        kind, options = next(iter(layer.parts().items()), (str(layer.value()), layer))
        if kind.lower() == "flatten":
            start, end = options.first("start_dim", "0"), options.first("end_dim", "1")
            layers.append(nn.Flatten(start.get(int, 1), end.get(int, -1)))
            continue
        place = tensors[len(layers)]
        layers.append(
            _convolution(place, options) if kind.lower() == "conv2d" else _linear(run, place, options)
        )
        layers.extend([after] * (not isinstance(after, nn.Identity)))
    return layers


def _linear(run: Run, tensors: SavedTensors, options: Config) -> nn.Linear:
    layer = linear(tensors)
    width = options.first("out_features", "features", "0") or options
    if not isinstance(width.value(), str):  # a name, such as ACTIONS
        run.expect(width, int, layer.out_features)
    return layer


def _convolution(tensors: SavedTensors, options: Config) -> nn.Conv2d:
    """As a list, the options are the channels, the kernel, the stride and the padding."""
    stride, padding = options.first("stride", "strides", "2").value(1), options.first("padding", "3").value(0)
    others = {name: options[name].value() for name in ("dilation", "groups", "padding_mode") if options[name]}
    return convolution(
        tensors, stride=stride, padding=padding.lower() if isinstance(padding, str) else padding, **others
    )
