"""Small programs that between them take every path through the C writer."""

import numpy as np

from policyport.graph import ops
from policyport.graph.precision.rounding import to_float16
from policyport.graph.primitives import BOOL, BYTE, FLOAT, INT, LONG
from policyport.graph.program import Program, Value, apply, constant
from policyport.graph.weights import Float16Weights

RANDOM_VALUES = {
    FLOAT: lambda rng, shape: rng.standard_normal(shape),
    INT: lambda rng, shape: rng.integers(-9, 10, shape),
    BOOL: lambda rng, shape: rng.integers(0, 2, shape),
    BYTE: lambda rng, shape: rng.integers(0, 256, shape),
}


class Maker:
    """Hands out a program's inputs and random constants."""

    def __init__(self, seed):
        self.inputs = {}
        self.rng = np.random.default_rng(seed)

    def __call__(self, *shape, dtype=FLOAT):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = Value(shape, dtype, name=name)
        return self.inputs[name]

    def weights(self, *shape):
        return constant(self.rng.standard_normal(shape) / np.sqrt(max(shape)), FLOAT)

    def layer(self, x, columns):
        return x @ self.weights(x.shape[-1], columns) + self.weights(columns)


def swapped(x):
    return ops.move_axis(x, -1, -2)


def elementwise(new):
    x, y, flag, byte = new(3, 19), new(19), new(3, 19, dtype=BOOL), new(3, 19, dtype=BYTE)
    positive = ops.absolute(x) + 0.1
    return {
        "exp_log": ops.exp(x) * ops.log(positive) - ops.sqrt(positive),
        "squashes": ops.tanh(x) + ops.sigmoid(y) * ops.elu(-x),
        "rectifiers": ops.relu(x) + apply("leaky_relu", x, alpha=0.25),
        "trigonometry": ops.sin(x) / (2 + ops.cos(y)) + ops.power(positive, y),
        "rounding": ops.floor(x * 3) + ops.rint(y * 5),
        "clipping": ops.clip(x, -0.5, y),
        "logic": ((x < y) & flag) | ~(x <= 0.25) | ops.equal(ops.floor(x), 0),
        "choice": ops.select(flag, x, -np.inf),
        "one_flag": ops.select(new(dtype=BOOL), x, new(3, 1)),
        "image": ops.cast(byte, FLOAT) / 255 * ops.cast(flag, FLOAT),
        "truth": ops.cast(ops.floor(x), BOOL) & ops.cast(byte, BOOL),
        "whole_vectors": new(2, 32) * new.weights(32) + np.ones((2, 1)),
        "in_memory_order": ops.tanh(swapped(x)) * new(3),
        "in_two_orders": swapped(x) + new(19, 3),
        "scalar": new() + 1,
    }


def integers(new):
    i, j, x = new(2, 7, dtype=INT), new(7, dtype=INT), new(2, 7)
    return {
        "arithmetic": (i + j) * (i - 3) / (ops.absolute(j) + 1) + -i,
        "remainder": ops.mod(i, j * 2 + 1),
        "wide": ops.cast(ops.mod(ops.cast(i, LONG) * 3_000_000_019 / 7, 1009), INT),
        "extremes": ops.clip(i, -2, j),
        "comparisons": (i < j) | (ops.equal(i, 2) & (j <= 0)),
        "choice": ops.select(x < 0, i, j),
        "truncated": ops.cast(x * 4, INT),
        "as_float": ops.cast(i, FLOAT) * x,
        "as_byte": ops.cast(ops.absolute(i), BYTE),
        "from_small": ops.cast(new(7, dtype=BYTE), INT) + ops.cast(ops.cast(i, BOOL), INT),
        "sum": ops.reduce_sum(i, [1]),
        "max": ops.reduce_max(i - 20, [0]),
        "one_hot": ops.one_hot(j, 5),
    }


