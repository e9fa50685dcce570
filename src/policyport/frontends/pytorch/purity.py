"""Find what makes a forward pass more than a function of its inputs.

Two trials are compared by the ops that lead to their results, and not by the results alone. An action that
happens to be the same for this one input, such as an argmax, then hides nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from policyport.frontends import trees
from policyport.frontends.purity import examining, trials
from policyport.frontends.purity.tracking import Sources
from policyport.frontends.purity.values import array_contents, contents, mapped
from policyport.frontends.pytorch.identities import storage_of
from policyport.frontends.pytorch.ways import Ways

_OVERWRITE = ("copy_", "fill_", "zero_")  # without reading their first argument


def examine(module: torch.nn.Module, call: Callable[[], Any], ways: Ways | None = None) -> examining.Purity:
    """Find out what `call`, a forward pass of `module` on fixed inputs, keeps. That changes `module`.

    With `ways`, it is examined on every side of every branch: one side may write what only another reads.

    Raises:
        InputError: Its action depends on a clock, or on random numbers from outside PyTorch.
    """
    if ways is None:
        return _examine(module, call, {})
    found, suspects = [_examine(module, x, {}) for x in ways.covering(call)], dict[str, list[Any]]()
    for purity in found:
        for name, values in purity.changed.items():
            suspects.setdefault(name, []).extend(values)
    for steered in ways.covering(call) if suspects else ():
        found.append(_examine(module, steered, suspects))
        for name in found[-1].changed:
            suspects.setdefault(name, [])
    return examining.Purity(
        found[0].watch,
        {name: value for purity in found for name, value in purity.remembered.items()},
        list(dict.fromkeys(name for purity in found for name in purity.written)),
    )


def _examine(
    module: torch.nn.Module, call: Callable[[], Any], suspects: Mapping[str, Sequence[Any]]
) -> examining.Purity:
    def seeded() -> Any:
        torch.default_generator.manual_seed(0)
        with torch.jit.optimized_execution(False):  # the optimiser would change the ops from call to call
            return call()

    def outcome(trial: trials.Trial) -> Any:
        with _Lineages(trial) as lineages:
            results = seeded()
        trial.describe_array = lineages.describe
        return [contents(leaf, lineages.describe) for leaf in trees.leaves(results).values()]

    return examining.examine(module, seeded, outcome, suspects)


@dataclass(frozen=True)
class _Lineage:
    """A lineage tells how the values in a storage came about."""

    ops: int | None = None  # a hash of all that led to them, or None for constants, which their values tell
    sources: Sources = frozenset()


_INPUT = _Lineage(0)


class _Lineages(TorchDispatchMode):
    def __init__(self, trial: trials.Trial) -> None:
        super().__init__()
        self._decisions = trial.decisions
        self._known: dict[int, _Lineage] = {}
        self._alive: list[torch.Tensor] = []  # so that no storage takes the place of another
        mapped(list(trial.constants), lambda leaf: self._note(leaf, _Lineage()))
        for name, value in trial.memory.items():
            lineage = _Lineage(0, Sources([name]))
            mapped(value, lambda leaf, lineage=lineage: self._note(leaf, lineage))  # type: ignore[misc]

    def describe(self, array: Any) -> Any:
        return array_contents(array), self._of(array).ops if torch.is_tensor(array) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.is_view and name != "lift_fresh":
            return func(*args, **kwargs)
        takes_a_shape = name.endswith("_like") or name.startswith("new_") or name == "lift_fresh"
        options = {key: value for key, value in kwargs.items() if key != "out"}
        given = pytree.tree_leaves((args[1:] if takes_a_shape or name in _OVERWRITE else args, options))
        read = [self._of(x) for x in given if torch.is_tensor(x)]
        lineage = _Lineage(None, Sources().union(*(x.sources for x in read)))
        if any(x.ops is not None for x in read):
            described = (self._placed(x) if torch.is_tensor(x) else repr(x) for x in given)
            lineage = _Lineage(hash((name, *described)), lineage.sources)

        result = func(*args, **kwargs)
        if isinstance(result, bool) and lineage.sources:
            return self._decisions.branch(lineage.sources, result)
        if isinstance(result, (int, float)) and lineage.sources:
            return self._decisions.number(lineage.sources, result)
        for x in filter(torch.is_tensor, pytree.tree_leaves(result)):
            if "empty" in name:
                x.zero_()  # whatever it held would differ from trial to trial
            if func._schema.is_mutable:
                self._note(x, _joined(self._of(x), lineage))
            elif name == "lift_fresh" or storage_of(x) not in map(storage_of, filter(torch.is_tensor, given)):
                self._note(x, lineage)
        return result

    def _placed(self, x: torch.Tensor) -> Any:
        """Describe `x` with its place in its storage, since equal values may lie at several in an input."""
        is_varying = self._of(x).ops is not None and x.layout is torch.strided and not x.is_nested
        return self.describe(x), (x.storage_offset(), x.stride()) if is_varying else None

    def _of(self, x: torch.Tensor) -> _Lineage:
        return self._known.get(storage_of(x), _INPUT)

    def _note(self, x: Any, lineage: _Lineage) -> None:
        if torch.is_tensor(x):
            self._known[storage_of(x)] = lineage
            self._alive.append(x)


def _joined(held: _Lineage, written: _Lineage) -> _Lineage:
    is_constant = held.ops is None and written.ops is None
    return _Lineage(None if is_constant else hash((held.ops, written.ops)), held.sources | written.sources)
