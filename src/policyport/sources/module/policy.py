"""Describing a plain module, whose forward pass is both the step and the reference."""

import itertools
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from policyport.contract import spaces
from policyport.contract.errors import InputError, first_line, raise_if_ours
from policyport.contract.facts import Facts
from policyport.contract.findings import note
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import Constant, Space
from policyport.frontends import trees
from policyport.frontends.pytorch.calling import Convention, Tensors, as_tensors, find_convention, repeat
from policyport.frontends.pytorch.copies import traceable_copy
from policyport.frontends.pytorch.distributions import with_actions
from policyport.frontends.pytorch.greedy import neutral_draws, refusing_nan
from policyport.frontends.pytorch.memory import holding, start_episode
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.module.loading import load_module
from policyport.steps.normalizer_choice import Evidence
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing


def describe_module(thing: Any, options: Options, stated_space: Space | None = None) -> LoadedPolicy:
    loaded = load_module(thing, options)
    example = trees.with_arrays(options.example)
    evidence = Evidence()
    if options.weights and loaded.unread_statistics:
        held = f"{options.weights.name} also holds {', '.join(loaded.unread_statistics)}"
        evidence = Evidence(unread=f"{held}, but not the formula that the policy was trained with.")
    planned = plan_preprocessing(options, stated_space, example=example, evidence=evidence)
    preprocessing, convention = _way_to_call(loaded.module, planned, example, options.example_state)
    row = as_tensors(preprocessing.network_row())
    initial, memory = convention.initial_state(), _find_memory(loaded.module, convention, row, options.facts)
    output_space, changed_keys = _rehearse(traceable_copy(loaded.module), convention, row, bool(memory))
    names = trees.state_names([*initial, *memory], _state_name)
    chooses = any(leaf.dtype != "float32" for leaf in spaces.leaves(output_space).values())

    def act(
        module: torch.nn.Module, inputs: StepInput, held: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        observation = convention.arguments(module, trees.arrays(inputs.observation))
        with holding(module, held) as kept:
            output, state = convention.call(
                module, observation, {at: inputs.state[names[at]] for at in initial}
            )
        return _actions(output, inputs.sample), {names[key]: x for key, x in (*state.items(), *kept.items())}

    def step(module: torch.nn.Module, inputs: StepInput) -> StepOutput:
        action, state = act(
            module, inputs, {key: inputs.state[names[key]].reshape(x.shape) for key, x in memory.items()}
        )
        rows = {names[key]: state[names[key]].reshape(inputs.state[names[key]].shape) for key in memory}
        return StepOutput(action, state | rows)

    def reference(query: ReferenceInput) -> StepOutput:
        """Memory stays in the module's own types here, so that a Python number counts as it does there."""
        state = query.state or {names[path]: x.unsqueeze(0) for path, x in initial.items()}
        held = {key: state[names[key]] if query.state else attrgetter(key)(loaded.module) for key in memory}
        observation = trees.filled(query.observation, as_tensors(query.observation))
        inputs = StepInput(observation, trees.map_arrays(torch.clone, state), sample=query.sample)
        with (
            torch.no_grad(),
            neutral_draws(options.request.sample and not query.sample),
            refusing_nan(chooses),
        ):
            output = StepOutput(*act(loaded.module, inputs, held))
        _check_constants(output.action, output_space)
        return output

    findings = loaded.findings
    if memory:
        text = (
            f"The forward pass changes {', '.join(memory)}, which later actions depend on, so that is state."
        )
        findings.append(note("memory-is-state", text))
    if any(part.any() for part in initial.values()):
        text = "example_state is not all zeros, and was built in as the state that starts an episode."
        findings.append(note("initial-state-built-in", text))
    if changed_keys:
        text = (
            f"The forward pass changes its input's keys ({', '.join(changed_keys)}). The export takes the "
            "keys of the example as it was given, and does not change them."
        )
        findings.append(note("input-keys-changed", text))
    return LoadedPolicy(
        Provenance("pytorch", loaded.name, versions=versions("torch")),
        preprocessing,
        TorchNetwork(loaded.module, step, memory=tuple(memory)),
        reference,
        output_space,
        is_bare=True,
        stages=[Stage("network", loaded.name)],
        initial_state={names[path]: trees.as_numpy(x) for path, x in initial.items()}
        | {names[key]: x.reshape(trees.without_batch_axis(x.shape)) for key, x in memory.items()},
        findings=findings,
    )


def _way_to_call(
    original: torch.nn.Module, planned: Preprocessing, example: Any, state: Any
) -> tuple[Preprocessing, Convention]:
    """Find a row on which the module runs, and how it wants that. Raises what the first row met."""
    errors, module = [], traceable_copy(original)
    for preprocessing in itertools.chain([planned], planned.with_other_rows()):
        row = preprocessing.network_row()
        try:
            template = row if example is None else example
            return preprocessing, find_convention(module, template, as_tensors(row), trees.with_arrays(state))
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _state_name(key: spaces.KeyPath | str) -> str:
    """A part of the state that forward takes has a path, and an attribute a dotted name."""
    return key.replace(".", "_") if isinstance(key, str) else trees.path_name(key)


def _find_memory(
    original: torch.nn.Module, convention: Convention, row: Tensors, facts: Facts
) -> dict[str, np.ndarray]:
    """Reset `original`, and give the first value of each attribute that one call leaves for the next."""

    def call(module: torch.nn.Module) -> Any:
        state = {path: x.unsqueeze(0).clone() for path, x in convention.initial_state().items()}
        observation = convention.arguments(module, trees.map_arrays(torch.clone, row))
        output, next_state = convention.call(module, observation, state)
        return _actions(output, sample=False), next_state

    try:
        with torch.no_grad():
            return start_episode(original, call, facts)
    except Exception as error:
        raise_if_ours(error)
        return {}  # the rehearsal meets the fault again, and explains it


def _actions(output: Any, sample: bool) -> Any:
    has_no_state = isinstance(output, tuple) and len(output) == 2 and output[1] is None
    return with_actions(output[0] if has_no_state else output, sample)


def _rehearse(
    module: torch.nn.Module, convention: Convention, row: Tensors, one_row_only: bool
) -> tuple[Space, list[str]]:
    """Call the module eagerly. Returns the space of its output, and the keys that it changed in its input."""
    errors, is_batched = [], False
    sizes = (1,) if one_row_only else (2, 1)  # two, so that a bare squeeze() keeps the batch axis
    for rows in sizes:
        given = convention.arguments(module, {path: repeat(x, rows) for path, x in row.items()})
        keys = _keys(given)
        state = {path: repeat(x.unsqueeze(0), rows) for path, x in convention.initial_state().items()}
        try:
            with torch.no_grad():
                output = _actions(convention.call(module, given, state)[0], sample=False)
        except Exception as error:
            errors.append(error)
            continue
        if is_batched := all(part.shape[:1] == (rows,) for part in trees.arrays(output).values()):
            break
    if len(errors) == len(sizes):
        raise InputError(
            f"The module gives no action for one observation ({first_line(errors[-1])}). It must work on a "
            "batch of one, and a distribution that it returns must have a mode."
        ) from errors[-1]
    one_row = trees.map_arrays(lambda x: trees.as_numpy(x[0] if is_batched else x), output)
    return trees.space_of(one_row), sorted(".".join(map(str, path)) for path in keys ^ _keys(given))


def _keys(tree: Any, path: spaces.KeyPath = ()) -> set[spaces.KeyPath]:
    parts = trees.children(tree) or {}
    return {path}.union(*(_keys(part, (*path, key)) for key, part in parts.items()))


def _check_constants(output: Any, recorded: Space) -> None:
    """What is no tensor is recorded once, so it must not depend on the observation."""
    fixed = {path: leaf for path, leaf in spaces.walk(recorded) if isinstance(leaf, Constant)}
    for path, leaf in trees.leaves(output).items() if fixed else ():
        if path in fixed and trees.space_of(leaf) != fixed[path]:
            raise InputError(
                f"The module's output{''.join(f'[{key!r}]' for key in path)} is a {type(leaf).__name__} that "
                "changes from call to call, and an export would freeze it. Return it as a tensor, without "
                ".item() or .tolist(), inside dicts, tuples or dataclasses."
            )
