"""Fitting a controller to its network, whose width settles the size of one unknown term."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from policyport.contract import spaces
from policyport.contract.controller import KNOWN_TERMS, Controller, Term
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding, left_to_user, note
from policyport.contract.settings import TERM_SIZES
from policyport.contract.spaces import Space


@dataclass
class ControllerFile:
    """A controller as it was read, with what the user should know about it."""

    controller: Controller
    name: str
    kind: str  # of format
    findings: Sequence[Finding] = ()
    if_too_narrow: str = ""  # what to do, where the format has a known way of losing terms
    gave_width: bool = False  # to a network that does not say what it takes

    def network_space(self, facts: Facts) -> Space:
        """Give what the terms add up to, for a network that does not say what it takes."""
        if (width := self.controller.width) is None:
            _ask_for_sizes(self.controller, facts)
        self.gave_width = True
        return spaces.box((width,))

    def fitted(self, space: Space, facts: Facts) -> Controller:
        """Check that the terms fill a network that takes `space`, and tell each which input it goes to."""
        controller = _assigned(self.controller, space, self.if_too_narrow)
        if controller.width is None:
            _ask_for_sizes(controller, facts)
        return controller

    def findings_for(self, fitted: Controller) -> Iterator[Finding]:
        text = f"Built in the controller from {self.name}, in the format of {self.kind}."
        yield from (note("controller-built-in", text), *self.findings)
        if names := dict.fromkeys(x.name for x in fitted.observation if x.name not in KNOWN_TERMS):
            yield left_to_user("own-terms", f"computing the terms {', '.join(names)}, which are inputs")
        idle = [joint for joint in range(fitted.joint_count) if joint not in fitted.action.joints]
        if idle and self.kind != "policyport":
            listed = ", ".join(fitted.joint_names[x] if fitted.joint_names else str(x) for x in idle)
            job = (
                f"the joints {listed}, which no action drives, and whose targets are their default positions"
            )
            yield left_to_user("undriven-joints", job)
        if name := next((term.name for term in self.controller.observation if not term.size), None):
            text = f"The size of {name} is what the network's width leaves over: {fitted.list_widths()}."
            yield note("term-size-from-width", text)


def _assigned(controller: Controller, space: Space, if_too_narrow: str) -> Controller:
    leaves = spaces.leaves(space)
    widths = {path: math.prod(leaf.shape) for path, leaf in leaves.items()}
    named = {term.input for term in controller.observation}
    if len(named) == 1 and (("obs",) not in widths or len(widths) == 1):  # one vector, for all inputs in turn
        terms = tuple(replace(term, input="") for term in controller.observation)
        return with_width(
            replace(controller, observation=terms),
            sum(widths.values()),
            "the network takes",
            if_too_narrow=if_too_narrow,
        )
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


def with_width(
    controller: Controller, width: int, whose: str, by_step: bool = False, if_too_narrow: str = ""
) -> Controller:
    """Check that the terms add up to `width`: with their history, or `by_step` without it."""
    terms = controller.observation
    copies = [1 if by_step else len(term.history) for term in terms]
    known = sum(term.size * count for term, count in zip(terms, copies, strict=True))
    unknown = {term.name for term in terms if not term.size}
    if len(unknown) > 1:
        return controller
    share = sum(count for term, count in zip(terms, copies, strict=True) if not term.size)
    if (width <= known or (width - known) % share) if unknown else width != known:
        total = f"{known} and an unknown one" if unknown else known
        fix = (
            if_too_narrow
            if if_too_narrow and width > known
            else "Pass the settings that belong to this network."
        )
        raise InputError(
            f"The controller's terms add up to {total}, but {whose} {width}: {controller.list_widths()}. "
            f"{fix}"
        )
    return controller.with_sizes(dict.fromkeys(unknown, (width - known) // max(share, 1)))


def _ask_for_sizes(controller: Controller, facts: Facts) -> NoReturn:
    where = (
        f"The sizes of some of the controller's terms are not known: {controller.list_widths()}. "
        f"Give them like {TERM_SIZES}."
    )
    facts.settle(TERM_SIZES, where)  # which asks, unless the user gave only some
    raise InputError(where)
