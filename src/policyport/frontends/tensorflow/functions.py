"""Trace a SavedModel's signature, or a concrete tf.function with all that it has captured."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from policyport.contract.branches import LoopLimit
from policyport.contract.errors import InputError
from policyport.frontends import trees
from policyport.frontends.tensorflow.branches import with_sides
from policyport.frontends.tensorflow.safety import check_graph
from policyport.frontends.tensorflow.saved_model import SavedModel, open_session
from policyport.frontends.tensorflow.tracing import Tracer, Variable
from policyport.frontends.tensorflow.values import Value, batch_sizes


def trace_signature(
    saved: SavedModel,
    signature: str,
    probes: Mapping[str, Value],
    batches: Sequence[int],
    outputs: Sequence[str],
    limit: LoopLimit,
) -> tuple[dict[str, Value], bool]:
    """Give `outputs` as values, by key. Also return whether the graph keeps noise between its calls."""
    assert saved.session  # which is what checks the graph
    tracer = Tracer(saved.meta.graph_def, saved.variable, batches, limit)
    given = {port.tensor: probes[key] for key, port in saved.inputs(signature).items()}
    values = tracer.trace(given, [saved.outputs(signature)[key].tensor for key in outputs])
    return dict(zip(outputs, values, strict=True)), tracer.has_correlated_noise


def trace_function(function: Any, probes: list[Value], rows: int | None, limit: LoopLimit) -> Any:
    """Give the function's results as values, nested as it returns them."""
    graph, outputs = function.graph.as_graph_def(), trees.arrays(plain_nest(function.structured_outputs))
    flat = [x for x in tf.nest.flatten(function.structured_outputs) if x is not None]
    if not flat or not all(map(tf.is_tensor, flat)):
        raise InputError("The model must return a tensor, or a dict or tuple of tensors.")
    names = {id(x): output.name for x, output in zip(flat, function.outputs, strict=False)}
    check_graph(graph, names.values())
    tracer = Tracer(graph, _no_variable, batch_sizes(rows), limit)
    given: dict[str, Any] = {x.name: value for x, value in zip(function.inputs, probes, strict=False)}
    variables = {id(variable.handle): variable for variable in function.variables}
    for outer, inner in function.graph.captures:
        if (variable := variables.get(id(outer))) is None:
            given[inner.name] = tracer.constant(outer.numpy())
        else:
            given[inner.name] = Variable(tracer.constant(variable.numpy(), variable.name.removesuffix(":0")))
    values = tracer.trace(given, [names[id(x)] for x in outputs.values()])
    if draws := sorted({x.op for value in values for x in value.origins if x.is_draw}):
        raise InputError(
            f"The model draws random numbers while acting ({', '.join(draws)}). Return the mean or the "
            "scores, or save it as a SavedModel, whose greedy action and draws can both be exported."
        )
    return trees.filled(plain_nest(function.structured_outputs), dict(zip(outputs, values, strict=True)))


def with_forced_sides(function: Any, forced: Sequence[tuple[str, int]]) -> Callable[..., Any]:
    """Give a concrete function as one on numpy arrays, in which some branches take fixed sides."""
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
    session = open_session(with_sides(frozen.graph.as_graph_def(), forced))

    def call(*parts: Any) -> Any:
        feeds = {x.name: np.asarray(part) for x, part in zip(frozen.inputs, parts, strict=True)}
        results = iter(session.run([x.name for x in frozen.outputs], feeds))
        return tf.nest.map_structure(lambda x: x if x is None else next(results), function.structured_outputs)

    return call


def _no_variable(name: str) -> np.ndarray:
    raise InputError(f"The model makes the variable {name} while it acts. Make it once, beforehand.")


def plain_nest(nest: Any) -> Any:
    """Turn the containers of a TensorFlow nest into dicts and tuples. A named tuple goes by position."""
    if isinstance(nest, Mapping):
        return {key: plain_nest(part) for key, part in nest.items()}
    return tuple(map(plain_nest, nest)) if isinstance(nest, (list, tuple)) else nest
