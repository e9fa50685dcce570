"""Tracing a PyTorch policy whose Python branches on values: every way through it, in one export."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from policyport.contract.branches import Forced, Forcing, LoopLimit
from policyport.contract.errors import InputError, first_line
from policyport.contract.findings import Finding, note
from policyport.frontends.pytorch.answering import Exploring, Retracing, Steered
from policyport.frontends.pytorch.branching import NeedsRestart, Places
from policyport.frontends.pytorch.exporting import to_graph, to_program
from policyport.frontends.pytorch.identities import Identities
from policyport.frontends.pytorch.lines import users_line
from policyport.frontends.pytorch.recording import steering_scripts
from policyport.frontends.ways import Branch, Ending, TooManyWays, Way, explore, join
from policyport.graph.builder import Tensor, op

_VISITS_TO_EXAMINE = 3  # of a loop that is forced to go on, in the search for memory


@dataclass
class Ways:
    places: Places
    all: list[Way]  # the result of each is its outputs, and the fixed values that it read
    _outputs: dict[Any, int] = field(default_factory=dict)  # where the graph gives each result or condition

    @classmethod
    def through(cls, module: torch.nn.Module, call: Callable[[], Any], limit: LoopLimit) -> "Ways":
        """Explore `call`, which acts with `module` on one row.

        Raises:
            InputError: There are too many ways.
        """
        places = Places()

        def run(way: Way) -> Any:
            with (reading := Exploring(places, module, way)).installed():
                return call(), reading.constants

        while True:
            try:
                return cls(places, _with_an_action(explore(run, limit)))
            except NeedsRestart:
                continue
            except TooManyWays as error:
                raise InputError(
                    f"The policy cannot be traced: {error}, most of them at {places.lines[error.name]}\n"
                    "Write some of its choices with torch.where, or a long loop with torch.while_loop."
                ) from None

    @property
    def acting(self) -> list[Way]:
        return [way for way in self.all if way.ending is Ending.ACTS]

    @property
    def findings(self) -> list[Finding]:
        checks = dict.fromkeys(
            list(x.taken)[-1].name for x in self.all if x.ending is Ending.REJECTS and x.taken
        )
        text = f"The `assert` or `raise` at {', '.join(checks)} chooses no action, and is left out."
        findings = [note("checks-dropped", text)] if checks else []
        failures = dict.fromkeys(
            f"{type(x.error).__name__} after {list(x.taken)[-1].name}"
            for x in self.all
            if x.error and x.ending is Ending.FAILS and x.taken
        )
        text = f"Where the policy would raise {', '.join(failures)}, the export gives no action."
        return [*findings, note("errors-give-no-action", text)] if failures else findings

    @property
    def forcing(self) -> Forcing:
        return Forcing(self.places.varying, self._taking)

    @contextmanager
    def _taking(self, forced: Forced) -> Iterator[None]:
        steered = Steered(self.places, forced, max(len(way.taken) for way in self.all) + 1)
        with steered.installed(), steering_scripts(steered):
            yield

    def covering(self, call: Callable[[], Any]) -> Iterator[Callable[[], Any]]:
        """Yield versions of `call` that between them take every side of every branch."""
        covered: set[tuple[str, int]] = set()
        for way in self.acting:
            forced = {branch.name: side for branch, side in reversed(way.taken.items())}
            if way is self.acting[0] or not covered.issuperset(forced.items()):
                covered.update(forced.items())
                yield self._taking_at_first(forced)(call)

    @contextmanager
    def _taking_at_first(self, forced: Forced) -> Iterator[None]:
        with Steered(self.places, forced, _VISITS_TO_EXAMINE).installed():
            yield

    def trace(self, step: torch.nn.Module, row: list[torch.Tensor]) -> ir.Model:
        """Trace every way that acts. The graph gives all their results and conditions, for `joined`."""
        self._check_shapes()

        def every_way(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            identities, found = Identities(reuses=True), dict[Any, torch.Tensor]()
            for number, way in enumerate(self.acting):
                with (reading := Retracing(self.places, identities, way, way.result[1])).installed():
                    results = step(tensors)
                reading.require_whole_way()
                # Copies, since a later way may write to what it shares with this one.
                found |= {(number, at): x.clone() for at, x in enumerate(results)}
                for branch, value in reading.values.items():
                    if (key := _fork(way, branch)) not in found:
                        found[key] = value.clone()
            self._outputs = {key: at for at, key in enumerate(found)}
            return tuple(found.values())

        return to_graph(to_program(_Calling(step, every_way), row, [None] * len(row)))

    def joined(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        examples = list(zip(*(way.result[0] for way in self.acting), strict=True))
        numbers = {id(way): number for number, way in enumerate(self.acting)}

        def results_of(way: Way) -> list[Tensor]:
            results = (outputs[self._outputs[numbers[id(way)], at]] for at in range(len(examples)))
            return [_in_common(x, kinds) for x, kinds in zip(results, examples, strict=True)]

        return join(self.all, results_of, lambda way, branch: outputs[self._outputs[_fork(way, branch)]])

    def _check_shapes(self) -> None:
        first, *others = self.acting
        sizes = [x.numel() for x in first.result[0]]
        for way in others:
            if [x.numel() for x in way.result[0]] != sizes:
                parting = next(x for x, side in way.taken.items() if first.taken.get(x) != side)
                shapes = " and ".join(str([list(x.shape) for x in one.result[0]]) for one in (first, way))
                raise InputError(
                    f"The sides of a branch give results of different shapes, {shapes}, at "
                    f"{self.places.lines[parting.name]}\nAn export has one signature: return the same on "
                    "both."
                )


def _with_an_action(ways: list[Way]) -> list[Way]:
    """Refuse a way that ends in an error which the stand-in for a number can cause, or if none acts."""
    errors = [way.error for way in ways if way.error and way.ending is Ending.FAILS]
    if any(way.ending is Ending.ACTS for way in ways):
        errors = [error for error in errors if isinstance(error, (TypeError, AttributeError, ValueError))]
    elif not errors:
        raise InputError("No way through the policy's branches gives an action when it is traced.")
    if errors:
        raise InputError(
            f"The policy cannot be traced on every side of its branches ({first_line(errors[0])})"
            f"{users_line(errors[0])}\nKeep that value in a tensor, and use PyTorch's functions on it."
        ) from errors[0]
    return ways


class _Calling(torch.nn.Module):
    """This gives the exporter the weights of `step` under their own names, and `call` as the forward pass."""

    def __init__(self, step: Any, call: Callable[[list[torch.Tensor]], Any]) -> None:
        super().__init__()
        self.policy, self._call = step.policy, call

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return self._call(tensors)


def _fork(way: Way, branch: Branch) -> tuple[Any, ...]:
    """Identify a branch by the answers that lead to it."""
    return branch, *list(way.taken.values())[: list(way.taken).index(branch)]


def _in_common(x: Tensor, examples: Sequence[torch.Tensor]) -> Tensor:
    """Give one way's result the shape and the type that hold those of all ways."""
    dtype = np.result_type(*(example.numpy().dtype for example in examples))
    flat = op("Reshape", x, list(examples[0].shape) or [1]) if math.prod(examples[0].shape) else x
    return flat.astype(np.float32 if dtype.kind == "f" else dtype)
