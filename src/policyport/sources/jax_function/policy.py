"""Describing a JAX function, which is both the step and the reference."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from policyport.contract.errors import InputError, first_line
from policyport.contract.findings import note
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import ReferenceInput, Witness
from policyport.frontends import trees
from policyport.frontends.jax.network import JaxNetwork
from policyport.frontends.jax.purity import require_pure
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.user_code import needed_arguments
from policyport.steps.preprocessing import plan_preprocessing

_KEY = re.compile(r"key|rng|seed", re.IGNORECASE)
_BRAX_EXTRAS = {"log_prob", "raw_action", "distribution_params", "value"}
Call = Callable[[Any, Any, Any], tuple[Any, Any]]  # observation, state and key to output and next state


def describe_function(function: Any, options: Options) -> LoadedPolicy:
    example, first_state = trees.with_arrays(options.example), trees.with_arrays(options.example_state)
    preprocessing = plan_preprocessing(options, example=example)
    initial = trees.arrays(first_state)
    names = trees.state_names(initial)
    row = StepInput(preprocessing.network_row(), {names[at]: x[np.newaxis] for at, x in initial.items()})
    template = row.observation if example is None else example
    call = _find_call(
        function, trees.filled(template, trees.arrays(_first_row(row.observation))), first_state
    )
    wanted = [name for name in ("value", "log_prob") if name in options.request.outputs]

    def step(inputs: StepInput, key: Any) -> StepOutput:
        state = trees.filled(first_state, {at: inputs.state[name] for at, name in names.items()})
        action, state = call(trees.filled(template, trees.arrays(inputs.observation)), state, key)
        # Brax returns a dict beside the action, most of which is for training.
        action, more = action if _has_extras(action) else (action, dict[str, Any]())
        standard = {name: more[name] for name in wanted if name in more}
        return StepOutput(action, {names[at]: x for at, x in trees.arrays(state).items()}, **standard)

    require_pure(function, lambda inputs: step(inputs, jax.random.PRNGKey(0)), _first_row(row))
    network = JaxNetwork(step, row)

    def reference(query: ReferenceInput) -> StepOutput:
        return network.run(StepInput(query.observation, query.state or row.state, sample=query.sample))

    is_brax = str(getattr(inspect.unwrap(function), "__module__", "")).startswith("brax.")
    name = getattr(function, "__name__", type(function).__name__)
    text = "The function draws at random. The export takes the centre of each draw."
    centred = note("draws-centred", text, "--sample keeps them.")
    return LoadedPolicy(
        Provenance("brax" if is_brax else "jax", name, versions=versions("jax", "jax2onnx")),
        preprocessing,
        network,
        reference,
        trees.space_of(_first_row(network.run(row).action)),
        is_bare=True,
        stages=[Stage("network", name)],
        initial_state={names[at]: x for at, x in initial.items()},
        witness=Witness.FRAMEWORK if is_brax else Witness.OWN,
        findings=[centred] if network.draws and not options.request.sample else [],
    )


def _first_row(rows: Any) -> Any:
    return trees.map_arrays(lambda x: np.asarray(x[0]) if isinstance(x, np.ndarray) else x[0], rows)


def _has_extras(output: Any) -> bool:
    is_pair = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping)
    return is_pair and output[1].keys() <= _BRAX_EXTRAS


def _find_call(function: Any, observation: Any, state: Any) -> Call:
    """Find how to pass the observation, then any state, and a key by its name, with a batch axis or not."""
    needed = needed_arguments(function)
    key_at = next((index for index, name in enumerate(needed) if _KEY.search(name)), None)

    def call(observation: Any, state: Any, key: Any) -> tuple[Any, Any]:
        arguments = [observation] if state is None else [observation, state]
        if key_at is not None:
            arguments.insert(key_at, key)
        output = function(*arguments)
        return (output, None) if state is None else (output[0], output[1])

    def call_with_batch(observation: Any, state: Any, key: Any) -> tuple[Any, Any]:
        observation, state = trees.map_arrays(lambda x: x[np.newaxis], (observation, state))
        return _first_row(call(observation, state, key))

    errors, (observation, state) = [], trees.map_arrays(jax.numpy.asarray, (observation, state))
    for way in (call, call_with_batch):
        try:
            way(observation, state, jax.random.PRNGKey(0))
            return way
        except Exception as error:
            errors.append(error)
    raise InputError(
        f"The function fails on one observation ({first_line(errors[0])}). It must take the observation, "
        "then its state if example_state= is given, and any random key under a name such as `key`. Bind "
        "its parameters first, as in functools.partial(model.apply, params)."
    ) from errors[0]
