"""Seeded random programs, for the passes and the targets that must preserve any program's meaning."""

import numpy as np

from policyport.graph import control, ops
from policyport.graph.primitives import BOOL, BYTE, FLOAT, INT, LONG
from policyport.graph.program import Program, Value, apply, constant


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _weights(rng, *shape):
    return constant(rng.normal(size=shape) * 0.5)


def _like(rng, x, shape):
    """Something of `shape`: a constant, or elements of `x`."""
    if rng.random() < 0.5:
        return _weights(rng, *shape)
    return ops.gather(ops.reshape(x, [-1]), rng.integers(x.size, size=shape))


def _thin(rng, shape):
    """A shape that broadcasts to `shape`."""
    return [size if rng.random() < 0.6 else 1 for size in shape][rng.integers(len(shape) + 1) :]


def _reshape(rng, x):
    shape, left = [], x.size
    for _ in range(rng.integers(6)):
        shape.append(_pick(rng, [n for n in range(1, 7) if left % n == 0]))
        left //= shape[-1]
    return ops.reshape(x, [*shape, left])


def _in_any_dtype(move):
    def step(rng, x):
        dtype = _pick(rng, [FLOAT, FLOAT, FLOAT, INT, BOOL, BYTE])
        if dtype == FLOAT:
            return move(rng, x)
        whole = x > 0.1234 if dtype == BOOL else ops.clip(x * 3.1416 + 2.71, 0, 9)
        return ops.cast(move(rng, ops.cast(whole, dtype)), FLOAT) * 0.37 - 0.61

    return step


def _binary(rng, x):
    other = _like(rng, x, _thin(rng, x.shape))
    return apply(_pick(rng, ["add", "sub", "mul", "maximum", "minimum"]), *[x, other][:: _pick(rng, [1, -1])])


def _integers(rng, x):
    n = ops.cast(ops.floor(ops.clip(x, -3, 3) * 3.1416 + 0.271), INT)
    n = ops.select((n <= 2) & ~ops.equal(n, 0) | (n < -5), ops.absolute(n) * 3 - 4, -n) / 2
    return ops.cast(_pick(rng, [ops.reduce_sum, ops.reduce_max])(n, [rng.integers(x.rank)]) + n, FLOAT) * 0.11


def _wide_integers(rng, x):
    n = ops.cast(ops.floor(ops.clip(x, -3, 3) * 3.1416 + 0.271), LONG) * 6_364_136_223_846_793 + 1_442_695
    n = ops.select(n < 0, ops.absolute(n), -n / _pick(rng, [7, -10_000_019, 2**40 + 1]))
    n = _pick(rng, [ops.reduce_sum, ops.reduce_max])(n, [rng.integers(x.rank)]) + n
    rest = ops.mod(ops.cast(ops.mod(n, 1_000_003), INT) - 500_000, _pick(rng, [13, -13]))
    return ops.cast(rest, FLOAT) * 0.11


def _gather(rng, x):
    axis = rng.integers(x.rank)
    indices = _like(rng, ops.cast(x, FLOAT), _thin(rng, (2, 3)))
    return ops.gather(x, ops.cast(indices * 3.1416 + 1.271, INT), axis)


def _look_up(rng, x):
    indices = ops.cast(ops.slice_axis(ops.reshape(x, [-1]), 0, 0, 6) * 3.1416 + 1.271, INT)
    return ops.gather(_weights(rng, 3, 4, 2), indices, rng.integers(3))


def _matmul(rng, x):
    x = ops.expand_rank(x, 2)
    if rng.random() < 0.2:
        return _weights(rng, *x.shape[:-2], 2, x.shape[-2]) @ x
    right = _like(rng, x, (*_pick(rng, [(), (), x.shape[:-2]]), x.shape[-1], 3))
    return ops.tanh(ops.relu(x @ right + _weights(rng, 3)) * _weights(rng, 3))


def _image(x):
    return ops.reshape(x, (-1, *ops.expand_rank(x, 3).shape[-3:]))


