"""Convolutions in floats: as a matrix product, by Winograd's method, or channel by channel."""

import math
from collections.abc import Sequence
from dataclasses import replace

from policyport.graph.primitives import nhwc_pads
from policyport.graph.program import Value
from policyport.targets.c import products, text, winograd
from policyport.targets.c.body import Body, describe
from policyport.targets.c.elementwise import load, store
from policyport.targets.c.fusion import Group
from policyport.targets.c.layout import padded
from policyport.targets.c.views import View


def conv2d(body: Body, group: Group) -> View:
    filters, groups = group.first.inputs[1], group.first.attrs["groups"]
    if filters.const is not None and 1 < groups == filters.shape[0] and filters.shape[3] == 1:
        return _depthwise(body, group)
    tiling = winograd.tiling_of(group.first)
    return winograd.conv2d(body, group, tiling) if tiling else _as_product(body, group)


def _as_product(body: Body, group: Group) -> View:
    filters, groups = group.first.inputs[1], group.first.attrs["groups"]
    (count, *window), x = filters.shape, padded_images(body, group)
    corners, taps = windows(group, x)
    order = sorted(range(3), key=lambda axis: -taps.strides[axis])  # walk the window as it lies in memory
    bias, (weights, stride) = products.bias_of(body, group), _filters(body, filters, groups, order)
    result, columns = body.new(group.output.shape), count // groups
    at = text.counters([groups])

    def of_group(view: View, step: int) -> str:
        return body.pointer(replace(view, strides=(step,)), at)

    pointers = [of_group(result, columns), of_group(x, window[2] * x.strides[3]), body.pointer(weights, at)]
    pointers.append(of_group(bias, columns) if bias else "NULL")
    fields = products.gemm_fields(group, corners, taps.axes(order), columns, stride)
    products.add_products(body, group, "gemm", fields, pointers, (groups,))
    return result


def _filters(body: Body, filters: Value, groups: int, order: Sequence[int]) -> tuple[View, int | str]:
    """Return a matrix [depth, columns] for each group, and the distance between its rows."""
    split = (groups, filters.shape[0] // groups, *filters.shape[1:])
    axes = (0, *(2 + axis for axis in order), 1)
    if filters.const is not None:
        matrices = filters.const.reshape(split).transpose(axes).reshape(groups, -1, split[1])
        return products.packed(body, filters, matrices), products.PACKED
    view = body.view(filters).reshape(split)
    assert view is not None  # splitting an axis moves nothing
    return body.contiguous(view.axes(axes)), split[1]


def _depthwise(body: Body, group: Group) -> View:
    """Compute a vector of channels at a time, since each has a filter of its own."""
    body.kernels.add("product.h")
    (images, filters), shape = group.first.inputs, group.first.output.shape
    assert filters.const is not None
    weights = body.weights(filters, filters.const[..., 0].transpose(1, 2, 0), describe(filters))
    weights = products.widened(body, weights) if weights.dtype == text.HALF_BITS else weights
    body.dense(images)  # so that the channels are consecutive
    x, bias, y = padded_images(body, group), products.bias_of(body, group), body.new(group.output.shape)
    corners, taps = windows(group, x)
    window, at, tap = taps.shape[:2], text.counters(shape[:3]), text.counters(taps.shape[:2], "k")
    pixels = replace(x, shape=(*shape[:3], *window, shape[3]), strides=(*corners.strides, *taps.strides))
    product = f"total = pp_fma({load(body, pixels, at + tap)}, {load(body, weights, tap)}, total);"
    result = f"pp_activated(total, {products.activation_field(group)})"
    lines = [
        f"pp_vec total = {load(body, bias.flat(), []) if bias else 'pp_splat(0.0f)'};",
        *text.window_loops(window, [product]),
        store(body, View.whole(y.buffer, shape), at, result),
    ]
    body.add_vector_loops(group.remark, shape, lines, math.prod(window))
    return y


def padded_images(body: Body, group: Group) -> View:
    return padded(body, body.view(group.first.inputs[0]), nhwc_pads(group.first.attrs["pads"]), 0)


def windows(group: Group, images: View) -> tuple[View, View]:
    """Give the corner of each of a convolution's windows, and the taps of the first."""
    convolution, attrs = group.first, group.first.attrs
    corners = images.axes((0, 1, 2)).slice((0, 0, 0), convolution.output.shape[:3], (1, *attrs["strides"]))
    taps = images.axes((1, 2, 3)).slice((0, 0, 0), convolution.inputs[1].shape[1:], (*attrs["dilations"], 1))
    return corners, taps
