"""Capturing a plain module, and acting with it as the reference."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from policyport.sources.bare_network import finish_network
from policyport.sources.captured import Captured, SourceOptions, versions
from policyport.sources.module import trees
from policyport.sources.module.calling import Convention, Tensors, find_convention, repeat
from policyport.sources.module.learning import teach_module
from policyport.sources.module.loading import load_module
from policyport.sources.module.outputs import check_constants, resolved
from policyport.sources.pipeline import Pipeline
from policyport.sources.preprocessing import start_pipeline
from policyport.sources.pytorch.copies import traceable_copy
from policyport.sources.pytorch.neutral import neutral_draws
from policyport.sources.pytorch.tracing import traced
from policyport.spec import spaces
from policyport.spec.errors import InputError, first_line
from policyport.spec.manifest import Source
from policyport.spec.reference import Answer, Query, Reference
from policyport.spec.spaces import Space


def capture_module(source: Any, options: SourceOptions) -> Captured:
    pipeline, template = start_with_template(options)
    original, name = load_module(source, pipeline)
    module = traceable_copy(original)
    row = {path: example_row(pipeline, path, leaf) for path, leaf in spaces.leaves(pipeline.space).items()}
    state_template = None if options.example_state is None else trees.with_arrays(options.example_state)
    convention = find_convention(module, template, row, state_template)
    output_space = _rehearse(pipeline, module, convention, row)

    def forward(observation: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        output, next_state = convention.call(module, convention.arguments(module, observation), state)
        return trees.arrays(resolved(output, options.sample)), next_state

    # What is stored is the distance from the initial state, so that zeros start an episode.
    initial = {path: part.numpy() for path, part in convention.initial_state().items()}
    stored = {
        path: pipeline.state("_".join(map(str, path)) or "h", part.shape, spaces.contract_dtype(part.dtype))
        for path, part in initial.items()
    }
    state = {path: x + initial[path] if initial[path].any() else x for path, x in stored.items()}
    outputs, next_state = traced(pipeline, module, forward, pipeline.observation, state)
    for path, x in next_state.items():
        pipeline.carry(stored[path], x - initial[path] if initial[path].any() else x)
    if any(part.any() for part in initial.values()):
        pipeline.notes.append(
            "example_state is not all zeros, and was built in as the state that starts an episode."
        )
    pipeline.stage("network", name)
    about = Source("pytorch", name, versions=versions("torch"))

    def call(network: torch.nn.Module, observation: Tensors) -> Tensors:
        output, _ = convention.call(network, convention.arguments(network, observation), {})
        return trees.arrays(resolved(output, sample=False))

    reference = _reference(original, convention, pipeline, output_space)
    teach = teach_module(pipeline, module, module, original, lambda: traceable_copy(original), call)
    return finish_network(pipeline, about, output_space, outputs, reference, teach)


def start_with_template(options: SourceOptions) -> tuple[Pipeline, Any]:
    """The pipeline, and a template of what the module takes."""
    if options.example is None:
        pipeline = start_pipeline(options)
        return pipeline, spaces.nest(pipeline.space, dict.fromkeys(spaces.leaves(pipeline.space)))
    example = trees.with_arrays(options.example)
    pipeline = start_pipeline(options, trees.space_of(example))
    rows = {path: trees.as_numpy(array)[np.newaxis] for path, array in trees.arrays(example).items()}
    raw = spaces.leaves(pipeline.observation_space)
    pipeline.example = {path: row for path, row in rows.items() if row.shape[1:] == raw[path].shape}
    return pipeline, example


def example_row(pipeline: Pipeline, path: spaces.KeyPath, leaf: spaces.Leaf) -> torch.Tensor:
    row = pipeline.example.get(path, np.clip(np.zeros((1, *leaf.shape)), leaf.low, leaf.high))
    return torch.from_numpy(row.astype(pipeline.observation[path].dtype))


def _rehearse(pipeline: Pipeline, module: torch.nn.Module, convention: Convention, row: Tensors) -> Space:
    """The space of the module's output, from one eager call, which also shows whether it edits its input."""
    errors = []
    for rows in (2, 1):  # two, so that a bare squeeze() keeps the batch axis; some modules take only one
        given = convention.arguments(module, {path: repeat(x, rows) for path, x in row.items()})
        keys = _keys(given)
        state = {path: repeat(x.unsqueeze(0), rows) for path, x in convention.initial_state().items()}
        try:
            with torch.no_grad():
                output = resolved(convention.call(module, given, state)[0], sample=False)
        except Exception as error:
            errors.append(error)
            continue
        if all(part.shape[:1] == (rows,) for part in trees.arrays(output).values()):
            break
    else:
        rows = 0
    if len(errors) == 2:
        raise InputError(
            f"The module gives no action for one observation ({first_line(errors[1])}). It must work on a "
            "batch of one, and a distribution that it returns must have a mode."
        ) from errors[1]
    if changed := sorted(".".join(map(str, path)) for path in keys ^ _keys(given)):
        pipeline.warnings.append(
            f"The forward pass changes its input's keys ({', '.join(changed)}). The export takes the keys of "
            "the example as it was given, and does not change them."
        )
    return trees.space_of(output, batched=rows > 0)


def _keys(tree: Any, path: spaces.KeyPath = ()) -> set[spaces.KeyPath]:
    parts = trees.children(tree) or {}
    return {path}.union(*(_keys(part, (*path, key)) for key, part in parts.items()))


def _reference(
    module: torch.nn.Module, convention: Convention, pipeline: Pipeline, output_space: Space
) -> Reference:
    space, may_sample = pipeline.space, pipeline.options.sample
    start = {path: x.unsqueeze(0) for path, x in convention.initial_state().items()}

    def act(query: Query) -> Answer:
        observation = {path: torch.tensor(x) for path, x in spaces.flatten(space, query.observation).items()}
        state = {path: x.clone() for path, x in (query.state or start).items()}
        with torch.no_grad(), neutral_draws(may_sample and not query.sample):
            output, next_state = convention.call(module, convention.arguments(module, observation), state)
            output = resolved(output, query.sample)
        check_constants(output, output_space)
        return Answer({path: trees.as_numpy(part) for path, part in trees.arrays(output).items()}, next_state)

    return act
