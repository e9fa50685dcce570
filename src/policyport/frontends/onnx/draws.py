"""Feed a file's random ops from noise inputs for the export, and make them constant for the reference."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.contract.errors import InputError
from policyport.contract.noise import GivenNoise
from policyport.contract.trace import Arrays
from policyport.frontends.onnx.engine import open_engine
from policyport.frontends.onnx.ports import Layout, Port
from policyport.frontends.step import Noise
from policyport.graph.builder import Tensor
from policyport.graph.tidy import RANDOM_OPS


def draws_in(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.op_type in RANDOM_OPS]


def without_randomness(model: ir.Model) -> ir.Model:
    """Copy `model`, so that each draw gives its mean, or its likeliest choice."""
    copy = model.clone()
    for node in draws_in(copy):
        if node.op_type == "Multinomial":
            _replace(node, _likeliest(node))
        elif node.op_type == "Bernoulli":
            _replace(node, _before(node, "Round", node.inputs[0]))
        elif "Normal" in node.op_type:
            node.attributes.add(ir.AttrFloat32("scale", 1e-30))  # onnxruntime aborts the process on zero
        else:
            middle = (node.attributes.get_float("low", 0.0) + node.attributes.get_float("high", 1.0)) / 2
            node.attributes.update({bound: ir.AttrFloat32(bound, middle) for bound in ("low", "high")})
    return copy


def on_given_noise(
    model: ir.Model, layout: Layout
) -> Callable[[GivenNoise, Mapping[str, np.ndarray]], Arrays]:
    """Run the file for the reference, with each random op's result computed in numpy from the given noise.

    A draw may depend on an earlier one, so the file is run once more for each.
    """
    copy, nodes = model.clone(), draws_in(model)
    blanks, parameters = {}, []
    for index, (node, example) in enumerate(zip(draws_in(copy), _one_of_each(model, layout), strict=True)):
        given = ir.val(f"drawn/{index}", ir.DataType.from_numpy(example.dtype), list(example.shape))
        copy.graph.inputs.append(given)
        blanks[str(given.name)] = np.zeros_like(example)
        parameters.append(_before(node, "Identity", node.inputs[0] if node.inputs else given))
        parameters[-1].name = f"parameter/{index}"
        _replace(node, given)
    copy.graph.outputs.extend(parameters)
    engine = open_engine(copy)

    def run(noise: GivenNoise, inputs: Mapping[str, np.ndarray]) -> Arrays:
        drawn = dict(blanks)
        for node, name, parameter in zip(nodes, blanks, parameters, strict=True):
            drawn[name][...] = _drawn(node, engine({**inputs, **drawn})[str(parameter.name)], noise)
        return engine({**inputs, **drawn})

    return run


def _one_of_each(model: ir.Model, layout: Layout) -> list[np.ndarray]:
    probe = model.clone()
    drawn = [node.outputs[0] for node in draws_in(probe)]
    probe.graph.outputs.extend(value for value in drawn if not value.is_graph_output())
    results = open_engine(probe)(
        {name: layout.inputs[name].to_file(x) for name, x in layout.random_rows(1).items()}
    )
    return [results[str(value.name)] for value in drawn]


def _drawn(node: ir.Node, parameter: np.ndarray, noise: GivenNoise) -> np.ndarray | float:
    """Compute a random op as ONNX defines it. `parameter` is its input, or else has its shape."""
    is_choice, setting = node.op_type == "Multinomial", node.attributes.get_float
    shape = (len(parameter), _samples(node), *parameter.shape[1:]) if is_choice else parameter.shape
    if not (
        taken := noise.take(
            shape, "gumbel" if is_choice else "normal" if "Normal" in node.op_type else "uniform"
        )
    ):
        return 0
    kind, numbers = taken
    if is_choice:
        return np.argmax(parameter[:, np.newaxis] - np.log(-np.log(numbers.clip(1e-30))), axis=-1)
    if kind == "normal":
        return setting("mean", 0.0) + setting("scale", 1.0) * numbers
    if node.op_type == "Bernoulli":
        return numbers < parameter
    return setting("low", 0.0) + (setting("high", 1.0) - setting("low", 0.0)) * numbers


def with_noise_inputs(noise: Noise, model: ir.Model, layout: Layout) -> tuple[Layout, dict[str, Tensor]]:
    """Change `model` to take its noise as inputs. Return the layout with those, and what feeds them."""
    if layout.rows > 1:
        raise InputError(f"The file draws for a fixed batch of {layout.rows}. Export it with a batch of 1.")
    ports, feeds = {}, {}
    for index, (node, shape) in enumerate(zip(draws_in(model), _noise_shapes(model, layout), strict=True)):
        name = f"action_{index + 1}" if index else "action"
        row = shape[1:] if shape[:1] == (1,) else shape
        given = ir.val(f"noise/{index}", ir.DataType.FLOAT, list(shape))
        model.graph.inputs.append(given)
        ports[str(given.name)] = Port(np.dtype("f4"), shape, None, row)
        kind = noise.normal if "Normal" in node.op_type else noise.uniform
        feeds[str(given.name)] = (noise.gumbel if node.op_type == "Multinomial" else kind)(name, row)
        _replace(node, _from_noise(node, given))
    return replace(layout, inputs={**layout.inputs, **ports}, takes_any_rows=False), feeds


def with_neutral_noise(model: ir.Model) -> None:
    """Change `model` to act as it would with the noise inputs that give its deterministic action."""
    for node in draws_in(model):
        if node.op_type == "Multinomial":
            _replace(node, _likeliest(node))
            continue
        if node.inputs:
            shape = _before(node, "Shape", node.inputs[0])
        else:
            shape = _before(node, "Constant", value=ir.tensor(np.array(node.attributes.get_ints("shape"))))
        is_uniform = node.op_type == "Bernoulli" or "Uniform" in node.op_type
        neutral = ir.tensor(np.array([0.5 if is_uniform else 0.0], np.float32))
        _replace(node, _from_noise(node, _before(node, "ConstantOfShape", shape, value=neutral)))


def _noise_shapes(model: ir.Model, layout: Layout) -> list[tuple[int, ...]]:
    probe = model.clone()
    shaped = [x.inputs[0] if x.op_type == "Multinomial" else x.outputs[0] for x in draws_in(probe)]
    probe.graph.outputs.extend({value for value in shaped if value and not value.is_graph_output()})
    row = {name: layout.inputs[name].to_file(x) for name, x in layout.random_rows(1).items()}
    results = open_engine(probe)(row)
    shapes = [results[str(value and value.name)].shape for value in shaped]
    counts = map(_samples, draws_in(probe))
    return [x if n == 1 else (x[0], n, *x[1:]) for x, n in zip(shapes, counts, strict=True)]


def _samples(node: ir.Node) -> int:
    """Return how many choices a Multinomial makes for each row. Any other op gives 1."""
    return node.attributes.get_int("sample_size", 1)


def _likeliest(node: ir.Node) -> ir.Value:
    best = _before(node, "ArgMax", node.inputs[0], axis=1)
    return best if _samples(node) == 1 else _before(node, "Concat", *[best] * _samples(node), axis=1)


def _from_noise(node: ir.Node, noise: ir.Value) -> ir.Value:
    op, setting = partial(_before, node), node.attributes.get_float
    if _samples(node) > 1:
        by_sample = op("Add", op("Transpose", noise, perm=[1, 0, 2]), node.inputs[0])
        return op("Transpose", op("ArgMax", by_sample, axis=2, keepdims=0))
    if node.op_type == "Multinomial":
        return op("ArgMax", op("Add", node.inputs[0], noise), axis=1)
    if node.op_type == "Bernoulli":
        return op("Less", noise, node.inputs[0])
    if "Normal" in node.op_type:
        return op("Add", op("Mul", noise, setting("scale", 1.0)), setting("mean", 0.0))
    return op("Add", op("Mul", noise, setting("high", 1.0) - setting("low", 0.0)), setting("low", 0.0))


def _before(node: ir.Node, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """Insert an op before `node`, with a constant for each float among its inputs, and return its output."""
    constant = partial(_before, node, "Constant")
    values = [constant(value=ir.tensor(np.float32(x))) if isinstance(x, float) else x for x in inputs]
    node.prepend(made := ir.node(op_type, values, attributes))
    return made.outputs[0]


def _replace(node: ir.Node, value: ir.Value) -> None:
    """Put `value` in the place of the random op `node`, with the type and the name of its output."""
    usual = ir.DataType.INT32 if node.op_type == "Multinomial" else ir.DataType.FLOAT
    result, drawn = _before(node, "Cast", value, to=node.attributes.get_int("dtype", usual)), node.outputs[0]
    result.type, result.shape, name = drawn.type, drawn.shape, drawn.name
    drawn.replace_all_uses_with(result, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    result.name = name
