"""What a network observes: what it declares, completed by an example, --obs-shape or the environment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from policyport.sources.captured import SourceOptions
from policyport.sources.pipeline import Pipeline
from policyport.sources.preprocessing import start_pipeline
from policyport.sources.tensorflow.saved_model import Port
from policyport.spec import spaces
from policyport.spec.errors import InputError
from policyport.spec.spaces import KeyPath, Space


def declared_by(model: Any) -> Any:
    """A nest of ports, or None for a model that takes whatever it is given."""
    inputs = None
    with suppress(AttributeError, TypeError, IndexError):
        inputs = model.input_signature[0]
    with suppress(AttributeError, ValueError):
        inputs = model.inputs
        inputs = model.input  # has the nest, but a Sequential model that was never called lacks it
    if isinstance(inputs, (list, tuple)) and len(inputs) == 1:
        inputs = inputs[0]
    return None if inputs is None else tf.nest.map_structure(_port, inputs)


def start(options: SourceOptions, declared: Any) -> Pipeline:
    ports = by_path(declared)
    example = _arrays(options.example)
    if example is not None:
        pipeline = start_pipeline(options, space_of(example, lambda x: spaces.box(x.shape, x.dtype)))
        pipeline.example = {path: x[np.newaxis] for path, x in by_path(example).items()}
    elif ports and all(port.shape and None not in port.shape[1:] for port in ports.values()):
        pipeline = start_pipeline(options, space_of(declared, lambda x: spaces.box(x.row_shape, x.dtype)))
    else:
        pipeline = start_pipeline(options)
    shapes = {path: (None, *x.shape) for path, x in pipeline.observation.items()}
    if ports and (
        ports.keys() != shapes.keys() or not all(_fits(x, shapes[path]) for path, x in ports.items())
    ):
        takes = ", ".join(f"{'/'.join(map(str, path))} {port.shape}".strip() for path, port in ports.items())
        raise InputError(
            f"The model takes {takes}, batch axis first, but the observation is "
            f"{spaces.describe(pipeline.space)}. Check --obs-shape, --env or example=, which are for one row."
        )
    return pipeline


def saved_rows(ports: Iterable[Port]) -> int | None:
    return next((port.shape[0] for port in ports if port.shape and port.shape[0]), None)


def by_path(nest: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    parts = _children(nest)
    if parts is None:
        return {} if nest is None else {path: nest}
    return {at: leaf for key, part in parts.items() for at, leaf in by_path(part, (*path, key)).items()}


def space_of(nest: Any, leaf: Callable[[Any], Space]) -> Space:
    parts = _children(nest)
    if parts is None:
        return spaces.Constant(None) if nest is None else leaf(nest)
    inner = {key: space_of(part, leaf) for key, part in parts.items()}
    return spaces.Dict(inner) if isinstance(nest, Mapping) else spaces.Tuple(tuple(inner.values()))


def _children(nest: Any) -> dict[Any, Any] | None:
    if isinstance(nest, Mapping):
        return {spaces.plain_key(key): part for key, part in nest.items()}
    return dict(enumerate(nest)) if isinstance(nest, (list, tuple)) else None


def _arrays(example: Any) -> Any:
    """A list of numbers is one array, and any other list is a nest."""
    parts = _children(example)
    if example is None:
        return None
    if parts is None or (isinstance(example, list) and all(map(np.isscalar, tf.nest.flatten(example)))):
        return np.asarray(example)
    inner = {key: _arrays(part) for key, part in parts.items()}
    return inner if isinstance(example, Mapping) else tuple(inner.values())


def _port(spec: Any) -> Port:
    shape = tf.TensorShape(spec.shape)
    dtype = np.dtype(tf.as_dtype(spec.dtype).as_numpy_dtype)
    return Port(spec.name or "The input", dtype, None if shape.rank is None else tuple(shape))


def _fits(port: Port, shape: tuple[int | None, ...]) -> bool:
    return tf.TensorShape(port.shape).is_compatible_with(shape)
