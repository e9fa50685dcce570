"""Describing a source that is only a network: a SavedModel, a Keras model or a TensorFlow function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from policyport.contract import spaces
from policyport.contract.branches import Steering
from policyport.contract.errors import InputError, calling_user_code
from policyport.contract.manifest import Stage
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import Space
from policyport.contract.trace import Arrays
from policyport.frontends import trees
from policyport.frontends.step import StepInput, StepOutput
from policyport.frontends.tensorflow import greedy
from policyport.frontends.tensorflow.branches import with_sides
from policyport.frontends.tensorflow.draws import Draws
from policyport.frontends.tensorflow.functions import (
    plain_nest,
    trace_function,
    trace_signature,
    with_forced_sides,
)
from policyport.frontends.tensorflow.network import TensorFlowNetwork
from policyport.frontends.tensorflow.purity import require_pure
from policyport.frontends.tensorflow.saved_model import Port, SavedModel
from policyport.frontends.tensorflow.values import Value, batch_sizes, probe
from policyport.frontends.ways import loop_limit
from policyport.sources.base import LoadedPolicy, Options
from policyport.sources.tensorflow.files import provenance
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing

_DEFAULT_SIGNATURE = "serving_default"


def describe_saved_model(saved: SavedModel, options: Options) -> LoadedPolicy:
    signature = _the_signature(saved)
    inputs, outputs = saved.inputs(signature), saved.outputs(signature)
    pairs = _state_pairs(inputs, outputs)
    names = trees.state_names(pairs, lambda key: key.removeprefix("state_").removesuffix("_in"))
    states = {name: key for key, name in names.items()}
    observed = [key for key in inputs if key not in pairs]
    preprocessing = _network_preprocessing(options, _lone_or_dict(inputs, observed))
    rows, space = _saved_rows(inputs.values()), preprocessing.network_space
    paths = {key: (key,) if len(observed) > 1 else () for key in observed}
    initial = {name: np.zeros(inputs[key].row_shape, inputs[key].dtype) for name, key in states.items()}

    def as_output(results: Mapping[str, Any]) -> StepOutput:
        action = _lone_or_dict(results, [key for key in outputs if key not in pairs.values()])
        return StepOutput(action, {name: results[pairs[key]] for name, key in states.items()})

    shapes = {key: spaces.leaves(space)[path].shape for key, path in paths.items()}
    shapes |= {key: inputs[key].row_shape for key in pairs}
    probes = _probes(shapes, {key: port.dtype for key, port in inputs.items()}, rows)
    traced, _ = trace_signature(
        saved, signature, probes, batch_sizes(rows), list(outputs), loop_limit(options.facts)
    )
    steering = Steering()
    draws = Draws(traced, batch_sizes(rows), None)
    given = StepInput(_lone_or_dict(probes, observed), {name: probes[key] for name, key in states.items()})

    @cache
    def function(sample: bool, forced: tuple[tuple[str, int], ...]) -> Callable[[Any], Arrays]:
        edit = greedy.without_exploration if draws.kinds and not sample else greedy.seeded
        return saved.with_graph(with_sides(edit(saved.meta.graph_def), forced)).function(signature)

    def reference(query: ReferenceInput) -> StepOutput:
        row = {key: spaces.pick(query.observation, path) for key, path in paths.items()}
        state = query.state or {name: x[None] for name, x in initial.items()}
        row |= {key: state[name] for name, key in states.items()}
        results = function(query.sample, steering.forced)(
            {key: np.repeat(x, rows or 1, axis=0) for key, x in row.items()}
        )
        return as_output({key: x[:1] for key, x in results.items()})

    stages = [Stage("network", f"the signature {signature}")]
    if draws.kinds and options.request.sample:
        stages.append(Stage("sample", draws.description))
    return LoadedPolicy(
        provenance("tensorflow", "SavedModel", saved),
        preprocessing,
        TensorFlowNetwork(given, as_output(traced), batch_sizes(rows), steering=steering),
        reference,
        _output_space(as_output(draws.outputs), rows),
        is_bare=True,
        stages=stages,
        initial_state=initial,
    )


def describe_model(model: Any, options: Options) -> LoadedPolicy:
    """Describe anything that TensorFlow can trace: a Keras model or layer, tf.Module or tf.function."""
    is_keras, name = hasattr(model, "compute_output_shape"), type(model).__name__
    keywords = {"training": False} if is_keras else {}
    declared = _declared_by(model)
    preprocessing = _network_preprocessing(options, declared)
    space, ports = preprocessing.network_space, trees.arrays(plain_nest(declared))
    shapes = {path: leaf.shape for path, leaf in spaces.leaves(space).items()}
    dtypes = {path: np.dtype(ports.get(path, leaf).dtype) for path, leaf in spaces.leaves(space).items()}
    rows = _saved_rows(ports.values())

    def call(*parts: Any) -> Any:
        observation = spaces.nest(space, dict(zip(dtypes, parts, strict=True)))
        return model(list(observation) if isinstance(declared, list) else observation, **keywords)

    def reference(query: ReferenceInput) -> StepOutput:
        given, act = (
            spaces.flatten(space, query.observation),
            steered(steering.forced) if steering.forced else call,
        )
        parts = (tf.constant(np.repeat(given[at], rows or 1, axis=0).astype(dtypes[at])) for at in dtypes)
        return StepOutput(trees.map_arrays(lambda x: np.asarray(x)[:1], plain_nest(act(*parts))))

    fix = "Check --obs-shape, --env or example=. It must take a batch of observations."
    failure = f"The {name} cannot be called on {spaces.describe(space)}"
    with calling_user_code(failure, fix):
        specs = [tf.TensorSpec((rows, *shapes[path]), dtypes[path]) for path in shapes]
        function = tf.function(call).get_concrete_function(*specs)
    probes = _probes(shapes, dtypes, rows)
    output = StepOutput(trace_function(function, list(probes.values()), rows, loop_limit(options.facts)))
    steering, steered = Steering(), cache(partial(with_forced_sides, function))
    with calling_user_code(failure, fix):  # which runs it, so only after its ops proved to have no effect
        require_pure(model, call, specs)
    return LoadedPolicy(
        provenance("keras" if is_keras else "tensorflow", name),
        preprocessing,
        TensorFlowNetwork(
            StepInput(spaces.nest(space, probes)), output, batch_sizes(rows), steering=steering
        ),
        reference,
        _output_space(output, rows),
        is_bare=True,
        stages=[Stage("network", name)],
    )


def _probes(shapes: Mapping[Any, Any], dtypes: Mapping[Any, Any], rows: int | None) -> dict[Any, Value]:
    rng = np.random.default_rng(0)
    leaves = {key: spaces.box(shape, dtypes[key]) for key, shape in shapes.items()}
    return {key: probe(str(key), leaf, dtypes[key], batch_sizes(rows), rng) for key, leaf in leaves.items()}


def _output_space(output: StepOutput, rows: int | None) -> Space:
    for value in trees.arrays(output).values():
        if [shape[:1] for shape in value.shapes] != [(size,) for size in batch_sizes(rows)]:
            raise InputError(
                f"For a batch of {batch_sizes(rows)[-1]}, the model returns the shape {value.sample.shape}. "
                "Every output needs the batch axis first."
            )
    one_row = trees.map_arrays(lambda x: np.zeros(x.sample.shape[1:], x.graph_dtype), output.action)
    return trees.space_of(one_row)


def _lone_or_dict(tensors: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Take a lone tensor for the whole observation or action, and several for a dict."""
    return tensors[keys[0]] if len(keys) == 1 else {key: tensors[key] for key in keys}


