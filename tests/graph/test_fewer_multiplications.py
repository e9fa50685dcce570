"""The passes that leave work out give the same results as the programs that they start from."""

import numpy as np
import pytest

from policyport.graph import control, ops
from policyport.graph.cropping import crop_to_needed
from policyport.graph.lower import optimize
from policyport.graph.precision import calibration
from policyport.graph.primitives import FLOAT
from policyport.graph.program import PRODUCTS, Program, Value, constant, multiplications


def multiplied(program):
    return sum(multiplications(node) for node in program.nodes if node.op in PRODUCTS)


def assert_same(program, changed, rng):
    feeds = {name: rng.standard_normal(x.shape) for name, x in program.inputs.items()}
    for name, expected in program.run(feeds).items():
        np.testing.assert_allclose(changed.run(feeds)[name], expected, 1e-4, 1e-4, strict=True)


def dense(x, columns, rng):
    return x @ constant(rng.standard_normal((x.shape[-1], columns)) / x.shape[-1] ** 0.5)


def test_one_token_of_a_transformers_last_layer_is_computed():
    rng, tokens = np.random.default_rng(0), Value((1, 20, 16), FLOAT)
    q, k, v = (ops.transpose(ops.reshape(dense(tokens, 16, rng), (20, 2, 8)), (1, 0, 2)) for _ in "qkv")
    mixed = ops.softmax(q @ ops.transpose(k, (0, 2, 1))) @ v
    x = tokens + dense(ops.reshape(ops.transpose(mixed, (1, 0, 2)), (1, 20, 16)), 16, rng)
    x = x - ops.reduce_sum(x, [-1]) / 16
    y = x + dense(ops.relu(dense(x, 64, rng)), 16, rng)
    program = Program({"x": tokens}, {"y": ops.slice_axis(y, 1, 7, 8)})
    cropped = crop_to_needed(program)
    keys_and_values = 2 * 20 * 16 * 16
    assert multiplied(cropped) == keys_and_values + (multiplied(program) - keys_and_values) // 20
    assert_same(program, cropped, rng)


def test_the_last_step_of_causal_convolutions_needs_only_what_it_sees():
    rng, x = np.random.default_rng(0), Value((1, 1, 50, 4), FLOAT)
    y = x
    for dilation in (1, 2):
        filters = constant(rng.standard_normal((4, 1, 3, 4)))
        y = ops.relu(ops.conv2d(y, filters, dilations=(1, dilation), pads=[(0, 0), (2 * dilation, 0)]))
    program = Program({"x": x}, {"y": ops.slice_axis(y, 2, 49, 50)})
    cropped = crop_to_needed(program)
    assert multiplied(cropped) == (5 + 1) * 4 * 3 * 4
    assert_same(program, cropped, rng)


def test_any_part_of_random_windows_keeps_its_results():
    cropped = 0
    for seed in range(200):
        rng, x = np.random.default_rng(seed), Value((2, 23, 26, 2), FLOAT)
        y = ops.conv2d(x, constant(rng.standard_normal((2, 1, 1, 2))))
        for kind in rng.integers(4, size=2):
            (window, strides, dilations), pads = rng.integers(1, 4, (3, 2)), rng.integers(4, size=(4, 2))
            filters = constant(rng.standard_normal((4, *window, y.shape[3] // 2)))
            y = [
                ops.conv2d(y, filters, strides, dilations, pads[:2], groups=2),
                ops.maximum(ops.max_pool(y, window, strides, pads[:2]), -9),
                ops.avg_pool(y, window, strides),
                ops.pad(y, [*pads[:3], (1, 1)], 0.5),
            ][kind]
        part = [range(*sorted(rng.choice(size + 1, 2, replace=False))) for size in y.shape]
        program = Program({"x": x}, {"y": ops.crop(y, part)})
        changed = crop_to_needed(program)
        cropped += changed is not program
        assert_same(program, changed, rng)
    assert cropped > 100


def test_shared_weights_are_not_stored_again():
    x, weights = Value((1, 8), FLOAT), constant(np.arange(64.0).reshape(8, 8))
    program = Program({"x": x}, {"y": ops.slice_axis(ops.tanh(x @ weights) @ weights, 1, 0, 2)})
    assert {node.inputs[1] for node in crop_to_needed(program).nodes if node.op == "matmul"} == {weights}


def random_step(x, rng):
    axis = int(rng.integers(x.rank))
    size = x.shape[axis]
    factor = int(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
    steps = [
        lambda: dense(x, int(rng.choice([4, 6])), rng),
        lambda: ops.tanh(x) * constant(rng.standard_normal(x.shape[axis:])),
        lambda: x - ops.reduce_max(x, [axis]),
        lambda: ops.softmax(x),
        lambda: ops.transpose(x, rng.permutation(x.rank)),
        lambda: ops.reshape(x, (factor, -1, x.shape[axis - 1])),
        lambda: ops.reshape(x, (-1, factor)),
        lambda: ops.concat([x, -x], axis),
        lambda: ops.slice_axis(x, axis, int(rng.integers(size)), None, int(rng.integers(1, 3))),
        lambda: x @ ops.move_axis(x, -1, -2),
        lambda: ops.broadcast_to(ops.reduce_sum(x, [axis]), x.shape) + x,
    ]
    return steps[rng.integers(len(steps))]()


def test_random_programs_keep_their_results():
    cropped = 0
    for seed in range(300):
        rng, x = np.random.default_rng(seed), Value((2, 6, 4), FLOAT)
        y = dense(x, 6, rng)
        for _ in range(4):
            y = random_step(y, rng)
        parts = {
            name: ops.crop(y, [range(at, at + 1) for at in rng.integers(y.shape).tolist()]) for name in "ab"
        }
        program = Program({"x": x}, parts)
        cropped += multiplied(changed := crop_to_needed(program)) < multiplied(program)
        assert_same(program, changed, rng)
    assert cropped > 150


@pytest.mark.parametrize(("iterations", "left_inside"), [(10, 0), (200, 64 * 128)])
def test_a_denoisers_conditioning_leaves_its_loop_and_its_time_becomes_a_table(iterations, left_inside):
    rng, conditioning = np.random.default_rng(0), Value((1, 40), FLOAT)
    times = constant(rng.standard_normal((iterations, 1, 64)))

    def body(iteration, carried):
        joined = ops.concat([ops.gather(times, iteration), conditioning], 1)
        return [ops.tanh(carried[0] / 2 + dense(joined * ops.sigmoid(1.7 * joined), 128, rng))]

    (y,) = control.loop(iterations, [ops.full((1, 128), 0)], body, stops_early=False)
    program = Program({"conditioning": conditioning}, {"y": y})
    changed = optimize(program)
    (loop,) = (node for node in changed.nodes if node.bodies)
    assert (multiplied(changed), multiplied(loop.bodies[0])) == (40 * 128, left_inside)
    assert_same(program, changed, rng)


def test_weights_may_have_the_names_of_inner_values():
    y = x = Value((1, 2), FLOAT)
    for number in (3, 0, 1):
        y = ops.tanh(y @ constant(np.eye(2) + number, name=f"val_{number}"))
    program, steps = Program({"x": x}, {"y": y}), {"x": np.float32([[0.01, -0.02]])}
    np.testing.assert_allclose(calibration.run(program, steps)["y"], program.run(steps)["y"], 1e-5)
