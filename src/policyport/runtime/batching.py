"""Serving any number of rows from a file whose batch is fixed."""

from collections.abc import Mapping

import numpy as np

from policyport.runtime.runners import Runner


def any_rows(runner: Runner, batch: int | None) -> Runner:
    """Run `batch` rows at a time. None means that `runner` takes any number already."""
    if batch is None:
        return runner

    def run(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = len(next(iter(inputs.values())))
        if rows == batch:
            return runner(inputs)
        chunks = []
        for start in range(0, rows, batch):
            # The last row fills a short chunk: unlike zeros, it is sure to be a valid input.
            chosen = np.minimum(np.arange(start, start + batch), rows - 1)
            chunks.append(runner({name: array[chosen] for name, array in inputs.items()}))
        return {name: np.concatenate([chunk[name] for chunk in chunks])[:rows] for name in chunks[0]}

    return run
