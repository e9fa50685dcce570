"""Observation and action spaces as plain data, and the trees of values that they describe."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_NESTING, MAX_TENSOR_ELEMENTS
from policyport.contract.records import Integer, Length

LARGE_BOUND = 1e4  # a bound beyond this stands for "none", as float32's maximum so often does
_MOST_LISTED_BOUNDS = 12

# The keys and tuple positions that lead from the root of a space to one of its leaves.
KeyPath = tuple[str | int, ...]


def contract_dtype(dtype: DTypeLike) -> str:
    """The type in which values of `dtype` cross the signature."""
    given = np.dtype(dtype)
    if given.name in ("uint8", "bool"):
        return given.name
    if given.kind not in "fiu":
        raise InputError(f"Values of type {given} cannot be exported. Use numbers or booleans.")
    return "float32" if given.kind == "f" else "int32"


@dataclass(frozen=True, eq=False)
class Box:
    """An array with inclusive bounds, which may be infinite. Make one with `box`."""

    shape: tuple[int, ...]
    dtype: str
    low: np.ndarray
    high: np.ndarray
    # The type that the policy's own space or example has, such as "float64", if it says. It is not stored.
    source_dtype: str = ""


def box(
    shape: tuple[int, ...], dtype: DTypeLike = "float32", low: ArrayLike = -np.inf, high: ArrayLike = np.inf
) -> Box:
    shape, name = tuple(int(size) for size in shape), contract_dtype(dtype)
    if min(shape, default=1) < 1 or np.prod(shape, dtype=float) > MAX_TENSOR_ELEMENTS:
        raise InputError(f"The shape {shape} must hold between 1 and {MAX_TENSOR_ELEMENTS:,} elements.")
    least, most = {"uint8": (0, 255), "bool": (0, 1)}.get(name, (-np.inf, np.inf))
    low, high = (np.clip(np.asarray(bound, np.float64), least, most) for bound in (low, high))
    # A type that comes by name is one of the signature's, and says nothing about the source.
    source_dtype = "" if isinstance(dtype, str) else np.dtype(dtype).name
    return Box(shape, name, np.broadcast_to(low, shape), np.broadcast_to(high, shape), source_dtype)


@dataclass(frozen=True)
class Discrete:
    n: Length
    start: Integer = 0
    shape = ()
    dtype = "int32"

    @property
    def low(self) -> np.ndarray:
        return np.asarray(self.start)

    @property
    def high(self) -> np.ndarray:
        return np.asarray(self.start + self.n - 1)


@dataclass(frozen=True, eq=False)
class MultiDiscrete:
    nvec: np.ndarray
    start: np.ndarray
    dtype = "int32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.nvec.shape

    @property
    def low(self) -> np.ndarray:
        return self.start

    @property
    def high(self) -> np.ndarray:
        return self.start + self.nvec - 1


@dataclass(frozen=True)
class MultiBinary:
    shape: tuple[Length, ...]
    dtype = "int32"

    @property
    def low(self) -> np.ndarray:
        return np.zeros(self.shape, int)

    @property
    def high(self) -> np.ndarray:
        return np.ones(self.shape, int)


@dataclass(frozen=True)
class Constant:
    """Fixed configuration, such as a string: recorded in the manifest, and never a tensor."""

    value: Any


@dataclass(frozen=True)
class Dict:
    spaces: dict[str | int, Space]


@dataclass(frozen=True)
class Tuple:
    spaces: tuple[Space, ...]


Leaf = Box | Discrete | MultiDiscrete | MultiBinary
Space = Leaf | Constant | Dict | Tuple


def choices(counts: ArrayLike, start: ArrayLike = 0) -> Discrete | MultiDiscrete:
    """Make the discrete space with `counts` choices in each part: a Discrete for a lone number."""
    counts, start = (x.astype(int) for x in np.broadcast_arrays(counts, start))
    return MultiDiscrete(counts, start) if counts.ndim else Discrete(int(counts), int(start))


def walk(space: Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Leaf | Constant]]:
    """Every leaf and constant, in the order of the space."""
    if len(path) > MAX_NESTING:
        raise InputError(f"A space is nested deeper than the limit of {MAX_NESTING} levels.")
    if isinstance(space, (Dict, Tuple)):
        for key, child in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from walk(child, (*path, key))
    else:
        yield path, space


def leaves(space: Space) -> dict[KeyPath, Leaf]:
    """The parts of `space` that are tensors."""
    return {path: leaf for path, leaf in walk(space) if not isinstance(leaf, Constant)}


def has_range(leaf: Leaf) -> np.ndarray:
    """For each element, whether its bounds are real ones with room between them."""
    return (np.maximum(np.abs(leaf.low), np.abs(leaf.high)) <= LARGE_BOUND) & (leaf.high > leaf.low)


def same_bounds(first: Leaf, second: Leaf) -> bool:
    """Compare the bounds of two leaves of one shape. All that stand for "none" count as equal."""
    ours, theirs = (
        np.clip(np.array([x.low, x.high], float), -LARGE_BOUND, LARGE_BOUND) for x in (first, second)
    )
    return bool(np.allclose(ours, theirs))


def map_leaves(space: Space, change: Callable[[KeyPath, Leaf], Space], path: KeyPath = ()) -> Space:
    if isinstance(space, Dict):
        return Dict({key: map_leaves(child, change, (*path, key)) for key, child in space.spaces.items()})
    if isinstance(space, Tuple):
        return Tuple(tuple(map_leaves(child, change, (*path, i)) for i, child in enumerate(space.spaces)))
    return space if isinstance(space, Constant) else change(path, space)


def from_zero(space: Space) -> Space:
    """Give `space` with each of its choices counted from zero."""

    def rebased(path: KeyPath, leaf: Leaf) -> Leaf:
        return leaf if isinstance(leaf, Box) or not leaf.low.any() else choices(leaf.high - leaf.low + 1)

    return map_leaves(space, rebased)


def nest(space: Space, values: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    """Arrange one value per leaf into the dicts and tuples of `space`, constants included."""
    if isinstance(space, Dict):
        return {key: nest(child, values, (*path, key)) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(nest(child, values, (*path, i)) for i, child in enumerate(space.spaces))
    return space.value if isinstance(space, Constant) else values[path]


def pick(tree: Any, path: KeyPath) -> Any:
    """The value at `path` in nested mappings, sequences and dataclasses. Raises LookupError without one."""
    for key in path:
        if isinstance(key, str) and not isinstance(tree, (Mapping, np.ndarray)) and hasattr(tree, key):
            tree = getattr(tree, key)
            continue
        try:
            tree = tree[key]
        except (TypeError, ValueError) as error:
            raise KeyError(key) from error
    return tree


def flatten(space: Space, tree: Any) -> dict[KeyPath, Any]:
    """The inverse of `nest`."""
    return {path: pick(tree, path) for path in leaves(space)}


def describe(space: Space, *, widest: bool = False) -> str:
    """`space` in one line, for people. With `widest`, a Box shows only its least and its greatest bound."""
    if isinstance(space, Dict):
        parts = (f"{key}: {describe(child, widest=widest)}" for key, child in space.spaces.items())
        return "{" + ", ".join(parts) + "}"
    if isinstance(space, Tuple):
        return "(" + ", ".join(describe(child, widest=widest) for child in space.spaces) + ")"
    if isinstance(space, Constant):
        return repr(space.value)
    if isinstance(space, Discrete):
        return f"Discrete({space.n}{f', start={space.start}' if space.start else ''})"
    if isinstance(space, MultiDiscrete):
        return f"MultiDiscrete({space.nvec.tolist()})"
    if isinstance(space, MultiBinary):
        return f"MultiBinary({space.shape})"
    low, high = (space.low.min(), space.high.max()) if widest else (space.low, space.high)
    return f"Box({_describe_bounds(low)}, {_describe_bounds(high)}, {space.shape}, {space.dtype})"


def _describe_bounds(bounds: np.ndarray) -> str:
    if bounds.min() == bounds.max():
        return f"{bounds.min():g}"
    if bounds.size > _MOST_LISTED_BOUNDS:
        return f"[{bounds.min():g} to {bounds.max():g}]"
    return "[" + ", ".join(f"{bound:g}" for bound in bounds.flat) + "]"


def plain_key(key: object) -> str | int:
    if isinstance(key, (int, np.integer)):
        return int(key)
    if isinstance(key, str):
        return str.__str__(key)
    raise InputError(f"The key {key!r} cannot be recorded in a manifest. Use strings or integers as keys.")