def layouts(new):
    x, index = new(2, 9, 10), new(2, 3, dtype=INT)
    return {
        "same": x,
        "again": x,
        "constant": new.weights(2, 3),
        "repeated_constant": ops.full((2, 3), 7),
        "transposed": ops.transpose(x, (2, 0, 1)),
        "swapped_and_flat": ops.reshape(swapped(x), (2, 90)),
        "bytes_transposed": ops.transpose(new(3, 4, 5, dtype=BYTE), (1, 2, 0)),
        "sliced": ops.reshape(ops.crop(x, [range(1, 2), range(1, 9, 2), range(2, 8)]), (2, 2, 3, 2)),
        "column": ops.slice_axis(x, 2, 3, 4) * 2,
        "broadcast": ops.broadcast_to(new(9, 1), (2, 9, 4)),
        "joined": ops.concat([x, new.weights(2, 1, 10), swapped(new(2, 10, 2))], 1),
        "padded": ops.pad(x, [(0, 1), (2, 0), (1, 1)], 1.5),
        "padded_integers": ops.pad(index, [(1, 0), (0, 2)], -1),
        "embedded": ops.gather(new.weights(6, 5), index),
        "gathered": ops.gather(x, index, 1),
        "reversed": ops.slice_axis(x, 2, None, None, -1),
        "one_element": ops.gather(new(4, dtype=BOOL), new(dtype=INT)),
    }


def reductions(new):
    x, image = new(3, 5, 21), new(2, 7, 8, 11)
    return {
        **{f"sum_{axes}": ops.reduce_sum(x, axes) for axes in ([0], [1], [2], [0, 2], None)},
        **{f"max_{axes}": ops.reduce_max(x, axes) for axes in ([1], [2], [0, 1])},
        "short_max": ops.reduce_max(new(4, 3), [1]),
        "long_sum": ops.reduce_mean(new(1100)),
        "transposed_sum": ops.reduce_sum(swapped(x), [2]),
        "argmax": ops.argmax(x),
        "argmax_first_of_ties": ops.argmax(ops.floor(x), 1),
        "softmax": ops.softmax(x * 5),
        "short_softmax": ops.softmax(x, 0),
        "long_softmax": ops.softmax(new(31, 75) * 30),
        "masked_long_softmax": ops.softmax(new(2, 64) + np.where(np.arange(64) % 3, 0, -np.inf)),
        "max_pool": ops.max_pool(image, (3, 3), (2, 2), [(1, 1), (0, 1)]),
        "avg_pool": ops.avg_pool(image, (2, 3), (1, 2)),
        "window_in_the_padding": ops.maximum(ops.max_pool(image, (2, 2), (2, 2), [(0, 3), (2, 0)]), -9),
        "one_channel_pool": ops.max_pool(new(1, 6, 6, 1), (2, 2), (2, 2)),
    }


def one_row_products(new):
    x = new(1, 17)
    hidden = ops.relu(new.layer(x, 131))
    return {
        "skipping_zeros": ops.elu(new.layer(hidden, 139)),  # large enough to be written as a string
        "narrow": ops.tanh(new.layer(hidden, 12)),
        "few_columns": ops.relu(new.layer(hidden, 3)),
        "added_products": ops.sigmoid(x @ new.weights(17, 32) + new(1, 6) @ new.weights(6, 32)),
        "given_weights": x @ new(17, 70) + new(70),
        "transposed_weights": x @ swapped(new(11, 17)),
        "strided_row": swapped(ops.slice_axis(new(17, 2), 1, 0, 1)) @ new(17, 1),
        "attention": new(2, 1, 5) @ swapped(new(2, 9, 5)) @ new(2, 9, 4),
    }


def matrix_products(new):
    x = new(13, 17)
    heads = ops.transpose(new(2, 7, 3, 5), (0, 2, 1, 3))
    return {
        "relu": ops.relu(new.layer(x, 123)),
        "tanh": ops.tanh(new.layer(new(2, 4, 9), 64)),
        "one_column": new.layer(x, 1),
        "long_dot_products": ops.tanh(new.layer(new(2, 3, 37), 5)),
        "given_weights": x @ new(17, 70) + new(70),
        "transposed_weights": x @ swapped(new(11, 17)),
        "weight_gradient": swapped(x) @ new(13, 20),
        "constant_rows": new.weights(3, 13) @ x,
        "outer": new(5, 1) @ new(1, 9),
        "repeated_depth": ops.broadcast_to(new(5, 1), (5, 4)) @ new.weights(4, 9),
        "attention": ops.softmax(heads @ swapped(heads)) @ heads,
        "constant_per_head": heads @ new.weights(2, 3, 5, 9),
        "scattered_rows": ops.transpose(new(2, 3, 2, 3, 4), (3, 2, 1, 0, 4)) @ new.weights(4, 8),
        "column_bias": x @ new.weights(17, 13) + new(13, 1),
    }


