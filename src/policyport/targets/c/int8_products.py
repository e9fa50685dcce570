"""Matrix products and convolutions with int8 weights: the input is rounded to bytes, and then multiplied."""

import math

import numpy as np

from policyport.graph.primitives import BYTE, FLOAT
from policyport.graph.weights import Int8Weights
from policyport.targets.c import convolutions, products
from policyport.targets.c.body import MOST_LANES, Body
from policyport.targets.c.fusion import Group
from policyport.targets.c.views import View, merge_axes

_QUAD, _STRIP = 4, 16  # as in gemm_int8.h
_RANGE_SIZE = 4  # as in quantize.h


def matmul(body: Body, group: Group) -> View:
    a = group.first.inputs[0]
    rows, ranges = _quantized(body, group, body.dense(a), a.shape[-1])
    return _product(body, group, rows.axes([0]), rows.axes([1]), ranges)


def conv2d(body: Body, group: Group) -> View:
    images = body.contiguous(convolutions.padded_images(body, group))
    flat, ranges = _quantized(body, group, images, math.prod(images.shape[1:]))
    rounded = flat.reshape(images.shape)
    assert rounded is not None  # splitting an axis moves nothing
    return _product(body, group, *convolutions.windows(group, rounded), ranges)


def _quantized(body: Body, group: Group, x: View, length: int) -> tuple[View, View]:
    """Round each run of `length` numbers in `x` to bytes. Gives those as rows, and the range of each."""
    body.kernels.add("gemm_int8.h")
    count, planes = x.size // length, _planes(group)
    # Whole vectors are written, and the last window's last quad may reach past its image.
    filled = body.new((planes * count, _filled(length + _QUAD - 1, MOST_LANES)), BYTE)
    rows = filled.slice((0, 0), (count, length))
    ranges = body.new((count, _RANGE_SIZE))
    is_never_negative = int(products.follows_relu(group.first.inputs[0]))
    sizes = f"{count}, {length}, {rows.strides[0]}, {planes}, {is_never_negative}"
    parameters = "uint8_t *bytes, float *ranges, const float *x"
    function = body.function("rounding", parameters, [f"pp_quantize(bytes, ranges, x, {sizes});"])
    pointers = ", ".join(body.pointer(view) for view in (rows, ranges, x))
    body.add(f"round {list(x.shape)} to bytes", [f"{function}({pointers});"])
    return rows, ranges


def _product(body: Body, group: Group, rows: View, depth: View, ranges: View) -> View:
    weights = group.first.inputs[1]
    assert isinstance(weights, Int8Weights)
    quads, run = _in_quads(depth)
    bias, y = products.bias_of(body, group), body.new(group.output.shape)
    planes = _planes(group)
    sizes = [rows.size // ranges.shape[0], planes, rows.buffer.size // planes, len(weights.scales)]
    fields = [products.axes_field(rows), products.axes_field(quads), *sizes, products.activation_field(group)]
    pointers = [body.pointer(view) for view in (y, rows, ranges, *_packed(body, weights, run), bias)]
    products.add_products(body, group, "gemm_int8", fields, pointers)
    return y


def _planes(group: Group) -> int:
    weights = group.first.inputs[1]
    return 2 if isinstance(weights, Int8Weights) and weights.wide_inputs else 1


def _in_quads(depth: View) -> tuple[View, int]:
    """Give `depth` with a last axis that counts quads, and how many consecutive inputs those cover."""
    (depth,) = merge_axes(depth)
    shape, strides = depth.shape, depth.strides
    if strides[-1] != 1:  # the taps of a single channel, which lie apart
        shape, strides = (*shape, 1), (*strides, 1)
    quads = (*shape[:-1], _filled(shape[-1], _QUAD) // _QUAD)
    return View(depth.buffer, quads, (*strides[:-1], _QUAD)), shape[-1]


def _packed(body: Body, weights: Int8Weights, run: int) -> tuple[View, View]:
    columns = len(weights.scales)
    spare = _filled(columns, _STRIP) - columns
    runs = np.pad(weights.integers.reshape(columns, -1, run), ((0, spare), (0, 0), (0, -run % _QUAD)))
    strips = runs.reshape(len(runs) // _STRIP, _STRIP, -1, _QUAD).swapaxes(1, 2)
    channels = np.array([np.pad(weights.scales, (0, spare)), runs.sum(axis=(1, 2))], FLOAT)
    name = f"{weights.name or 'weights'} {list(weights.shape)}"
    return body.constant(strips, f"{name}, int8"), body.constant(channels, f"{name}, scales and sums")


def _filled(count: int, multiple: int) -> int:
    return count + -count % multiple
