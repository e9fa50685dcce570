"""Make a module of a plain Python function, so that it is copied, traced and examined as any other.

The module owns what the function holds of PyTorch, and the numbers that it assigns to. For the length of a
call it puts those in the places of the originals. A copy of the function would not do: hooks and methods
that share its variables would go on using the originals.
"""

import copy
import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from policyport.frontends.holdings import Place, fixed_parts, holdings_of
from policyport.frontends.patches import patched

_OF_PYTORCH = (torch.nn.Module, torch.Tensor, torch.device)


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        holdings = holdings_of(function)
        shared, places = list(filter(_is_shared, holdings.values.values())), list[tuple[str, Place]]()
        # Built-in methods are neither copied nor searched for memory.
        self._shared, self._places = shared.copy, places.copy
        for place in holdings.places.values():
            value = place.get()
            is_number = value is None or isinstance(value, (int, float))
            if _is_of_pytorch(value) or (is_number and place.name in holdings.assigned):
                places.append((self._own(place.name, value), place))
        for value in holdings.values.values():  # such as the arguments of a partial
            if isinstance(value, (torch.nn.Module, torch.nn.Parameter)):
                self._own(type(value).__name__.lower(), value)
        self._acting = _Acting(function)  # last, so that a layer's memory is first found by a name of ours

    @property
    def forward(self) -> Callable[..., Any]:
        """Give a forward pass with the function's parameters, which tell how to call it."""
        call: Any = partial(self._call)
        with suppress(ValueError):  # a built-in function states none
            call.__signature__ = inspect.signature(self._acting.function)
        return call

    def __deepcopy__(self, copies: dict[int, Any]) -> "Function":
        own = copies | {id(x): x for x in self._shared()}
        duplicate = own[id(self)] = Function.__new__(Function)
        duplicate.__dict__.update(copy.deepcopy(vars(self), own))
        # `private_copy` gives a hook its own cell for whatever it finds here, so it gets only the modules.
        copies.update({key: x for key, x in own.items() if isinstance(x, torch.nn.Module)})
        return duplicate

    def _call(self, *arguments: Any, **keywords: Any) -> Any:
        places = self._places()
        with patched(), ExitStack() as undo:
            lent = [getattr(self, name) for name, _ in places]
            for (_, place), value in zip(places, lent, strict=True):
                undo.callback(place.set, place.get())
                place.set(value)
            result = self._acting.function(*arguments, **keywords)
            for (name, place), value in zip(places, lent, strict=True):
                if place.get() is not value:
                    setattr(self, name, place.get())
            return result

    def _own(self, name: str, value: Any) -> str:
        """Keep `value` as an attribute, and return its name. Layers and weights are kept only once."""
        for known, held in (*self._modules.items(), *self._parameters.items()):
            if held is value:
                return known
        name = re.sub(r"\W|^(?=\d)|^$", "_", name)
        while hasattr(self, name):
            name += "_"
        setattr(self, name, value)
        return name


class _Acting(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._held = (function,)  # in a tuple, where `private_copy` leaves its closure alone

    @property
    def function(self) -> Callable[..., Any]:
        return self._held[0]


def _is_shared(value: Any) -> bool:
    """Tell whether `value` stays the user's own in every copy."""
    return fixed_parts(value) is None and not isinstance(value, _OF_PYTORCH)


def _is_of_pytorch(value: Any) -> bool:
    return isinstance(value, _OF_PYTORCH) or any(map(_is_of_pytorch, fixed_parts(value) or ()))
