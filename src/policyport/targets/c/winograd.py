"""Convolutions by Winograd's method: which ones gain by it, and how their images and filters are laid out."""

import math
from dataclasses import dataclass

import numpy as np

from policyport.graph.primitives import nhwc_pads
from policyport.graph.program import Node, multiplications
from policyport.graph.weights import Float16Weights
from policyport.targets.c import products
from policyport.targets.c.body import MOST_LANES, Body, describe
from policyport.targets.c.fusion import Group
from policyport.targets.c.layout import padded
from policyport.targets.c.views import View

SMALLEST = 2**24  # multiplications. Smaller networks run on devices, which lack the scratch space.
_POINTS, _WIDEST_STRIP, _CHANNELS_AT_ONCE = 6, 32, 32  # as in winograd.h
_TILES_AT_ONCE = 24
_FILTER_COST, _TILE_COST = 100, 250  # of evaluating a filter and interpolating a tile, in multiplications


@dataclass(frozen=True)
class Tiling:
    """With a stride, each block of pixels counts as one with more channels. So 7x7 by 2 becomes 4x4 by 1."""

    stride: int
    taps: int
    channels: int
    tile: tuple[int, int]
    tiles: int


def tiling_of(convolution: Node) -> Tiling | None:
    """Choose the tiles, or return None where the method does not apply or saves too little."""
    filters, attrs = convolution.inputs[1], convolution.attrs
    (columns, *window, channels), stride = filters.shape, attrs["strides"][0]
    taps, channels = math.ceil(window[0] / stride), channels * stride**2
    is_square = window[0] == window[1] and attrs["strides"][1] == stride
    is_plain = filters.const is not None and {*attrs["dilations"], attrs["groups"]} == {1}
    if not (is_square and is_plain and taps in (3, 4) and columns % _WIDEST_STRIP == 0):
        return None
    images, height, width, _ = convolution.output.shape

    def best_side(length: int) -> int:
        sides = range(_POINTS + 1 - taps, 2, -1)
        return min(sides, key=lambda side: math.ceil(length / side) * (side + taps - 1))

    tile = best_side(height), best_side(width)
    tiles = images * math.ceil(height / tile[0]) * math.ceil(width / tile[1])
    points = math.prod(side + taps - 1 for side in tile)
    cost = (tiles * (points * channels + _TILE_COST) + _FILTER_COST * channels) * columns
    direct = multiplications(convolution)
    return (
        Tiling(stride, taps, channels, tile, tiles) if direct >= SMALLEST and cost < 0.75 * direct else None
    )


def conv2d(body: Body, group: Group, tiling: Tiling) -> View:
    node, filters = group.first, group.first.inputs[1]
    assert filters.const is not None
    if tiling.stride == 1:
        x, ((top, _), (left, _)) = body.dense(node.inputs[0]), node.attrs["pads"]
    else:
        x, top, left = _images_in_blocks(body, node, tiling), 0, 0
    bias = products.bias_of(body, group)
    weights = body.weights(filters, _strips(filters.const, tiling), f"{describe(filters)}, in strips")
    y, tiles = body.new(group.output.shape), min(tiling.tiles, _TILES_AT_ONCE)
    chunks = math.ceil(tiling.channels / _CHANNELS_AT_ONCE)
    zeros_and_filters = _CHANNELS_AT_ONCE * (chunks + _POINTS * _WIDEST_STRIP)
    inputs_and_sums = _POINTS**2 * (chunks * (tiles * _CHANNELS_AT_ONCE + 16) + tiles * _WIDEST_STRIP + 16)
    scratch = body.new((zeros_and_filters + inputs_and_sums,))
    kinds = [products.type_field(isinstance(filters, Float16Weights)), products.activation_field(group)]
    fields = [*x.shape, top, left, *node.output.shape[1:], tiling.taps, *tiling.tile, tiles, *kinds]
    pointers = [body.pointer(view) for view in (y, x, weights, bias, scratch)]
    products.add_products(body, group, "winograd", fields, pointers, scratch=scratch)
    return y


def _images_in_blocks(body: Body, convolution: Node, tiling: Tiling) -> View:
    """Pad or crop the images to just what the results need, and make a pixel of each block."""
    x, stride = body.view(convolution.inputs[0]), tiling.stride
    down, across = (size + tiling.taps - 1 for size in convolution.output.shape[1:3])
    needed = down * stride, across * stride
    axes = zip(convolution.attrs["pads"], x.shape[1:3], needed, strict=True)
    pads = tuple((before, max(wanted - before - size, 0)) for (before, _), size, wanted in axes)
    x = padded(body, x, nhwc_pads(pads), 0).slice((0, 0, 0, 0), (x.shape[0], *needed, x.shape[3]))
    split = x.reshape((x.shape[0], down, stride, across, stride, x.shape[3]))
    assert split is not None  # splitting an axis moves nothing
    blocks = body.copied(split.axes((0, 1, 3, 2, 4, 5)))
    return View.whole(blocks.buffer, (x.shape[0], down, across, tiling.channels))


def _strips(filters: np.ndarray, tiling: Tiling) -> np.ndarray:
    """Lay the filters out as [columns / 16][channel][tap][16], with zeros to fill their last blocks."""
    spare = (0, tiling.taps * tiling.stride - filters.shape[1])
    filled = np.pad(filters, ((0, 0), spare, spare, (0, 0)))
    split = filled.reshape(-1, MOST_LANES, *[tiling.taps, tiling.stride] * 2, filters.shape[3])
    return split.transpose(0, 3, 5, 6, 2, 4, 1)
