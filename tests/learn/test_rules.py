"""Each gradient rule against central differences in float64, and then in every engine."""

import numpy as np
import pytest

from policyport.graph import ops
from policyport.graph.differentiate import RULES, STEPWISE, gradients
from policyport.graph.lower import optimize
from policyport.graph.primitives import FLOAT, PRIMITIVES
from policyport.graph.program import Program, Value, apply, constant
from tests.support import TARGETS
from tests.targets.engines import run_in, side_by_side

MATRIX, IMAGE = (3, 4), (2, 7, 6, 4)
UNEVEN = ((1, 2), (0, 1))


def positive(x):
    return x * x + 0.5


def conv(**geometry):
    return lambda x, filters: ops.conv2d(x, filters, **geometry)


# A function, and the shape of each of its arguments.
CASES = {
    **{
        op: (lambda x, op=op: apply(op, x), MATRIX)
        for op in ("exp", "tanh", "sigmoid", "sin", "cos", "relu", "elu", "neg", "abs", "softmax")
    },
    **{op: (lambda x, op=op: apply(op, positive(x)), MATRIX) for op in ("log", "sqrt")},
    **{op: (lambda x, op=op: apply(op, x) * x, MATRIX) for op in STEPWISE},
    **{
        op: (lambda a, b, op=op: apply(op, a, b), (2, 1, 4), (3, 1))
        for op in ("add", "sub", "mul", "maximum", "minimum")
    },
    "div": (lambda a, b: a / positive(b), MATRIX, (4,)),
    "pow": (lambda a, b: ops.power(positive(a), b), MATRIX, (4,)),
    "leaky_relu": (lambda x: apply("leaky_relu", x, alpha=0.2), MATRIX),
    "clip": (lambda x: ops.clip(x, -0.5, 0.7), MATRIX),
    "select": (lambda a, b: ops.select(a > 0.1, a, b), MATRIX, ()),
    "a value used twice": (lambda x: x * x + x, MATRIX),
    "reshape": (lambda x: ops.reshape(x, (2, 6)), MATRIX),
    "transpose": (lambda x: ops.transpose(x, (1, 2, 0)), (2, 3, 4)),
    "broadcast_to": (lambda x: ops.broadcast_to(x, (2, 3, 4)), (3, 1)),
    "concat": (lambda a, b: ops.concat([a, b, a], 1), MATRIX, (3, 2)),
    "slice": (lambda x: ops.crop(x, [range(1, 2), range(1, 7, 2), range(0, 6, 4), range(3)]), IMAGE),
    "pad": (lambda x: ops.pad(x, UNEVEN, 3.0), MATRIX),
    "gather": (lambda x: ops.gather(x, [[2, 0], [2, 9]], 1), (2, 4, 3)),
    "gather, computed": (lambda x, y: ops.gather(x, ops.argmax(y)), MATRIX, (5, 3)),
    "reduce_sum": (lambda x: ops.reduce_sum(x, [0, 2]), (2, 3, 4)),
    "reduce_max": (lambda x: ops.reduce_max(x, [0, 2]), (2, 3, 4)),
    "matmul": (lambda a, b: a @ b, (2, 3, 4), (4, 5)),
    "matmul, transposed": (lambda a, b: a @ ops.transpose(b, (1, 0)), MATRIX, (5, 4)),
    "matmul, stacked": (lambda a, b: a @ b, (2, 3, 4), (2, 4, 5)),
    "conv2d": (conv(), IMAGE, (3, 3, 2, 4)),
    "conv2d, strided": (conv(strides=(3, 2), pads=UNEVEN), IMAGE, (3, 3, 2, 4)),
    "conv2d, dilated": (conv(strides=(2, 1), dilations=(2, 3), pads=UNEVEN), IMAGE, (3, 2, 2, 4)),
    "conv2d, grouped": (conv(strides=(2, 2), groups=2), IMAGE, (6, 2, 3, 2)),
    "conv2d, depthwise": (conv(groups=4, pads=UNEVEN), IMAGE, (8, 3, 3, 1)),
    "max_pool": (lambda x: ops.max_pool(x, (2, 2), (2, 2)), IMAGE),
    "max_pool, overlapping": (lambda x: ops.max_pool(x, (3, 2), (2, 1), UNEVEN), IMAGE),
    "avg_pool": (lambda x: ops.avg_pool(x, (3, 2), (3, 1)), IMAGE),
}


