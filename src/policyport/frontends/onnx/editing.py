"""Finish a file that leaves part of acting to the program around it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.contract.trace import Arrays
from policyport.frontends.onnx.engine import open_engine
from policyport.frontends.onnx.network import drop_outputs


def constant_outputs(model: ir.Model, names: Sequence[str]) -> Arrays:
    """Compute outputs that depend on no input."""
    alone = model.clone()
    drop_outputs(alone, [str(x.name) for x in alone.graph.outputs if x.name not in names])
    alone.graph.inputs.clear()
    return open_engine(alone)({}) if names else {}


def joined_widths(model: ir.Model, name: str) -> tuple[int, ...]:
    """Measure the matrices that were joined into the output `name`. One that is whole gives its own width."""
    probe = model.clone()
    value = _named(probe.graph.outputs, name)
    while (node := value.producer()) and node.op_type == "Identity" and node.inputs[0]:
        value = node.inputs[0]
    parts = [x for x in node.inputs if x] if node and node.op_type == "Concat" else [value]
    probe.graph.outputs.extend({part for part in parts if not part.is_graph_output()})
    row = {
        str(x.name): np.ones([n if isinstance(n, int) else 1 for n in x.shape or ()], x.dtype.numpy())
        for x in probe.graph.inputs
        if x.dtype is not None
    }
    results = open_engine(probe)(row)
    return tuple(results[str(part.name)].shape[-1] for part in parts)


def draw_choices(model: ir.Model, name: str, branches: Sequence[int]) -> None:
    """Replace the output `name`, which joins the log-probabilities of `branches`, by a draw from each."""
    scores, draws = _named(model.graph.outputs, name), []
    for start, stop in itertools.pairwise(itertools.accumulate(branches, initial=0)):
        places = _append(model, "Constant", value=ir.tensor(np.arange(start, stop)))
        draws.append(_append(model, "Multinomial", _append(model, "Gather", scores, places, axis=1)))
    choices = _append(model, "Concat", *draws, axis=1)
    choices.dtype, choices.shape = ir.DataType.INT32, ir.Shape([None, len(draws)])
    model.graph.outputs[model.graph.outputs.index(scores)] = choices
    scores.name, choices.name = f"{name}/scores", name


def draw_inside(model: ir.Model, name: str, beside: str) -> None:
    """Replace the input `name`, which takes Gaussian noise, by a draw for each row of the input `beside`."""
    given = _named(model.graph.inputs, name)
    assert given.shape is not None
    zero, width = (_append(model, "Constant", value=ir.tensor(np.array([n]))) for n in (0, given.shape[-1]))
    rows = _append(model, "Gather", _append(model, "Shape", _named(model.graph.inputs, beside)), zero)
    zeros = _append(model, "ConstantOfShape", _append(model, "Concat", rows, width, axis=0))
    given.replace_all_uses_with(_append(model, "RandomNormalLike", zeros))
    model.graph.inputs.remove(given)
    model.graph.sort()


def _named(values: Sequence[ir.Value], name: str) -> ir.Value:
    return next(value for value in values if value.name == name)


def _append(model: ir.Model, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
    model.graph.append(node := ir.node(op_type, inputs, attributes))
    node.outputs[0].name = f"added/{len(model.graph)}"
    return node.outputs[0]
