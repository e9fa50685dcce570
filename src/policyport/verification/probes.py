"""Inputs on which a wrong export gives itself away: realistic ones, and ones at the edges."""

import math
from collections.abc import Iterator

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.reference import InputStatistics, Original
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import LARGE_BOUND, Leaf, box, leaves
from policyport.contract.trace import Trace
from policyport.runtime.noise import neutral_noise

EDGE = math.inf
# Each episode's length, and how widely its inputs spread in units of their usual spread.
_EPISODES = ((96, 1.0), (24, 1.0), (1, 1.0), (24, 0.1), (32, 3.0), (12, 10.0), (24, EDGE), (11, EDGE))
_ELEMENT_BUDGET = 2**21  # large observations get shorter episodes, which keeps the trace small
_SHORTEST_SHARE = 0.2
_FAR = 30.0  # how many spreads away an edge lies where nothing else sets one


def probe_inputs(manifest: Manifest, original: Original, rng: np.random.Generator) -> Trace:
    signature = manifest.signature
    size = sum(math.prod(spec.shape) for spec in signature.step_inputs)
    share = np.clip(_ELEMENT_BUDGET / size / sum(length for length, _ in _EPISODES), _SHORTEST_SHARE, 1)
    episodes = [(math.ceil(length * share), width) for length, width in _EPISODES]
    episodes[0] = (max(episodes[0][0], original.episode_length), episodes[0][1])
    parts = []
    for length, width in episodes:
        inputs = dict(_episode(manifest, original, length, width, rng))
        inputs |= neutral_noise(signature.having(Role.NOISE), length)
        parts.append(Trace(inputs, np.arange(length) == 0))
    return Trace.join(parts)


def _episode(
    manifest: Manifest, original: Original, length: int, width: float, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    spaces = leaves(manifest.observation_space)
    for spec in manifest.signature.step_inputs:
        leaf = spaces[spec.path] if spec.role is Role.OBSERVATION else box(spec.shape, spec.dtype)
        spread, example = original.statistics.get(spec.name), original.example.get(spec.name)
        if spec.noise:
            continue
        if spec.mask_groups:
            values = _masks(spec, length, 0.0 if width == EDGE else 0.6, rng)
        elif spec.dtype == "float32":
            values = _floats(leaf, spread or _usual_spread(leaf, example), length, width, rng)
        else:
            values = _integers(leaf, spread, example, length, width, rng)
        if spec.role is Role.TARGET_RETURN:
            values[:] = values[0]
        if spec.role is Role.REWARD:
            values[0] = 0
        if example is not None and length == 1:
            values = example
        yield spec.name, values.astype(spec.dtype)


def _masks(spec: TensorSpec, length: int, share_allowed: float, rng: np.random.Generator) -> np.ndarray:
    masks = rng.random((length, sum(spec.mask_groups))) < share_allowed
    start = 0
    for group in spec.mask_groups:
        masks[np.arange(length), start + rng.integers(group, size=length)] = True
        start += group
    return masks.reshape(length, *spec.shape)


def _bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.asarray(leaf.low, float), np.asarray(leaf.high, float)
    return np.where(low < -LARGE_BOUND, -np.inf, low), np.where(high > LARGE_BOUND, np.inf, high)


def _usual_spread(leaf: Leaf, example: np.ndarray | None) -> InputStatistics:
    low, high = _bounds(leaf)
    bounded = np.isfinite(low) & np.isfinite(high)
    size = 1.0 if example is None else max(1.0, float(np.sqrt(np.mean(np.square(example, dtype=float)))))
    with np.errstate(invalid="ignore"):
        mean = np.where(bounded, (low + high) / 2, np.clip(0.0, low + size, high - size))
    return InputStatistics(mean, np.where(bounded, (high - low) / 4, size))


def _floats(
    leaf: Leaf, spread: InputStatistics, length: int, width: float, rng: np.random.Generator
) -> np.ndarray:
    low, high = _bounds(leaf)
    draws = _texture((length, *leaf.shape), rng)
    if width != EDGE:
        if width < 1 and spread.clip is None:  # wide bounds say little, and real inputs are often near zero
            return _reflected(draws * width * np.minimum(spread.std, 1) + spread.mean, low, high)
        return _reflected(spread.mean + width * spread.std * draws, low, high)
    usual = _reflected(spread.mean + spread.std * draws, low, high)
    side = rng.choice([-1.0, 1.0], usual.shape)
    if spread.clip is None:
        edge = np.clip(spread.mean + side * _FAR * spread.std, low, high)
    else:
        edge = spread.mean + side * 2 * min(spread.clip, _FAR) * spread.std
    return np.where(_at_edge(usual.shape, rng), edge, usual)


def _reflected(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Fold `values` back between the bounds. Clipping alone would pile them up on the bounds."""
    with np.errstate(invalid="ignore"):
        values = np.where(values < low, 2 * low - values, np.where(values > high, 2 * high - values, values))
    return np.clip(values, low, high)


def _integers(
    leaf: Leaf,
    spread: InputStatistics | None,
    example: np.ndarray | None,
    length: int,
    width: float,
    rng: np.random.Generator,
) -> np.ndarray:
    shape = (length, *leaf.shape)
    low, high = np.asarray(leaf.low, float), np.asarray(leaf.high, float)
    if spread is not None and width <= 1:
        return np.clip(np.rint(spread.mean + spread.std * _texture(shape, rng)), low, high)
    # Unbounded integers are often indices, so stay within what is known to work.
    seen = np.zeros(1) if example is None else example.astype(float)
    low = np.where(low > -(2**24), low, np.minimum(min(seen.min(), 0), high))
    high = np.where(high < 2**24, high, np.maximum(max(seen.max(), 1), low + 1))
    share = (np.tanh(_texture(shape, rng)) + 1) / 2 if len(shape) > 2 else rng.random(shape)
    usual = np.minimum(np.floor(low + share * (high - low + 1)), high)
    edge = np.where(rng.random(shape) < 0.5, low, high)
    return np.where(_at_edge(shape, rng), edge, usual) if width == EDGE else usual


def _at_edge(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Which elements to push out: a few in some rows, nearly all in others."""
    return rng.random(shape) < rng.random((shape[0],) + (1,) * (len(shape) - 1))


def _texture(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Standard normal draws. Images also get blocks, since a network sees all fine noise as one grey."""
    fine = rng.standard_normal(shape)
    if len(shape) < 3 or max(shape[1:]) < 8:
        return fine
    blocks = rng.standard_normal((shape[0], *(min(length, 4) for length in shape[1:])))
    for axis, length in enumerate(shape[1:], start=1):
        blocks = blocks.take(np.arange(length) * min(length, 4) // length, axis)
    brightness = rng.standard_normal((shape[0],) + (1,) * (len(shape) - 1))
    return 0.4 * fine + 0.8 * blocks + 0.45 * brightness
