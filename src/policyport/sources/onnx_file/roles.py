"""Telling from names and wiring which of a file's tensors are the observation, the state and the action."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.settings import ACTION
from policyport.contract.signature import STANDARD_EXTRAS
from policyport.contract.spaces import Space
from policyport.frontends.onnx.wiring import Wiring
from policyport.sources.base import Options

_DIRECTIONS = {
    *("in", "ins", "input", "prev", "old", "past", "initial", "init"),
    *("out", "outs", "output", "next", "new", "final"),
}
_MEMORY_WORDS = re.compile(r"[hc][0x]?|hidden|cell|memory|recurrent|rnn|lstm|gru|carry")
_MASKS = ("action_mask", "action_masks")
_ALIASES = {"values": "value", "log_probs": "log_prob"}
# The plainest first.
_ACTION_NAMES = (("action", "actions"), ("action_mean", "mu", "mean", "logits", "q_values"))
_ACTIONS = tuple(name for names in _ACTION_NAMES for name in names)
_SUPERSEDED = ("action", "discrete_actions")  # where a convention names the action, the other repeats it


@dataclass(frozen=True)
class Roles:
    observations: list[str]
    mask: str | None
    states: dict[str, str]  # the output that feeds each state input at the next step
    action: str | dict[str, str]  # several for a hybrid action, by our name for each
    extras: dict[str, str]  # the file's name, by ours
    left_out: list[str]
    is_assumed: bool = False  # whether the action was taken for standing first


def find_roles(
    wiring: Wiring, options: Options, origin: str, known: str | dict[str, str] | None = None
) -> Roles:
    """`known` is the action, where the convention of the file's producer tells it."""
    masks = [name for name in wiring.inputs if name.lower() in _MASKS and len(wiring.inputs) > 1][:1]
    states = _states(wiring, [name for name in wiring.inputs if name not in masks])
    observations = [name for name in wiring.inputs if name not in (*masks, *states)]
    others = [name for name in wiring.outputs if name not in states.values()]
    varying = [name for name in others if name not in wiring.constant - wiring.random]
    if not observations or not varying:
        raise InputError(f"{origin} has no input for an observation, or no output that depends on one.")
    action, is_assumed = (ACTION.read(options.settings) or known), False
    if action is None:
        action, is_assumed = _action_among(varying, wiring, options, origin)
    taken = list(action.values()) if isinstance(action, dict) else [action]
    if not set(taken) <= set(varying):
        raise InputError(
            f"--set action={action} is no varying output of {origin}. Choose from: {', '.join(varying)}."
        )
    extras = {
        _canonical(name): name
        for name in varying
        if name not in wiring.random and name not in _SUPERSEDED * bool(known)
        if _canonical(name) in options.request.outputs
        or (name not in taken and _canonical(name) not in STANDARD_EXTRAS)
    }
    left_out = [name for name in others if name not in (*taken, *extras.values())]
    return Roles(observations, masks[0] if masks else None, states, action, extras, left_out, is_assumed)


def _action_among(outputs: list[str], wiring: Wiring, options: Options, origin: str) -> tuple[str, bool]:
    """Find the one output that can be the action. Returns it, and whether only its place speaks for it."""
    outputs = [name for name in outputs if _canonical(name) not in ("value", "log_prob")] or outputs
    candidates = [name for name in outputs if (name in wiring.random) == options.request.sample] or outputs
    for names in _ACTION_NAMES:
        if named := [name for name in candidates if name.lower() in names]:
            candidates = named
            break
    if options.env and len(candidates) > 1:
        sizes = _sizes_of(options.env.action_space)
        candidates = [name for name in candidates if wiring.row_size(name) in (None, *sizes)] or candidates
    # Stable-Baselines3's manual exports the action, its value and its log-probability, with no names.
    if all(wiring.row_size(name) == 1 and wiring.is_float(name) for name in candidates[1:]):
        return candidates[0], len(candidates) > 1
    raise InputError(
        f"{origin} does not say which output is the action. Pass --set action=, with one of: "
        f"{', '.join(candidates)}."
    )


def _sizes_of(space: Space) -> list[int]:
    """How many numbers an action of `space` has, and how many scores choose one."""
    leaves = spaces.leaves(space).values()
    counts = [int(np.sum(leaf.high - leaf.low + 1)) for leaf in leaves if not isinstance(leaf, spaces.Box)]
    return [*(math.prod(leaf.shape) for leaf in leaves), *counts]


def _is_action(name: str) -> bool:
    return name.lower() in _ACTIONS or name.endswith("_actions")


def _canonical(name: str) -> str:
    return _ALIASES.get(name, name)


def _states(wiring: Wiring, inputs: list[str]) -> dict[str, str]:
    """Pair by name, as h_in and h_out; then by wiring; then each memory with an output of its shape."""
    outputs, found = list(wiring.outputs), dict[str, str]()

    def match(name: str, fitting: Iterable[str]) -> None:
        free = [other for other in fitting if other not in found.values() and not _is_action(other)]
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
