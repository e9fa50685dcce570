"""Inputs on which a wrong export gives itself away: realistic ones, and ones at the edges."""

import math

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.reference import InputStatistics, Original
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import LARGE_BOUND, Leaf, box, leaves
from policyport.contract.trace import Arrays, Trace
from policyport.runtime.noise import noise_for_checks
from policyport.verification.budget import SMALLEST_SHARE, Budget

EDGE = math.inf
# Each episode's length, and how widely its inputs spread in units of their usual spread.
_EPISODES = ((96, 1.0), (24, 1.0), (1, 1.0), (24, 0.1), (32, 3.0), (12, 10.0), (24, EDGE), (11, EDGE))
_ELEMENT_BUDGET = 2**21  # large observations get shorter episodes, which keeps the trace small
_FAR = 30.0  # how many spreads away an edge lies where nothing else sets one
_EXACT_STEPS, _LARGE_STEPS, _NEARBY_STEPS = 32, 24, 192
_USUAL_EPISODES = (16, 8)  # how many, and how long
_LARGEST_ID = 2**24  # a bound beyond this says nothing about where the integers usually lie


def probe_inputs(manifest: Manifest, original: Original, rng: np.random.Generator) -> Trace:
    share = _affordable_share(manifest)
    episodes = [(math.ceil(length * share), width) for length, width in _EPISODES]
    episodes[0] = (max(episodes[0][0], original.episode_length), episodes[0][1])
    return Trace.join([_drawn(manifest, original, length, width, rng) for length, width in episodes])


def usual_inputs(manifest: Manifest, original: Original, rng: np.random.Generator) -> Trace:
    """Make short episodes that lie where the policy's real inputs most likely do."""
    count, length = _USUAL_EPISODES
    episodes = range(math.ceil(count * _affordable_share(manifest)))
    return Trace.join([_drawn(manifest, original, length, 1.0, rng) for _ in episodes])


def exact_inputs(manifest: Manifest, original: Original, rng: np.random.Generator) -> Trace:
    """Make what random draws never hit, and grids and padding often do: zeros, whole numbers and ties."""
    probes = _drawn(manifest, original, math.ceil(_EXACT_STEPS * _affordable_share(manifest)), 3.0, rng)
    for name, leaf in _free_parts(manifest).items():
        values = probes.inputs[name]
        whole = np.rint(values) + 0.0  # which is never a negative zero
        first = whole.reshape(len(whole), -1)[:, :1].reshape(-1, *(1,) * (whole.ndim - 1))
        exact = np.where(_at_edge(values.shape, rng), first, whole)
        exact[rng.random(values.shape) < 0.25] = 0
        for axes in range(1, values.ndim):  # a whole observation, or one entity of it
            exact[rng.random(values.shape[:axes]) < 0.1] = 0
        exact[-1] = 0
        is_inside = (leaf.low <= exact) & (exact <= leaf.high)
        probes.inputs[name] = np.where(is_inside, exact, values).astype(values.dtype)
    return probes


def large_integers(manifest: Manifest, original: Original, rng: np.random.Generator) -> Trace | None:
    """Make ids of every size and sign, for integers with no near bound. Arithmetic on them may overflow."""
    parts = _free_parts(manifest).items()
    wide = {
        name: x
        for name, x in parts
        if x.dtype == "int32" and np.any(np.maximum(x.high, -1.0 * x.low) >= _LARGEST_ID)
    }
    if not wide:
        return None
    probes = _drawn(manifest, original, _LARGE_STEPS, 1.0, rng)
    for name, leaf in wide.items():
        usual, limits = probes.inputs[name], np.iinfo(np.int32)
        sizes = rng.choice([1, 1, -1], usual.shape) * float(limits.max) ** np.sqrt(rng.random(usual.shape))
        large = np.clip(sizes, np.maximum(leaf.low, limits.min), np.minimum(leaf.high, limits.max))
        probes.inputs[name] = np.where(_at_edge(usual.shape, rng), large, usual).astype(usual.dtype)
    return probes


