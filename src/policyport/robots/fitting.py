"""Fitting a controller to its network, whose width settles the size of one unknown term."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from policyport.contract import spaces
from policyport.contract.controller import Controller, Term
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding
from policyport.contract.settings import TERM_SIZES
from policyport.contract.spaces import Space


@dataclass(frozen=True)
class ControllerFile:
    """A controller as it was read, with what the user should know about it."""

    controller: Controller
    name: str
    kind: str  # of format
    findings: Sequence[Finding] = ()


def fitted(controller: Controller, space: Space, facts: Facts) -> Controller:
    """Check that the terms fill a network that takes `space`, and tell each which input it goes to."""
    controller = _assigned(controller, space)
    if controller.width is None:
        ask_for_sizes(controller, facts)
    return controller


def _assigned(controller: Controller, space: Space) -> Controller:
    leaves = spaces.leaves(space)
    widths = {path: math.prod(leaf.shape) for path, leaf in leaves.items()}
    named = {term.input for term in controller.observation}
    if len(named) == 1 and (("obs",) not in widths or len(widths) == 1):  # one vector, for all inputs in turn
        terms = tuple(replace(term, input="") for term in controller.observation)
        return with_width(replace(controller, observation=terms), sum(widths.values()), "the network takes")
    terms = ()
    for path, width in widths.items():
        name = "_".join(map(str, path))
        own = [x for x in controller.observation if (x.input or "obs") in (name, f"obs_{name}")]
        # An input for which there are no terms, such as a motion's time, is left to the caller.
        part = replace(
            controller, observation=tuple(replace(x, input=name) for x in own or [Term(name, width)])
        )
        terms += with_width(part, width, f"the network's input {name} takes").observation
        named -= {term.input for term in own}
    if named:
        raise InputError(
            f"The controller has terms for the input {', '.join(sorted(named))}, but the network takes "
            f"{spaces.describe(space)}. Pass the settings that belong to this network."
        )
    return replace(controller, observation=terms)


def with_width(controller: Controller, width: int, whose: str, by_step: bool = False) -> Controller:
    """Check that the terms add up to `width`: with their history, or `by_step` without it."""
    terms = controller.observation
    copies = [1 if by_step else len(term.history) for term in terms]
    known = sum(term.size * count for term, count in zip(terms, copies, strict=True))
    unknown = {term.name for term in terms if not term.size}
    if len(unknown) > 1:
        return controller
    share = sum(count for term, count in zip(terms, copies, strict=True) if not term.size)
    if (width <= known or (width - known) % share) if unknown else width != known:
        raise InputError(
            f"The controller's terms add up to {known}{' and an unknown one' * bool(unknown)}, but {whose} "
            f"{width}: {controller.list_widths()}. Pass the settings that belong to this network."
        )
    return controller.with_sizes(dict.fromkeys(unknown, (width - known) // max(share, 1)))


def ask_for_sizes(controller: Controller, facts: Facts) -> NoReturn:
    where = (
        f"The sizes of some of the controller's terms are not known: {controller.list_widths()}. "
        f"Give them like {TERM_SIZES}."
    )
    facts.settle(TERM_SIZES, where)  # which asks, unless the user gave only some
    raise InputError(where)
