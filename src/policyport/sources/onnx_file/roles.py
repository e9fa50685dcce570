"""Telling from names and wiring which of a file's tensors are the observation, the state and the action."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from policyport.contract.errors import InputError
from policyport.contract.signature import STANDARD_EXTRAS
from policyport.frontends.onnx.wiring import Wiring

_DIRECTIONS = {
    *("in", "ins", "input", "prev", "old", "past", "initial", "init"),
    *("out", "outs", "output", "next", "new", "final"),
}
_MEMORY_WORDS = re.compile(r"[hc][0x]?|hidden|cell|memory|recurrent|rnn|lstm|gru|carry")
_MASKS = ("action_mask", "action_masks")
_ALIASES = {"values": "value", "log_probs": "log_prob"}
# The likeliest first.
_ACTIONS = (
    *("action", "actions", "continuous_actions", "deterministic_continuous_actions"),
    *("deterministic_discrete_actions", "action_mean", "mu", "mean", "logits", "q_values"),
)


@dataclass(frozen=True)
class Roles:
    observations: list[str]
    mask: str | None
    states: dict[str, str]  # the output that feeds each state input at the next step
    action: str
    extras: dict[str, str]  # the file's name, by ours
    left_out: list[str]


def find_roles(wiring: Wiring, asked_for: Sequence[str], origin: str, sample: bool) -> Roles:
    masks = [name for name in wiring.inputs if name.lower() in _MASKS and len(wiring.inputs) > 1][:1]
    states = _states(wiring, [name for name in wiring.inputs if name not in masks])
    observations = [name for name in wiring.inputs if name not in (*masks, *states)]
    others = [name for name in wiring.outputs if name not in states.values()]
    usable = [name for name in others if name not in wiring.constant | wiring.random]
    if not observations or not others:
        raise InputError(f"{origin} has no input for an observation, or no output for an action.")
    candidates = [name for name in others if sample and name in wiring.random] or usable or others
    guess = next((name for name in candidates if _canonical(name) not in STANDARD_EXTRAS), candidates[0])
    action = next((name for known in _ACTIONS for name in candidates if name.lower() == known), guess)
    # What is left may be no action, because that is drawn at random.
    if _canonical(action) in ("value", "log_prob") and len(others) > 1:
        action = next((name for name in others if name in wiring.random), action)
    extras = {
        _canonical(name): name
        for name in usable
        if _canonical(name) in asked_for or (name != action and _canonical(name) not in STANDARD_EXTRAS)
    }
    left_out = [name for name in others if name != action and name not in extras.values()]
    return Roles(observations, masks[0] if masks else None, states, action, extras, left_out)


def _canonical(name: str) -> str:
    return _ALIASES.get(name, name)


def _states(wiring: Wiring, inputs: list[str]) -> dict[str, str]:
    """Pair by name, as h_in and h_out; then by wiring; then each memory with an output of its shape."""
    outputs, found = list(wiring.outputs), dict[str, str]()

    def match(name: str, fitting: Iterable[str]) -> None:
        free = [other for other in fitting if other not in found.values() and other.lower() not in _ACTIONS]
        if free and name not in found and len(found) + 1 < min(len(inputs), len(outputs)):
            found[name] = free[0]

    # Where every input has a namesake, as with obs and next_obs, the first is still the observation.
    for name in reversed(inputs):
        match(name, (other for other in outputs if _stem(other) == _stem(name) != []))
    for name in inputs:
        match(name, wiring.final_states(name))
    for name in inputs:
        if any(map(_MEMORY_WORDS.fullmatch, _stem(name))) or wiring.starts_recurrence(name):
            match(name, (other for other in outputs[1:] if wiring.may_be_alike(name, other)))
    return {name: found[name] for name in inputs if name in found}


def _stem(name: str) -> list[str]:
    plain = re.sub(r"[.:]\d+$", "", name)  # what exporters add to keep names apart
    plain = re.sub(r"^([hc])_?(?:[0nxy]|in|out)$", r"\1", plain)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", plain)
    return [word.lower() for word in words if word.lower() not in _DIRECTIONS]


def state_name(name: str) -> str:
    words = _stem(name)
    return "_".join(words[1:] if words[:1] == ["state"] else words) or "h"