def _conv(rng, x):
    x = _image(x)
    groups = _pick(rng, [n for n in (1, 2, 3, x.shape[3]) if x.shape[3] % n == 0 and n < 7])
    filters = _like(rng, x, (2 * groups, *rng.integers(1, 3, 2), x.shape[3] // groups))
    pads = rng.integers(0, 2, (2, 2)) + np.array([[1, 1], [0, 2]]) * (min(x.shape[1:3]) < 3)
    y = ops.conv2d(x, filters, rng.integers(1, 3, 2), rng.integers(1, 3, 2), pads, groups)
    return ops.tanh(ops.clip((y + _weights(rng, 2 * groups)) * _weights(rng, 2 * groups), 0, 6))


def _pool(rng, x):
    x = _image(x)
    window, strides = np.minimum(2, x.shape[1:3]), rng.integers(1, 3, 2)
    if rng.random() < 0.5:
        return ops.avg_pool(x, window, strides)
    return ops.max_pool(x, window, strides, rng.integers(0, window[:, None], (2, 2)))


def _transpose(rng, x):
    return ops.transpose(x, rng.permutation(x.rank))


_UNARY = [
    *(ops.tanh, ops.sigmoid, ops.sin, ops.cos, ops.relu, ops.elu, ops.absolute, lambda x: -x),
    lambda x: apply("leaky_relu", x, alpha=0.1),
    lambda x: ops.log(ops.exp(ops.tanh(x)) + 1) / ops.sqrt(x * x + 1),
    lambda x: ops.power(ops.sigmoid(x) + 1, ops.cos(x)) + ops.rint(x * 3.1416 + 0.271) * 0.1,
]
_STEPS = [
    *[_in_any_dtype(_transpose), _transpose, _transpose, _transpose, _reshape, _reshape, _binary, _binary],
    *[_integers, _wide_integers, _in_any_dtype(_gather), _gather, _look_up, _matmul, _conv, _pool],
    lambda rng, x: _pick(rng, _UNARY)(x),
    lambda rng, x: _pick(rng, _UNARY)(x),
    lambda rng, x: ops.select(
        _like(rng, x, _thin(rng, x.shape)) < 0.1234, x, _like(rng, x, _thin(rng, x.shape))
    ),
    lambda rng, x: ops.softmax(x, rng.integers(x.rank)),
    lambda rng, x: ops.reduce_mean(x, rng.integers(x.rank, size=2), rng.random() < 0.5),
    lambda rng, x: x - ops.reduce_max(x, rng.integers(x.rank, size=2)),
    lambda rng, x: ops.cast(ops.argmax(x + _weights(rng, *x.shape), rng.integers(x.rank)), FLOAT) * 0.31,
    lambda rng, x: ops.concat([x, _like(rng, x, x.shape)], rng.integers(x.rank)),
    _in_any_dtype(lambda rng, x: ops.concat([x, x], rng.integers(x.rank))),
    _in_any_dtype(lambda rng, x: ops.crop(x, [range(n // 3, n, rng.integers(1, 3)) for n in x.shape])),
    _in_any_dtype(lambda rng, x: ops.pad(x, rng.random((x.rank, 2)) < 0.25, _pick(rng, [0, 1]))),
    _in_any_dtype(lambda rng, x: ops.broadcast_to(x, [2, *(max(n, rng.integers(3)) for n in x.shape)])),
]


def _chain(rng, x):
    for _ in range(6):
        x = ops.expand_rank(x, 1)
        if x.size > 2000 or x.rank > 6:
            x = (
                ops.reshape(ops.slice_axis(ops.reshape(x, [-1]), 0, 0, 60), (3, 4, 5))
                if x.size > 60
                else _image(x)
            )
        x = _pick(rng, _STEPS)(rng, x)
    return ops.reshape(x, (1, -1))


def random_program(seed, chains=10):
    """A program for one row, with an output per chain of random steps."""
    rng = np.random.default_rng(seed)
    inputs = {"image": Value((1, 4, 3, 6), FLOAT), "deep": Value((1, 2, 3, 2, 2, 3), FLOAT)}
    return Program(inputs, {f"y{i}": _chain(rng, _pick(rng, list(inputs.values()))) for i in range(chains)})


def _same_shape(rng, x, depth):
    """Random steps from `x` to a value of its shape, among which are branches and loops."""
    x = ops.tanh(x @ _weights(rng, 6, 6) + _weights(rng, 6))
    return _pick(rng, [_branch, _loop, _branch, _loop, _swapping_loop])(rng, x, depth - 1) if depth else x


def _holds(rng, x):
    return ops.reshape(ops.gather(x, rng.integers(6), 1) > 0.0123, _pick(rng, [(), (1,)]))


def _branch(rng, x, depth):
    def side():
        y = _same_shape(rng, x, depth)
        return [y, y > 0.1234, ops.argmax(y), _pick(rng, [x, _weights(rng, 1, 6)])]

    y, flags, index, other = control.cond(_holds(rng, x), side, side)
    return ops.select(flags, y, other) + ops.one_hot(index, 6)


def _loop(rng, x, depth):
    table, stops_early = _weights(rng, 4, 6), rng.random() < 0.6

    def body(iteration, carried):
        *_, y, count = carried
        y = _same_shape(rng, y + ops.gather(table, iteration) + x, depth)
        return [*going(y), y, count * 2**31 + 3]

    def going(value):
        flag = ops.reshape(_holds(rng, value), ())
        return [flag] if stops_early else []

    *_, y, count = control.loop(4, [*going(x), x, constant(1, LONG)], body, stops_early)
    return y + ops.cast(ops.mod(count, 7), FLOAT)


def _swapping_loop(rng, x, depth):
    a, b = control.loop(3, [x, -x], lambda _, old: [old[1], _same_shape(rng, old[0], depth)], False)
    return a - 2 * b


def random_control_flow(seed, chains=6):
    """A program for one row, with an output per chain of nested branches and loops."""
    rng, x = np.random.default_rng(seed), Value((1, 6), FLOAT)
    return Program({"x": x}, {f"y{i}": _same_shape(rng, x, 3) for i in range(chains)})


def random_feeds(program, rows=1):
    rng = np.random.default_rng(rows)
    return {name: rng.normal(size=(rows, *x.shape[1:])).astype(FLOAT) for name, x in program.inputs.items()}


def row_by_row(program, feeds):
    rows = [program.run(dict(zip(feeds, row, strict=True))) for row in zip(*feeds.values(), strict=True)]
    return {name: np.concatenate([row[name] for row in rows]) for name in program.outputs}


def assert_agree(actual, expected, rtol=1e-5, atol=1e-5):
    """Names every output that differs. NaN agrees with nothing."""
    assert set(actual) == set(expected)
    wrong = {}
    for name, wanted in expected.items():
        if actual[name].shape != wanted.shape:
            wrong[name] = f"shape {actual[name].shape}, not {wanted.shape}"
        elif (off := ~np.isclose(actual[name], wanted, rtol, atol)).any():
            wrong[name] = f"{actual[name][off][:3]}, not {wanted[off][:3]}"
    assert not wrong, wrong
