"""A policy's graph as a function of its parameters, for any fixed number of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.training import FORBIDDEN, Head, observed
from policyport.graph import ops
from policyport.graph.lower import UnsupportedOps, lower, without_control_flow
from policyport.graph.primitives import FLOAT
from policyport.graph.program import Program, Value, constant, rebuild
from policyport.graph.rows import Shared, repeat_rows

Values = dict[str, Value]


@dataclass(frozen=True)
class Network:
    graph: ir.Model  # the policy's, with the heads as further outputs
    manifest: Manifest
    parameters: Sequence[str]  # the initializers that may learn
    heads: Mapping[Head, str]  # the output that holds each
    one_row_only: bool = False
    choices: np.ndarray | None = None  # as in the manifest's `training`
    _programs: dict[int, Program] = field(default_factory=dict, repr=False)

    @cached_property
    def initial(self) -> dict[str, np.ndarray]:
        tensors = {name: self.graph.graph.initializers[name].const_value for name in self.parameters}
        return {name: np.array(x.numpy(), FLOAT) for name, x in tensors.items() if x is not None}

    def variables(self) -> Values:
        """A new input for each parameter."""
        return {name: Value(array.shape, FLOAT, name=name) for name, array in self.initial.items()}

    def observation(self, rows: int) -> Values:
        """A new input for each part of the observation, and for the mask."""
        specs = observed(self.manifest.signature)
        return {x.name: Value((rows, *x.shape), np.dtype(x.dtype), name=x.name) for x in specs}

    def outputs(self, weights: Values, observation: Values) -> Values:
        """The graph's outputs by name, on the noise that gives the deterministic action."""
        rows = next(iter(observation.values())).shape[0]
        noise = self.manifest.signature.having(Role.NOISE)
        given = observation | {x.name: ops.full((rows, *x.shape), x.neutral) for x in noise}
        if self.one_row_only and rows > 1:
            return self._row_by_row(weights, given, rows)
        program = self._program(rows)
        return program.call({program.inputs[name]: x for name, x in (given | weights).items()})

    def heads_of(self, outputs: Values) -> dict[Head, Value]:
        """Scores are kept finite, since a probability of zero times minus infinity is NaN."""
        found = {head: outputs[name] for head, name in self.heads.items()}
        return {head: ops.maximum(x, FORBIDDEN) if head[0] == "scores" else x for head, x in found.items()}

    def __call__(self, weights: Values, observation: Values) -> dict[Head, Value]:
        return self.heads_of(self.outputs(weights, observation))

    def frozen(self) -> Values:
        return {name: constant(array, name=name) for name, array in self.initial.items()}

    def _program(self, rows: int) -> Program:
        if rows not in self._programs:
            try:
                self._programs[rows] = without_control_flow(lower(self.graph, rows, self.parameters))
            except UnsupportedOps as error:
                lines = ["--train has no gradient rule for these ops:", *error.lines]
                raise InputError("\n".join([*lines, "Replace these layers, or leave out --train."])) from None
        return self._programs[rows]

    def _row_by_row(self, weights: Values, given: Values, rows: int) -> Values:
        """For a graph that takes one row. What follows from the weights alone is computed only once."""
        program = self._program(1)
        known = {program.inputs[name]: x for name, x in weights.items()}
        for node in program.nodes:
            if all(x in known or x.const is not None for x in node.inputs):
                known[node.output] = rebuild(node, [known.get(x, x) for x in node.inputs])
        shared: dict[Value, Value] = {x: Shared(x.shape, x.dtype) for x in known}
        repeated = repeat_rows(
            Program({name: program.inputs[name] for name in given}, program.call(shared)), rows
        )
        inputs = {repeated.inputs[name]: x for name, x in given.items()}
        return repeated.call(inputs | {shared[x]: value for x, value in known.items()})
