"""Telling from names and wiring which of a file's tensors are the observation, the state and the action."""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.settings import ACTION
from policyport.contract.signature import STANDARD_EXTRAS
from policyport.contract.spaces import Space
from policyport.frontends.onnx.wiring import Wiring
from policyport.sources.base import Options
from policyport.sources.onnx_file import STATE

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


def find_roles(
    wiring: Wiring, options: Options, origin: str, known: str | dict[str, str] | None = None
) -> Roles:
    """Give each input and output its role. `known` is the action, if the file's producer tells it."""
    masks = [name for name in wiring.inputs if name.lower() in _MASKS and len(wiring.inputs) > 1][:1]
    states = _states(wiring, [name for name in wiring.inputs if name not in masks], options)
    observations = [name for name in wiring.inputs if name not in (*masks, *states)]
    others = [name for name in wiring.outputs if name not in states.values()]
    varying = [name for name in others if name not in wiring.constant - wiring.random]
    if not observations or not varying:
        raise InputError(f"{origin} has no input for an observation, or no output that depends on one.")
    action = ACTION.read(options.settings) or known or _action_among(varying, wiring, options)
    taken = list(action.values()) if isinstance(action, dict) else [action]
    if not set(taken) <= set(varying):
        raise InputError(
            f"--set action={action} is no varying output of {origin}. Choose from: {', '.join(varying)}."
        )
    extras = {
        _canonical(name): name
        for name in varying
        if name not in wiring.random and not (known and name in _SUPERSEDED)
        if _canonical(name) in options.request.outputs
        or (name not in taken and _canonical(name) not in STANDARD_EXTRAS)
    }
    left_out = [name for name in others if name not in (*taken, *extras.values())]
    return Roles(observations, masks[0] if masks else None, states, action, extras, left_out)


def _action_among(outputs: list[str], wiring: Wiring, options: Options) -> str:
    """Find the one output that can be the action, or else ask. An output's place says nothing."""
    outputs = [name for name in outputs if _canonical(name) not in ("value", "log_prob")] or outputs
    candidates = [name for name in outputs if (name in wiring.random) == options.request.sample] or outputs
    for names in _ACTION_NAMES:
        if named := [name for name in candidates if name.lower() in names]:
            candidates = named
            break
    # A value and a log-probability are one float each, so that size shows nothing.
    likely = [name for name in candidates if not (wiring.row_size(name) == 1 and wiring.is_float(name))]
    if options.env and len(candidates) > 1:
        sizes = _sizes_of(options.env.action_space)
        fitting = [name for name in candidates if wiring.row_size(name) in (None, *sizes)]
        if fitting and (len(fitting) > 1 or fitting[0] in likely):
            candidates, likely = fitting, [name for name in likely if name in fitting]
        else:
            likely = []
    where = "The file does not name it: see the order in which the exported module returned its outputs."
    return options.facts.choose(ACTION, candidates, where, likely[0] if len(likely) == 1 else None)


def _sizes_of(space: Space) -> list[int]:
    """Return how many numbers an action of `space` has, and how many scores choose one."""
    leaves = spaces.leaves(space).values()
    counts = [int(np.sum(leaf.high - leaf.low + 1)) for leaf in leaves if not isinstance(leaf, spaces.Box)]
    return [*(math.prod(leaf.shape) for leaf in leaves), *counts]


def _is_action(name: str) -> bool:
    return name.lower() in _ACTIONS or name.endswith("_actions")


def _canonical(name: str) -> str:
    return _ALIASES.get(name, name)


def _states(wiring: Wiring, inputs: list[str], options: Options) -> dict[str, str]:
    """Pair by name, as h_in and h_out; then by wiring; then by shape. Where shapes leave a choice, ask."""
    outputs, found = list(wiring.outputs), dict[str, str]()

    def free(name: str, fitting: Iterable[str]) -> list[str]:
        can_pair = name not in found and len(found) + 1 < min(len(inputs), len(outputs))
        return [x for x in fitting if can_pair and x not in found.values() and not _is_action(x)]

    def match(name: str, fitting: Iterable[str]) -> None:
        found.update((name, output) for output in free(name, fitting)[:1])

    # Where every input has a namesake, as with obs and next_obs, the first is still the observation.
    for name in reversed(inputs):
        match(name, (other for other in outputs if _stem(other) == _stem(name) != []))
    for name in inputs:
        match(name, wiring.final_states(name))
    certain, action, is_open = dict(found), ACTION.read(options.settings), False
    for name in inputs:
        is_memory = any(map(_MEMORY_WORDS.fullmatch, _stem(name))) or wiring.starts_recurrence(name)
        unpaired = free(name, (*outputs[1:], outputs[0]))
        alike = [x for x in unpaired if x != action and wiring.may_be_alike(name, x)]
        if not is_memory:  # so the first input observes, and the first output acts
            first = {inputs[0], action or outputs[0]}
            alike = [x for x in alike if first.isdisjoint((name, x)) and _canonical(x) not in STANDARD_EXTRAS]
        is_open = is_open or len(alike) > (1 if is_memory else 0)
        match(name, alike)
    if is_open or STATE.name in options.settings:
        found = _settled_states(wiring, certain, found, options.facts)
    return {name: found[name] for name in inputs if name in found}


def _settled_states(
    wiring: Wiring, certain: dict[str, str], likely: dict[str, str], facts: Facts
) -> dict[str, str]:
    names = [name for name in likely if name not in certain]
    orders = itertools.islice(itertools.permutations(likely[name] for name in names), 24)
    possible = [",".join(map("=".join, zip(names, order, strict=True))) for order in orders]
    where = (
        f"Only their shapes suggest a pairing for {', '.join(names)}: see how the exported module was "
        "called. With `none`, they are parts of the observation."
    )
    pairs = facts.settle(STATE, where, possible[0], [*possible, "none"])
    for name, output in pairs.items():
        if name not in wiring.inputs or output not in wiring.outputs or not wiring.may_be_alike(name, output):
            raise InputError(
                f"--set state pairs {name} with {output}, which are no input and output of one shape. The "
                f"inputs are {', '.join(wiring.inputs)}, and the outputs {', '.join(wiring.outputs)}."
            )
    return certain | pairs


def _stem(name: str) -> list[str]:
    plain = re.sub(r"[.:]\d+$", "", name)  # what exporters add to keep names apart
    plain = re.sub(r"^([hc])_?(?:[0nxy]|in|out)$", r"\1", plain)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", plain)
    return [word.lower() for word in words if word.lower() not in _DIRECTIONS]


def state_name(name: str) -> str:
    words = _stem(name)
    return "_".join(words[1:] if words[:1] == ["state"] else words) or "h"
