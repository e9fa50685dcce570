"""Replacing JAX's random draws by functions of given noise."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from policyport.frontends.patches import Patch, patched

# Gives the noise for the next draw, from its kind, which is a method of `Noise`, and its shape.
NextNoise = Callable[[str, tuple[int, ...]], Any]


def neutral(kind: str, shape: tuple[int, ...]) -> Any:
    return jnp.full(shape, 0.5 if kind == "uniform" else 0.0)


@contextmanager
def drawing_from(noise: NextNoise) -> Iterator[None]:
    """Serve each draw from `noise`. Keys then mean nothing, so deriving one is left out too."""

    def uniform(
        key: Any, shape: Sequence[int] = (), dtype: Any = None, minval: Any = 0, maxval: Any = 1
    ) -> Any:
        return minval + (maxval - minval) * noise("uniform", tuple(shape))

    def categorical(key: Any, logits: Any, axis: int = -1, shape: Sequence[int] | None = None) -> Any:
        best = jnp.argmax(logits + noise("gumbel", logits.shape), axis)
        return best if shape is None else best.reshape(shape)  # which fails for several draws

    def bernoulli(key: Any, p: Any = 0.5, shape: Sequence[int] | None = None) -> Any:
        return noise("uniform", tuple(jnp.shape(p) if shape is None else shape)) < p

    replacements = {
        "normal": lambda key, shape=(), dtype=None: noise("normal", tuple(shape)),
        "gumbel": lambda key, shape=(), dtype=None: noise("gumbel", tuple(shape)),
        "uniform": uniform,
        "categorical": categorical,
        "bernoulli": bernoulli,
        "split": lambda key, num=2: [key] * num,
        "fold_in": lambda key, data: key,
    }
    # A compiled function would keep the draws that it was first traced with.
    with patched(*(Patch(jax.random, *pair) for pair in replacements.items())), jax.disable_jit():
        yield
