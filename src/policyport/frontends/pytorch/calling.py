"""Find out how a module wants to be called: its input types, its arguments and its state's batch axis."""

import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import numpy as np
import torch

from policyport.contract.errors import InputError, first_line
from policyport.contract.spaces import KeyPath
from policyport.frontends import trees
from policyport.frontends.patches import Patch, patched
from policyport.frontends.pytorch.lines import users_line
from policyport.frontends.pytorch.quantised import QuantisedError

Tensors = dict[KeyPath, torch.Tensor]
_MOST_CONDITIONS = 10_000


@dataclass(frozen=True)
class Convention:
    """A convention calls a module, given the observation and the state by path with the batch axis first."""

    observation: Any  # a template
    integers: torch.dtype | None  # what integer inputs are cast to; None leaves them as they are
    state: Any = None  # a template, or None for a module without memory
    state_axis: int = 0
    state_has_axis: bool = False  # whether the template already has a batch axis of length one
    takes_float64: bool = False  # so that rounding such an observation first would hide what that loses

    def initial_state(self) -> Tensors:
        """Give one row of the state that starts an episode, without a batch axis."""
        parts = as_tensors(self.state)
        return {path: x.squeeze(self.state_axis) if self.state_has_axis else x for path, x in parts.items()}

    def arguments(self, module: torch.nn.Module, observation: Mapping[KeyPath, torch.Tensor]) -> Any:
        floats = _float_type(module)

        def cast(x: torch.Tensor) -> torch.Tensor:
            if self.takes_float64 and x.dtype == torch.float64:
                return x
            return x.to(floats if x.is_floating_point() or self.integers is torch.float32 else _natural(x))

        return trees.filled(self.observation, {path: cast(x) for path, x in observation.items()})

    def call(self, module: torch.nn.Module, observation: Any, state: Tensors) -> tuple[Any, Tensors]:
        """Return the module's output and its next state. `observation` is from `arguments`."""
        if self.state is None:
            return _call(module, observation), {}
        floats = _float_type(module)
        cast = {path: x.to(floats if x.is_floating_point() else _natural(x)) for path, x in state.items()}
        given = {path: x.movedim(0, self.state_axis).contiguous() for path, x in cast.items()}
        result = _call(module, observation, trees.filled(self.state, given))
        output, next_state = split_state(result, self.state)
        returned = trees.arrays(next_state)
        before, after = ({path: tuple(x.shape) for path, x in part.items()} for part in (given, returned))
        if before != after:
            raise ValueError(f"it took a state of {[*before.values()]} and returned {[*after.values()]}")
        return output, {path: returned[path].movedim(self.state_axis, 0) for path in given}


def find_convention(module: torch.nn.Module, template: Any, row: Tensors, state: Any) -> Convention:
    """Find the first convention in which the module runs. `row` is one observation, with a batch axis."""
    errors = []
    # A batch as long as one of the state's axes would pass for that axis, as 3 does for three layers.
    lengths = {length for part in trees.arrays(state).values() for length in part.shape}
    several = next(rows for rows in itertools.count(3) if rows not in lengths)
    for rows, convention in itertools.product((several, 1), _conventions(template, state)):
        try:
            with torch.no_grad(), without_endless_loop():
                start = {path: repeat(x.unsqueeze(0), rows) for path, x in convention.initial_state().items()}
                batch = {path: repeat(x, rows) for path, x in row.items()}
                convention.call(module, convention.arguments(module, batch), start)
        except QuantisedError:
            raise
        except Exception as error:
            errors.append(error)
        else:
            with suppress(Exception), torch.no_grad(), without_endless_loop():
                wide = replace(convention, takes_float64=True)
                wide.call(module, wide.arguments(module, widened(batch)), start)
                return wide
            return convention
    is_stub = isinstance(errors[0], NotImplementedError) and re.search(r"^$|\bforward\b", str(errors[0]))
    if is_stub or not inspect.signature(module.forward).parameters:
        raise InputError(
            f"The module has no forward pass ({first_line(errors[0])}). Pass the part or the method that "
            "acts, such as agent.actor or agent.act_inference."
        ) from errors[0]
    hint = "Check that --obs-shape, --env or example= describes one observation, without a batch axis."
    if state is not None:
        hint += " With example_state=, forward(obs, state) must return (output, next_state)."
    elif len(_required(module)) > 1:
        hint += " If its second argument is a state, pass example_state=."
    where = f"{line}\n" if (line := users_line(errors[0])) else ". "
    raise InputError(
        f"The module fails on a batch of {describe_tensors(row.values())} "
        f"({first_line(errors[0])}){where}{hint}"
    ) from errors[0]


def without_endless_loop() -> AbstractContextManager[None]:
    """Stop a call whose `while` never ends, as one that is written for a single row may on several."""
    count, truth = itertools.count(), torch.Tensor.__bool__

    @wraps(truth)  # PyTorch's modes know it by its name
    def counted(value: torch.Tensor) -> bool:
        if next(count) > _MOST_CONDITIONS:
            raise RuntimeError(f"it has not returned after {_MOST_CONDITIONS:,} conditions")
        return truth(value)

    return patched(Patch(torch.Tensor, "__bool__", counted))


def describe_tensors(tensors: Iterable[torch.Tensor]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in tensors)


def as_tensors(tree: Any) -> Tensors:
    """Copy each numpy array in `tree` to a tensor, by path."""
    return {path: torch.from_numpy(np.array(x, order="C")) for path, x in trees.arrays(tree).items()}


def widened(observation: Tensors) -> Tensors:
    return {path: x.double() if x.is_floating_point() else x for path, x in observation.items()}


def repeat(row: torch.Tensor, rows: int) -> torch.Tensor:
    return row.repeat_interleave(rows, dim=0)


def _conventions(template: Any, state: Any) -> Iterator[Convention]:
    parts = trees.arrays(state).values()
    # PyTorch's recurrent layers keep the batch on the state's second axis.
    layouts = [(0, False)] if state is None else [(0, False), (1, False), (0, True), (1, True)]
    for integers, (axis, has_axis) in itertools.product((None, torch.float32), layouts):
        if not has_axis or all(part.shape[axis : axis + 1] == (1,) for part in parts):
            yield Convention(template, integers, state, axis, has_axis)


def _float_type(module: torch.nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)


def _natural(x: torch.Tensor) -> torch.dtype:
    return torch.int64 if x.dtype == torch.int32 else x.dtype


def _required(module: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in named if p.default is p.empty]


def _call(module: torch.nn.Module, observation: Any, *state: Any) -> Any:
    """Call the module, with the observation spread out if its forward pass has one argument per part."""
    names = _required(module)
    if len(names) > 1 + len(state) and isinstance(observation, tuple):
        return module(*observation, *state)
    if len(names) > 1 + len(state) and isinstance(observation, dict):
        return module(**observation, **dict(zip(names[-1:], state, strict=False)))
    return module(observation, *state)


def split_state(result: Any, state: Any) -> tuple[Any, Any]:
    """Split off the state, which comes last in a tuple, or under `state` or `next_state` in a dict."""
    for key in ("next_state", "state"):
        if isinstance(result, Mapping) and key in result:
            return {name: part for name, part in result.items() if name != key}, result[key]
    if not isinstance(result, (tuple, list)) or len(result) < 2:
        raise ValueError("it returned no state")
    spread = len(state) if isinstance(state, (tuple, list)) and trees.is_array(result[-1]) else 0
    output, next_state = (result[:-spread], result[-spread:]) if spread else (result[:-1], result[-1])
    return output[0] if len(output) == 1 else tuple(output), next_state
