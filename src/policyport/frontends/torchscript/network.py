"""Turn a TorchScript module into a step that can be traced."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from policyport.contract.branches import LoopLimit
from policyport.contract.spaces import KeyPath, Space
from policyport.frontends import trees
from policyport.frontends.pytorch.calling import Tensors
from policyport.frontends.pytorch.copies import check_finite
from policyport.frontends.pytorch.exporting import LackingOp
from policyport.frontends.pytorch.gradients import name_parameters, run_heads, trainable_network
from policyport.frontends.pytorch.recording import Recording, refuse_lists
from policyport.frontends.pytorch.saved_names import remember_names
from policyport.frontends.pytorch.tracing import trace_step
from policyport.frontends.step import HeadsOf, Noise, StepInput, StepOutput, TracedStep, TrainableNetwork
from policyport.frontends.torchscript.loading import Saved
from policyport.frontends.torchscript.stepping import ARGUMENT, Memory, Stepper
from policyport.frontends.trees import without_batch_axis
from policyport.graph.builder import Builder

_SOURCE_LINES = 5  # a script quotes the place and the code around it, and a trace its whole stack


class TorchScriptNetwork(torch.nn.Module):
    """This runs the recorded ops of one row's step. Each tensor has a batch axis; zeros start an episode."""

    def __init__(self, saved: Saved, stepper: Stepper, row: Tensors) -> None:
        super().__init__()
        check_finite(stepper.module)
        refuse_lists(stepper.module)
        remember_names(self, stepper.module.named_parameters())
        self._saved, self._stepper = saved, stepper
        self._held, self._initial = trees.arrays(stepper.later), trees.arrays(stepper.first)
        self._names = trees.state_names(self._held, spell=_spelled)
        self.reads_started = stepper.starts_differently or any(x.any() for x in self._initial.values())

        def step(observation: Tensors, memory: Memory) -> tuple[Tensors, Tensors]:
            output, memory = stepper(observation, memory)
            return trees.arrays(output), trees.arrays(memory)

        with torch.no_grad():
            output = stepper(row, stepper.later)[0]
        self._output = trees.map_arrays(lambda x: _first_row(x, stepper.call.batched), output)
        self.later = Recording(lambda x, held: step(x, trees.filled(stepper.later, held)), row, self._held)
        self.first = Recording(lambda x: step(x, stepper.first), row) if stepper.starts_differently else None

    @property
    def output_space(self) -> Space:
        return trees.space_of(self._output)

    @property
    def initial_state(self) -> dict[str, np.ndarray]:
        """Return zeros, since the step itself puts any other values in their place until it has started."""
        arrays = {self._names[path]: trees.as_numpy(x) for path, x in self._held.items()}
        return {name: np.zeros(without_batch_axis(x.shape), x.dtype) for name, x in arrays.items()}

    def forward(self, inputs: StepInput) -> StepOutput:
        observation = trees.arrays(inputs.observation)
        state = {path: inputs.state[name] for path, name in self._names.items()}
        held = {path: state[path].reshape(x.shape).to(x.dtype) for path, x in self._held.items()}
        if self.reads_started and self.first is None:
            held = _either(inputs.started, held, self._initial)
        outputs, held = self.later(observation, held)
        if self.first is not None:
            first_outputs, first_held = self.first(observation)
            outputs = _either(inputs.started, outputs, first_outputs)
            held = _either(inputs.started, held, first_held)
        rows = {path: outputs[path].reshape(1, *x.shape) for path, x in trees.arrays(self._output).items()}
        next_state = {name: held[path].reshape(state[path].shape) for path, name in self._names.items()}
        return StepOutput(trees.filled(self._output, rows), next_state)

    def trace(
        self, inputs: StepInput, example: StepInput, noise: Noise | None, limit: LoopLimit
    ) -> TracedStep:
        call, script = self._stepper.call, self._stepper.module
        try:
            traced = trace_step(self, self, inputs, example, noise, limit, one_row_only=True)
        except LackingOp as error:
            graph = script.inlined_graph  # which its nodes do not keep alive
            if not (node := error.op and graph.findNode(error.op.replace(".", "::"))):
                raise
            place = "\n".join(node.sourceRange().strip().splitlines()[:_SOURCE_LINES])
            raise LackingOp(f"{error} The script has it here:\n{place}", error.op) from error

        def trainable(builder: Builder, objective: str, heads_of: HeadsOf) -> TrainableNetwork:
            eager = self._saved.load()

            def step(row: StepInput) -> StepOutput:
                return StepOutput(call(eager, trees.arrays(row.observation), None)[0])

            heads = partial(run_heads, step, traced, heads_of)
            return trainable_network(objective, name_parameters(builder, self, script, script), eager, heads)

        return replace(traced, trainable=trainable)


def _first_row(x: torch.Tensor, may_have_batch_axis: bool) -> np.ndarray:
    return trees.as_numpy(x[0] if may_have_batch_axis and x.shape[:1] == (1,) else x)


def _either(started: torch.Tensor, later: Tensors, first: Tensors) -> Tensors:
    return {path: torch.where(started[0], x, first[path].reshape(x.shape)) for path, x in later.items()}


def _spelled(path: KeyPath) -> str:
    return trees.path_name(tuple(key for key in path if key != ARGUMENT)).replace(".", "_")
