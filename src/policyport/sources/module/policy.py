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
from policyport.frontends.pytorch.branching import active_reading
from policyport.frontends.pytorch.calling import (
    Convention,
    Tensors,
    as_tensors,
    find_convention,
    repeat,
    without_endless_loop,
)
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
    preprocessing, convention = _find_convention(loaded.module, planned, example, options.example_state)
    row = as_tensors(preprocessing.network_row())
    initial, memory = convention.initial_state(), _find_memory(loaded.module, convention, row, options.facts)
    output_space, changed_keys = _dry_run(traceable_copy(loaded.module), convention, row, bool(memory))
    names = trees.state_names([*initial, *memory], _state_name)
    chooses = any(leaf.dtype != "float32" for leaf in spaces.leaves(output_space).values())

    def act(module: torch.nn.Module, inputs: StepInput, held: Mapping[str, Any]) -> StepOutput:
        observation = convention.arguments(module, trees.arrays(inputs.observation))
        state = {path: inputs.state[names[path]] for path in initial}
        with holding(module, held) as kept:
            output, state = convention.call(module, observation, state)
        next_state = {names[key]: x for key, x in (*state.items(), *kept.items())}
        return StepOutput(_actions(output, inputs.sample), next_state)

    def step(module: torch.nn.Module, inputs: StepInput) -> StepOutput:
        held = {key: inputs.state[names[key]].reshape(x.shape) for key, x in memory.items()}
        held |= {key: held[key].long() for key, x in memory.items() if x.dtype == np.int64}
        output = act(module, inputs, held)
        for name in [names[key] for key in memory]:
            output.next_state[name] = output.next_state[name].reshape(inputs.state[name].shape)
        return output

    def reference(query: ReferenceInput) -> StepOutput:
        """Act with memory in the module's own types, so that a Python number counts as it does there."""
        state = query.state or {names[path]: x.unsqueeze(0) for path, x in initial.items()}
        held = {key: state[names[key]] if query.state else attrgetter(key)(loaded.module) for key in memory}
        if active_reading():  # a branch on a Python number cannot be forced
            held = {key: x if x is None else torch.as_tensor(x) for key, x in held.items()}
        observation = trees.filled(query.observation, as_tensors(query.observation))
        inputs = StepInput(observation, trees.map_arrays(torch.clone, state), sample=query.sample)
        is_neutral = options.request.sample and not query.sample
        with torch.no_grad(), neutral_draws(is_neutral), refusing_nan(chooses):
            output = act(loaded.module, inputs, held)
        _check_constants(output.action, output_space)
        return output

    findings = loaded.findings
    if memory:
        changed = ", ".join(memory)
        text = f"The forward pass changes {changed}, which later actions depend on, so that is state."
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


def _find_convention(
    original: torch.nn.Module, planned: Preprocessing, example: Any, state: Any
) -> tuple[Preprocessing, Convention]:
    """Find a row on which the module runs, and how to pass it. Failing that, raise the first row's error."""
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
    """Name a part of the state, from its path in forward's argument or its attribute's dotted name."""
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
        return {}  # the dry run meets the fault again, and explains it


def _actions(output: Any, sample: bool) -> Any:
    has_no_state = isinstance(output, tuple) and len(output) == 2 and output[1] is None
    if isinstance(output, (int, float, torch.SymInt, torch.SymFloat)):  # as from .item()
        return torch.tensor([output])
    return with_actions(output[0] if has_no_state else output, sample)


def _dry_run(
    module: torch.nn.Module, convention: Convention, row: Tensors, one_row_only: bool
) -> tuple[Space, list[str]]:
    """Call the module eagerly, and return its output's space and the keys that it changed in its input."""
    errors, is_batched = [], False
    sizes = (1,) if one_row_only else (2, 1)  # two, so that a bare squeeze() keeps the batch axis
    for rows in sizes:
        given = convention.arguments(module, {path: repeat(x, rows) for path, x in row.items()})
        keys = _keys(given)
        state = {path: repeat(x.unsqueeze(0), rows) for path, x in convention.initial_state().items()}
        try:
            with torch.no_grad(), without_endless_loop():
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
    """Refuse an output that is no tensor and that varies, since it is recorded only once."""
    fixed = {path: leaf for path, leaf in spaces.walk(recorded) if isinstance(leaf, Constant)}
    for path, leaf in trees.leaves(output).items() if fixed else ():
        if path in fixed and trees.space_of(leaf) != fixed[path]:
            raise InputError(
                f"The module's output{''.join(f'[{key!r}]' for key in path)} is a {type(leaf).__name__} that "
                "changes from call to call, and an export would freeze it. Return it as a tensor, without "
                ".item() or .tolist(), inside dicts, tuples or dataclasses."
            )
