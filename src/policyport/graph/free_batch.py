"""Making a graph that was written for one row serve any number of them."""

import onnx_ir as ir

from policyport.contract.errors import InputError
from policyport.graph.lower import lower
from policyport.graph.tidy import tidy
from policyport.graph.to_onnx import to_onnx


def free_batch(model: ir.Model) -> ir.Model | None:
    """Return a graph that does for each row what `model` does for one, or None if it cannot be lowered.

    Relabelling the batch axis would not do: a reshape or a mean over all axes would then mix the rows.
    """
    try:
        program = lower(model, 1)
    except InputError:
        return None
    return tidy(to_onnx(program, dynamic_batch=True))


def pin_batch(model: ir.Model, rows: int) -> None:
    """Declare that the graph takes only `rows` rows, so that an engine refuses any other number."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape([rows, *value.shape[1:]])
