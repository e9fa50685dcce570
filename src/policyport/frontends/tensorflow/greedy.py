"""Copy a saved graph with the few edits that let it serve as the reference.

Everything else stays as it was saved: the functions, the variables and their types. None of this is shared
with capture, which tells random ops apart by what is done with them. Here they are known by type and name.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

_Attr = tf.compat.v1.AttrValue
_NORMAL = ("RandomStandardNormal", "StatelessRandomNormal", "StatelessRandomNormalV2")
_UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_CATEGORICAL = ("Multinomial", "StatelessMultinomial")


def seeded(graph: Any) -> Any:
    """Copy `graph`, so that it draws as before but the same in every run."""
    edited = copy.deepcopy(graph)
    nodes = (node for body, _ in _bodies(edited) for node in body)
    for number, node in enumerate(nodes, start=1):
        definition = op_def_registry.get(node.op)
        if definition and any(attribute.name == "seed2" for attribute in definition.attr):
            node.attr["seed"].i, node.attr["seed2"].i = 1, number
    return edited


def without_exploration(graph: Any) -> Any:
    """Copy `graph`, so that it takes the likeliest choice, adds no Gaussian noise, and never explores."""
    edited = copy.deepcopy(graph)
    for body, suffix in _bodies(edited):
        has_noise = any(node.op in _NORMAL for node in body)
        for node in list(body):
            if node.op in _NORMAL:
                _fill(body, node, suffix, 0.0)
            elif node.op in _UNIFORM:
                # Two is above any epsilon. One half gives a Bernoulli's mode, and equal Gumbel noise.
                _fill(body, node, suffix, 2.0 if "epsilon" in node.name else 0.5)
            elif node.op in _CATEGORICAL:
                _take_likeliest(body, node, suffix)
            elif node.op == "AssignVariableOp" and has_noise:  # an Ornstein-Uhlenbeck process, put at rest
                zeros = body.add(name=f"{node.name}/rest", op="ZerosLike", input=[node.input[1]])
                zeros.attr["T"].type = node.attr["dtype"].type
                node.input[1] = zeros.name + suffix.replace("output", "y")
    return edited


def expose(graph: Any, site: Sequence[str], index: int, dtype: Any) -> str:
    """Make output `index` of the node at `site` fetchable, as one more result of each call on the way."""
    functions = {function.signature.name: function for function in graph.library.function}
    kind = tf.as_dtype(dtype).as_datatype_enum

    def reference(body: Any, path: Sequence[str], in_function: bool) -> str:
        node = next(node for node in body if node.name == path[0])
        position, outputs = index, op_def_registry.get(node.op).output_arg
        if len(path) > 1:
            function = graph.library.function.add()  # a copy, since others may call it too
            function.CopyFrom(functions[node.attr["f"].func.name])
            function.signature.name += f"_{len(graph.library.function)}"
            position = len(function.signature.output_arg)
            result = function.signature.output_arg.add(name=f"exposed_{position}", type=kind)
            function.ret[result.name] = reference(function.node_def, path[1:], True)
            node.attr["f"].func.name = function.signature.name
            node.attr["Tout"].list.type.append(kind)
            node.attr.pop("_output_shapes", None)
        label = f"{outputs[position].name}:0" if len(outputs) > 1 else f"{outputs[0].name}:{position}"
        return f"{node.name}:{label if in_function else position}"

    return reference(graph.node, site, False)


def _bodies(graph: Any) -> Iterator[tuple[Any, str]]:
    """Yield each list of nodes, with the suffix by which it refers to a node's output."""
    yield graph.node, ":0"
    for function in graph.library.function:
        yield function.node_def, ":output:0"


def _fill(body: Any, node: Any, suffix: str, number: float) -> None:
    dtype = node.attr["dtype"].type or tf.float32.as_datatype_enum
    index_type = node.attr["Tshape" if node.op.endswith("V2") else "T"].type or tf.int32.as_datatype_enum
    value = _constant(body, f"{node.name}/neutral", np.array(number, tf.as_dtype(dtype).as_numpy_dtype))
    _become(node, "Fill", [node.input[0], value + suffix], T=dtype, index_type=index_type)


def _take_likeliest(body: Any, node: Any, suffix: str) -> None:
    dtype = node.attr["output_dtype"].type or tf.int64.as_datatype_enum
    axis = _constant(body, f"{node.name}/axis", np.array(1, np.int32)) + suffix
    best = body.add(name=f"{node.name}/likeliest")
    _become(best, "ArgMax", [node.input[0], axis], T=node.attr["T"].type, output_type=dtype)
    _become(node, "ExpandDims", [best.name + suffix, axis], T=dtype)


def _constant(body: Any, name: str, value: np.ndarray) -> str:
    tensor = tf.make_tensor_proto(value)
    body.add(name=name, op="Const", attr={"dtype": _Attr(type=tensor.dtype), "value": _Attr(tensor=tensor)})
    return name


def _become(node: Any, kind: str, inputs: Sequence[str], **types: int) -> None:
    attributes = {name: _Attr(type=dtype) for name, dtype in types.items()}
    node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op=kind, input=inputs, attr=attributes))