def convolutions(new):
    x = new(2, 9, 8, 6)
    planes = ops.transpose(ops.cast(new(1, 3, 10, 10, dtype=BYTE), FLOAT) / 255, (0, 2, 3, 1))
    geometry = {"strides": (2, 1), "dilations": (1, 2), "pads": [(1, 2), (0, 1)]}
    return {
        "strided": ops.relu(ops.conv2d(x, new.weights(35, 3, 2, 6), (2, 2)) + new.weights(35)),
        "dilated": ops.conv2d(x, new.weights(5, 2, 3, 6), **geometry),
        "grouped": ops.elu(ops.conv2d(x, new.weights(10, 3, 3, 3), groups=2) + new.weights(10)),
        "depthwise": ops.conv2d(x, new.weights(6, 3, 3, 1), groups=6),
        "depthwise_with_all": ops.elu(
            ops.conv2d(new(2, 6, 7, 19), new.weights(19, 2, 3, 1), groups=19, **geometry) + new.weights(19)
        ),
        "depthwise_channels_first": ops.conv2d(planes, new.weights(3, 1, 5, 1), groups=3),
        "depthwise_over_all": ops.conv2d(new(1, 4, 4, 7), new.weights(7, 4, 4, 1), groups=7),
        "two_filters_for_each_channel": ops.conv2d(x, new.weights(12, 3, 3, 1), groups=6),
        "pointwise": ops.conv2d(x, new.weights(70, 1, 1, 6)),
        "channels_first": ops.conv2d(planes, new.weights(8, 4, 4, 3), (2, 2)),
        "given_filters": ops.conv2d(x, new(4, 2, 2, 3), groups=2, **geometry) + new(4),
        "filter_gradient": ops.conv2d(
            ops.transpose(x, (3, 1, 2, 0)), ops.transpose(new(2, 4, 3, 5), (3, 1, 2, 0)), dilations=(2, 2)
        ),
    }


def by_winograd(new):
    """Many tiles and few, borders on every side, and channels that do not fill the last chunk."""
    same = [(1, 1), (1, 1)]
    halves = Float16Weights((160, 3, 3, 32), FLOAT, to_float16(new.weights(160, 3, 3, 32).const / 3, None))
    planes = ops.transpose(new(1, 32, 10, 9), (0, 2, 3, 1))
    return {
        "many_tiles": ops.relu(
            ops.conv2d(new(2, 15, 18, 48), constant(new.weights(32, 3, 3, 48).const / 3, FLOAT), pads=same)
            + new.weights(32)
        ),
        "few_tiles": ops.tanh(ops.conv2d(new(1, 7, 9, 32), halves, pads=[(0, 2), (1, 0)])),
        "channels_first": ops.conv2d(planes, constant(new.weights(64, 3, 3, 32).const / 3, FLOAT)),
        "tiles_of_three": ops.conv2d(
            new(1, 6, 9, 37), constant(new.weights(32, 3, 3, 37).const / 3, FLOAT), pads=same
        ),
        "four_taps": ops.conv2d(
            new(1, 8, 9, 20), constant(new.weights(32, 4, 4, 20).const / 3, FLOAT), pads=[(1, 2), (2, 1)]
        ),
        "by_two": ops.conv2d(
            ops.transpose(new(1, 3, 37, 40), (0, 2, 3, 1)),
            new.weights(32, 7, 7, 3),
            (2, 2),
            pads=[(3, 3), (3, 2)],
        ),
        "by_three_with_pixels_left_over": ops.conv2d(
            new(1, 31, 32, 3), constant(new.weights(32, 9, 9, 3).const / 3, FLOAT), (3, 3)
        ),
    }


