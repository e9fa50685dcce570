"""Running a program in onnxruntime on real steps, to see what its layers are given and what it does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime

from policyport.contract.trace import Arrays, concatenate
from policyport.graph.precision.layers import WeightLayer
from policyport.graph.primitives import FLOAT
from policyport.graph.program import PRODUCTS, Node, Program, Value, run_control
from policyport.graph.rows import repeat_rows
from policyport.graph.to_onnx import to_onnx

_MOST_VALUES = 40_000_000  # that one call keeps in memory
_MOST_INPUT_ROWS, _MOST_INPUT_VALUES = 8192, 2**24  # that are kept for each layer
_FATAL_ONLY = 4

_Engine = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def count(steps: Arrays) -> int:
    return len(next(iter(steps.values())))


def run(one_row: Program, steps: Arrays) -> Arrays:
    """Give the outputs at each of `steps`, which hold every input, the state too."""
    results = []
    for program, batches in _batches(one_row, steps, count(steps)):
        engine = _engine(program, list(program.outputs.values()))
        results += [dict(zip(program.outputs, engine(batch), strict=True)) for batch in batches]
    return concatenate(results)


def with_mixtures(steps: Arrays, total: int) -> Arrays:
    """Fill `steps` up to `total` with made-up ones, whose readings each come from one of two real steps.

    Weights that are fitted to fewer steps than a layer has inputs would suit only those steps.
    """
    real, rng = count(steps), np.random.default_rng(0)
    if real >= total or any(array.ndim > 2 for array in steps.values()):  # mixed images are like no image
        return steps
    firsts, seconds = rng.integers(real, size=(2, total - real))

    def mixed(array: np.ndarray) -> np.ndarray:
        is_first = rng.random(array[firsts].shape) < 0.5
        return np.where(is_first, array[firsts], array[seconds]) if array.dtype == FLOAT else array[firsts]

    return concatenate([steps, {name: mixed(array) for name, array in steps.items()}])


def layer_inputs(
    one_row: Program, layers: Sequence[WeightLayer], steps: Arrays
) -> dict[WeightLayer, np.ndarray]:
    """Sample the rows [rows, depth] that each matrix is multiplied with. One that never ran has none."""
    sampler = _Sampler({layer.weights: layer for layer in layers if layer.is_matrix})
    # In a batch, a branch would also be shown the rows that do not take it.
    has_branches = any(node.op == "cond" for node in one_row.all_nodes())
    for program, batches in _batches(one_row, steps, 1 if has_branches else count(steps)):
        for batch in batches:
            sampler.share = len(batch[0]) / count(steps)
            sampler.run(program, batch)
    return {x: np.nan_to_num(np.vstack(parts), posinf=0, neginf=0) for x, parts in sampler.samples.items()}


class _Sampler:
    """Runs programs, and keeps some of the rows that their matrices are given."""

    def __init__(self, matrices: dict[Value, WeightLayer]) -> None:
        self.samples = defaultdict[WeightLayer, list[np.ndarray]](list)
        self.share = 1.0  # of all steps, in the present batch
        self._matrices, self._rng = matrices, np.random.default_rng(0)
        self._opened: dict[Program, tuple[list[Node], list[Value], _Engine]] = {}

    def run(self, program: Program, given: list[np.ndarray]) -> list[np.ndarray]:
        if program not in self._opened:
            nodes = [x for x in program.nodes if x.bodies or self._layer_of(x)]
            read = [x for node in nodes for x in node.inputs[: None if node.bodies else 1]]
            values = list(dict.fromkeys([*program.outputs.values(), *read]))
            self._opened[program] = nodes, values, _engine(program, values)
        nodes, values, engine = self._opened[program]
        arrays = dict(zip(values, engine(given), strict=True))
        for node in nodes:
            if layer := self._layer_of(node):
                self._sample(layer, node, arrays[node.inputs[0]])
            else:  # an engine shows nothing from inside a body, so that runs once more by itself
                run_control(node, [arrays[x] for x in node.inputs], self.run)
        return [arrays[x] for x in program.outputs.values()]

    def _layer_of(self, node: Node) -> WeightLayer | None:
        return self._matrices.get(node.inputs[1]) if node.op in PRODUCTS else None

    def _sample(self, layer: WeightLayer, node: Node, given: np.ndarray) -> None:
        rows, leading = layer.input_rows(node, given)
        most = min(_MOST_INPUT_ROWS, _MOST_INPUT_VALUES // math.prod(rows.shape[len(leading) :]))
        chosen = self._rng.permutation(math.prod(leading))[: math.ceil(most * self.share / sum(layer.runs))]
        self.samples[layer].append(rows[np.unravel_index(chosen, leading)].reshape(len(chosen), -1))


def _engine(program: Program, wanted: Sequence[Value]) -> _Engine:
    """Open a function from the program's inputs to the `wanted` values."""
    model = to_onnx(Program.of(program.inputs.values(), wanted))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    session = onnxruntime.InferenceSession(
        ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"]
    )
    names = [x.name for x in model.graph.inputs]
    return lambda given: session.run(None, dict(zip(names, given, strict=True)))


def _batches(
    one_row: Program, steps: Arrays, most_rows: int
) -> Iterator[tuple[Program, list[list[np.ndarray]]]]:
    """Yield the steps in order, in batches of the program's inputs, with the program for that many rows."""
    total, values = count(steps), sum(node.output.size for node in one_row.all_nodes())
    number = max(math.ceil(total * (values + 1) / _MOST_VALUES), math.ceil(total / most_rows))
    batches = np.array_split(np.arange(total), min(number, total))
    arrays = [np.asarray(steps[name], x.dtype) for name, x in one_row.inputs.items()]
    for size in dict.fromkeys(map(len, batches)):
        yield repeat_rows(one_row, size), [[x[rows] for x in arrays] for rows in batches if len(rows) == size]
