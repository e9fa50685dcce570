"""Run one TensorFlow op by its name, and look it up in TensorFlow's registry."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

AttrValue = tf.compat.v1.AttrValue
definition = op_def_registry.get  # gives the OpDef, or None for an op that this TensorFlow does not have

_NOT_DRAWS = ("StatelessRandomGetKeyCounter", "StatelessRandomGetAlg", "StatelessRandomGetKeyCounterAlg")
_DRAWS = ("Random", "Multinomial", "TruncatedNormal")


def is_random(kind: str) -> bool:
    return kind not in _NOT_DRAWS and any(word in kind for word in _DRAWS)


def attributes_of(node: Any) -> dict[str, Any]:
    """Return a NodeDef's attributes, with the defaults that saving strips and without annotations."""
    return {a.name: node.attr.get(a.name, a.default_value) for a in definition(node.op).attr}


def attributes_for(kind: str, input_types: Sequence[Any], types: Mapping[str, Any]) -> dict[str, Any]:
    declared = definition(kind)
    implied = {arg.type_attr: dtype for arg, dtype in zip(declared.input_arg, input_types, strict=False)}
    attributes = {a.name: a.default_value for a in declared.attr}
    for name, dtype in (implied | dict(types)).items():
        attributes[name] = AttrValue(type=tf.as_dtype(dtype).as_datatype_enum)
    attributes[declared.input_arg[0].number_attr] = AttrValue(i=len(input_types))
    return {name: value for name, value in attributes.items() if name}


def output_labels(kind: str, attributes: Mapping[str, Any]) -> list[str]:
    """List how a function's body refers to each output, after the node's name: `output:0`."""

    def count(arg: Any) -> int:
        if arg.type_list_attr:
            return len(attributes[arg.type_list_attr].list.type)
        return attributes[arg.number_attr].i if arg.number_attr else 1

    return [f"{arg.name}:{i}" for arg in definition(kind).output_arg for i in range(count(arg))]


def run(kind: str, attributes: Mapping[str, Any], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    flat = tuple(part for name, value in attributes.items() for part in (name, _plain(value)))
    count = len(output_labels(kind, attributes))
    with context.eager_mode(), tf.device("/CPU:0"):
        tensors = [tf.constant(array) for array in inputs]
        outputs = execute.quick_execute(kind.encode(), count, tensors, flat, context.context())
        return [np.asarray(output.numpy()) for output in outputs]


def _plain(value: Any) -> Any:
    field = value.WhichOneof("value")
    if field == "shape":
        return tf.TensorShape(value.shape)
    if field in ("list", None):
        return [item for _, items in value.list.ListFields() for item in items]
    return getattr(value, field)
