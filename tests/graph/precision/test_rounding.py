import numpy as np
import pytest

from policyport.graph.precision.rounding import to_float16, to_int8


def layer(depth, seed=0):
    """Weights, and two samples of inputs that vary together, as a hidden layer's do."""
    rng = np.random.default_rng(seed)
    inputs = np.maximum(rng.standard_normal((4000, 5)) @ rng.standard_normal((5, depth)), 0)
    return rng.standard_normal((24, depth)).astype("f4"), *np.split(inputs.astype("f4"), 2)


@pytest.mark.parametrize("depth", [70, 1100])
def test_compensation_beats_plain_rounding_on_inputs_that_it_never_saw(depth):
    weights, seen, unseen = layer(depth)

    def error(rounded):
        return np.linalg.norm(unseen @ (rounded - weights).T)

    integers, scales = to_int8(weights, seen)
    step = np.abs(weights).max(axis=1, keepdims=True) / 127
    assert error(integers * scales[:, None]) < 0.7 * error(np.round(weights / step) * step)
    assert error(to_float16(weights, seen)) < 0.7 * error(weights.astype("f2"))


def test_two_neighbouring_products_always_fit_in_16_bits():
    weights, seen, _ = layer(70)
    weights[0], weights[1], weights[2] = 1, -1, 0
    integers, scales = to_int8(weights, seen)
    assert np.abs(integers[:, 1:].astype(int) + integers[:, :-1]).max() * 255 < 2**15
    assert integers.min() >= -127 and (scales > 0).all() and not integers[2].any()


def test_inputs_that_never_move_leave_the_weights_near_their_own():
    weights, seen, _ = layer(16)
    integers, scales = to_int8(weights, np.zeros_like(seen))
    assert (np.abs(integers - weights / scales[:, None]) <= 1).all()


def test_float16_weights_are_zero_or_normal():
    weights = np.array([[1e-9, 4e-5, -5e-5, 1 / 3, 65504]], "f4")
    assert to_float16(weights, None).tolist() == [[0, 2**-14, -(2**-14), float(np.float16(1 / 3)), 65504]]
