"""OpenCV's gray and resize for images of bytes, with its rounding, for plain and traced arrays."""

import math
from typing import Any

import numpy as np

from policyport.frontends.numpy.array import UntraceableError

_BGR_TO_GRAY, _RGB_TO_GRAY = 6, 7
_LINEAR, _AREA = 1, 3
_GRAY_WEIGHTS, _GRAY_UNIT = (9798, 19235, 3735), 2**15
_LINEAR_UNIT = 2**11


def channels(image: Any) -> list[Any]:
    return [np.take(image, channel, -1).astype(np.int32) for channel in range(image.shape[-1])]


def weighted(image: Any, weights: tuple[int, ...]) -> Any:
    red, green, blue = (part * weight for part, weight in zip(channels(image), weights, strict=True))
    return red + green + blue


def cvt_color(src: Any, code: int) -> Any:
    if src.dtype != np.uint8 or code not in (_BGR_TO_GRAY, _RGB_TO_GRAY):
        raise UntraceableError("of OpenCV's conversions, only that of bytes from colour to gray is traced")
    weights = _GRAY_WEIGHTS if code == _RGB_TO_GRAY else _GRAY_WEIGHTS[::-1]
    return ((weighted(src, weights) + _GRAY_UNIT // 2) // _GRAY_UNIT).astype(np.uint8)


def resize(src: Any, dsize: tuple[int, int], *, interpolation: int = _LINEAR) -> Any:
    if src.dtype != np.uint8 or interpolation != _AREA:
        raise UntraceableError("OpenCV's resize is traced only for bytes, with INTER_AREA")
    (width, height), image = dsize, src.reshape(*src.shape[:2], -1)
    rows, columns, depth = image.shape
    if height > rows or width > columns:
        result = _enlarged(image, height, width)
    elif rows % height or columns % width:
        result = np.rint(_averaged(_averaged(image.astype(np.float32), 1, width), 0, height))
    else:
        block = (rows // height, columns // width)
        sums = image.astype(np.int32).reshape(height, block[0], width, block[1], depth).sum((1, 3))
        if block == (2, 2) and depth in (1, 3, 4):
            result = (sums + 2) // 4
        else:
            result = np.rint(sums.astype(np.float32) * (np.float32(1) / np.float32(math.prod(block))))
    return result.astype(np.uint8).reshape((height, width, depth) if depth > 1 else (height, width))


def _along(values: np.ndarray, axis: int) -> np.ndarray:
    return values.reshape(-1, *(1,) * (2 - axis))


def _averaged(image: Any, axis: int, length: int) -> Any:
    """Average over the area of each new pixel. Sums often fall on a half, so the order of adding counts."""
    size = image.shape[axis]
    scale = 1 / (length / size)
    starts = np.arange(length) * scale
    cells, total = np.minimum(scale, size - starts), None
    for tap in range(math.ceil(scale) + 1):
        places = np.floor(starts) + tap
        covered = np.minimum(places + 1, starts + scale) - np.maximum(places, starts)
        weights = np.where((covered > 1e-3) & (places < size), covered / cells, 0).astype(np.float32)
        if weights.any():
            taken = np.take(image, np.minimum(places, size - 1).astype(int), axis)
            # The maximum changes nothing, but keeps a compiler from fusing the product with the sum.
            part = np.maximum(taken * _along(weights, axis), np.float32(0))
            total = part if total is None else total + part
    return total


def _enlarged(image: Any, height: int, width: int) -> Any:
    """Where a side grows, OpenCV interpolates between two pixels, in fixed point."""
    left, right = _neighbours(image.astype(np.int32), 1, width)
    upper, lower = _neighbours((left + right) // 16, 0, height)
    return (upper // 2**16 + lower // 2**16 + 2) // 4


def _neighbours(image: Any, axis: int, length: int) -> list[Any]:
    size = image.shape[axis]
    new, growth = np.arange(length), length / size
    first = np.floor(new * (1 / growth)).astype(int)
    share = (new + 1 - (first + 1) * growth).astype(np.float32)
    share = np.where((share <= 0) | ((first >= size - 1) & (axis == 1)), np.float32(0), share % 1)
    return [
        np.take(image, np.minimum(places, size - 1), axis)
        * _along(np.rint(part * _LINEAR_UNIT).astype(np.int32), axis)
        for places, part in ((first, 1 - share), (first + 1, share))
    ]
