"""One step of Adam on flat vectors, with clipping, a target network, and a guard against NaN.

The optimiser's state is all zeros at first. It holds, in order:

    the first moment, and the second
    for DQN, how far the target network lags behind the weights
    the bias correction of each moment, which is that moment for a gradient of 1
"""

import operator
from collections.abc import Iterable, Mapping
from functools import reduce

from policyport.graph import ops
from policyport.graph.primitives import FLOAT, INT
from policyport.graph.program import Value

# Some engines turn infinity into the largest float, so finite means well below that.
HUGE = 1e37
# The moments of an unused weight would decay into subnormal numbers, which are very slow on many processors.
_LEAST_GRADIENT = 1e-15


def target_weights(weights: Value, optimizer: Value) -> Value:
    return weights + ops.slice_axis(optimizer, 0, 2 * weights.size, 3 * weights.size)


def update(
    weights: Value,
    optimizer: Value,
    gradient: Value,
    learning_rate: Value,
    settings: Mapping[str, float],
    watched: Iterable[Value],
) -> dict[str, Value]:
    """The next weights and state: the old ones, unless the gradient and all of `watched` are finite."""
    size, beta1, beta2 = weights.size, settings["beta1"], settings["beta2"]
    before = ops.split(optimizer, [size, size, optimizer.size - 2 * size - 2, 1, 1], 0)
    first, second, lag, share1, share2 = before
    squares = ops.reduce_sum(gradient * gradient)
    shrink = ops.minimum(settings["max_gradient_norm"] / (ops.sqrt(squares) + 1e-6), 1)
    clipped = gradient * shrink + _LEAST_GRADIENT

    first, share1 = first * beta1 + clipped * (1 - beta1), share1 * beta1 + (1 - beta1)
    second, share2 = second * beta2 + clipped * clipped * (1 - beta2), share2 * beta2 + (1 - beta2)
    root = ops.sqrt(share2)
    change = first * (learning_rate * root / share1) / (ops.sqrt(second) + root * settings["epsilon"])
    if lag.size:
        lag = (lag + change) * (1 - settings["target_rate"])

    # An engine may drop a NaN at a ReLU or a clip, so the inputs are watched as well as the results.
    sizes = [ops.absolute(x) for x in (squares, learning_rate, *watched) if x.dtype == FLOAT]
    sound = reduce(operator.add, (ops.reshape(ops.reduce_sum(x), [1]) for x in sizes)) < HUGE
    # Part by part, which lets each choice join the loop that computes the part.
    parts = zip((first, second, lag, share1, share2), before, strict=True)
    return {
        "next_weights": ops.select(sound, weights - change, weights),
        "next_optimizer": ops.concat([ops.select(sound, new, old) for new, old in parts if new.size], 0),
        "skipped": 1 - ops.cast(sound, INT),
    }
