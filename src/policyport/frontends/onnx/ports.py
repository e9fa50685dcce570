"""Find the batch axis in each of a file's tensors, and whether its rows keep to themselves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import onnx_ir as ir

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_TENSOR_ELEMENTS
from policyport.contract.trace import Arrays
from policyport.frontends.onnx.engine import Engine
from policyport.frontends.trees import without_batch_axis

Shape = tuple[int, ...]
Declared = list[int | None]

_TRIAL_ROWS = 3


@dataclass(frozen=True)
class Port:
    dtype: np.dtype
    shape: Shape  # in the file, for one row
    axis: int | None  # the batch axis, if there is one
    row: Shape  # in the signature; it differs from `shape` only by axes of length one

    def sized(self, rows: int) -> Shape:
        return tuple(rows if axis == self.axis else length for axis, length in enumerate(self.shape))

    @property
    def others(self) -> Shape:
        return tuple(length for axis, length in enumerate(self.shape) if axis != self.axis)

    def to_file(self, rows: np.ndarray) -> np.ndarray:
        if self.axis is None:
            return rows.reshape(self.shape).astype(self.dtype)
        return np.moveaxis(rows.reshape(len(rows), *self.others), 0, self.axis).astype(self.dtype, order="C")

    def from_file(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.atleast_1d(array), self.axis or 0, 0).reshape(-1, *self.row)


class Roles(Protocol):
    """Roles tell what a file's tensors mean, as far as that decides their layout."""

    @property
    def observations(self) -> list[str]: ...

    @property
    def states(self) -> Mapping[str, str]:
        """Map each state input to the output that feeds it at the next step."""


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    rows: int  # how many the file is given at once: more than one where its batch is fixed so
    takes_any_rows: bool = False
    mixes_rows: bool = False

    def run(self, engine: Engine, rows: Mapping[str, np.ndarray]) -> Arrays:
        """Run `engine`, with the batch axis first in the inputs and in the results."""
        results = engine({name: port.to_file(rows[name]) for name, port in self.inputs.items()})
        return {name: port.from_file(results[name]) for name, port in self.outputs.items()}

    def run_one(self, engine: Engine, row: Mapping[str, np.ndarray]) -> Arrays:
        results = self.run(engine, {name: x.repeat(self.rows, axis=0) for name, x in row.items()})
        return {name: x[:1] for name, x in results.items()}

    def random_rows(self, rows: int) -> Arrays:
        rng = np.random.default_rng(0)

        def draw(port: Port) -> np.ndarray:
            shape = (rows, *port.row)
            return rng.standard_normal(shape) if port.dtype.kind == "f" else rng.integers(2, size=shape)

        return {name: draw(port) for name, port in self.inputs.items()}

    def agrees(self, together: Engine, rows: int, alone: Engine, one: Layout) -> bool:
        """Tell whether `rows` rows in one call give what the first and the last give by themselves."""
        draws = self.random_rows(rows)
        try:
            results = self.run(together, draws)
            singles = [one.run_one(alone, {name: x[[row]] for name, x in draws.items()}) for row in (0, -1)]
        except Exception:
            return False
        return all(
            len(x) == rows and np.allclose(x[[row]], single[name], 1e-4, 1e-5, equal_nan=True)
            for row, single in zip((0, -1), singles, strict=True)
            for name, x in results.items()
        )


def find_layout(graph: ir.Graph, roles: Roles, engine: Engine, wanted: Shape | None) -> Layout:
    """Find the layout by trial. `wanted` is the observation's shape, if a user or environment gives it."""
    first = _declared(next(x for x in graph.inputs if x.name == roles.observations[0]))
    fixed = first[0] if len(first) > 1 and None not in first and tuple(first) != wanted else None
    layout = _layout(graph, roles, engine, wanted, fixed or 1)
    if layout.rows > 1:
        ports = (*layout.inputs.values(), *layout.outputs.values())
        is_batched = all(port.axis is not None for port in ports)
        if is_batched and layout.agrees(engine, layout.rows, engine, layout):
            return layout
        return replace(_layout(graph, roles, engine, wanted, 1), mixes_rows=True)
    if None not in first:
        return layout
    independent = layout.agrees(engine, _TRIAL_ROWS, engine, layout)
    return replace(layout, takes_any_rows=independent, mixes_rows=not independent)


