"""Convert a file's graph to opset 18, for as few rows as it can be made to take."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from policyport.contract.errors import InputError, as_input_error
from policyport.frontends.onnx.engine import Engine, open_engine
from policyport.frontends.onnx.ports import Layout
from policyport.graph.builder import OPSET
from policyport.graph.lower import RULES, translate
from policyport.graph.to_onnx import to_onnx

_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}


def convert(
    model: ir.Model, layout: Layout, engine: Engine, mark: Callable[[ir.Model], object]
) -> tuple[ir.Model, Layout]:
    """Return the graph to build in, and how to feed it. `mark` puts markers on its decisions."""
    if layout.rows > 1:
        model, layout = _for_one_row(model, layout, engine)
    # The lowering reads every opset, and leaves only types for which every engine has kernels.
    with suppress(InputError):
        spelled = _spelled_out(_sized(model, layout))
        mark(spelled)
        program = translate(spelled, None)
        return to_onnx(program), replace(layout, takes_any_rows=False)
    return at_our_opset(model if layout.takes_any_rows else _sized(model, layout)), layout


def at_our_opset(model: ir.Model) -> ir.Model:
    opset = model.opset_imports[""]
    if opset == OPSET:
        return model
    with as_input_error(f"The model cannot go from opset {opset} to {OPSET}", f"Export it at opset {OPSET}."):
        converted = onnx.version_converter.convert_version(ir.to_proto(model), OPSET)
        onnx.checker.check_model(converted)
    return ir.from_proto(converted)


def _spelled_out(model: ir.Model) -> ir.Model:
    """Replace the ops that the lowering lacks, such as Attention, by ONNX's own definitions of them."""
    lacking = sorted({("", node.op_type) for node in model.graph if node.op_type not in RULES})
    with suppress(Exception):  # an older onnx cannot, and the ops are then reported as they are
        if lacking:
            typed = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True)
            inlined = onnx.inliner.inline_selected_functions(typed, lacking, inline_schema_functions=True)
            return ir.from_proto(inlined)
    return model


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
    """Shrink a fixed batch to one row, where it is only a label or stands in a few constants."""
    one = replace(layout, rows=1)
    for edits_constants in (False, True):
        candidate = _sized(model, one)
        if edits_constants:
            LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(candidate)
            _shrink_shapes(candidate, layout.rows)
            _shrink_repeats(candidate, layout.rows)
        with suppress(Exception):  # the engine finds that the shapes no longer fit
            if layout.agrees(engine, layout.rows, open_engine(candidate), one):
                return candidate, one
    return model, layout  # so the batch stays, filled with copies


def _shrink_shapes(model: ir.Model, rows: int) -> None:
    for count, node in enumerate(model.graph):
        index = _SHAPE_INPUT.get(node.op_type)
        given = None if index is None else node.inputs[index]
        if index is None or given is None or given.const_value is None:
            continue
        shape = given.const_value.numpy().copy()
        shape[np.flatnonzero(shape == rows)[:1]] = 1
        name = f"one row/{count}"
        shrunk = ir.Value(name=name, const_value=ir.tensor(shape, name=name))
        model.graph.register_initializer(shrunk)
        node.replace_input_with(index, shrunk)


def _shrink_repeats(model: ir.Model, rows: int) -> None:
    """Shrink the constants that repeat for every row, such as the zeros that start a recurrent layer."""
    for weight in model.graph.initializers.values():
        assert weight.const_value is not None
        array = weight.const_value.numpy()
        for axis in range(min(2, array.ndim - 1)):
            if array.shape[axis] == rows and (array == array.take([0], axis)).all():
                one = array.take([0], axis)
                weight.const_value, weight.shape = ir.tensor(one, name=weight.name), ir.Shape(one.shape)
                break