def nearby_inputs(manifest: Manifest, original: Original, real: Arrays, rng: np.random.Generator) -> Trace:
    """Vary the `real` inputs a little, for a policy that cannot take just any input.

    Scaling keeps signs, zeros and, in most rows, whole numbers, which may be ids. Other rows also get a few
    made-up elements.
    """
    count = math.ceil(_NEARBY_STEPS * _affordable_share(manifest))
    inputs = _drawn(manifest, original, count, 1.0, rng).inputs
    rows, free = rng.integers(len(next(iter(real.values()))), size=count), _free_parts(manifest)
    for name in real:
        values, made_up = real[name][rows], inputs[name]
        if name in free:
            way = np.arange(count).reshape(-1, *(1,) * (values.ndim - 1)) % 3
            if values.dtype.kind == "f":
                scaled = values * np.exp(0.3 * rng.standard_normal(values.shape))
                scaled = np.clip(scaled, free[name].low, free[name].high)
                values = np.where((values == np.rint(values)) & (way < 2), values, scaled)
            is_swapped = (way == 1) & (rng.random(values.shape) < min(1.5 / values[0].size, 0.5))
            values = np.where(is_swapped, made_up, values)
        inputs[name] = values.astype(made_up.dtype)
    distinct = {b"".join(inputs[name][row].tobytes() for name in real): row for row in range(count)}
    return Trace(inputs, np.arange(count) % 24 == 0).take(np.sort(list(distinct.values())))


def _affordable_share(manifest: Manifest) -> float:
    size = sum(math.prod(spec.shape) for spec in manifest.signature.step_inputs)
    share = _ELEMENT_BUDGET / size / sum(length for length, _ in _EPISODES)
    return float(np.clip(share, SMALLEST_SHARE, Budget.of(manifest).share))


def _free_parts(manifest: Manifest) -> dict[str, Leaf]:
    """Return the space of each part of the observation that is no mask, by the name of its input."""
    spaces, parts = leaves(manifest.observation_space), manifest.signature.having(Role.OBSERVATION)
    return {spec.name: spaces[spec.path] for spec in parts if not spec.mask_groups}


def _drawn(
    manifest: Manifest, original: Original, length: int, width: float, rng: np.random.Generator
) -> Trace:
    """Draw one episode. Its noise is neutral, unless the policy needs real noise."""
    inputs = {}
    spaces = leaves(manifest.observation_space)
    for spec in manifest.signature.step_inputs:
        leaf = spaces[spec.path] if spec.role is Role.OBSERVATION else box(spec.shape, spec.dtype)
        spread, example = original.statistics.get(spec.name), original.example.get(spec.name)
        if spec.noise:
            continue
        if spec.mask_groups:
            values = _masks(spec, length, 0.0 if width == EDGE else 0.6, rng)
        else:
            values = np.empty((length, *spec.shape), spec.dtype)
            # In pieces, since a camera's episode is large in float64.
            for piece in np.array_split(values, min(math.ceil(values.size / _ELEMENT_BUDGET), length)):
                if spec.dtype == "float32":
                    piece[:] = _floats(leaf, spread or _usual_spread(leaf, example), len(piece), width, rng)
                else:
                    piece[:] = _integers(leaf, spread, example, len(piece), width, rng)
        if spec.role is Role.TARGET_RETURN:
            values[:] = values[0]
        if spec.role is Role.REWARD:
            values[0] = 0
        if example is not None and length == 1:
            values = example
        inputs[spec.name] = values.astype(spec.dtype)
    inputs |= noise_for_checks(manifest, length, rng)
    return Trace(inputs, np.arange(length) == 0)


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
    seen = np.zeros(1) if example is None else np.nan_to_num(example, posinf=0, neginf=0)
    size = max(1.0, float(np.sqrt(np.mean(np.square(seen, dtype=float)))))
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
    low = np.where(low > -_LARGEST_ID, low, np.minimum(min(seen.min(), 0), high))
    high = np.where(high < _LARGEST_ID, high, np.maximum(max(seen.max(), 1), low + 1))
    share = (np.tanh(_texture(shape, rng)) + 1) / 2 if len(shape) > 2 else rng.random(shape)
    usual = np.minimum(np.floor(low + share * (high - low + 1)), high)
    edge = np.where(rng.random(shape) < 0.5, low, high)
    return np.where(_at_edge(shape, rng), edge, usual) if width == EDGE else usual


def _at_edge(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Choose which elements to push out: a few in some rows, nearly all in others."""
    return rng.random(shape) < rng.random((shape[0],) + (1,) * (len(shape) - 1))


def _texture(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw standard normals. Images also get blocks, since a network sees all fine noise as one grey."""
    fine = rng.standard_normal(shape)
    if len(shape) < 3 or max(shape[1:]) < 8:
        return fine
    blocks = rng.standard_normal((shape[0], *(min(length, 4) for length in shape[1:])))
    for axis, length in enumerate(shape[1:], start=1):
        blocks = blocks.take(np.arange(length) * min(length, 4) // length, axis)
    brightness = rng.standard_normal((shape[0],) + (1,) * (len(shape) - 1))
    return 0.4 * fine + 0.8 * blocks + 0.45 * brightness
