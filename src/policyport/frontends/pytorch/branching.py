"""Catching the places where a policy's Python reads a tensor's value.

`if`, `while` and an index into a list become branches. `.item()`, `float()` and `int()` give a tensor of one
number, so that what is then computed and compared is still seen. `answering.py` says which side each takes.
"""

import linecache
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from policyport.contract.branches import YES_OR_NO
from policyport.contract.errors import InputError
from policyport.frontends.patches import Patch, patched
from policyport.frontends.purity.watching import is_the_policys, place_of
from policyport.frontends.pytorch.formulas import op_name
from policyport.frontends.pytorch.identities import Identities, writes
from policyport.frontends.pytorch.scalars import Numbers, scalar_functions
from policyport.frontends.ways import MOST_WAYS, Branch

_ANY_INDEX = (*range(MOST_WAYS + 1), *range(-1, -MOST_WAYS, -1))
_active: ContextVar["Reading | None"] = ContextVar("reading", default=None)


class NeedsRestart(BaseException):
    """The policy has called `float` or `int` on a tensor, in a file that is yet to get stand-ins for them."""


@dataclass
class Places:
    """Where a policy reads values that vary, as all its runs have shown."""

    names: dict[Hashable, str] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)  # for messages, by name
    varying: set[str] = field(default_factory=set)
    converting: list[dict[str, Any]] = field(default_factory=list)  # the globals that need those stand-ins

    def name(self, key: Hashable, file: str, line: int) -> str:
        """Name a place by its file and line. A report holds no folder of this machine."""
        if key not in self.names:
            name = plain = f"{Path(file).name}:{line}"
            if earlier := sum(x.partition(" ")[0] == plain for x in self.lines):
                name = f"{plain} ({earlier + 1})"
            self.names[key], self.lines[name] = (
                name,
                f"{file}:{line}:\n    {linecache.getline(file, line).strip()}",
            )
        return self.names[key]


def active_reading() -> "Reading | None":
    return _active.get()


