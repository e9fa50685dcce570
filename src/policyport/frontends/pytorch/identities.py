"""Telling when two tensors are computed alike, within one way through a policy and from one way to the next.

That lets a condition that is asked twice get one answer, and lets the ways share what they trace.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from policyport.frontends.pytorch.draws import RANDOM_OPS

# On one element, these give the same number, or one that is as true.
_SAME_VALUE = {"clone", "detach", "squeeze", "unsqueeze", "reshape", "view", "flatten", "__getitem__", "cpu"}
_SAME_VALUE |= {"sum", "max", "min", "amax", "long", "select", "_to_copy", "alias"}
_SAME_TRUTH = {"any", "all", "bool"}
_NEGATIONS = {"__invert__", "logical_not", "bitwise_not"}
_WRITING_OPERATORS = {
    "__setitem__",
    *(f"__i{x}__" for x in ("add", "sub", "mul", "truediv", "and", "or", "xor")),
}
_WRITING_OPERATORS |= {f"__i{x}__" for x in ("floordiv", "mod", "pow", "div")}

_UNBOUNDED = (-(2**63), 2**63 - 1)
# The integer ops whose extremes lie at those of their operands.
_ON_BOUNDS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("add", "radd"), operator.add),
    **dict.fromkeys(("mul", "rmul"), operator.mul),
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
    "neg": operator.neg,
    "maximum": max,
    "minimum": min,
    "as_tensor": lambda x, *_: x,
}


@dataclass(frozen=True)
class Identity:
    """What is known of a tensor's values."""

    number: int  # the same for tensors that are computed alike
    varies: bool  # whether it depends on more than the module's own tensors
    element: Hashable = None  # of a lone element: which one it is, whatever its shape
    is_negated: bool = False  # whether its truth is the opposite of that element's
    equality: tuple[Hashable, int] | None = None  # if it says that an element is this number
    bounds: tuple[int, int] | None = None  # of an integer


