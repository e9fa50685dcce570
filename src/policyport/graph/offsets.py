"""Finding the origin that a graph subtracts from an input, which shows where that input lies."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx_ir as ir

_SMALLEST = 256  # nearer to zero, float32's steps are well within the tolerance


def large_offsets(model: ir.Model) -> dict[str, np.ndarray]:
    """Give, by input name, one row of the large constant that is first subtracted from it."""
    found = {}
    for value in model.graph.inputs:
        row = [size if isinstance(size, int) else 1 for size in (value.shape or ())[1:]]
        for offset in _subtracted_from(value):
            if value.name and _SMALLEST <= np.abs(offset).max(initial=0) < np.inf:
                with suppress(ValueError):  # it spreads the input out, as a table of landmarks does
                    found[value.name] = np.broadcast_to(offset, (1, *row))[0]
    return found


def _subtracted_from(value: ir.Value) -> Iterator[np.ndarray]:
    for node, place in value.uses():
        if node.op_type in ("Cast", "Identity"):
            yield from _subtracted_from(node.outputs[0])
        elif node.op_type in ("Add", "Sub"):
            other = node.inputs[1 - place]
            if other and (constant := ir.convenience.get_const_tensor(other)) is not None:
                yield constant.numpy().astype(float) * (1 if node.op_type == "Sub" else -1)
