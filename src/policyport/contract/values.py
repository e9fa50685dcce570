"""Turning what a caller gives into the arrays that a signature asks for, or saying what is wrong with it."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.signature import DYNAMIC, Role, TensorSpec
from policyport.contract.spaces import Box, Leaf

_RANGES = {"bool": (0, 1), "uint8": (0, 255), "int32": (-(2**31), 2**31 - 1), "int64": (-(2**63), 2**63 - 1)}
NO_INTEGER_ACTION = -(2**31)  # in the action of a step that gives none, where a float holds NaN
NO_ACTION = (
    "The policy has no action for these inputs, so the step was not taken: a loop reached its limit of "
    "iterations, or an index chose no branch. For more iterations, export with a larger --set max_iterations."
)


class Status(IntEnum):
    """What a step returns in C, WebAssembly and Triton's model, where it cannot raise."""

    OK = 0
    NAN = 1
    OUTSIDE_SPACE = 2
    NO_LEGAL_ACTION = 3
    NOT_FINITE = 4
    NO_ACTION = 5


def as_row(spec: TensorSpec, value: Any, space: Leaf | None = None) -> np.ndarray:
    """One value without a batch axis, checked, as a batch of one row."""
    array = _as_numbers(spec, value)
    if array.shape != spec.shape:
        raise InputError(_wrong_shape(spec, array.shape, batched=False))
    return _checked(spec, array[np.newaxis], space)


def as_rows(spec: TensorSpec, value: Any, space: Leaf | None = None) -> np.ndarray:
    """A batch of values, checked, contiguous and in the signature's type."""
    array = _as_numbers(spec, value)
    fits = array.ndim == len(spec.shape) + 1 and all(
        wanted in (given, DYNAMIC) for given, wanted in zip(array.shape[1:], spec.shape, strict=True)
    )
    if not fits:
        raise InputError(_wrong_shape(spec, array.shape, batched=True))
    return _checked(spec, array, space)


def _as_numbers(spec: TensorSpec, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{spec.name} is not a regular array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        found = type(value).__name__ if array.ndim == 0 else f"values of type {array.dtype}"
        raise InputError(f"{spec.name} must hold numbers of shape {spec.shape}, but got {found}.")
    return array


def _wrong_shape(spec: TensorSpec, shape: tuple[int, ...], batched: bool) -> str:
    row = shape[1:] if batched else shape
    expected = f"({', '.join(map(str, ('rows', *spec.shape)))})" if batched else str(spec.shape)
    hint = "."
    if len(row) == 3 and sorted(row) == sorted(spec.shape):
        hint = ": pass the image as the environment returns it."
    elif not batched and shape[1:] == spec.shape:
        hint = ": act takes one observation, and predict takes a batch."
    elif batched and shape == spec.shape:
        hint = ": the batch axis comes first, also for one row."
    return f"{spec.name} has shape {shape}, expected {expected}{hint}"


def _checked(spec: TensorSpec, array: np.ndarray, space: Leaf | None) -> np.ndarray:
    if array.dtype == spec.dtype:
        converted = np.ascontiguousarray(array)
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(spec.dtype, order="C")
        if spec.dtype != "float32" and not (converted == array).all():
            low, high = _RANGES[spec.dtype]
            found = "NaN" if np.isnan(array).any() else array[converted != array][0]
            raise InputError(
                f"{spec.name} is {spec.dtype} and takes whole numbers from {low} to {high}, but holds "
                f"{found}. Pass it unscaled, as the environment returns it."
            )
    if spec.dtype == "float32" and not np.isfinite(converted).all():
        _check_infinite(spec, array, converted, space)
    if spec.mask_groups:
        _check_mask(spec, converted)
    if space is not None and not isinstance(space, Box):
        outside = (converted < space.low) | (converted > space.high)
        if outside.any():
            raise InputError(
                f"{spec.name} holds {converted[outside][0]}, outside its space of "
                f"{space.low.tolist()} to {space.high.tolist()}."
            )
    return converted


def _check_infinite(spec: TensorSpec, given: np.ndarray, converted: np.ndarray, space: Leaf | None) -> None:
    """Let infinity pass where it is a bound of the space, as a lidar's reading of "no return" is."""
    infinite = np.isinf(converted)
    if np.isnan(converted).any():
        found = "NaN"
    elif np.isfinite(given[infinite]).any():
        found = "infinity once it is rounded, as a number is too large for float32"
    elif space is None:
        found = "infinity"
    elif (infinite & (converted != space.low) & (converted != space.high)).any():
        found = "infinity, which is outside its space"
    else:
        return
    raise InputError(f"{spec.name} holds {found}. A policy cannot act on that: check where it came from.")


def require_finite(
    specs: Sequence[TensorSpec], outputs: Mapping[str, np.ndarray], may_give_no_action: bool = False
) -> None:
    """Raise InputError if a step gave NaN or infinity for one of these outputs, or marked no action."""
    if may_give_no_action and has_no_action(specs, outputs).any():
        raise InputError(NO_ACTION)
    for spec in specs:
        if spec.dtype == "float32" and not np.isfinite(outputs[spec.name]).all():
            raise InputError(
                f"{spec.name} would hold NaN or infinity for these inputs, so the step was not taken. "
                "Check their size and units, and clamp any infinity that the policy does not clamp itself."
            )


def has_no_action(specs: Iterable[TensorSpec], outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """Say for each row whether every number of its action is the mark of a step that gave none."""
    parts = [outputs[x.name] for x in specs if x.role is Role.ACTION and x.dtype in ("float32", "int32")]
    marks = (np.isnan(x) if x.dtype.kind == "f" else x == NO_INTEGER_ACTION for x in parts)
    return np.asarray(np.hstack([x.reshape(len(x), -1) for x in marks]).all(axis=1))


def _check_mask(spec: TensorSpec, mask: np.ndarray) -> None:
    starts = np.cumsum((0, *spec.mask_groups[:-1]))
    allowed = mask.reshape(len(mask), sum(spec.mask_groups)) != 0
    if not np.logical_or.reduceat(allowed, starts, axis=1).all():
        raise InputError(f"{spec.name} allows no legal action. At least one must be true (true = allowed).")