def in_float64(program, feeds):
    arrays = {x: feeds[name] for name, x in program.inputs.items()}
    for node in program.nodes:
        operands = [arrays[x] if x.const is None else x.const for x in node.inputs]
        arrays[node.output] = PRIMITIVES[node.op].evaluate(*operands, **node.attrs)
    return arrays[program.outputs["loss"]].sum()


def central_differences(program, feeds, name, step=1e-6):
    slopes = np.zeros(feeds[name].shape)
    for at in np.ndindex(slopes.shape):
        for sign in (1, -1):
            moved = feeds[name].astype(np.float64)
            moved[at] += sign * step
            others = {key: x.astype(np.float64) for key, x in feeds.items()}
            slopes[at] += sign * in_float64(program, others | {name: moved}) / (2 * step)
    return slopes


def build(function, *shapes):
    """The program that gives the gradients, its feeds, and the gradients by central differences."""
    rng = np.random.default_rng(0)
    inputs = {f"x{index}": Value(shape, FLOAT) for index, shape in enumerate(shapes)}
    feeds = {name: rng.standard_normal(x.shape).astype(np.float32) for name, x in inputs.items()}
    y = function(*inputs.values())
    loss = y * constant(rng.standard_normal(y.shape))
    found = zip(inputs, gradients(loss, list(inputs.values())), strict=True)
    slopes = {f"d{name}": ops.full(inputs[name].shape, 0) if g is None else g for name, g in found}
    forward = Program(inputs, {"loss": loss})
    return Program(inputs, slopes), feeds, {f"d{x}": central_differences(forward, feeds, x) for x in inputs}


@pytest.fixture(scope="module")
def cases():
    return {name: build(*case) for name, case in CASES.items()}


def assert_close(actual, expected):
    for name, slopes in expected.items():
        assert actual[name].shape == slopes.shape, name
        np.testing.assert_allclose(actual[name], slopes, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_rule_agrees_with_central_differences(cases, name):
    program, feeds, expected = cases[name]
    assert_close(program.run(feeds), expected)


@pytest.mark.parametrize("target", TARGETS)
def test_every_engine_runs_every_gradient(cases, target, tmp_path):
    program, feeds, expected = side_by_side(cases)
    assert_close(run_in(target, optimize(program), feeds, tmp_path), expected)


def test_every_primitive_from_floats_to_floats_has_a_rule_and_a_case():
    others = {"less", "less_equal", "equal", "logical_and", "logical_or", "logical_not", "cast", "argmax"}
    others.add("mod")  # of integers only
    assert {*RULES, *STEPWISE, "concat"} == set(PRIMITIVES) - others <= set(CASES)


def test_a_variable_without_a_slope_has_no_gradient():
    x, unused = Value(MATRIX, FLOAT), Value(MATRIX, FLOAT)
    assert gradients(ops.floor(x) + ops.cast(ops.argmax(x, 0), FLOAT), [x, unused]) == [None, None]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ops.relu, lambda x: x.relu()),
        (ops.absolute, lambda x: x.abs()),
        (lambda x: ops.clip(x, 0, 1), lambda x: x.clamp(0, 1)),
        (lambda x: ops.maximum(x, x * x), lambda x: x.maximum(x * x)),
        (lambda x: ops.reduce_max(x, [1, 2]), lambda x: x.amax((1, 2))),
        (lambda x: ops.sqrt(ops.reduce_sum(x * x, [3])), lambda x: x.norm(dim=3)),
        (lambda x: ops.max_pool(x, (2, 2), (1, 1)), lambda x: torch_max_pool(x.permute(0, 3, 1, 2))),
    ],
)
def test_ties_are_settled_as_in_pytorch(ours, theirs):
    torch = pytest.importorskip("torch")
    data = np.random.default_rng(0).integers(0, 2, IMAGE).astype(np.float32)
    x, leaf = Value(IMAGE, FLOAT), torch.tensor(data, requires_grad=True)
    theirs(leaf).sum().backward()
    (slope,) = gradients(ours(x), [x])
    assert_close(Program({"x": x}, {"dx": slope}).run({"x": data}), {"dx": leaf.grad.numpy()})


def torch_max_pool(x):
    return pytest.importorskip("torch").nn.functional.max_pool2d(x, 2, 1)
