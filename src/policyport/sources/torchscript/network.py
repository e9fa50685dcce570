"""Capturing a TorchScript module, with whatever it remembers as explicit state."""

from __future__ import annotations

from typing import Any

import torch

from policyport.sources.bare_network import finish_network
from policyport.sources.captured import Captured, SourceOptions, versions
from policyport.sources.memory import has_started, row_shape
from policyport.sources.module import trees
from policyport.sources.module.calling import Tensors
from policyport.sources.module.learning import teach_module
from policyport.sources.module.network import example_row, start_with_template
from policyport.sources.pipeline import Pipeline
from policyport.sources.pytorch.copies import check_finite
from policyport.sources.pytorch.tracing import traced
from policyport.sources.torchscript import loading
from policyport.sources.torchscript.calling import find_call
from policyport.sources.torchscript.recording import Recording, refuse_lists
from policyport.sources.torchscript.reference import Player
from policyport.sources.torchscript.stepping import ARGUMENT, Memory, Stepper, find_memory
from policyport.spec import spaces
from policyport.spec.manifest import Source


def capture_script(source: Any, options: SourceOptions) -> Captured:
    saved = loading.saved(source)
    pipeline, template = start_with_template(options)
    row = {path: example_row(pipeline, path, leaf) for path, leaf in spaces.leaves(pipeline.space).items()}
    call = find_call(saved, template, row, options.example_state)
    stepper = find_memory(saved, call, row)
    check_finite(stepper.module)
    refuse_lists(stepper.module)
    step = _Step(stepper, row)
    state = {
        path: pipeline.state(
            _name(path), row_shape(tuple(x.shape)), spaces.contract_dtype(trees.as_numpy(x).dtype)
        )
        for path, x in trees.arrays(stepper.later).items()
    }
    started = [has_started(pipeline)] if step.needs_flag else []
    outputs, next_state = traced(pipeline, step, step, pipeline.observation, state, *started, one_row=True)
    for path, x in next_state.items():
        pipeline.carry(state[path], x)
    name = stepper.module.original_name
    pipeline.stage("network", name)
    _explain_memory(pipeline, stepper)
    reference = Player(saved, call, pipeline.space, remembers=bool(stepper.later), draws=options.sample)
    about = Source("torchscript", name, versions=versions("torch"))

    def run(module: Any, observation: Tensors) -> Tensors:
        return trees.arrays(call(module, observation, None)[0])

    teach = teach_module(pipeline, step, stepper.module, stepper.module, saved.load, run)
    output_space = trees.space_of(step.output, batched=True)
    return finish_network(pipeline, about, output_space, outputs, reference, teach)


class _Step(torch.nn.Module):
    """One row's step in the contract's terms: every tensor has a batch axis, and zeros start an episode."""

    def __init__(self, stepper: Stepper, row: Tensors) -> None:
        super().__init__()
        self.held = trees.arrays(stepper.later)
        self.initial = trees.arrays(stepper.first)
        self.needs_flag = stepper.starts_differently or any(x.any() for x in self.initial.values())
        with torch.no_grad():
            output = stepper(row, stepper.later)[0]
        self.output = trees.filled(
            output,
            {path: _with_batch_axis(x, stepper.call.batched) for path, x in trees.arrays(output).items()},
        )

        def step(observation: Tensors, memory: Memory) -> tuple[Tensors, Tensors]:
            output, memory = stepper(observation, memory)
            return trees.arrays(output), trees.arrays(memory)

        self.later = Recording(lambda x, held: step(x, trees.filled(stepper.later, held)), row, self.held)
        self.first = None
        if stepper.starts_differently:
            self.first = Recording(lambda x: step(x, stepper.first), row)

    def forward(
        self, observation: Tensors, state: Tensors, started: torch.Tensor | None = None
    ) -> tuple[Tensors, Tensors]:
        held = {path: state[path].reshape(x.shape).to(x.dtype) for path, x in self.held.items()}
        if started is not None and self.first is None:
            held = _either(started, held, self.initial)
        outputs, held = self.later(observation, held)
        if started is not None and self.first is not None:
            first_outputs, first_held = self.first(observation)
            outputs, held = _either(started, outputs, first_outputs), _either(started, held, first_held)
        return (
            {path: outputs[path].reshape(x.shape) for path, x in trees.arrays(self.output).items()},
            {path: x.reshape(state[path].shape) for path, x in held.items()},
        )


def _with_batch_axis(x: torch.Tensor, may_have_one: bool) -> torch.Tensor:
    return x if may_have_one and x.shape[:1] == (1,) else x.unsqueeze(0)


def _either(started: torch.Tensor, later: Tensors, first: Tensors) -> Tensors:
    return {path: torch.where(started[0], x, first[path].reshape(x.shape)) for path, x in later.items()}


def _name(path: spaces.KeyPath) -> str:
    return "_".join(str(key).replace(".", "_") for key in path if key != ARGUMENT) or "h"


def _explain_memory(pipeline: Pipeline, stepper: Stepper) -> None:
    if inside := [name for name in stepper.later if name != ARGUMENT]:
        pipeline.notes.append(
            f"What the module keeps in {', '.join(inside)} is now explicit state. An episode starts from the "
            "values that were saved."
        )
    if stepper.call.first_state is not None and pipeline.options.example_state is None:
        pipeline.notes.append(
            "The state that forward takes starts as zeros, or None. Else pass example_state=."
        )
    if method := stepper.disagreeing_reset():
        pipeline.warnings.append(
            f"The module was saved with another state than its {method}() gives, perhaps in mid-episode. "
            f"Episodes start from the saved one. If that is wrong, call {method}() before saving it."
        )
