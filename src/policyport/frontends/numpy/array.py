"""An array that stands in for numpy's, and writes what is done to it into the graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from policyport.frontends.purity.values import SEQUENCES
from policyport.graph import stages
from policyport.graph.builder import Tensor, op


class UntraceableError(Exception):
    """The code does something that a graph cannot."""

    is_on_purpose = False  # the code itself refused its input, by an `assert` or a `raise`


class PastTheEnd(IndexError):
    """A traced index lies outside its array. Unless the code catches that, it gives no action there."""


def graph_type(dtype: DTypeLike) -> np.dtype:
    """The type that holds values of `dtype` in the graph."""
    given = np.dtype(dtype)
    if given.kind not in "fiub" or given == np.float16:
        raise UntraceableError(f"a graph cannot compute in {given}")
    return np.dtype({"f": np.float32, "b": np.bool_}.get(given.kind, np.int32))


class Traced(NDArrayOperatorsMixin):
    """One row, as the code sees it. Its tensor has the batch axis too."""

    functions: ClassVar[dict[str, Callable[..., Any]]] = {}  # numpy's, by name: `functions.py` fills it

    def __init__(self, tensor: Tensor, dtype: DTypeLike) -> None:
        self.dtype, self.shape = np.dtype(dtype), tensor.shape
        self._tensor = tensor.astype(graph_type(dtype))
        self._viewed: tuple[Traced, np.ndarray] | None = None  # another array, and our places in it

    @property
    def tensor(self) -> Tensor:
        return _picked(self._viewed[0].tensor, self._viewed[1]) if self._viewed else self._tensor

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Traced:
        return self.transpose()

    def like(self, value: Any) -> Traced:
        """Bring an array, or nested lists of arrays and numbers, into the graph of this one."""
        if isinstance(value, Traced):
            return value
        if find_traced(value) is not None:
            return moved(np.stack, list(value))
        array = np.asarray(value)
        sizes = op("Concat", op("Shape", self._tensor, end=1), np.array(array.shape, np.int64), axis=0)
        rows = op("Expand", array[np.newaxis].astype(graph_type(array.dtype)), sizes)
        return Traced(rows.typed(array.shape), array.dtype)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Traced:
        if np.can_cast(self.dtype, dtype):
            return Traced(self.tensor, dtype)
        return wrapping_around(self.tensor.astype(graph_type(dtype)), dtype)

    def copy(self, order: str = "C") -> Traced:
        return Traced(self.tensor, self.dtype)

    def fill(self, value: Any) -> None:
        self[...] = value

    def item(self) -> Traced:
        return self.reshape(())

    def tolist(self) -> Any:
        if self.ndim:
            return [part.tolist() for part in self]
        return self.astype(int if self.dtype.kind in "iu" else self.dtype)

    def sort(self, axis: int = -1) -> None:
        self.overwrite(self.functions["sort"](self, axis))

    def __format__(self, spec: str) -> str:
        return "a traced value"  # for a message or a log

    def __deepcopy__(self, memo: Any) -> Traced:
        return self.copy()

    def flatten(self, order: str = "C") -> Traced:
        return self.ravel(order).copy()

    def reshape(self, *shape: Any, **options: Any) -> Traced:
        return moved(lambda parts: parts[0].reshape(*shape, **options), [self])

    def transpose(self, *axes: Any) -> Traced:
        return self.functions["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def __getattr__(self, name: str) -> Any:
        if name in self.functions and hasattr(np.ndarray, name):
            return partial(self.functions[name], self)
        raise AttributeError(f"an array's `{name}` cannot be traced")

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Traced:
        return moved(lambda parts: parts[0][key], [self])

    def __setitem__(self, key: Any, value: Any) -> None:
        given = self.like(value).astype(self.dtype)

        def assigned(parts: list[np.ndarray]) -> np.ndarray:
            parts[0][key] = parts[1]
            return parts[0]

        if isinstance(key, Traced) and key.dtype == bool and key.shape == self.shape and given.size == 1:
            self.overwrite(self.functions["where"](key, given, self))
        else:
            self.overwrite(moved(assigned, [self, given]))

    def overwrite(self, value: Traced) -> None:
        """Change this array in place, and with it any that it is a view of."""
        if self._viewed:
            base, places = self._viewed
            base[np.unravel_index(places, base.shape) if base.shape else ()] = value
        else:
            self._tensor = value.astype(self.dtype).tensor

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (), **more: Any
    ) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        result = self._function(name)(*operands, **more)
        for target in out:
            if not isinstance(target, Traced):
                raise UntraceableError("it changes an array that outlives the call")
            target.overwrite(result)
        return out[0] if out else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._function(function.__name__)(*args, **kwargs)

    def _function(self, name: str) -> Callable[..., Any]:
        if name not in self.functions:
            raise UntraceableError(f"numpy's {name} cannot be traced")
        return self.functions[name]

    def __bool__(self) -> NoReturn:
        raise UntraceableError("it branches on a value, where a graph needs np.where, np.minimum or np.clip")

    def _as_plain_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UntraceableError(
            "it takes a value out of the array, for a Python number, an index or another library"
        )

    __array__ = __float__ = __int__ = __index__ = _as_plain_value


def _in_place(name: str) -> Callable[[Traced, Any], Any]:
    """A single number is replaced and not changed, so one that was read before `t += 1` stays as it was."""
    of_number, of_array = (getattr(NDArrayOperatorsMixin, f"__{prefix}{name}__") for prefix in ("", "i"))
    return lambda x, other: (of_array if x.ndim else of_number)(x, other)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(Traced, f"__i{_name}__", _in_place(_name))


def find_traced(value: Any) -> Traced | None:
    """Find a traced array in `value`, or in its nested lists and tuples."""
    if isinstance(value, SEQUENCES):
        return next((found for found in map(find_traced, value) if found is not None), None)
    return value if isinstance(value, Traced) else None


def all_traced(values: Sequence[Any]) -> list[Traced]:
    anchor = find_traced(values)
    if anchor is None:
        raise UntraceableError("an index or a size depends on a value")
    return [anchor.like(value) for value in values]


def wrapping_around(tensor: Tensor, dtype: DTypeLike) -> Traced:
    """Give a result the type `dtype`. Integers narrower than the graph's overflow as numpy's do."""
    kind = np.dtype(dtype)
    if kind.kind in "iu" and kind.itemsize < 4:
        least = int(np.iinfo(kind.name).min)
        wrapped = op("Mod", tensor - least if least else tensor, np.int32(256**kind.itemsize))
        tensor = wrapped + least if least else wrapped
    return Traced(tensor, dtype)


def moved(move: Callable[[list[np.ndarray]], Any], values: Sequence[Any]) -> Traced:
    """Trace whatever only moves elements about, by letting numpy do the same to their places."""
    parts = all_traced(values)
    dtype, places, count = np.result_type(*(part.dtype for part in parts)), [], 0
    for part in parts:
        places.append(np.arange(count, count + part.size).reshape(part.shape))
        count += part.size
    chosen = move(places)
    if not np.size(chosen):
        raise UntraceableError("a graph cannot hold an empty array")
    # A part of which nothing is left, as after `x[...] = 0`, must not seem to be read.
    owners = np.repeat(range(len(parts)), [part.size for part in parts])
    is_kept = np.isin(owners, kept := np.unique(owners[chosen]))
    flat = [parts[at].astype(dtype).tensor.reshape((parts[at].size,)) for at in kept]
    pool = op("Concat", *flat, axis=1) if len(flat) > 1 else flat[0]
    result = Traced(_picked(pool, np.asarray((np.cumsum(is_kept) - 1)[chosen])), dtype)
    if len(parts) == 1 and np.may_share_memory(chosen, places[0]):
        result._viewed = (parts[0], chosen)
    return result


def _picked(tensor: Tensor, places: np.ndarray) -> Tensor:
    flat, order = tensor.reshape((math.prod(tensor.shape),)), places.ravel()
    if (np.diff(order) != 1).any():
        flat = op("Gather", flat, order.astype(np.int32), axis=1)
    elif order.size < flat.shape[0]:
        flat = stages.window(flat, 1, int(order[0]), int(order[-1]) + 1)
    return flat.reshape(places.shape)
