"""Traced numpy code against numpy, and traced images against OpenCV and Gymnasium, bit for bit."""

import math
from collections import deque

import cv2
import gymnasium as gym
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from policyport.frontends.numpy import lookups, opencv
from policyport.frontends.numpy.branches import Expressions, all_ways
from policyport.frontends.numpy.tracing import trace_numpy
from policyport.graph.builder import Builder
from policyport.steps.wrappers.isolation import Isolated
from policyport.steps.wrappers.stepping import FormulaStep
from tests.steps.stacks import drawing


def in_onnxruntime(build, rows):
    builder = Builder()
    given = builder.input("x", rows.dtype, rows.shape[1:])
    model = builder.build({"x": given}, {"y": build(given)})
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, {"x": rows})[0]


def through_a_view(x):
    first = x[0]
    first *= 2
    x[:, 1] += 1
    return np.concatenate([first, x.ravel()])


def through_a_transpose(x):
    turned = x.T
    turned[0] = [7, 8]
    x[1] *= 2
    return x + turned.T


def filled(x):
    result = np.zeros((2, 4))
    result[:, :3] = x
    result[result > 0.5] = -1
    np.clip(result, -0.7, None, out=result)
    return result


def counted_up(x):
    count = x.sum()
    earlier = count
    count += 1
    return x * earlier + count


def sorted_in_place(x):
    x[0].sort()
    return x


def beside_compiled_code(x):
    """A generator makes its result with `np.empty`, which must then be numpy's own."""
    result = np.empty(3)
    result[:] = x[0] + np.random.default_rng(0).normal(0, 1, 3)
    return result


FLOATS = {
    "arithmetic": lambda x: (1 - x) ** 2 / (2 + abs(x)) + x % 0.75 - x // 0.5,
    "functions": lambda x: np.log1p(np.exp(x)) + np.sign(x) * np.sqrt(np.abs(x)) + np.cos(np.deg2rad(x)),
    "angles": lambda x: np.arctan2(np.round(x[0]) + 0.0, np.round(x[1]) + 0.0) + np.trunc(x[0]),
    "logic": lambda x: np.where((x > 0) & ~(x > 1) | (x != x[0, 0]) ^ (x <= -1), x, 0.5),
    "reductions": lambda x: (x - x.mean()) / x.std(axis=1, keepdims=True) + x.max(0) + np.prod(x, 0).sum(),
    "norms": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True) + np.linalg.norm(x) + (x > 0).any(),
    "products": lambda x: np.dot(x, [1, 2, 3]) + (np.ones((4, 2)) @ x @ x.T)[0],
    "moves": lambda x: np.hstack([np.roll(x, 1, 1), np.flip(x), np.delete(x, 0, 1), np.moveaxis(x.T, 0, 1)]),
    "pieces": lambda x: np.array([x[0, 0], 2.0, *np.split(x[1], 3)[2], x.argmax(), np.append(x, 7)[-1]]),
    "sums": lambda x: np.cumsum(x, 1)[:, 1:] + np.diff(x) + np.digitize(x[:, 0], [-1, 0, 1])[:, None],
    "not numbers": lambda x: np.nan_to_num(np.log(x), neginf=-9) + np.isfinite(np.log(x)) + np.ones_like(x),
    "casts": lambda x: (x * 3).astype(int) // 2 + (x * 3).astype(np.int32) % 3,
    "lists": lambda x: np.mean(deque(x), axis=0) + np.average([*x], 0, [1, 3]) + np.max([x[0, 0], 0.5]),
    "joins": lambda x: np.r_[x[0], 1, [2, 3], x[1, 0], np.c_[x, x[:, 0]].ravel(), x[0].tolist()],
    "insertions": lambda x: np.insert(np.pad(x, 1, constant_values=2), 1, 7, 0)[1:] + np.pad(x, 1, "edge"),
    "vectors": lambda x: np.cross(x, [0, 1, -2]) + np.cross(x[0], x[1]) + np.outer(x[:, 0], x[1]),
    "orders": lambda x: np.sort(np.round(x)) + np.sort(x, 0) + np.median(x) + np.median(x, 1)[:, None],
    "interpolation": lambda x: np.interp(x, [-1, 0, 0.5], [3, -1, 2]),
    "math": lambda x: x * math.sin(x[0, 0]) + math.atan2(x[0, 1], x[0, 2]) + math.pow(2, x[1, 0]),
    "far points": lambda x: np.interp(x, [-1e6, 1e6], [-1e6, 1e6]) + np.interp(x, [0, 1], np.uint8([9, 2])),
    "NaN in order": lambda x: np.sort(np.log(x)) + np.median(np.log(x + 1), 0),
    "a number counted up": counted_up,
    "sorted in place": sorted_in_place,
    "compiled code": beside_compiled_code,
    "a view": through_a_view,
    "a transpose": through_a_transpose,
    "filled": filled,
}
BYTES = {
    "joined": lambda x: np.r_[x[0], 1] + 200,
    "overflow": lambda x: (x - 128) * 3 + x.astype(np.int8),
    "scaled": lambda x: np.asarray(x, np.float32).transpose(1, 0)[::2] / 255 + x.mean() + x.sum(),
}


