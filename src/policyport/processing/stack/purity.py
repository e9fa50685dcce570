"""Refusing a wrapper with memory or random draws, which a trace would freeze."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.spaces import Leaf, Space
from policyport.frontends import trees
from policyport.frontends.numpy.tracing import located
from policyport.processing.stack.layers import Layer, NumpyLayer, cannot_build_in

_SAMPLES = 3


def require_pure(layers: Sequence[Layer], space: Space) -> None:
    """Pass a few values from `space` through the layers, each of them twice."""
    samples = _samples_of(space)
    for layer in layers:
        if not isinstance(layer, NumpyLayer) or layer.has_formula:
            samples = [layer.apply(sample, None)[0] for sample in samples]
            continue
        before = _attributes(layer.apart)
        try:
            with np.errstate(all="ignore"):
                samples, again = ([layer.apply(sample, None)[0] for sample in samples] for _ in range(2))
        except Exception as error:
            raise cannot_build_in(layer.wrapper, located(error)) from error
        if changed := [name for name, now in _attributes(layer.apart).items() if before.get(name) != now]:
            raise cannot_build_in(layer.wrapper, f"it keeps memory in {', '.join(changed)}{_place(layer)}")
        if not all(map(_is_same, samples, again)):
            raise cannot_build_in(layer.wrapper, f"it draws at random, or keeps memory{_place(layer)}")


def _attributes(wrapper: Any) -> dict[str, bytes]:
    found = {}
    for name, value in vars(wrapper).items():
        with suppress(Exception):  # such as a lambda
            found[name] = b"" if name == "env" else pickle.dumps(value)
    return found


def _is_same(first: Any, second: Any) -> bool:
    pairs = zip(trees.arrays(first).values(), trees.arrays(second).values(), strict=True)
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _place(layer: NumpyLayer) -> str:
    function = vars(layer.wrapper).get("func") or getattr(layer.wrapper, layer.method, None)
    code = getattr(function, "__code__", None)
    return f", at {code.co_filename}:{code.co_firstlineno}" if code else ""


def _samples_of(space: Space) -> list[Any]:
    """Draw a few values from `space`, nested and without a batch axis."""
    rng = np.random.default_rng(0)

    def drawn(leaf: Leaf) -> Any:
        low = np.maximum(leaf.low, np.minimum(leaf.high, 1) - 256)
        high = np.minimum(leaf.high, low + 512) + (leaf.dtype != "float32") * 0.999
        values = rng.uniform(low, high, leaf.shape)
        return (values if leaf.dtype == "float32" else np.floor(values)).astype(leaf.dtype)[()]

    leaves = spaces.leaves(space)
    return [spaces.nest(space, {path: drawn(leaf) for path, leaf in leaves.items()}) for _ in range(_SAMPLES)]
