"""Convolution, pooling and resizing. Each goes to NHWC and back; the layout pass cancels the round trips."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from policyport.graph import ops
from policyport.graph.lower.registry import expect, ints, rule, static
from policyport.graph.lower.shapes import unsqueeze
from policyport.graph.primitives import FLOAT, NO_PADS
from policyport.graph.program import Value


@dataclass(frozen=True)
class _Axis:
    """The way in which a window moves along one spatial axis."""

    size: int
    window: int
    stride: int
    dilation: int
    pads: tuple[int, int]
    ceil_mode: int = 0

    @property
    def extent(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        steps = (self.size + sum(self.pads) - self.extent) / self.stride
        if self.ceil_mode:  # but the last window has to start inside the image or its front padding
            return min(math.ceil(steps) + 1, math.ceil((self.size + self.pads[0]) / self.stride))
        return math.floor(steps) + 1

    @property
    def covered(self) -> tuple[int, int]:
        """Return the padding, with what `ceil_mode` lets the last window overhang."""
        reach = (self.count - 1) * self.stride + self.extent - self.size - self.pads[0]
        return self.pads[0], max(self.pads[1], reach)


def _shared_out(total: int, auto_pad: str) -> tuple[int, int]:
    front = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return front, total - front


def _axes(
    x: Value,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[_Axis]:
    axes, rank = [], x.rank - 2
    for at, (size, window) in enumerate(zip(x.shape[2:], kernel_shape, strict=True)):
        stride, dilation = strides[at] if strides else 1, dilations[at] if dilations else 1
        pair = (pads[at], pads[rank + at]) if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            total = (math.ceil(size / stride) - 1) * stride + (window - 1) * dilation + 1 - size
            pair = _shared_out(max(total, 0), auto_pad)
        axes.append(_Axis(size, window, stride, dilation, pair, ceil_mode))
    return axes


def _to_nhwc(x: Value) -> Value:
    """Put the channels last. A 1-D signal becomes an image of one row."""
    return ops.transpose(unsqueeze(x, [2]) if x.rank == 3 else x, (0, 2, 3, 1))


def _from_nhwc(x: Value, rank: int) -> Value:
    y = ops.transpose(x, (0, 3, 1, 2))
    return y if rank == 4 else ops.reshape(y, (*y.shape[:2], -1))


def _planar(axes: list[_Axis]) -> list[_Axis]:
    return [_Axis(1, 1, 1, 1, (0, 0)), *axes][-2:]


@rule("Conv", "1-D and 2-D.")
def _conv(x: Value, filters: Value, bias: Value | None = None, *, group: int = 1, **geometry: Any) -> Value:
    expect(x.rank in (3, 4), f"it is {x.rank - 2}-D")
    axes = _planar(_axes(x, **{"kernel_shape": filters.shape[2:], **geometry}))
    strides, dilations, pads = [a.stride for a in axes], [a.dilation for a in axes], [a.pads for a in axes]
    y = ops.conv2d(_to_nhwc(x), _to_nhwc(filters), strides, dilations, pads, group)
    return _from_nhwc(y if bias is None else y + bias, x.rank)


@rule("ConvTranspose", "1-D and 2-D.")
def _conv_transpose(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (0, 0),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **geometry: Any,
) -> Value:
    """Convolve the input, with zeros between its elements, by the flipped filters."""
    expect(x.rank in (3, 4), f"it is {x.rank - 2}-D")
    axes = _axes(x, **{"kernel_shape": filters.shape[2:], **geometry})
    for at, axis in enumerate(axes, 2):
        spread, cut = (axis.size - 1) * axis.stride + 1, axis.pads
        whole = spread + axis.extent - 1 + output_padding[at - 2]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[at - x.rank] if output_shape else axis.size * axis.stride
            cut = _shared_out(whole - wanted, auto_pad) if whole > wanted else (0, whole - wanted)
        sources = np.arange(cut[0], whole - cut[1] + axis.extent - 1) - (axis.extent - 1)
        real = (sources >= 0) & (sources < spread) & (sources % axis.stride == 0)
        zero_last = ops.pad(x, [(0, int(other == at)) for other in range(x.rank)])
        x = ops.gather(zero_last, np.where(real, sources // axis.stride, axis.size), at)
        filters = ops.slice_axis(filters, at, None, None, -1)
    grouped = ops.move_axis(ops.reshape(filters, (group, -1, *filters.shape[1:])), 2, 1)
    swapped = ops.reshape(grouped, (-1, *grouped.shape[2:]))
    return _conv(x, swapped, bias, group=group, dilations=[axis.dilation for axis in axes])


def _has_primitive(axes: list[_Axis]) -> bool:
    return len(axes) <= 2 and all(axis.dilation == 1 for axis in axes)


def _pool_by_slices(x: Value, axes: list[_Axis], combine: Callable[..., Value], fill: float) -> Value:
    x = ops.pad(x, [*NO_PADS, *(axis.covered for axis in axes)], fill)
    for at, axis in enumerate(axes, 2):
        span = (axis.count - 1) * axis.stride + 1
        starts = range(0, axis.extent, axis.dilation)
        x = reduce(combine, [ops.slice_axis(x, at, start, start + span, axis.stride) for start in starts])
    return x


@rule("MaxPool", "Without the indices.")
def _max_pool(x: Value, *, storage_order: int = 0, **geometry: Any) -> Value:
    axes, image = _axes(x, **geometry), ops.cast(x, FLOAT)
    if not _has_primitive(axes):
        return ops.cast(_pool_by_slices(image, axes, ops.maximum, -np.inf), x.dtype)
    axes = _planar(axes)
    windows, strides, pads = [a.window for a in axes], [a.stride for a in axes], [a.covered for a in axes]
    return ops.cast(_from_nhwc(ops.max_pool(_to_nhwc(image), windows, strides, pads), x.rank), x.dtype)


def _cells_counted(axis: _Axis, with_padding: int) -> np.ndarray:
    cells = np.arange(axis.count)[:, None] * axis.stride + np.arange(0, axis.extent, axis.dilation)
    first, size = (0, axis.size + sum(axis.pads)) if with_padding else (axis.pads[0], axis.size)
    return ((cells >= first) & (cells < first + size)).sum(axis=1)


@rule("AveragePool")
def _average_pool(x: Value, *, count_include_pad: int = 0, **geometry: Any) -> Value:
    axes = _axes(x, **geometry)
    counted = reduce(np.multiply.outer, [_cells_counted(axis, count_include_pad) for axis in axes])
    if not _has_primitive(axes):
        return _pool_by_slices(x, axes, operator.add, 0) / counted
    axes = _planar(axes)
    windows = [axis.window for axis in axes]
    padded = ops.pad(_to_nhwc(x), [(0, 0), *(axis.covered for axis in axes), (0, 0)])
    mean = _from_nhwc(ops.avg_pool(padded, windows, [axis.stride for axis in axes]), x.rank)
    return mean * (math.prod(windows) / counted)


# Where each output pixel lies in the input, from its index, the scale, and the old and new sizes.
_COORDINATES: dict[str, Callable[..., np.ndarray]] = {
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5 if new > 1 else np.zeros_like(i),
    "align_corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
}
_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@rule("Resize", "Nearest and linear, to a fixed size, without antialiasing, cropping or a kept aspect ratio.")
def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] = (),
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    **_: Any,
) -> Value:
    expect(mode != "cubic" and not antialias, "it is cubic or antialiased")
    expect(keep_aspect_ratio_policy == "stretch", "it keeps the aspect ratio")
    expect(coordinate_transformation_mode in _COORDINATES, f"it uses {coordinate_transformation_mode}")
    dtype = x.dtype
    for at, axis in enumerate(axes or range(x.rank)):
        old = x.shape[axis]
        scale = static(scales)[at] if scales and scales.size else np.float32(ints(sizes or [])[at] / old)
        new = ints(sizes)[at] if sizes and sizes.size else math.floor(old * scale)
        locate = _COORDINATES[coordinate_transformation_mode]
        places = np.clip(locate(np.arange(new, dtype=FLOAT), scale, old, new), 0, old - 1)
        below = _NEAREST[nearest_mode](places) if mode == "nearest" else np.floor(places)
        y = ops.gather(x, below, axis)
        if mode == "linear" and (places != below).any():
            weight = (places - below).reshape((-1,) + (1,) * len(x.shape[axis:][1:]))
            low, high = ops.cast(y, FLOAT), ops.cast(ops.gather(x, below + 1, axis), FLOAT)
            y = low * (1 - weight) + high * weight
        x = y
    return ops.cast(x, dtype)
