"""A policy's inputs as the sensors of ML-Agents give them: floats, and images channels first in [0, 1]."""

import math
from dataclasses import dataclass

import numpy as np

from policyport.contract.signature import TensorSpec
from policyport.contract.spaces import Leaf
from policyport.graph.builder import Tensor, op
from policyport.packaging.games.wrapping import from_floats

_SMALLEST_CAMERA = 20  # pixels on a side. A smaller matrix of bytes is taken for a board.


@dataclass(frozen=True)
class Sensor:
    spec: TensorSpec
    shape: tuple[int, ...]  # of its ObservationSpec, which has one to three axes
    is_pixels: bool = False  # the policy takes bytes, and the sensor gives them divided by 255
    is_transposed: bool = False  # the policy takes the channels last

    def to_input(self, reading: Tensor) -> Tensor:
        """Turn the sensor's reading into the policy's input."""
        if self.is_transposed:
            reading = op("Transpose", reading, perm=[0, 2, 3, 1])
        return from_floats(reading * 255 if self.is_pixels else reading, self.spec)

    def reading_of(self, recorded: np.ndarray) -> np.ndarray:
        """Give what the sensor would read where the trace holds `recorded`."""
        reading = recorded.astype(np.float32) / np.float32(255 if self.is_pixels else 1)
        return (np.moveaxis(reading, -1, 1) if self.is_transposed else reading).reshape(-1, *self.shape)


def sensor_for(spec: TensorSpec, leaf: Leaf | None) -> Sensor:
    shape = spec.shape
    is_bytes = spec.dtype == "uint8" and leaf is not None and bool(np.all(leaf.high == 255))
    if len(shape) == 3:
        height, width, channels = shape
        if channels < min(height, width):
            return Sensor(spec, (channels, height, width), is_bytes, is_transposed=True)
        return Sensor(spec, shape, is_bytes)
    if len(shape) == 2:
        is_grey_image = is_bytes and min(shape) >= _SMALLEST_CAMERA
        return Sensor(spec, (1, *shape), is_pixels=True) if is_grey_image else Sensor(spec, shape)
    return Sensor(spec, (math.prod(shape),))
