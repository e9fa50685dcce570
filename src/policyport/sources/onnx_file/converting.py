"""The file's graph at opset 18, for as few rows as it can be made to take."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from policyport.graph.builder import OPSET
from policyport.graph.lower import lower
from policyport.graph.to_onnx import to_onnx
from policyport.sources.onnx_file.engine import Engine, open_engine
from policyport.sources.onnx_file.ports import Layout
from policyport.spec.errors import InputError, as_input_error

_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}


def convert(model: ir.Model, layout: Layout, engine: Engine) -> tuple[ir.Model, Layout]:
    """The graph to build in, and how to feed it."""
    if layout.rows > 1:
        model, layout = _for_one_row(model, layout, engine)
    # The lowering reads every opset, and leaves float32 and int32, for which every engine has kernels.
    with suppress(InputError):
        return to_onnx(lower(_sized(model, layout), None)), replace(layout, takes_any_rows=False)
    return at_our_opset(model if layout.takes_any_rows else _sized(model, layout)), layout


def at_our_opset(model: ir.Model) -> ir.Model:
    opset = model.opset_imports[""]
    if opset == OPSET:
        return model
    with as_input_error(f"The model cannot go from opset {opset} to {OPSET}", f"Export it at opset {OPSET}."):
        converted = onnx.version_converter.convert_version(ir.to_proto(model), OPSET)
        onnx.checker.check_model(converted)
    return ir.from_proto(converted)


def _sized(model: ir.Model, layout: Layout) -> ir.Model:
    sized = model.clone()
    for node in ir.traversal.RecursiveGraphIterator(sized.graph):
        for value in node.outputs:
            value.shape = None
    for value in sized.graph.inputs:
        value.shape = ir.Shape(layout.inputs[str(value.name)].sized(layout.rows))
    for value in sized.graph.outputs:
        value.shape = ir.Shape(layout.outputs[str(value.name)].sized(layout.rows))
    return sized


def _for_one_row(model: ir.Model, layout: Layout, engine: Engine) -> tuple[ir.Model, Layout]:
    """A fixed batch is often just a label, or a number in a few shapes. Else it stays, filled with copies."""
    one = replace(layout, rows=1)
    for edits_shapes in (False, True):
        candidate = _sized(model, one)
        if edits_shapes:
            _shrink_shapes(candidate, layout.rows)
        with suppress(Exception):  # the engine finds that the shapes no longer fit
            if layout.agrees(engine, layout.rows, open_engine(candidate), one):
                return candidate, one
    return model, layout


def _shrink_shapes(model: ir.Model, rows: int) -> None:
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for count, node in enumerate(model.graph):
        index = _SHAPE_INPUT.get(node.op_type)
        given = None if index is None else node.inputs[index]
        if index is None or given is None or given.const_value is None:
            continue
        shape = given.const_value.numpy().copy()
        shape[np.flatnonzero(shape == rows)[:1]] = 1
        name = f"one row/{count}"
        model.graph.register_initializer(
            shrunk := ir.Value(name=name, const_value=ir.tensor(shape, name=name))
        )
        node.replace_input_with(index, shrunk)
