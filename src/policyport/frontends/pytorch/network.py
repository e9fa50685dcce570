"""Trace a PyTorch module through the step function that acts with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from policyport.contract.branches import LoopLimit
from policyport.contract.errors import InputError, MissingFacts
from policyport.frontends import trees
from policyport.frontends.patches import Patch, patched
from policyport.frontends.pytorch.copies import traceable_copy
from policyport.frontends.pytorch.exporting import LackingOp
from policyport.frontends.pytorch.gradients import name_parameters, run_heads, trainable_network
from policyport.frontends.pytorch.quantised import QuantisedError, refuse_quantised_graphs
from policyport.frontends.pytorch.recording import record_scripts
from policyport.frontends.pytorch.tracing import trace_step
from policyport.frontends.step import HeadsOf, Noise, StepInput, StepOutput, TracedStep, TrainableNetwork
from policyport.graph.builder import Builder


@dataclass(frozen=True)
class TorchNetwork:
    """`step` is given a private float32 copy of `module`, and torch tensors. It may change that copy."""

    module: torch.nn.Module
    step: Callable[[Any, StepInput], StepOutput]
    patches: Sequence[Patch] = ()  # what its framework needs replaced for the step to run on tensors
    memory: Sequence[str] = ()  # the module's attributes that the step treats as state, for one row
    one_row_only: bool = False
    noise_names: Sequence[str] = ()  # of its draws, in their order

    def trace(
        self, inputs: StepInput, example: StepInput, noise: Noise | None, limit: LoopLimit
    ) -> TracedStep:
        copy = traceable_copy(self.module)
        one_row_only = record_scripts(copy) or bool(self.memory) or self.one_row_only
        step = partial(self._patched_step, copy)
        try:
            traced = trace_step(
                copy,
                step,
                inputs,
                example,
                noise,
                limit,
                one_row_only=one_row_only,
                noise_names=self.noise_names,
            )
        except InputError as error:
            refuse_quantised_graphs(copy)
            if not self.memory or isinstance(error, (LackingOp, QuantisedError, MissingFacts)):
                raise
            raise InputError(
                f"The policy keeps memory in {', '.join(self.memory)}, which must become state. {error}"
            ) from error

        def trainable(builder: Builder, objective: str, heads_of: HeadsOf) -> TrainableNetwork:
            eager = traceable_copy(self.module)
            heads = partial(run_heads, partial(self._patched_step, eager), traced, heads_of)
            parameters = name_parameters(builder, copy, copy, self.module)
            return trainable_network(objective, parameters, eager, heads)

        return replace(traced, trainable=trainable)

    def _patched_step(self, module: Any, inputs: StepInput) -> StepOutput:
        with patched(*self.patches):
            return self.step(module, inputs)


def trace_function(module: torch.nn.Module, function: Callable[[Any, Any], Any], tensors: Any) -> Any:
    """Add `function(module, tensors)` to the graph of `tensors`, as it acts on one row of them."""
    inputs = StepInput(tensors)
    example = trees.map_arrays(lambda x: np.ones((1, *x.shape), x.dtype), inputs)
    network = TorchNetwork(module, lambda own, x: StepOutput(function(own, x.observation)), one_row_only=True)
    return network.trace(inputs, example, None, _no_open_loop).output.action


def _no_open_loop(place: str) -> int:
    raise InputError(f"The loop at {place} has no bound. Give it one in its own code.")


def either(started: torch.Tensor, later: Any, first: Any) -> Any:
    """Choose by row between two trees of tensors: `first` where an episode starts, and else `later`."""
    firsts = trees.arrays(first)
    chosen = {
        path: torch.where(started.reshape(-1, *(1,) * (x.ndim - 1)), x, firsts[path])
        for path, x in trees.arrays(later).items()
    }
    return trees.filled(later, chosen)