def writes(name: str, options: Mapping[str, Any]) -> bool:
    """Say whether a PyTorch function of this name writes to its first argument."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in _WRITING_OPERATORS or bool(options.get("inplace"))


class Identities:
    """Runs PyTorch's functions, and tracks their results. With `reuses`, a repeated call is not run."""

    def __init__(self, constants: Iterable[torch.Tensor] = (), reuses: bool = False) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._born: dict[int, tuple[torch.Tensor, int, Identity]] = {}  # by id: it, its storage, its identity
        self._written: dict[int, Identity] = {}  # by storage: the latest write
        self._results: dict[Hashable, tuple[Any, Any]] | None = {} if reuses else None
        self._calls = Counter[int]()
        for tensor in constants:
            self._note(tensor, self._new(varies=False))

    def start_way(self) -> None:
        """Let each result be used once more. Not twice on one way, since either use may be written to."""
        self._calls.clear()

    def of(self, tensor: torch.Tensor) -> Identity:
        if id(tensor) not in self._born:
            self._note(tensor, self._new(varies=True))
        _, storage, identity = self._born[id(tensor)]
        if write := self._written.get(storage):
            number = self._number((identity.number, write.number))
            return Identity(number, identity.varies or write.varies, number)
        return identity

    def call(
        self,
        function: Callable[..., Any],
        name: str,
        args: Any,
        kwargs: Mapping[str, Any],
        instead: Callable[..., Any] | None = None,
    ) -> Any:
        operands = list(_tensors_in((args, kwargs)))
        is_random = name in RANDOM_OPS
        number = self._new(True).number if is_random else self._number((function, self._key((args, kwargs))))
        made = Identity(number, is_random or any(self.of(x).varies for x in operands))
        written = [*_tensors_in(kwargs.get("out")), *(operands[:1] if writes(name, kwargs) else ())]
        self._calls[number] += 1
        place, given = (number, self._calls[number]), {self._born[id(x)][1] for x in operands if self.of(x)}
        if self._results is not None and place in self._results:
            result, state = self._results[place]
            if state == self._state(result, given):
                return result
        result = (instead or function)(*args, **kwargs)
        for tensor in written:
            self._written[self._born[id(tensor)][1]] = made
        for at, tensor in enumerate(_tensors_in(result)):
            if id(tensor) not in self._born:
                own = replace(made, number=self._number((number, at)))
                self._note(tensor, self._described(own, tensor, name, at, args, kwargs))
        if self._results is not None and not written and next(_tensors_in(result), None) is not None:
            self._results[place] = result, self._state(result, given)
        return result

    def _state(self, result: Any, given: set[int]) -> list[Any]:
        """Describe what must be unchanged for `result` to serve again: its values, and what it views."""
        storages = [self._born[id(x)][1] for x in _tensors_in(result)]
        return [(self._written.get(storage), storage in given) for storage in storages]

    def _described(
        self, made: Identity, result: torch.Tensor, name: str, at: int, args: Any, kwargs: Mapping[str, Any]
    ) -> Identity:
        source = args[0] if args and torch.is_tensor(args[0]) else None
        made = replace(made, element=made.number)
        if result.dtype is torch.int64 and (formula := _ON_BOUNDS.get(name.strip("_"))) and not kwargs:
            ends = [formula(*x) for x in itertools.product(*map(self._ends, args))]
            return replace(made, bounds=(min(ends), max(ends)))
        if source is None or (source.is_floating_point() and name not in ("argmax", "argmin", "max", "min")):
            return made
        known = self.of(source)
        made = replace(made, bounds=_bounds(name, at, source, known, args[1:], kwargs))
        if at or source.is_floating_point() or not (_is_lone(source) and _is_lone(result)):
            return made
        same = replace(known, number=made.number, varies=made.varies)
        other = args[1] if len(args) == 2 and type(args[1]) is int else None
        is_flag = source.dtype is torch.bool or known.bounds == (0, 1)
        if len(list(_tensors_in((args, kwargs)))) > 1 or result.is_floating_point():
            return made
        if name in _SAME_VALUE or (name in _SAME_TRUTH and is_flag):
            return replace(same, bounds=(0, 1) if is_flag else known.bounds)
        if is_flag and other == 0 and name in ("gt", "__gt__", "ne", "__ne__"):
            return same
        if (source.dtype is torch.bool and name in _NEGATIONS) or (
            is_flag and other == 0 and name in ("eq", "__eq__")
        ):
            return replace(same, is_negated=not known.is_negated)
        if other is not None and name in ("eq", "__eq__") and not known.is_negated:
            return replace(made, element=(known.element, other), equality=(known.element, other))
        return made

    def _ends(self, operand: Any) -> tuple[int, int]:
        if not torch.is_tensor(operand):
            return (operand, operand) if isinstance(operand, int) else _UNBOUNDED
        return (0, 1) if operand.dtype is torch.bool else self.of(operand).bounds or _UNBOUNDED

    def _key(self, value: Any) -> Hashable:
        if torch.is_tensor(value):
            return self.of(value).number
        if isinstance(value, (list, tuple)):
            return type(value), *map(self._key, value)
        if isinstance(value, dict):
            return self._key(list(value.items()))
        if isinstance(value, slice):
            return slice, self._key((value.start, value.stop, value.step))
        is_plain = (
            value is None or value is ... or isinstance(value, (int, float, str, torch.dtype, torch.device))
        )
        return repr(value) if is_plain else object()

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _new(self, varies: bool) -> Identity:
        number = self._number(object())
        return Identity(number, varies, number)

    def _note(self, tensor: torch.Tensor, identity: Identity) -> None:
        with torch._C.DisableTorchFunction():
            self._born[id(tensor)] = tensor, storage_of(tensor), identity


def storage_of(tensor: torch.Tensor) -> int:
    """Give a number that the views of one tensor share. Sparse and lazy tensors have no storage."""
    has_one = tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return int(tensor.untyped_storage()._cdata) if has_one else id(tensor)


def _is_lone(tensor: torch.Tensor) -> bool:
    return all(isinstance(length, int) and length == 1 for length in tensor.shape)


def _bounds(
    name: str, at: int, source: torch.Tensor, known: Identity, args: Any, kwargs: Mapping[str, Any]
) -> tuple[int, int] | None:
    """Bound the integers that an op gives, for the ops that usually make an index."""
    if name in ("argmax", "argmin") or (name in ("max", "min") and at == 1):
        axis = args[0] if args else kwargs.get("dim")
        count = source.numel() if axis is None else source.shape[axis]
        return (0, count - 1) if isinstance(count, int) else None
    if name == "clamp" and all(type(x) is int for x in (*args, *kwargs.values())):
        limits = dict(zip(("min", "max"), args, strict=False)) | dict(kwargs)
        return (limits["min"], limits["max"]) if len(limits) == 2 else None
    if name in ("remainder", "__mod__") and type(args[0]) is int and args[0] > 0:
        return 0, args[0] - 1
    return known.bounds if name in _SAME_VALUE - {"sum"} else None


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(part)
