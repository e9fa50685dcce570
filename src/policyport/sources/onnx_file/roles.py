"""Telling from names and wiring which of a file's tensors are the observation, the state and the action."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from policyport.graph.tidy import RANDOM_OPS
from policyport.spec.errors import InputError
from policyport.spec.signature import STANDARD_EXTRAS

_DIRECTIONS = {
    *("in", "ins", "input", "prev", "old", "past", "initial", "init"),
    *("out", "outs", "output", "next", "new", "final"),
}
_MEMORY_WORDS = re.compile(r"[hc][0x]?|hidden|cell|memory|recurrent|rnn|lstm|gru|carry")
_RECURRENT = ("LSTM", "GRU", "RNN")
_INITIAL_H = 5  # its place among such an op's inputs
_MOVES = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather")
_MASKS = ("action_mask", "action_masks")
_ALIASES = {"values": "value", "log_probs": "log_prob"}
# The likeliest first.
_ACTIONS = (
    *("action", "actions", "continuous_actions", "deterministic_continuous_actions"),
    *("deterministic_discrete_actions", "action_mean", "mu", "mean", "logits", "q_values"),
)


@dataclass(frozen=True)
class Pair:
    name: str  # of the state in the signature, after `state_`
    input: str
    output: str


@dataclass(frozen=True)
class Roles:
    observations: list[str]
    mask: str | None
    pairs: list[Pair]
    action: str
    extras: dict[str, str]  # the file's name, by ours
    left_out: list[str]


def find_roles(graph: ir.Graph, asked_for: Sequence[str], origin: str, sample: bool) -> Roles:
    inputs, outputs = ({str(x.name): x for x in side} for side in (graph.inputs, graph.outputs))
    masks = [name for name in inputs if name.lower() in _MASKS][: len(inputs) > 1]
    pairs = _pairs({name: x for name, x in inputs.items() if name not in masks}, outputs)
    observations = [name for name in inputs if name not in (*masks, *(pair.input for pair in pairs))]
    others = [name for name in outputs if name not in (pair.output for pair in pairs)]
    live, random = _downstream(graph, inputs.values(), ()), _downstream(graph, (), RANDOM_OPS)
    usable = [name for name in others if outputs[name] in live and outputs[name] not in random]
    if not observations or not others:
        raise InputError(f"{origin} has no input for an observation, or no output for an action.")
    candidates = [name for name in others if sample and outputs[name] in random] or usable or others
    guess = next((name for name in candidates if _canonical(name) not in STANDARD_EXTRAS), candidates[0])
    action = next((name for known in _ACTIONS for name in candidates if name.lower() == known), guess)
    if (
        _canonical(action) in ("value", "log_prob") and len(others) > 1
    ):  # the action itself is drawn at random
        action = next((name for name in others if outputs[name] in random), action)
    extras = {
        _canonical(name): name
        for name in usable
        if _canonical(name) in asked_for or (name != action and _canonical(name) not in STANDARD_EXTRAS)
    }
    left_out = [name for name in others if name != action and name not in extras.values()]
    return Roles(observations, masks[0] if masks else None, pairs, action, extras, left_out)


def _canonical(name: str) -> str:
    return _ALIASES.get(name, name)


def _pairs(inputs: dict[str, ir.Value], outputs: dict[str, ir.Value]) -> list[Pair]:
    """By name, as h_in and h_out; then by wiring; then memories and outputs of their shape, in order."""
    found: dict[str, str] = {}

    def match(name: str, fitting: Iterable[str]) -> None:
        free = [other for other in fitting if other not in found.values() and other.lower() not in _ACTIONS]
        if free and name not in found and len(found) + 1 < min(len(inputs), len(outputs)):
            found[name] = free[0]

    # Where every input has a namesake, as with obs and next_obs, the first is still the observation.
    for name in reversed(inputs):
        match(name, (other for other in outputs if _stem(other) == _stem(name) != []))
    for name, value in inputs.items():
        finals = set(_fed(value))
        match(name, (other for other, x in outputs.items() if finals.intersection(_gathered(x))))
    for name, value in inputs.items():
        if any(map(_MEMORY_WORDS.fullmatch, _stem(name))) or any(_fed(value)):
            match(name, (other for other in list(outputs)[1:] if _may_be_alike(value, outputs[other])))
    return [Pair(_state_name(name), name, found[name]) for name in inputs if name in found]


def _stem(name: str) -> list[str]:
    plain = re.sub(r"[.:]\d+$", "", name)  # what exporters add to keep names apart
    plain = re.sub(r"^([hc])_?(?:[0nxy]|in|out)$", r"\1", plain)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", plain)
    return [word.lower() for word in words if word.lower() not in _DIRECTIONS]


def _state_name(name: str) -> str:
    words = _stem(name)
    return "_".join(words[1:] if words[:1] == ["state"] else words) or "h"


def _fed(value: ir.Value) -> Iterator[ir.Value]:
    """The final states of the recurrent ops that start from `value`."""
    for node, index in value.uses():
        if node.op_type in _RECURRENT and index >= _INITIAL_H:
            yield from node.outputs[index - _INITIAL_H + 1 :][:1]
        elif node.op_type in _MOVES and index == 0:
            yield from (state for moved in node.outputs for state in _fed(moved))


def _gathered(value: ir.Value | None) -> Iterator[ir.Value | None]:
    """The values that `value` only rearranges."""
    node = None if value is None else value.producer()
    if node is None or node.op_type not in (*_MOVES, "Concat"):
        yield value
        return
    for source in node.inputs if node.op_type == "Concat" else node.inputs[:1]:
        yield from _gathered(source)


def _may_be_alike(a: ir.Value, b: ir.Value) -> bool:
    if a.dtype != b.dtype or a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return False
    return all(
        x == y for x, y in zip(a.shape, b.shape, strict=True) if isinstance(x, int) and isinstance(y, int)
    )


def _downstream(graph: ir.Graph, values: Iterable[ir.Value], op_types: Sequence[str]) -> set[ir.Value]:
    """`values`, the results of the ops of `op_types`, and all that is computed from them."""
    reached = set(values)
    for node in graph:
        if any(part.op_type in op_types or not reached.isdisjoint(part.inputs) for part in _with_inner(node)):
            reached.update(node.outputs)
    return reached


def _with_inner(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from ir.traversal.RecursiveGraphIterator(attribute.value)
