"""Describing an exported program, as a module that states what it takes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import note
from policyport.contract.manifest import Stage
from policyport.frontends import trees
from policyport.sources.base import LoadedPolicy, Options
from policyport.sources.exported_program.archive import as_plain_data
from policyport.sources.module.policy import describe_module


class _Program(torch.nn.Module):
    """This module calls a program with an observation and a state, and fills up any fixed batch."""

    def __init__(self, program: Any, rows: int | None, is_spread: bool, is_float64: bool) -> None:
        super().__init__()
        self.program, self._rows, self._is_spread = program.module(), rows, is_spread
        self._is_float64 = is_float64

    def train(self, mode: bool = True) -> Any:
        return self  # a program has the mode that it was exported in, and refuses to change it

    def forward(self, observation: Any, *state: Any) -> Any:
        arguments = (*observation, *state) if self._is_spread else (observation, *state)
        if self._is_float64:
            arguments = pytree.tree_map(lambda x: x.double() if x.is_floating_point() else x, arguments)
        if self._rows in (None, 1):
            return self.program(*arguments)
        rows = self._rows
        filled = pytree.tree_map(lambda x: x.reshape(1, *x.shape[1:]).repeat_interleave(rows, 0), arguments)
        return pytree.tree_map(lambda x: x[:1], self.program(*filled))


def describe_program(thing: Any, options: Options) -> LoadedPolicy:
    program = _load(thing, options.trust) if isinstance(thing, Path) else thing
    inputs = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in inputs]
    sizes = [length for x in examples for length in getattr(x, "shape", [None])[1:]]
    if len(examples) != program.call_spec.in_spec.num_leaves or not all(isinstance(n, int) for n in sizes):
        raise InputError(
            "The torch.export program must take only tensors, whose lengths are fixed but for the batch. "
            "Export it again so, or pass the module that it was made from."
        )
    rows = [trees.with_arrays(torch.zeros(x.shape[1:], dtype=x.dtype)) for x in examples]
    arguments, keywords = pytree.tree_unflatten(rows, program.call_spec.in_spec)
    if keywords:
        fix = "Export it again with positional arguments."
        raise InputError(f"The torch.export program takes keywords. {fix}")
    observed = arguments if options.example_state is None else arguments[:-1]
    batch = examples[0].shape[0] if isinstance(examples[0].shape[0], int) else None
    is_float64 = {x.dtype for x in examples if x.is_floating_point()} == {torch.float64}
    module = _Program(program, batch, len(observed) > 1, is_float64)
    space = trees.space_of(observed if len(observed) > 1 else observed[0])
    policy = describe_module(module, options, space)
    text = f"The program's batch of {batch} is built in, so each row costs as much as {batch}."
    slow = note("batch-built-in", text, "For speed, export it with a batch of 1 or a dynamic one.")
    return replace(
        policy,
        provenance=replace(policy.provenance, algorithm="ExportedProgram"),
        stages=[Stage("network", "ExportedProgram")],
        findings=policy.findings if batch in (None, 1) else [*policy.findings, slow],
    )


def _load(path: Path, trust: bool) -> Any:
    source = path if trust else as_plain_data(path)
    fix = "Save it again with this release of PyTorch, or pass the module that it was made from."
    with as_input_error(f"{path} cannot be loaded by torch.export", fix):
        return torch.export.load(source)
