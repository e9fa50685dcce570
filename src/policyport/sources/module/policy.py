"""Describing a plain module, whose forward pass is both the step and the reference."""

from typing import Any

import torch

from policyport.contract import spaces
from policyport.contract.errors import InputError, first_line
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import Constant, Space
from policyport.frontends import trees
from policyport.frontends.pytorch.calling import Convention, Tensors, as_tensors, find_convention, repeat
from policyport.frontends.pytorch.copies import traceable_copy
from policyport.frontends.pytorch.distributions import with_actions
from policyport.frontends.pytorch.greedy import neutral_draws
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.processing.observations import Normalize
from policyport.processing.preprocessing import plan_preprocessing
from policyport.sources.base import LoadedPolicy, ModuleOptions, versions
from policyport.sources.module.loading import load_module


def describe_module(thing: Any, options: ModuleOptions) -> LoadedPolicy:
    loaded = load_module(thing, options)
    example = trees.with_arrays(options.example)
    preprocessing = plan_preprocessing(options, example=example)
    template = preprocessing.network_row() if example is None else example
    module, row = traceable_copy(loaded.module), as_tensors(preprocessing.network_row())
    convention = find_convention(module, template, row, trees.with_arrays(options.example_state))
    output_space, changed_keys = _rehearse(module, convention, row)
    initial = convention.initial_state()
    names = trees.state_names(initial)

    def step(module: torch.nn.Module, inputs: StepInput) -> StepOutput:
        observation = convention.arguments(module, trees.arrays(inputs.observation))
        output, state = convention.call(
            module, observation, {path: inputs.state[names[path]] for path in names}
        )
        return StepOutput(_actions(output, inputs.sample), {names[path]: x for path, x in state.items()})

    def reference(query: ReferenceInput) -> StepOutput:
        state = query.state or {names[path]: x.unsqueeze(0) for path, x in initial.items()}
        observation = trees.filled(query.observation, as_tensors(query.observation))
        inputs = StepInput(observation, trees.map_arrays(torch.clone, state), sample=query.sample)
        with torch.no_grad(), neutral_draws(options.request.sample and not query.sample):
            output = step(loaded.module, inputs)
        _check_constants(output.action, output_space)
        return output

    notes, warnings = loaded.notes, loaded.warnings
    if any(part.any() for part in initial.values()):
        notes.append("example_state is not all zeros, and was built in as the state that starts an episode.")
    if changed_keys:
        warnings.append(
            f"The forward pass changes its input's keys ({', '.join(changed_keys)}). The export takes the "
            "keys of the example as it was given, and does not change them."
        )
    is_settled = options.normalizer is not None or any(isinstance(x, Normalize) for x in preprocessing.steps)
    if options.weights and loaded.unread_statistics and not is_settled:
        warnings.append(
            f"{options.weights.name} also holds {', '.join(loaded.unread_statistics)}, which is not built "
            "in. If the policy was trained on normalised observations, pass the statistics with "
            "--normalizer. If not, pass --no-normalizer."
        )
    return LoadedPolicy(
        Provenance("pytorch", loaded.name, versions=versions("torch")),
        preprocessing,
        TorchNetwork(loaded.module, step),
        reference,
        output_space,
        is_bare=True,
        stages=[Stage("network", loaded.name)],
        initial_state={names[path]: trees.as_numpy(x) for path, x in initial.items()},
        notes=notes,
        warnings=warnings,
    )


def _actions(output: Any, sample: bool) -> Any:
    has_no_state = isinstance(output, tuple) and len(output) == 2 and output[1] is None
    return with_actions(output[0] if has_no_state else output, sample)


def _rehearse(module: torch.nn.Module, convention: Convention, row: Tensors) -> tuple[Space, list[str]]:
    """Call the module eagerly. Returns the space of its output, and the keys that it changed in its input."""
    errors, is_batched = [], False
    for rows in (2, 1):  # two, so that a bare squeeze() keeps the batch axis; some modules take only one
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
    if len(errors) == 2:
        raise InputError(
            f"The module gives no action for one observation ({first_line(errors[1])}). It must work on a "
            "batch of one, and a distribution that it returns must have a mode."
        ) from errors[1]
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
