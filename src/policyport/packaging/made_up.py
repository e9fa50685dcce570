"""Made-up steps for a package to carry, with what the bundle's verified policy.onnx does on them.

A bundle's trace may hold the user's records, and does not say which rows those are. So no row of it is used:
it gives only the centre, the spread and the range of each input.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import Box, Leaf
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.packaging.base import stored_tolerance
from policyport.runtime.noise import draw_noise
from policyport.runtime.runners import Runner, open_policy
from policyport.verification.compare import differences
from policyport.verification.stability import LAST_BIT, SAFETY

_WIDTHS = (1.0, 0.3, 1.0, 2.0, 0.1)  # of each episode in turn, in units of the usual spread
_TRIES = 8  # episodes for each that is wanted, since a policy need not act on just any input
_REDRAWS = 32  # of a step that turns out to be a row of the trace
_SPARE_ROWS = 4  # how many times as many rows a space must hold, for a test to do without those of the trace
_PERTURBATIONS = 3  # of each size


@dataclass(frozen=True)
class _InputDistribution:
    """Where the values of one input lie."""

    spec: TensorSpec
    centre: np.ndarray
    width: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_whole: np.ndarray

    @staticmethod
    def of(spec: TensorSpec, leaf: Leaf | None, values: np.ndarray) -> _InputDistribution:
        values = np.where(np.isfinite(values), values, 0).astype(float)
        is_image = len(spec.shape) > 1 and values[0].size > 256
        axis = None if is_image else 0  # a median image is still a picture
        lower, centre, upper = np.quantile(values, [0.16, 0.5, 0.84], axis)
        low, high = values.min(axis), values.max(axis)
        if leaf is not None:
            low, high = np.clip(low, leaf.low, leaf.high), np.clip(high, leaf.low, leaf.high)
        width = np.where(upper > lower, (upper - lower) / 2, values.std(axis))
        return _InputDistribution(spec, centre, width, low, high, (values % 1 == 0).all(axis))

    def draw(self, length: int, scale: float, rng: np.random.Generator) -> np.ndarray:
        shape = (length, *self.spec.shape)
        draws = rng.standard_normal(shape)
        if len(shape) > 2:  # a network sees all fine noise as one grey
            draws = 0.7 * (draws + rng.standard_normal([length, *(n if n < 8 else 1 for n in shape[1:])]))
        # Folded into the range, because clipping would give its limits, which may be recorded values.
        span = self.high - self.low
        offset = (self.centre + scale * self.width * draws - self.low) % np.where(span > 0, 2 * span, 1)
        values = self.low + np.maximum(span - np.abs(offset - span), 0)
        return np.where(self.is_whole, np.rint(values), values).astype(self.spec.dtype)

    def perturbed(self, values: np.ndarray, tolerance: float, rng: np.random.Generator) -> np.ndarray:
        """Repeat each step along a new second axis: as it is, with its last bit changed, and moved more."""
        copies = np.repeat(values[:, np.newaxis], 1 + 2 * _PERTURBATIONS, axis=1)
        signs = rng.choice([-1, 1], copies[:, :_PERTURBATIONS].shape) * ~self.is_whole
        size = np.minimum(np.abs(values), np.abs(values - self.centre))[:, np.newaxis]
        if self.spec.dtype == "float32":
            copies[:, 1 : 1 + _PERTURBATIONS] += signs * size * LAST_BIT
            copies[:, 1 + _PERTURBATIONS :] += signs * self.width * tolerance
        elif self.spec.dtype == "uint8" and values[0].size > 256:  # one bit of one pixel in a hundred
            copies[:, 1 + _PERTURBATIONS :] ^= rng.random(signs.shape) < 0.01
        return copies


def made_up_steps(bundle: Bundle, count: int, episode_length: int = 1) -> Trace:
    """Make up about `count` steps on which rounding does not decide the outputs.

    Every second step of a sampling policy has drawn noise, and the others have neutral noise.
    """
    bundle.require_target("onnx")
    manifest, steady, usable = bundle.manifest, list[Trace](), list[Trace]()
    runner, tolerance = open_policy("onnx", bundle.folder, manifest), stored_tolerance(bundle)
    for episode in _episodes(bundle, _TRIES * count // episode_length, episode_length, tolerance):
        played = _play(runner, manifest, episode)
        if played:
            usable.append(played[0])
            if steps := _steady_steps(manifest, played, tolerance):
                steady.append(played[0].take(np.arange(steps)))
        if sum(map(len, steady)) >= count:
            break
    if not usable:
        raise InputError(
            "A package is tested on made-up inputs, and this policy fails or gives NaN on all of them. "
            "Export it with the bounds of its observations (--set observation_bounds), or make it take any."
        )
    return Trace.join(steady or usable)


def _episodes(bundle: Bundle, count: int, length: int, tolerance: float) -> Iterator[Arrays]:
    """Give each input as [step, copy, ...]. The copies after the first are perturbed."""
    trace, spaces, rng = bundle.trace(), bundle.manifest.spaces_by_name(), np.random.default_rng(0)
    specs = bundle.manifest.signature.step_inputs
    spreads = {
        spec.name: _InputDistribution.of(spec, spaces.get(spec.name), trace.inputs[spec.name])
        for spec in specs
        if not (spec.noise or spec.mask_groups)
        and (spec.name not in spaces or type(spaces[spec.name]) is Box)
    }

    def draw(steps: np.ndarray, scale: float) -> Arrays:
        episode = {}
        for spec in specs:
            if spread := spreads.get(spec.name):
                episode[spec.name] = spread.perturbed(spread.draw(length, scale, rng), tolerance, rng)
            else:
                values = _exact_values(spec, spaces.get(spec.name), steps, rng)
                episode[spec.name] = np.repeat(values[:, np.newaxis], 1 + 2 * _PERTURBATIONS, axis=1)
        return episode

    observed = [spec.name for spec in bundle.manifest.signature.having(Role.OBSERVATION)]
    stored = set(_rows([trace.inputs[name] for name in observed]))
    if _possible_rows([spaces[name] for name in observed]) < _SPARE_ROWS * len(stored):
        stored.clear()  # a test needs them, and they tell nothing: the trace has much of so small a space
    for number in range(count):
        steps = number * length + np.arange(length)
        episode = draw(steps, _WIDTHS[number % len(_WIDTHS)])
        for _ in range(_REDRAWS):  # whole numbers near the centre can be a record's very own
            is_stored = [row in stored for row in _rows([episode[name][:, 0] for name in observed])]
            if not any(is_stored):
                break
            for name, values in draw(steps, max(_WIDTHS)).items():
                episode[name][is_stored] = values[is_stored]
        yield episode


def _rows(arrays: Sequence[np.ndarray]) -> list[bytes]:
    return [b"".join(part.tobytes() for part in row) for row in zip(*arrays, strict=True)]


def _possible_rows(spaces: Sequence[Leaf]) -> float:
    if any(space.dtype == "float32" for space in spaces):
        return math.inf
    return math.prod(x for space in spaces for x in np.ravel(space.high - space.low + 1.0).tolist())


def _exact_values(
    spec: TensorSpec, leaf: Leaf | None, steps: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Make up noise, a mask or a discrete observation."""
    shape = (len(steps), *spec.shape)
    if spec.noise:
        values = draw_noise([spec], len(steps), rng)[spec.name]
        if spec.noise == "uniform":  # an epsilon-greedy policy explores only on small draws
            values[steps % 4 == 1] **= 4
        values[steps % 2 == 0] = spec.neutral
    elif spec.mask_groups:
        groups = [rng.random((len(steps), size)) for size in spec.mask_groups]
        values = np.hstack([x <= np.maximum(x.min(axis=1, keepdims=True), 0.6) for x in groups])
    else:
        assert leaf is not None
        values = rng.integers(np.asarray(leaf.low, int), np.asarray(leaf.high, int), shape, endpoint=True)
    return values.reshape(shape).astype(spec.dtype)