@pytest.mark.parametrize("name", FLOATS | BYTES)
def test_traced_code_computes_what_numpy_does(name):
    rng, function = np.random.default_rng(0), (FLOATS | BYTES)[name]
    rows = (
        rng.integers(0, 256, (40, 2, 3), np.uint8) if name in BYTES else rng.standard_normal((40, 2, 3), "f4")
    )
    with np.errstate(all="ignore"):
        expected = np.array([function(row.copy()) for row in rows])
    actual = in_onnxruntime(lambda x: trace_numpy(function, x), rows)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def ring(x):
    at, buffer = (x[0, 0] * 9).astype(int) % 2, x.copy()
    row, number = buffer[at], buffer[at, 1]
    buffer[at] = 5  # which the row shows, and the number does not
    buffer[at - 1, 2] += number
    row *= 2
    return buffer + row


def past_the_end(x):
    try:
        return POSES[(x[0, 0] * 5).astype(int)]
    except IndexError:
        return x[1]


POSES = np.arange(12.0).reshape(4, 3).view(lookups.Table)
LOOKUPS = {
    "a ring": ring,
    "past the end": past_the_end,
    "tables": lambda x: POSES[(x[0] > 0).sum() - 1] + POSES[(x[1] > 0).astype(int), 2] + x[0][(x[1] > 0) * 2],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_traced_integer_indexes_as_numpys_does(name):
    rows = np.random.default_rng(0).standard_normal((40, 2, 3), "f4")

    def traced(x):
        return all_ways(lambda: {0: trace_numpy(LOOKUPS[name], x, lookups.patches())}, Expressions())[0]

    actual = in_onnxruntime(traced, rows)
    np.testing.assert_allclose(actual, [LOOKUPS[name](row.copy()) for row in rows], rtol=1e-5, atol=1e-5)


SIZES = [
    *[((210, 160), (84, 84)), ((210, 160, 3), (84, 84)), ((96, 96, 3), (64, 64)), ((96, 96, 1), (48, 48))],
    *[((96, 96, 2), (48, 48)), ((96, 90, 3), (24, 30)), ((20, 30), (20, 30)), ((30, 20), (15, 7))],
    *[((21, 16, 3), (84, 84)), ((10, 10), (20, 20)), ((50, 9, 4), (17, 31)), ((9, 50), (31, 17))],
]


@pytest.mark.parametrize(("shape", "size"), SIZES)
def test_resizing_rounds_as_opencv_does(shape, size):
    def resized(image):
        return cv2.resize(image, size, interpolation=cv2.INTER_AREA)

    images = np.random.default_rng(0).integers(0, 256, (8, *shape), np.uint8)
    actual = in_onnxruntime(lambda x: trace_numpy(resized, x), images)
    np.testing.assert_array_equal(actual, np.array([resized(image) for image in images]), strict=True)


@pytest.mark.slow
def test_every_colour_gets_the_gray_of_opencv_and_of_gymnasium():
    colours = np.indices((256, 256, 256), np.uint8).transpose(1, 2, 3, 0)
    wrapper = gym.wrappers.GrayscaleObservation(drawing(gym.spaces.Box(0, 255, (256, 256, 3), np.uint8)))
    for images in np.split(colours, 4):
        images = np.ascontiguousarray(images)
        actual = in_onnxruntime(
            lambda x: FormulaStep(wrapper, Isolated.of(wrapper, True), None).observe(x, None), images
        )
        assert np.array_equal(actual, [wrapper.observation(image) for image in images])
        actual = in_onnxruntime(lambda x: trace_numpy(lambda y: opencv.cvt_color(y, 7), x), images)
        assert np.array_equal(actual, [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images])
