"""Running a program in numpy on real steps, to see what its layers are given and what it does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from policyport.contract.trace import Arrays, concatenate
from policyport.graph.precision.layers import WeightLayer
from policyport.graph.program import PRODUCTS, Node, Program, Value
from policyport.graph.rows import repeat_rows

_MOST_VALUES = 40_000_000  # that one call keeps in memory
_MOST_INPUT_ROWS = 8192  # for each layer


def count(steps: Arrays) -> int:
    return len(next(iter(steps.values())))


def run(one_row: Program, steps: Arrays) -> Arrays:
    """Give the outputs at each of `steps`, which hold every input, the state too."""
    return concatenate([program.run(batch) for program, batch in _batches(one_row, steps, count(steps))])


def layer_inputs(
    one_row: Program, layers: Sequence[WeightLayer], steps: Arrays
) -> dict[WeightLayer, np.ndarray]:
    """Sample the rows [rows, depth] that each matrix is multiplied with. One that never ran has none."""
    matrices = {layer.weights: layer for layer in layers if layer.is_matrix}
    rng, samples = np.random.default_rng(0), defaultdict[WeightLayer, list[np.ndarray]](list)

    def observe(share: float, node: Node, read: Callable[[Value], np.ndarray]) -> None:
        if node.op in PRODUCTS and (layer := matrices.get(node.inputs[1])):
            rows, leading = layer.input_rows(node, read(node.inputs[0]))
            chosen = rng.permutation(math.prod(leading))[
                : math.ceil(_MOST_INPUT_ROWS * share / sum(layer.runs))
            ]
            samples[layer].append(rows[np.unravel_index(chosen, leading)].reshape(len(chosen), -1))

    # In a batch, a branch would also be shown the rows that do not take it.
    has_branches = any(node.op == "cond" for node in one_row.all_nodes())
    for program, batch in _batches(one_row, steps, 1 if has_branches else count(steps)) if matrices else ():
        program.run(batch, partial(observe, count(batch) / count(steps)))
    return {layer: np.nan_to_num(np.vstack(parts), posinf=0, neginf=0) for layer, parts in samples.items()}


def _batches(one_row: Program, steps: Arrays, most_rows: int) -> Iterator[tuple[Program, Arrays]]:
    """Yield the steps in batches, each with the program for that many rows."""
    total, values = count(steps), sum(node.output.size for node in one_row.all_nodes())
    number = max(math.ceil(total * (values + 1) / _MOST_VALUES), math.ceil(total / most_rows))
    batches = np.array_split(np.arange(total), min(number, total))
    programs = {size: repeat_rows(one_row, size) for size in set(map(len, batches))}
    for rows in batches:
        yield programs[len(rows)], {name: array[rows] for name, array in steps.items()}
