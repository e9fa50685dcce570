"""The ways to answer a policy's branches: to find its ways, to trace one of them, and to force a side."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from policyport.contract.branches import YES_OR_NO, Forced
from policyport.contract.errors import InputError
from policyport.frontends.pytorch.branching import Places, Reading
from policyport.frontends.pytorch.identities import Identities
from policyport.frontends.ways import Branch, Way


class Exploring(Reading):
    """Takes the sides of a way that is being explored, on real tensors whose values do not matter."""

    def __init__(self, places: Places, module: torch.nn.Module, way: Way) -> None:
        super().__init__(places, Identities(own_tensors(module)))
        self._way = way
        self.constants: dict[tuple[str, int], Any] = {}

    def visit(self, name: str) -> int:
        return self._way.visit(name)

    def side(self, branch: Branch, value: torch.Tensor) -> int:
        self.places.varying.add(branch.name)
        return self._way.take(branch)

    def constant(self, name: str, visit: int, value: torch.Tensor, read: Callable[[], Any]) -> Any:
        if self._identities.of(value).varies:
            self.places.varying.add(name)
            return None
        return self.constants.setdefault((name, visit), read())

    def may_restart(self, value: torch.Tensor) -> bool:
        return self._identities.of(value).varies

    def _compute(self, func: Any, name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        def on_any_values(*args: Any, **kwargs: Any) -> Any:
            # The example may not belong on this way, and so hold a wrong index or a divisor of zero.
            for fill in (None, 1):
                with suppress(IndexError, RuntimeError):
                    return func(*(args if fill is None else _with_integers(args, fill)), **kwargs)
            return func(*_with_integers(args, 0), **kwargs)

        return self._identities.call(func, name, args, kwargs, on_any_values)


def _with_integers(args: Any, fill: int) -> Any:
    def filled(x: torch.Tensor) -> torch.Tensor:
        return torch.full_like(x, fill) if x.dtype in (torch.int32, torch.int64) else x

    return pytree.tree_map_only(torch.Tensor, filled, args)


class Retracing(Reading):
    """Takes a way that was explored, on the exporter's tensors. It keeps the values that it branches on."""

    def __init__(
        self, places: Places, identities: Identities, way: Way, constants: Mapping[Any, Any]
    ) -> None:
        super().__init__(places, identities)
        self._sides_taken = {(x.name, x.visit): (x, side) for x, side in way.taken.items()}
        self._constants = constants
        self.values: dict[Branch, torch.Tensor] = {}

    def side(self, branch: Branch, value: torch.Tensor) -> int:
        if (branch.name, branch.visit) not in self._sides_taken:
            raise self._unsteady(branch)
        branch, side = self._sides_taken[branch.name, branch.visit]
        lone = self._call(torch.clone, self._call(torch.reshape, value, (1,)))
        self.values[branch] = self._call(
            torch.Tensor.bool if branch.sides == YES_OR_NO else torch.Tensor.long, lone
        )
        return side

    def constant(self, name: str, visit: int, value: torch.Tensor, read: Callable[[], Any]) -> Any:
        return self._constants.get((name, visit))

    def require_whole_way(self) -> None:
        if missed := [branch for branch, _ in self._sides_taken.values() if branch not in self.values]:
            raise self._unsteady(missed[0])

    def _unsteady(self, branch: Branch) -> InputError:
        return InputError(
            "The policy branches otherwise when it is traced than when it runs, at "
            f"{self.places.lines[branch.name]}\nBranch on a tensor itself, or on its .item()."
        )


class Steered(Reading):
    """Lets the policy take its own sides, but for the forced ones."""

    def __init__(self, places: Places, forced: Forced, most_visits: int) -> None:
        super().__init__(places, Identities())
        self._forced, self._most_visits = forced, most_visits

    def side(self, branch: Branch, value: torch.Tensor) -> int:
        if branch.name in self._forced and branch.visit <= self._most_visits:
            return self._forced[branch.name]
        with torch._C.DisableTorchFunction():
            return int(bool(value) if branch.sides == YES_OR_NO else value)

    def constant(self, name: str, visit: int, value: torch.Tensor, read: Callable[[], Any]) -> Any:
        return None if name in self.places.varying else read()


def own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    plain = (x for part in module.modules() for x in vars(part).values() if torch.is_tensor(x))
    return [*module.parameters(), *module.buffers(), *plain]