def _play(runner: Runner, manifest: Manifest, episode: Arrays) -> list[Trace]:
    """Play each copy of the episode, up to the first step that the policy cannot take."""
    signature, results = manifest.signature, list[Arrays]()
    length, copies = next(iter(episode.values())).shape[:2]
    state = signature.initial_state(copies)
    with suppress(Exception):  # such as an index beyond a table, where the space states no bound
        for step in range(length):
            outputs = runner({name: array[step] for name, array in episode.items()} | state)
            if not all(np.isfinite(array).all() for array in outputs.values()):
                break
            state = {before.name: outputs[after.name] for before, after in signature.state_pairs}
            results.append({spec.name: outputs[spec.name][np.newaxis] for spec in signature.step_outputs})
    if not results:
        return []
    steps, outputs = len(results), concatenate(results)
    return [
        Trace(
            {name: array[:steps, copy] for name, array in episode.items()},
            np.arange(steps) == 0,
            {name: array[:, copy] for name, array in outputs.items()},
        )
        for copy in range(copies)
    ]


def _steady_steps(manifest: Manifest, played: list[Trace], tolerance: float) -> int:
    """Count the steps before the first at which another processor's rounding could fail a right file."""
    exact, differs = played[0], np.zeros(len(played[0]), bool)
    for number, perturbed in enumerate(played[1:]):
        wrong = differences(manifest, exact, perturbed.outputs, tolerance / SAFETY).wrong
        for name in wrong:  # the larger perturbations look for near-ties, and do move a continuous output
            if number < _PERTURBATIONS or exact.outputs[name].dtype.kind != "f":
                differs |= wrong[name]
    return int(np.append(differs, True).argmax())
