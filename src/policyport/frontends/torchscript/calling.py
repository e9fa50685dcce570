"""Find out how a TorchScript module wants one observation, and the state that it takes as an argument."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from policyport.contract.errors import InputError
from policyport.frontends import trees
from policyport.frontends.pytorch.calling import (
    Convention,
    Tensors,
    as_tensors,
    describe_tensors,
    split_state,
    widened,
)
from policyport.frontends.pytorch.quantised import refuse_quantised_script
from policyport.frontends.pytorch.recording import cause
from policyport.frontends.torchscript.loading import Saved, attributes

_GIVES_A_STATE = re.compile(r"(get_)?(init|initial|zero|reset)(_(hidden|states?|memory|recurrent))*")
_HOLDS_A_STATE = re.compile(r"(^|[._])([hc]_?0|(init|initial)_(hidden|states?|memory|h|c)\w*)$")


@dataclass(frozen=True)
class Call:
    observation: Convention
    batched: bool  # whether the observation keeps its batch axis of length one
    arguments: tuple[str, ...]  # the names of those that the observation fills
    state_arguments: int
    first_state: Any  # what they are given as an episode starts; a tuple for several
    first_state_origin: str = ""  # in words that can follow "starts as"

    def __call__(self, module: torch.jit.ScriptModule, observation: Tensors, state: Any) -> tuple[Any, Any]:
        """Return the module's output and its next state."""
        rows = {path: (x if self.batched else x[0]).clone() for path, x in observation.items()}
        given = self.observation.arguments(module, rows)
        if len(self.arguments) <= 1:
            given = [given]
        elif isinstance(given, dict):
            given = [given[name] for name in self.arguments]
        states = () if not self.state_arguments else state if self.state_arguments > 1 else [state]
        # The optimiser would fuse ops into kernels that tracing cannot see.
        with torch.jit.optimized_execution(False):
            result = module(*given, *states)
        return split_state(result, state) if self.state_arguments else (result, None)


def find_call(saved: Saved, template: Any, row: Tensors, example_state: Any) -> Call:
    """Find the first way of calling in which the module runs on `row`."""
    module = saved.load()
    refuse_quantised_script(module)
    formal = module.forward.schema.arguments[1:]
    names = _observation_arguments([argument.name for argument in formal], template)
    rest = formal[len(names) :]
    needed = [argument for argument in rest if not argument.has_default_value()]
    if not needed and rest and (example_state is not None or _returns_its_like(module, rest[0])):
        needed = rest[:1]
    states = list(_first_states(module, needed, example_state))
    errors: list[Exception] = []
    for batched, integers, (state, origin) in itertools.product((True, False), (None, torch.float32), states):
        call = Call(Convention(template, integers), batched, names, len(needed), state, origin)
        try:
            with torch.no_grad():
                call(saved.load() if errors else module, row, copied(state))
        except Exception as error:
            errors.append(error)
        else:
            with suppress(Exception), torch.no_grad():
                wide = replace(call, observation=replace(call.observation, takes_float64=True))
                wide(module, widened(row), copied(state))
                return wide
            return call
    given = describe_tensors(row.values())
    failure = f"fails on a batch of {given} ({cause(errors[0])})" if errors else "needs more than that"
    if not needed:
        raise InputError(
            f"The module {failure}. Check that --obs-shape, --env or example= describes one observation, "
            "without a batch axis."
        )
    raise InputError(
        f"The module's forward takes {', '.join(argument.name for argument in formal)}. Given an "
        f"observation, it {failure}. In Python, pass example_state= for a state that it returns after the "
        "action, or example= with a tuple or dict for an observation of several parts."
    )


def copied(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.clone(), tree)


def _observation_arguments(names: list[str], template: Any) -> tuple[str, ...]:
    """Name the arguments that the observation fills: one per part if they fit, and else the first."""
    parts = template if isinstance(template, (tuple, dict)) else ()
    first = names[: len(parts)]
    fits = set(first) == set(parts) if isinstance(parts, dict) else len(first) == len(parts)
    return tuple(first if len(first) > 1 and fits else names[:1])


def _returns_its_like(module: torch.jit.ScriptModule, argument: Any) -> bool:
    """Tell whether an optional argument is a state, as in forward(obs, state=None) -> (action, state)."""
    result = module.forward.schema.returns[0].type
    is_optional = argument.type.kind() == "OptionalType"
    return is_optional and result.kind() == "TupleType" and result.elements()[-1].isSubtypeOf(argument.type)


def _first_states(
    module: torch.jit.ScriptModule, formal: list[Any], example: Any
) -> Iterator[tuple[Any, str]]:
    """List what the state arguments may start as, each with its origin.

    That is the example, what the module itself gives, None, or else zeros that fit a recurrent layer.
    """
    if example is not None and not formal:
        raise InputError(
            "The module's forward takes no state. Leave out example_state=: buffers are found without it."
        )
    if example is not None:
        example = trees.with_arrays(trees.map_arrays(trees.as_numpy, example))  # a state is float32
        parts = as_tensors(example)
        for axis in (0, 1):  # where the batch axis goes, if the example lacks one
            if all(x.dim() >= axis and x.shape[axis : axis + 1] != (1,) for x in parts.values()):
                rows = {path: x.unsqueeze(axis) for path, x in parts.items()}
                yield trees.filled(example, rows), "example_state"
        yield trees.filled(example, parts), "example_state"
    elif formal and (own := list(_own_states(module))):
        yield from own
    elif all(argument.type.kind() == "OptionalType" for argument in formal):
        yield (None,) * len(formal) if len(formal) > 1 else None, "None"
    elif held := [name for name in attributes(module) if _HOLDS_A_STATE.search(name)]:
        raise InputError(
            f"The module's forward takes a state, and it holds {', '.join(held)}, from which that may "
            "start. In Python, pass the state that starts an episode as example_state=."
        )
    else:
        widths = [weight.shape[1] for name, weight in module.named_parameters() if "weight_hh" in name]
        for width in dict.fromkeys(widths):
            for shape in ((widths.count(width), 1, width), (1, width)):
                zeros = tuple(_zeros(argument.type, shape) for argument in formal)
                yield zeros if len(formal) > 1 else zeros[0], "zeros, as in PyTorch's recurrent layers"


def _own_states(module: torch.jit.ScriptModule) -> Iterator[tuple[Any, str]]:
    """Ask methods such as `initial_state`, which may take the size of a batch."""
    for name in filter(_GIVES_A_STATE.fullmatch, module._c._method_names()):
        method = getattr(module, name)
        sizes = [1 for argument in method.schema.arguments[1:] if not argument.has_default_value()]
        with suppress(RuntimeError), torch.no_grad():
            if trees.arrays(state := method(*sizes)):
                yield trees.map_arrays(torch.Tensor.detach, state), f"what {name}() gives"


def _zeros(kind: Any, shape: tuple[int, ...]) -> Any:
    if kind.kind() == "TupleType":
        return tuple(_zeros(part, shape) for part in kind.elements())
    return torch.zeros(shape)
