"""Mistakes that no list holds: any order, found by swaps, and any scales and offsets, by least squares."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from policyport.field.changes import DEGREES, Change
from policyport.field.log import ACTION
from policyport.field.mistakes import swaps
from policyport.field.window import Trial, Window

ONE_SCALE, OFFSETS, SCALES, BOTH = "one scale", "offsets", "scales", "scales and offsets"

_ITERATIONS = 15
_DAMPINGS = (1e-7, 1e-4, 1e-2, 1, 30)  # of Levenberg and Marquardt's method, all tried at once
_WORTH_A_SWAP = 0.997  # of the score
_NUDGE = 3e-3  # of an element's spread, for a derivative in float32
_NEGLIGIBLE = 0.03  # of the largest effect of a parameter
_MOST_ELEMENTS, _MOST_ON_GRIDS = 512, 32
_ORDER_STEPS, _GRID_STEPS = 12, 128
_EQUATIONS_PER_PARAMETER = 6


def best_order(window: Window, base: Trial, start: Change) -> Change:
    """Swap two elements for as long as that helps."""
    best, lengths = start, [_ORDER_STEPS * (8 if window.player.is_discrete.all() else 1)]
    if start.tensors == (ACTION,):  # whose first step is not yet spoilt by a wrong last action
        lengths.insert(0, 1)
    for steps in lengths:
        for _ in range(window.log.values[start.tensors[0]].shape[1]):
            assert best.order is not None
            changes = [best, *(replace(best, order=order) for order in swaps(best.order))]
            scores = replace(window, steps=steps).scores([[*base, change] for change in changes])
            if scores.min() >= _WORTH_A_SWAP * scores[0]:
                break
            best = changes[scores.argmin()]
    return best


def best_of_one_element(window: Window, base: Trial, name: str) -> list[Change]:
    """Find the best scale of any one element, and the best offset, on ever finer grids.

    This needs no derivative, so it suits discrete actions, and those that stand at their bounds.
    """
    values = np.nan_to_num(
        window.log.part(window.first, window.first + _GRID_STEPS).values[name], posinf=0, neginf=0
    )
    size, found = values.shape[1], []
    if size > (_MOST_ON_GRIDS if window.player.manifest.controller is None else 0):
        return []
    reach = 4 * values.std(axis=0) + np.abs(values).mean(axis=0) + 0.5

    def scaled(at: int, position: float) -> Change:
        return Change((name,), np.where(np.arange(size) == at, _round(30**position), 1))

    def moved(at: int, position: float) -> Change:
        return Change((name,), offset=np.where(np.arange(size) == at, _round(reach[at] * position**3), 0))

    for make in (scaled, moved):
        places = [(at, position) for at in range(size) for position in np.linspace(-1, 1, 30)]
        for width in (0.07, 0.015, 0):
            scores = window.longer(_GRID_STEPS).scores([[*base, make(*place)] for place in places])
            best = np.flatnonzero(scores == scores.min())
            at, position = places[best[len(best) // 2]]  # where several fit, the middle is the safest
            places = [(at, position + step) for step in np.linspace(-width, width, 21)]
        found.append(make(at, position))
    return found


def best_scalings(
    window: Window, base: Trial, name: str, centre: np.ndarray, kind: str, start: Change | None
) -> Iterator[Change]:
    """Fit the parameters that `kind` names, from `start`. Scales are tried about zero, and about `centre`."""
    size = len(centre)
    if size > _MOST_ELEMENTS:
        return
    scaling, moving = np.split(np.eye(2 * size), 2)
    scalings = [scaling, scaling - centre[:, np.newaxis] * moving][: 1 + bool(centre.any())]
    bases = {
        ONE_SCALE: [x.sum(axis=0, keepdims=True) for x in scalings],
        OFFSETS: [moving],
        SCALES: scalings,
        BOTH: [np.eye(2 * size)],
    }
    opening = np.concatenate(
        [np.broadcast_to(x, size) for x in ((start.scale - 1, start.offset) if start else (0, 0))]
    )
    for basis in bases[kind]:
        steps = _EQUATIONS_PER_PARAMETER * len(basis) // len(window.player.is_discrete)
        fit = _Fit(window.longer(steps + (_GRID_STEPS if len(basis) == 1 else 24)), base, name)
        weights, effects = fit.solve(basis, np.linalg.lstsq(basis.T, opening, rcond=None)[0])
        if not (kept := effects > _NEGLIGIBLE * effects.max()).all() and kept.any():
            yield from fit.rounded_and_exact(basis[kept], fit.solve(basis[kept], weights[kept])[0])
        yield from fit.rounded_and_exact(basis, weights)


class _Fit:
    """A change is `weights @ basis`, which holds each element's scale less one, and then its offset."""

    def __init__(self, window: Window, base: Trial, name: str) -> None:
        self._window, self._base, self._name = window, base, name
        values = np.nan_to_num(
            window.log.part(window.first, window.first + window.warm_up + window.steps).values[name],
            posinf=0,
            neginf=0,
        )
        self._values, self._spread = values, values.std(axis=0) + 0.03 * np.abs(values).mean() + 1e-9

    def change(self, parameters: np.ndarray) -> Change:
        scale, offset = np.split(parameters, 2)
        return Change((self._name,), 1 + scale, offset)

    def solve(self, basis: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the best weights, and how far each of them moves the action."""
        scales, offsets = np.split(basis, 2, axis=1)
        moves = np.maximum(
            *(np.abs(scales * x + offsets) for x in (self._values.min(0), self._values.max(0)))
        )
        nudges = _NUDGE / np.maximum((moves / self._spread).max(axis=1), _NUDGE)
        for _ in range(_ITERATIONS):
            errors, *nudged = self._errors(basis, weights + np.vstack([0 * nudges, np.diag(nudges)]))
            slopes = (nudged - errors) / nudges[:, np.newaxis]
            curvature = slopes @ slopes.T
            floor = np.diag(curvature.diagonal() + 1e-9 * curvature.diagonal().max() + 1e-30)
            tried = [weights - np.linalg.solve(curvature + x * floor, slopes @ errors) for x in _DAMPINGS]
            costs, cost = np.square(self._errors(basis, np.array(tried))).sum(axis=1), np.square(errors).sum()
            if costs.min() < cost:
                weights = tried[costs.argmin()]
            if costs.min() > 0.9 * cost:
                break
        return weights, np.abs(weights) * np.sqrt(curvature.diagonal())

    def rounded_and_exact(self, basis: np.ndarray, weights: np.ndarray) -> Iterator[Change]:
        """People type round numbers, so those come first."""
        is_scale = basis[:, : basis.shape[1] // 2].any(axis=1)
        yield self.change((np.array([*map(_round, weights + is_scale)]) - is_scale) @ basis)
        yield self.change(weights @ basis)

    def _errors(self, basis: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._window.errors([[*self._base, self.change(row)] for row in weights @ basis])


def _round(number: float) -> float:
    short = float(f"{number:.2g}")
    options = [short, DEGREES, 1 / DEGREES, 1 / float(f"{1 / number:.2g}") if number else 0.0]
    return min(options, key=lambda option: abs(option - number))
