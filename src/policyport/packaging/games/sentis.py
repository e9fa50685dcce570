"""Keeping a graph within what Unity's inference engine, Sentis, imports and computes as ONNX says."""

from collections.abc import Sequence

import onnx_ir as ir

from policyport.contract.errors import InputError
from policyport.graph import ops
from policyport.graph.lower import UnsupportedOps, lower, without_control_flow
from policyport.graph.primitives import BOOL, BYTE, INT, LONG
from policyport.graph.program import Node, Value, alike, apply, rebuild
from policyport.graph.to_onnx import to_onnx

OPSET = 15  # the newest that Sentis 2.1 supports


def for_sentis(model: ir.Model) -> ir.Model:
    """Write `model` again from the primitives, for any number of rows. Sentis has their ops, but no GRU."""
    try:
        program = without_control_flow(lower(model, 1))
    except InputError as error:
        lacking = "\n".join(error.lines) if isinstance(error, UnsupportedOps) else error
        raise InputError(f"These ops cannot be written for Unity. Replace their layers:\n{lacking}") from None
    if wide := next((node for node in program.nodes if node.output.dtype == LONG), None):
        raise InputError(
            f"An integer in {wide.layer or 'the policy'} may pass 32 bits, and Unity has no wider ones. "
            "Keep it smaller, as with a remainder, or call the C target from a native plug-in."
        )
    return to_onnx(program.rewrite(_explicit_cast), dynamic_batch=True)


def _explicit_cast(node: Node, inputs: Sequence[Value]) -> Value:
    # Sentis holds bool and uint8 as int32, so its own casts make 0.5 false, and never wrap at 256.
    x = inputs[0]
    if node.op == "cast" and node.output.dtype == BOOL:
        return ~apply("equal", *alike(ops.cast(x, INT) if x.dtype == BYTE else x, 0))
    if node.op == "cast" and node.output.dtype == BYTE and x.dtype == INT:
        remainder = x - x / 256 * 256
        return ops.cast(ops.select(remainder < 0, remainder + 256, remainder), BYTE)
    return rebuild(node, inputs)