def standardized(x, axes, degrees_lost=0):
    centred = x - ops.reduce_mean(x, axes)
    squares = ops.reduce_sum(centred * centred, axes)
    return centred * (1 / ops.sqrt(squares / (x.size // squares.size - degrees_lost) + 1e-3)), centred


def known_layers(new):
    """Each is one step in C."""
    q, k, v = (ops.transpose(new(2, tokens, 3, 5), (0, 2, 1, 3)) for tokens in (13, 65, 65))
    hidden = np.where(np.tri(13, 65), 0, -np.inf)
    joined = ops.reshape(q, (6, 13, 5)) @ swapped(ops.reshape(k, (6, 65, 5)))
    return {
        "layer_norm": standardized(new(2, 5, 21), [2])[0] * new.weights(21) + new.weights(21),
        "group_norm": standardized(new(2, 37, 3, 9), [1, 3])[0],
        "long_norm": standardized(swapped(new(30, 40)) + 3, [0, 1])[0],
        "attention": ops.softmax(q @ swapped(k)) @ v,
        "masked_attention": ops.softmax(ops.reshape(joined, (2, 3, 13, 65)) / 3 + hidden) @ new(2, 3, 65, 66),
        "one_head": ops.softmax(new(1, 67) + new.weights(1, 4, 9) @ new(9, 67) * 0.5) @ swapped(new(1, 67)),
    }


def almost_known_layers(new):
    """Each differs from one of those in a way that its kernel would get wrong."""
    result, centred = standardized(new(3, 16), [1])
    weights = ops.softmax(new(4, 5) @ new(5, 64))
    return {
        "unbiased_norm": standardized(new(3, 16), [1], degrees_lost=1)[0],
        "norm_of_columns": standardized(new(16, 9), [0])[0],
        "norm_and_its_centre": result + centred,
        "attention_and_its_weights": ops.concat([weights @ new(64, 3), weights], 1),
        "weights_on_the_right": new(3, 4) @ ops.softmax(new(4, 5) @ new(5, 64)),
        "scaled_by_key": ops.softmax(new(4, 5) @ new(5, 64) * new.weights(64)) @ new(64, 3),
        "scores_broadcast": ops.softmax(new(1, 4, 5) @ new(1, 5, 64) + new(2, 4, 64)) @ new(2, 64, 3),
    }


def _random_step(x, new):
    """Some op, chosen so that strided views meet every kind of reader."""
    rng = new.rng
    axis, rank = int(rng.integers(x.rank)), x.rank
    length = x.shape[axis]
    image = rank == 4 and min(x.shape[1:3]) > 1
    steps = [
        lambda: ops.transpose(x, rng.permutation(rank)),
        lambda: swapped(x) if rank > 1 else x,
        lambda: ops.slice_axis(x, axis, int(rng.integers(length // 2 + 1)), None, int(rng.integers(1, 3))),
        lambda: ops.reshape(x, rng.permutation(x.shape)),
        lambda: ops.reshape(x, (*x.shape[:axis], -1)),
        lambda: ops.broadcast_to(x, (2, *x.shape)) if rank < 5 and x.size < 2000 else x,
        lambda: ops.broadcast_to(ops.slice_axis(x, axis, 0, 1), x.shape),
        lambda: ops.tanh(x) + new(*(n if rng.random() < 0.6 else 1 for n in x.shape)),
        lambda: ops.select(x < ops.slice_axis(x, axis, 0, 1) - 1e3, 0, x),
        lambda: x - ops.reduce_mean(x, [axis, int(rng.integers(rank))]),
        lambda: ops.reduce_max(x, [axis]),
        lambda: ops.softmax(x, axis),
        lambda: ops.concat([x, ops.relu(x)], axis) if x.size < 2000 else x,
        lambda: ops.pad(x, rng.integers(0, 2, (rank, 2))) if x.size < 2000 else x,
        lambda: ops.gather(x, new(3, dtype=INT), axis),
        lambda: new.layer(ops.expand_rank(x, max(rank, 2)), int(rng.choice([1, 3, 18]))),
        lambda: ops.tanh(x @ swapped(x)) if rank > 1 and x.shape[-2] < 30 else x,
        lambda: ops.tanh(new(*x.shape[:-2], int(rng.integers(1, 3)), x.shape[-2]) @ x) if rank > 1 else x,
        lambda: ops.conv2d(x, new.weights(3, 2, 2, x.shape[3])) if image else x,
        lambda: ops.tanh(ops.conv2d(new(1, x.shape[1] + 1, *x.shape[2:]), x)) if image else x,
        lambda: ops.max_pool(x, (2, 1), (1, 2)) if image else x,
    ]
    return steps[rng.integers(len(steps))]()


def random_chains(new, count=40):
    chains = {}
    for number in range(count):
        x = new(
            *map(int, new.rng.choice([1, 2, 3, 4, 9, 17], new.rng.integers(2, 5), p=[0.2] * 4 + [0.1] * 2))
        )
        for _ in range(6):
            x = _random_step(x, new)
        chains[str(number)] = x
    return chains


FAMILIES = (
    elementwise,
    integers,
    layouts,
    reductions,
    one_row_products,
    matrix_products,
    convolutions,
    known_layers,
)


def program_of(*families, seed=0):
    new = Maker(seed)
    outputs = {f"{family.__name__}: {name}": y for family in families for name, y in family(new).items()}
    return Program(new.inputs, outputs)


def random_inputs(program, seed):
    rng = np.random.default_rng(seed)
    return {
        name: np.asarray(RANDOM_VALUES[x.dtype](rng, x.shape), x.dtype) for name, x in program.inputs.items()
    }
