"""Capturing a source that is only a network: a SavedModel, a Keras model or a TensorFlow function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from policyport.graph.builder import Tensor
from policyport.sources.bare_network import finish_network
from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.pipeline import Pipeline
from policyport.sources.tensorflow import observing, twins
from policyport.sources.tensorflow.convert import embed, source_of
from policyport.sources.tensorflow.draws import Draws
from policyport.sources.tensorflow.probes import batch_sizes, probe
from policyport.sources.tensorflow.safety import check_graph
from policyport.sources.tensorflow.saved_model import Arrays, Port, SavedModel
from policyport.sources.tensorflow.tracing import Tracer, Variable
from policyport.sources.tensorflow.values import Value
from policyport.spec import spaces
from policyport.spec.errors import InputError, as_input_error
from policyport.spec.reference import Answer, Query
from policyport.spec.spaces import KeyPath, Space

_DEFAULT_SIGNATURE = "serving_default"


def capture_saved_model(saved: SavedModel, options: SourceOptions) -> Captured:
    signature = _the_signature(saved)
    inputs, outputs = saved.inputs(signature), saved.outputs(signature)
    pairs = _state_pairs(inputs, outputs)
    observed = _by_path({key: key for key in inputs if key not in pairs})
    acted = _by_path({key: key for key in outputs if key not in pairs.values()})
    declared = {key: inputs[key] for key in observed.values()}
    pipeline = observing.start(options, declared if len(declared) > 1 else next(iter(declared.values()), {}))
    rows = observing.saved_rows(inputs.values())
    tensors = {key: pipeline.observation[path] for path, key in observed.items()}
    tensors |= {key: _state(pipeline, key, inputs[key]) for key in pairs}
    probes = _probes(tensors, {key: port.dtype for key, port in inputs.items()}, rows)
    assert saved.session  # which is what checks the graph
    tracer = Tracer(saved.meta.graph_def, saved.variable, batch_sizes(rows))
    ends = tracer.trace(
        {inputs[key].tensor: x for key, x in probes.items()}, [x.tensor for x in outputs.values()]
    )
    draws = Draws(
        dict(zip(outputs, ends, strict=True)), batch_sizes(rows), pipeline if options.sample else None
    )
    pipeline.stage("network", f"the signature {signature}")
    if draws.kinds and options.sample:
        pipeline.stage("sample", draws.description)
    results = _embedded(
        pipeline, {probes[key]: x for key, x in tensors.items()} | draws.noise, draws.ends, rows
    )
    for key, next_key in pairs.items():
        pipeline.carry(tensors[key], results[next_key])
    space = pipeline.space

    @cache
    def function(sample: bool) -> Callable[[Any], Arrays]:
        twin = twins.greedy if draws.kinds and not sample else twins.seeded
        return saved.with_graph(twin(saved.meta.graph_def)).function(signature)

    def reference(query: Query) -> Answer:
        given = {observed[path]: x for path, x in spaces.flatten(space, query.observation).items()}
        given |= query.state or {key: np.zeros((1, *tensors[key].shape)) for key in pairs}
        result = function(query.sample)({key: np.repeat(x, rows or 1, axis=0) for key, x in given.items()})
        state = {key: result[next_key][:1] for key, next_key in pairs.items()}
        return Answer({path: result[key][:1] for path, key in acted.items()}, state)

    named = {key: results[key] for key in acted.values()}
    output_space = _space_of(named if len(named) > 1 else next(iter(named.values()), {}))
    by_path = {path: results[key] for path, key in acted.items()}
    return finish_network(
        pipeline, source_of("tensorflow", "SavedModel", saved), output_space, by_path, reference
    )


def capture_model(model: Any, options: SourceOptions) -> Captured:
    """`model` is anything that TensorFlow can trace: a Keras model or layer, a tf.Module or a tf.function."""
    is_keras = hasattr(model, "compute_output_shape")
    keywords = {"training": False} if is_keras else {}
    declared = observing.declared_by(model)
    pipeline = observing.start(options, declared)
    space, ports = pipeline.space, observing.by_path(declared)
    dtypes = {
        path: ports[path].dtype if path in ports else x.dtype for path, x in pipeline.observation.items()
    }
    rows = observing.saved_rows(ports.values())

    def call(*parts: Any) -> dict[KeyPath, Any]:
        observation = spaces.nest(space, dict(zip(dtypes, parts, strict=True)))
        return model(list(observation) if isinstance(declared, list) else observation, **keywords)

    specs = [tf.TensorSpec((rows, *x.shape), dtypes[path]) for path, x in pipeline.observation.items()]
    problem = f"The {type(model).__name__} cannot be called on {spaces.describe(space)}"
    with as_input_error(
        problem, "Check --obs-shape, --env or example=. It must take a batch of observations."
    ):
        function = tf.function(call).get_concrete_function(*specs)
    probes = _probes(pipeline.observation, dtypes, rows)
    ends = _trace_function(function, list(probes.values()), rows)
    pipeline.stage("network", type(model).__name__)
    results = _embedded(pipeline, {probes[path]: x for path, x in pipeline.observation.items()}, ends, rows)

    def reference(query: Query) -> Answer:
        given = spaces.flatten(space, query.observation)
        parts = (
            tf.constant(np.repeat(given[path], rows or 1, axis=0).astype(x)) for path, x in dtypes.items()
        )
        return Answer({path: np.asarray(x)[:1] for path, x in observing.by_path(call(*parts)).items()})

    output_space = _space_of(
        tf.nest.pack_sequence_as(function.structured_outputs, _in_nest_order(function, results))
    )
    source = source_of("keras" if is_keras else "tensorflow", type(model).__name__)
    return finish_network(pipeline, source, output_space, results, reference)


def _in_nest_order(function: Any, results: Mapping[KeyPath, Tensor]) -> list[Tensor | None]:
    paths = {id(x): path for path, x in observing.by_path(function.structured_outputs).items()}
    return [results.get(paths.get(id(x), ("",))) for x in tf.nest.flatten(function.structured_outputs)]


def _trace_function(function: Any, probes: list[Value], rows: int | None) -> dict[KeyPath, Value]:
    graph, outputs = function.graph.as_graph_def(), observing.by_path(function.structured_outputs)
    flat = [x for x in tf.nest.flatten(function.structured_outputs) if x is not None]
    if not flat or not all(map(tf.is_tensor, flat)):
        raise InputError("The model must return a tensor, or a dict or tuple of tensors.")
    names = {id(x): end.name for x, end in zip(flat, function.outputs, strict=False)}
    check_graph(graph, names.values())
    tracer = Tracer(graph, _no_variable, batch_sizes(rows))
    given: dict[str, Any] = {x.name: value for x, value in zip(function.inputs, probes, strict=False)}
    variables = {id(variable.handle): variable for variable in function.variables}
    for outer, inner in function.graph.captures:
        variable = variables.get(id(outer))
        value = tracer.constant((outer if variable is None else variable).numpy(), _name_of(variable))
        given[inner.name] = value if variable is None else Variable(value)
    ends = dict(zip(outputs, tracer.trace(given, [names[id(x)] for x in outputs.values()]), strict=True))
    if draws := sorted({x.op for end in ends.values() for x in end.origins if x.is_draw}):
        raise InputError(
            f"The model draws random numbers while acting ({', '.join(draws)}). Return the mean or the "
            "scores, or save it as a SavedModel, whose greedy action and draws can both be exported."
        )
    return ends


def _no_variable(name: str) -> np.ndarray:
    raise InputError(f"The model makes the variable {name} while it acts. Make it once, beforehand.")


def _name_of(variable: Any) -> str:
    return "" if variable is None else variable.name.removesuffix(":0")


def _probes(tensors: Mapping[Any, Tensor], dtypes: Mapping[Any, Any], rows: int | None) -> dict[Any, Value]:
    rng = np.random.default_rng(0)
    leaves = {key: spaces.box(x.shape, dtypes[key]) for key, x in tensors.items()}
    return {key: probe(str(key), leaf, dtypes[key], batch_sizes(rows), rng) for key, leaf in leaves.items()}


def _embedded(
    pipeline: Pipeline, feeds: Mapping[Value, Tensor], ends: Mapping[Any, Value], rows: int | None
) -> dict[Any, Tensor]:
    for end in ends.values():
        if [shape[:1] for shape in end.shapes] != [(size,) for size in batch_sizes(rows)]:
            raise InputError(
                f"For a batch of {batch_sizes(rows)[-1]}, the model returns the shape {end.sample.shape}. "
                "Every output needs the batch axis first."
            )
    return embed(pipeline, feeds, ends)


def _space_of(results: Any) -> Space:
    return observing.space_of(results, lambda x: spaces.box(x.shape, x.dtype))


def _the_signature(saved: SavedModel) -> str:
    names = saved.signatures
    if _DEFAULT_SIGNATURE in names or len(names) == 1:
        return _DEFAULT_SIGNATURE if _DEFAULT_SIGNATURE in names else names[0]
    found = f"the signatures {', '.join(names)}" if names else "no signature"
    raise InputError(
        f"{saved.folder} has {found}, so what acts is not known. Save it with one: "
        "tf.saved_model.save(model, folder, signatures=the_function_that_acts)."
    )


def _by_path(keys: Mapping[str, str]) -> dict[KeyPath, str]:
    """A lone tensor is the whole observation or action. Several are a dict."""
    return {(key,) if len(keys) > 1 else (): key for key in keys}


def _state_pairs(inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> dict[str, str]:
    """Inputs that an output feeds at the next step: `h_in` and `h_out`, or `h` and `next_h`."""
    pairs = {}
    for key, port in inputs.items():
        names = (f"next_{key}", f"new_{key}", f"{key.removesuffix('_in')}_out")
        fitting = (
            x for x in names if x in outputs and (outputs[x].shape or ())[1:] == (port.shape or ())[1:]
        )
        if name := next(fitting, None):
            pairs[key] = name
    return pairs if len(pairs) < min(len(inputs), len(outputs)) else {}


def _state(pipeline: Pipeline, key: str, port: Port) -> Tensor:
    name = key.removeprefix("state_").removesuffix("_in")
    return pipeline.state(name, port.row_shape, spaces.contract_dtype(port.dtype))