def _the_signature(saved: SavedModel) -> str:
    names = saved.signatures
    if _DEFAULT_SIGNATURE in names or len(names) == 1:
        return _DEFAULT_SIGNATURE if _DEFAULT_SIGNATURE in names else names[0]
    found = f"the signatures {', '.join(names)}" if names else "no signature"
    raise InputError(
        f"{saved.folder} has {found}, so what acts is not known. Save it with one: "
        "tf.saved_model.save(model, folder, signatures=the_function_that_acts)."
    )


def _state_pairs(inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> dict[str, str]:
    """Find the inputs that an output feeds at the next step: `h_in` and `h_out`, or `h` and `next_h`."""
    pairs = {}
    for key, port in inputs.items():
        names = (f"next_{key}", f"new_{key}", f"{key.removesuffix('_in')}_out")
        row_shape = (port.shape or ())[1:]
        fitting = (x for x in names if x in outputs and (outputs[x].shape or ())[1:] == row_shape)
        if name := next(fitting, None):
            pairs[key] = name
    return pairs if len(pairs) < min(len(inputs), len(outputs)) else {}


def _declared_by(model: Any) -> Any:
    """Read a model's inputs as a nest of ports, or None if it does not declare them."""
    inputs = None
    with suppress(AttributeError, TypeError, IndexError):
        inputs = model.input_signature[0]
    with suppress(AttributeError, ValueError):
        inputs = model.inputs
        inputs = model.input  # has the nest, but a Sequential model that was never called lacks it
    if isinstance(inputs, (list, tuple)) and len(inputs) == 1:
        inputs = inputs[0]
    return None if inputs is None else tf.nest.map_structure(_port, inputs)


def _network_preprocessing(options: Options, declared: Any) -> Preprocessing:
    """Plan the observation of a model that declares a nest of ports, or None if it takes anything."""
    declared, own_space = plain_nest(declared), None
    ports = trees.arrays(declared)
    if ports and all(port.shape and None not in port.shape[1:] for port in ports.values()):
        own_space = trees.space_of(trees.map_arrays(lambda x: replace(x, shape=x.row_shape), declared))
    planned = plan_preprocessing(options, own_space, example=_arrays(options.example))
    shapes = {path: (None, *x.shape) for path, x in spaces.leaves(planned.network_space).items()}
    fits = (tf.TensorShape(port.shape).is_compatible_with(shapes[path]) for path, port in ports.items())
    if ports and not (ports.keys() == shapes.keys() and all(fits)):
        takes = ", ".join(f"{'/'.join(map(str, path))} {port.shape}".strip() for path, port in ports.items())
        raise InputError(
            f"The model takes {takes}, batch axis first, but the observation is "
            f"{spaces.describe(planned.network_space)}. Check --obs-shape, --env or example=, which are for "
            "one row."
        )
    return planned


def _saved_rows(ports: Iterable[Port]) -> int | None:
    return next((port.shape[0] for port in ports if port.shape and port.shape[0]), None)


def _arrays(example: Any) -> Any:
    """Convert an example, in which a list of numbers is one array and any other list is a nest."""
    parts = trees.children(example)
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
