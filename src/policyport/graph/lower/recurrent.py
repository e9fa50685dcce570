"""LSTM, GRU and plain RNN: one cell each, unrolled over time by one loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from policyport.graph import ops
from policyport.graph.lower.registry import RULES, expect, rule
from policyport.graph.lower.shapes import stack, unsqueeze
from policyport.graph.program import Value

Step = Callable[..., list[Value]]  # from the input and the states to the next states
_LIMIT = "Unrolled over time. Activations with their default parameters."


@dataclass(frozen=True)
class _Weights:
    """One direction's parameters. The matrices are [features, gates]."""

    of_input: Value
    of_state: Value
    input_bias: Value
    state_bias: Value
    peepholes: Value | None
    activations: Sequence[Callable[[Value], Value]]

    def gates(self) -> Callable[[Value, Value], Value]:
        """Join the input's and the state's products into one, which engines run faster."""
        matrix, bias = ops.concat([self.of_input, self.of_state], 0), self.input_bias + self.state_bias
        return lambda x, hidden: ops.concat([x, hidden], 1) @ matrix + bias


def _parts(x: Value, count: int) -> list[Value]:
    return ops.split(x, [x.shape[-1] // count] * count, -1)


def _rnn(weights: _Weights) -> Step:
    gates = weights.gates()
    return lambda x, hidden: [weights.activations[0](gates(x, hidden))]


def _lstm(weights: _Weights, input_forget: int = 0) -> Step:
    expect(not input_forget, "its input and forget gates are coupled")
    gates, (gate, candidate, squash) = weights.gates(), weights.activations

    def peek(which: int, logit: Value, cell: Value) -> Value:
        if weights.peepholes is None:
            return gate(logit)
        return gate(logit + cell * _parts(weights.peepholes, 3)[which])

    def step(x: Value, hidden: Value, cell: Value) -> list[Value]:
        admit, emit, keep, new = _parts(gates(x, hidden), 4)  # ONNX's order, which is not PyTorch's
        cell = peek(2, keep, cell) * cell + peek(0, admit, cell) * candidate(new)
        return [peek(1, emit, cell) * squash(cell), cell]

    return step


def _gru(weights: _Weights, linear_before_reset: int = 0) -> Step:
    (gate, candidate), size = weights.activations, weights.of_state.shape[0]
    sizes = [2 * size, size]
    gate_matrix, new_matrix = ops.split(weights.of_state, sizes, 1)
    gate_bias, new_bias = ops.split(weights.state_bias, sizes, 0)

    def step(x: Value, hidden: Value) -> list[Value]:
        logits, new = ops.split(x @ weights.of_input + weights.input_bias, sizes, 1)
        keep, reset = _parts(gate(logits + (hidden @ gate_matrix + gate_bias)), 2)
        if linear_before_reset:
            new = candidate(new + reset * (hidden @ new_matrix + new_bias))
        else:
            new = candidate(new + ((reset * hidden) @ new_matrix + new_bias))
        return [new + keep * (hidden - new)]

    return step


def _unroll(step: Step, x: Value, states: list[Value], lengths: Value | None, backwards: bool) -> list[Value]:
    """Return every step's output, and then the last states."""
    outputs = {}
    for time in range(x.shape[0])[:: -1 if backwards else 1]:
        new = step(ops.gather(x, time), *states)
        outputs[time] = new[0]
        if lengths is not None:
            running = unsqueeze(lengths, [1]) > time
            outputs[time] = ops.select(running, new[0], 0)
            new = [ops.select(running, *pair) for pair in zip(new, states, strict=True)]
        states = new
    return [stack([outputs[time] for time in sorted(outputs)], 0), *states]


def _activations(names: Sequence[str], clip: float | None) -> list[Callable[[Value], Value]]:
    known = {name.lower(): found.lower for name, found in RULES.items()}
    expect(all(name.lower() in known for name in names), f"it uses the activations {list(names)}")
    functions = [known[name.lower()] for name in names]
    if clip is None:
        return functions

    def clipped(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
        return lambda x: function(ops.clip(x, -clip, clip))

    return [*map(clipped, functions[:2]), *functions[2:]]  # an LSTM's third takes the cell, not a gate


def _layer(cell: Callable[..., Step], defaults: list[str], state_count: int) -> Callable[..., Any]:
    def lower(
        x: Value,
        of_input: Value,
        of_state: Value,
        bias: Value | None = None,
        lengths: Value | None = None,
        hidden: Value | None = None,
        memory: Value | None = None,
        peepholes: Value | None = None,
        *,
        direction: str = "forward",
        layout: int = 0,
        activations: Sequence[str] = (),
        clip: float | None = None,
        hidden_size: int = 0,
        **settings: Any,
    ) -> tuple[Value, ...]:
        sides, gates, size = of_state.shape
        x = ops.move_axis(x, layout, 0)
        zeros = ops.full((x.shape[1], size), 0)
        names = list(activations) or defaults * sides
        results = []
        for side in range(sides):
            matrices = [ops.transpose(ops.gather(matrix, side), (1, 0)) for matrix in (of_input, of_state)]
            biases = _parts(ops.gather(bias, side) if bias else ops.full([2 * gates], 0), 2)
            functions = _activations(names[side * len(defaults) :][: len(defaults)], clip)
            peeping = peepholes and ops.gather(peepholes, side)
            weights = _Weights(matrices[0], matrices[1], biases[0], biases[1], peeping, functions)
            states = [ops.gather(s, side, layout) if s else zeros for s in (hidden, memory)[:state_count]]
            backwards = direction == "reverse" or side == 1
            results.append(_unroll(cell(weights, **settings), x, states, lengths, backwards))
        steps, *last = (list(per_side) for per_side in zip(*results, strict=True))
        return ops.move_axis(stack(steps, 1), 2, 0 if layout else 2), *(stack(s, layout) for s in last)

    return lower


rule("RNN", _LIMIT)(_layer(_rnn, ["Tanh"], 1))
rule("GRU", _LIMIT)(_layer(_gru, ["Sigmoid", "Tanh"], 1))
rule("LSTM", _LIMIT)(_layer(_lstm, ["Sigmoid", "Tanh", "Tanh"], 2))