class Reading(torch.overrides.TorchFunctionMode):
    """One run of a policy. A subclass says which side each branch takes."""

    def __init__(self, places: Places, identities: Identities) -> None:
        super().__init__()
        self.places, self._identities = places, identities
        self._truths: dict[Hashable, bool] = {}  # by element
        self._indices: dict[Hashable, int] = {}
        self._numbers: Numbers = {}
        self._visits = Counter[str]()

    def side(self, branch: Branch, value: torch.Tensor) -> int:
        raise NotImplementedError

    def constant(self, name: str, visit: int, value: torch.Tensor, read: Callable[[], Any]) -> Any:
        """Give what `read` gives if `value` is fixed, and None if it varies."""
        raise NotImplementedError

    def visit(self, name: str) -> int:
        self._visits[name] += 1
        return self._visits[name]

    @contextmanager
    def installed(self) -> Iterator[None]:
        def hashed(tensor: torch.Tensor) -> int:
            return hash(self._index(tensor)) if self._is_whole_number(tensor) else id(tensor)

        self._identities.start_way()
        with ExitStack() as undo:
            functions = scalar_functions(self._numbers)
            undo.enter_context(patched(Patch(torch.Tensor, "__hash__", hashed), *functions))
            for namespace in self.places.converting:
                undo.enter_context(mock.patch.dict(namespace, _CONVERSIONS))
            undo.callback(_active.reset, _active.set(self))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op_name(func), kwargs or {}
        special = _SPECIAL.get(name)
        if special and (result := special(self, *args, **kwargs)) is not NotImplemented:
            return result
        operands = [x for x in args if torch.is_tensor(x)]
        if not (operands and all(id(x) in self._numbers for x in operands)):
            return self._compute(func, name, args, kwargs)
        if writes(name, kwargs):  # `n += 1` makes a new number, and leaves the old one as it was
            args = (self._call(torch.clone, args[0]), *args[1:])
        result = self._compute(func, name, args, kwargs)
        return self._as_number(result) if torch.is_tensor(result) and not result.ndim else result

    def ask(self, name: str, value: torch.Tensor, is_index: bool) -> int:
        """Answer a branch that lies outside Python, in a TorchScript."""
        sides = self._sides(value) if is_index else (YES_OR_NO, False)
        return self.side(Branch(name, self.visit(name), *sides), value)

    def number(self, value: torch.Tensor, dtype: torch.dtype | None = None) -> Any:
        """Stand in for `.item()`, and with a `dtype` for `float()` or `int()`."""
        name = self._place()
        if value.numel() != 1:
            return NotImplemented
        self._visits[name] += 1
        if (fixed := self.constant(name, self._visits[name], value, value.item)) is not None:
            return fixed if dtype is None else (float if dtype.is_floating_point else int)(fixed)
        lone = self._call(torch.clone, self._call(torch.reshape, value, ()))
        if dtype is None and lone.dtype is not torch.bool:
            dtype = torch.float32 if lone.is_floating_point() else torch.int64
        if dtype is not None and dtype != lone.dtype:
            lone = self._call(torch.Tensor.float if dtype.is_floating_point else torch.Tensor.long, lone)
        return self._as_number(lone)

    def _compute(self, func: Any, name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        return self._identities.call(func, name, args, kwargs)

    def _call(self, func: Any, *args: Any) -> Any:
        return self._compute(func, op_name(func), args, {})

    def _as_number(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._numbers.setdefault(id(tensor), tensor)

    def _is_whole_number(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._numbers and tensor.dtype is torch.int64

    def _place(self) -> str:
        frame = policys_frame()
        return self.places.name(place_of(frame), frame.f_code.co_filename, frame.f_lineno)

    def _truth(self, value: torch.Tensor) -> Any:
        if value.numel() != 1:
            return NotImplemented
        name = self._place()
        visit, known = self.visit(name), self._identities.of(value)
        if (fixed := self.constant(name, visit, value, value.__bool__)) is not None:
            return fixed
        element, number = known.equality or (None, None)
        if element in self._indices:
            return (self._indices[element] == number) != known.is_negated
        if known.element not in self._truths:
            self._truths[known.element] = bool(self.side(Branch(name, visit), value)) != known.is_negated
            if self._truths[known.element] and number is not None:
                self._indices[element] = number
        return self._truths[known.element] != known.is_negated

    def _index(self, value: torch.Tensor) -> Any:
        if value.numel() != 1 or value.is_floating_point():
            return NotImplemented
        if value.dtype is torch.bool:
            return int(self._truth(value))
        name = self._place()
        visit, known = self.visit(name), self._identities.of(value)
        if (fixed := self.constant(name, visit, value, value.__index__)) is not None:
            return fixed
        element = known.element, known.is_negated
        if element not in self._indices:
            self._indices[element] = self.side(Branch(name, visit, *self._sides(value)), value)
            if not known.is_negated:
                self._indices[known.element] = self._indices[element]
        return self._indices[element]

    def _sides(self, index: torch.Tensor) -> tuple[tuple[int, ...], bool]:
        bounds = self._identities.of(index).bounds
        if bounds is None or bounds[1] - bounds[0] > MOST_WAYS:
            return _ANY_INDEX, True
        return tuple(range(bounds[0], bounds[1] + 1)), False

    def _converted(self, value: torch.Tensor, builtin: str) -> Any:
        """Answer `float(value)` or `int(value)`, which must give Python's own type, or `math.erf(value)`."""
        frame = policys_frame()
        if builtin in frame.f_code.co_names and builtin not in frame.f_globals and self.may_restart(value):
            self.places.converting.append(frame.f_globals)
            raise NeedsRestart
        if builtin == "int" and not value.is_floating_point():
            return self._index(value)
        name = self._place()
        read = value.__float__ if builtin == "float" else value.__int__
        if (fixed := self.constant(name, self.visit(name), value, read)) is None:
            raise InputError(
                "The policy makes a Python number of a tensor's value, which a graph would freeze, at "
                f"{self.places.lines[name]}\nUse PyTorch's own function there, such as torch.sin for "
                "math.sin."
            )
        return fixed

    def may_restart(self, value: torch.Tensor) -> bool:
        return False

    def _text(self, value: torch.Tensor, spec: str = "", **_: Any) -> Any:
        """Spell an index, as the key of a ModuleDict is. Any other number is only being logged."""
        if self._is_whole_number(value) and not self._sides(value)[1]:
            return format(self._index(value), spec)
        return "tensor"

    def _chosen_rows(self, mask: Any) -> tuple[torch.Tensor, ...] | None:
        """Give the positions in a mask of one element, as a batch of one row has. They are a branch."""
        if not (torch.is_tensor(mask) and mask.dtype is torch.bool and mask.ndim and mask.shape.numel() == 1):
            return None
        return (self._call(torch.arange, int(self._truth(mask))),) * mask.ndim

    def _get_item(self, x: torch.Tensor, index: Any) -> Any:
        mask, *rest = index if isinstance(index, tuple) and index else (index,)
        rows = self._chosen_rows(mask)
        return NotImplemented if rows is None else self._call(torch.Tensor.__getitem__, x, (*rows, *rest))

    def _set_item(self, x: torch.Tensor, index: Any, value: Any) -> Any:
        mask, *rest = index if isinstance(index, tuple) and index else (index,)
        if not (torch.is_tensor(value) and value.ndim and (rows := self._chosen_rows(mask))):
            return NotImplemented
        return self._call(torch.Tensor.__setitem__, x, (*rows, *rest), value) if len(rows[0]) else None

    def _nonzero(self, mask: torch.Tensor, *others: Any, as_tuple: bool = False, **more: Any) -> Any:
        if others or more or (rows := self._chosen_rows(mask)) is None:
            return NotImplemented
        return rows if as_tuple else self._call(torch.stack, rows, 1)

    def _to_list(self, value: torch.Tensor) -> Any:
        if not value.ndim:
            return self.number(value)
        return [self._to_list(self._call(torch.select, value, 0, at)) for at in range(value.shape[0])]

    def _all_close(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_number(self._call(torch.all, self._compute(torch.isclose, "isclose", args, kwargs)))

    def _equal(self, a: torch.Tensor, b: torch.Tensor) -> Any:
        return a.shape == b.shape and self._as_number(self._call(torch.all, self._call(torch.eq, a, b)))

    def _new_tensor(self, data: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
        """Build `torch.tensor([a.item(), 0.0])` from the tensors that stand for its numbers."""
        if not any(id(x) in self._numbers for x in pytree.tree_leaves(data)):
            return NotImplemented

        def stacked(part: Any) -> torch.Tensor:
            if isinstance(part, (list, tuple)):
                return self._call(torch.stack, [stacked(x) for x in part])
            return self._call(torch.clone if torch.is_tensor(part) else torch.tensor, part)

        return stacked(data) if dtype is None else self._call(torch.Tensor.to, stacked(data), dtype)


# Each may give NotImplemented, for the function to run as usual.
_SPECIAL: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("__bool__", "is_nonzero"), Reading._truth),
    **dict.fromkeys(("__format__", "__repr__"), Reading._text),
    **dict.fromkeys(("tensor", "as_tensor"), Reading._new_tensor),
    "item": Reading.number,
    "tolist": Reading._to_list,
    "__index__": Reading._index,
    "__float__": lambda reading, value: reading._converted(value, "float"),
    "__int__": lambda reading, value: reading._converted(value, "int"),
    "__getitem__": Reading._get_item,
    "__setitem__": Reading._set_item,
    "nonzero": Reading._nonzero,
    "where": lambda reading, *args, **kwargs: (
        reading._nonzero(*args, **kwargs, as_tuple=True) if args else NotImplemented
    ),
    "allclose": Reading._all_close,
    "equal": Reading._equal,
}


def policys_frame() -> FrameType:
    frame = own = sys._getframe(1)
    while frame.f_back and not is_the_policys(frame):
        frame = frame.f_back
    return frame if is_the_policys(frame) else own


def _conversion(builtin: type, dtype: torch.dtype) -> type:
    """Make a stand-in for `float` or `int` that leaves a tensor's number in a tensor."""

    class Conversion(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, builtin)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if active_reading() and len(args) == 1 and torch.is_tensor(args[0]):
                return torch.overrides.handle_torch_function(_as_type, args, *args, dtype)
            return builtin(*args, **kwargs)

    return Conversion(builtin.__name__, (builtin,), {})


def _as_type(value: torch.Tensor, dtype: torch.dtype) -> Any:
    return (float if dtype.is_floating_point else int)(value)


_SPECIAL[_as_type.__name__] = Reading.number
_CONVERSIONS = {"float": _conversion(float, torch.float32), "int": _conversion(int, torch.int64)}