def _layout(graph: ir.Graph, roles: Roles, engine: Engine, wanted: Shape | None, rows: int) -> Layout:
    states = {output: name for name, output in roles.states.items()}
    inputs = {}
    for x in graph.inputs:
        shape = wanted if [x.name] == roles.observations else None
        inputs[str(x.name)] = _input(x, rows, x.name in states.values(), shape)
    given = ", ".join(f"{name} {list(port.sized(rows))}" for name, port in inputs.items())
    with as_input_error(f"The model fails on {given}", "Check --obs-shape, and that it runs in onnxruntime."):
        draws = Layout(inputs, {}, rows).random_rows(rows)
        results = engine({name: inputs[name].to_file(x) for name, x in draws.items()})
    observation, outputs = inputs[roles.observations[0]], {}
    for name, result in results.items():
        if not isinstance(result, (np.ndarray, np.generic)) or result.dtype.kind not in "fiub":
            raise InputError(f"The output {name!r} is not a tensor of numbers. Export the model without it.")
        if name not in states:
            outputs[name] = _output(np.asarray(result), rows, observation)
        elif result.size == math.prod((state := inputs[states[name]]).sized(rows)):
            outputs[name] = state
        else:
            raise InputError(
                f"The state {states[name]!r} has shape {state.sized(rows)}, but comes back as {name!r} with "
                f"shape {result.shape}. Export the model with a state of one size."
            )
    return Layout(inputs, outputs, rows)


def _declared(value: ir.Value) -> Declared:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in "fiub":
        raise InputError(f"The input {value.name!r} is not a tensor of numbers. Export the model with one.")
    if value.shape is None:
        return [None, None]
    return [length if isinstance(length, int) and length > 0 else None for length in value.shape]


def _input(value: ir.Value, rows: int, is_state: bool, wanted: Shape | None) -> Port:
    declared = _declared(value)
    if value.shape is None and wanted is not None:
        declared = [None, *wanted]
    places = (1, 0) if is_state and len(declared) == 3 else range(len(declared))[:2]
    free = [axis for axis in places if declared[axis] is None]
    sized = [axis for axis in places if declared[axis] == rows and (is_state or axis == 0)]
    is_fixed_batch = 0 in sized and wanted and free and declared[1:] != [None, *wanted]
    axis = 0 if is_fixed_batch else (*free, *sized, None)[0]
    rest = [length for index, length in enumerate(declared) if index != axis]
    if None in rest:
        rest = _filled(str(value.name), rest, wanted)
    row = tuple(length or 1 for length in rest)
    if math.prod(row) * rows > MAX_TENSOR_ELEMENTS:
        raise InputError(f"The input {value.name!r} is over the limit of {MAX_TENSOR_ELEMENTS:,} elements.")
    shape = row if axis is None else (*row[:axis], 1, *row[axis:])
    if wanted is not None and _squeezed(wanted) == _squeezed(row):
        row = wanted
    assert value.dtype is not None
    return Port(value.dtype.numpy(), shape, axis, row)


def _filled(name: str, declared: Declared, wanted: Shape | None) -> Declared:
    """Fill in the unknown lengths from `wanted`. A missing leading axis, such as time, has length one."""
    padded = [1] * (len(declared) - len(wanted or ())) + list(wanted or ())
    fits = len(padded) == len(declared) and all(a in (b, None) for a, b in zip(declared, padded, strict=True))
    if wanted is None or not fits:
        raise InputError(
            f"Beside the batch, the input {name!r} has shape {[length or 'any' for length in declared]}. "
            "Pass an --obs-shape that fits, or for a model with several inputs export it with fixed lengths."
        )
    return list(padded)


def _output(result: np.ndarray, rows: int, observation: Port) -> Port:
    """Lay an output out like the observation: it loses the same leading axes, if it has them."""
    places = () if observation.axis is None else (observation.axis, 0)
    axis = next((axis for axis in places if result.shape[axis : axis + 1] == (rows,)), None)
    shape = tuple(1 if index == axis else length for index, length in enumerate(result.shape))
    row = Port(result.dtype, shape, axis, ()).others
    if len(row) > 1 and (axis is None or len(observation.row) < len(observation.others)):
        row = without_batch_axis(row)
    return Port(result.dtype, shape, axis, row)


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
