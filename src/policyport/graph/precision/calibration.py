"""Running a program in numpy on real steps, to see what its layers are given and what it does."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from policyport.contract.trace import Arrays, concatenate
from policyport.graph import ops
from policyport.graph.precision.layers import WeightLayer
from policyport.graph.program import Program
from policyport.graph.rows import repeat_rows

_MOST_VALUES = 40_000_000  # that one call keeps in memory
_MOST_INPUT_ROWS = 8192  # for each layer


def count(steps: Arrays) -> int:
    return len(next(iter(steps.values())))


def run(one_row: Program, steps: Arrays) -> Arrays:
    """Give the outputs at each of `steps`, which hold every input, the state too."""
    return concatenate(list(_in_batches(one_row, steps)))


def layer_inputs(
    one_row: Program, layers: Sequence[WeightLayer], steps: Arrays
) -> dict[WeightLayer, np.ndarray]:
    """Sample the rows [rows, depth] that each matrix is multiplied with."""
    readers = [(layer, node) for layer in layers if layer.is_matrix for node in layer.nodes]
    if not readers:
        return {}
    operands = [node.inputs[0] for _, node in readers]
    watched = {str(number): ops.expand_rank(x, x.rank + 1) for number, x in enumerate(operands)}
    rng, samples = np.random.default_rng(0), {layer: list[np.ndarray]() for layer, _ in readers}
    for batch in _in_batches(Program(one_row.inputs, watched), steps):
        for (layer, node), given in zip(readers, batch.values(), strict=True):
            rows, leading = layer.input_rows(node, given.reshape(-1, *given.shape[2:]))
            wanted = math.ceil(_MOST_INPUT_ROWS * len(given) / count(steps) / len(layer.nodes))
            chosen = rng.permutation(math.prod(leading))[:wanted]
            samples[layer].append(rows[np.unravel_index(chosen, leading)].reshape(len(chosen), -1))
    return {layer: np.nan_to_num(np.vstack(parts), posinf=0, neginf=0) for layer, parts in samples.items()}


def _in_batches(one_row: Program, steps: Arrays) -> Iterator[Arrays]:
    total, values = count(steps), sum(node.output.size for node in one_row.nodes)
    batches = np.array_split(np.arange(total), min(math.ceil(total * (values + 1) / _MOST_VALUES), total))
    programs = {size: repeat_rows(one_row, size) for size in set(map(len, batches))}
    for rows in batches:
        yield programs[len(rows)].run({name: array[rows] for name, array in steps.items()})
