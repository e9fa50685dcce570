"""Choosing each layer's precision by its effect on the action, from the smallest plan up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.precision import FLOAT16, FLOAT32, INT8, INT8_WEIGHTS
from policyport.contract.trace import Arrays
from policyport.graph.precision import calibration
from policyport.graph.precision.layers import (
    StoredLayer,
    WeightLayer,
    find_layers,
    precisions_for,
    store,
    with_stored,
)
from policyport.graph.program import Program

# Sizes are shares of float32's. These leave room for biases and a file's own tables, below 0.40 and 0.55.
AIMED_SIZE = {INT8: 0.34, FLOAT16: 0.52}
_LARGEST_SIZE = 0.75  # a larger file is not worth its loss
_SENSITIVE = 4  # a layer whose share of the error is this many times its share of the cost starts higher
_NEGLIGIBLE = 0.002  # an effect of all layers together at which none counts as sensitive
_WORTH_A_TRIAL = 0.85  # of the last plan's effect
# Where no action differed, the lower precision is still the likelier culprit.
_LEAST_EFFECT = {INT8: 1e-4, INT8_WEIGHTS: 4e-5, FLOAT16: 1e-5, FLOAT32: 0.0}
_WORST_ERROR = 1e3  # stands for NaN and infinity, so that effects can be compared
# For calibrating and for measuring effects: the multiplications to spend, within the fewest and most steps.
_CALIBRATING, _MEASURING = (3e11, 4, 8192), (1e9, 64, 2048)
# Where measuring every layer would cost more than this, it waits until a plan fails, and takes fewer steps.
_COSTLY, _COSTLY_STEPS = 1e11, 16

# Given exact and rounded actions: each step's largest continuous error, and whether a discrete one differs.
Compare = Callable[[Arrays, Arrays], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class PrecisionPlan:
    program: Program
    name: str  # the precision that most of the weights have
    layers: dict[str, str]  # the precision of each
    effects: dict[str, float]  # of each alone: the actions' root mean square error, or the share that differ
    size: float


class PrecisionPlanner:
    def __init__(
        self, one_row: Program, actions: Sequence[str], compare: Compare, lowest: str, steps: Arrays
    ) -> None:
        """Calibrate on `steps`: real inputs with their state, in random order. `actions` names outputs."""
        self._program, self._action_names, self._compare, self._lowest = one_row, actions, compare, lowest
        layers = find_layers(one_row)
        if not layers:
            raise InputError(
                "This policy has no layer of weights to store in fewer bits. Leave out --precision."
            )
        self._multiplications = max(sum(layer.multiplications for layer in layers), 1)
        self._float32_bytes = sum(layer.array.nbytes for layer in layers)
        steps_each = self._affordable(*_MEASURING)
        self._is_costly = len(layers) * steps_each * self._multiplications > _COSTLY
        held_out = min(_COSTLY_STEPS if self._is_costly else steps_each, calibration.count(steps) // 4)
        self._held_out = {name: array[:held_out] for name, array in steps.items()}
        most = self._affordable(*_CALIBRATING)
        seen = calibration.with_mixtures({name: x[held_out:][:most] for name, x in steps.items()}, most)
        self._inputs = inputs = calibration.layer_inputs(one_row, layers, seen)
        # Each layer's present precision comes first, and then those that it can be raised to.
        self._precisions = {layer: precisions_for(layer, lowest, layer in inputs) for layer in layers}
        self._stored = {x: store(x, self._precisions[x][0], inputs.get(x)) for x in layers}
        self._effects: dict[WeightLayer, float] = {}

    def plans(self) -> Iterator[PrecisionPlan]:
        """Yield the smallest sensible plan, and then ones with about half the error of the one before."""
        if self._is_costly:
            yield self._plan()
        self._effects = {layer: self._measure(layer) for layer in self._stored}
        aimed, tried = AIMED_SIZE[self._lowest], self._effect
        while self._effect > _NEGLIGIBLE and (layer := self._worst(aimed)) and self._gain(layer) > _SENSITIVE:
            self._raise(layer)
        if not self._is_costly or self._effect < tried:
            yield self._plan()
        tried = self._effect
        for most_size in (aimed, _LARGEST_SIZE):
            while layer := self._worst(most_size):
                self._raise(layer)
                is_last = self._worst(most_size) is None
                if self._effect < tried * (_WORTH_A_TRIAL if is_last else 0.5):
                    yield self._plan()
                    tried = self._effect

    @cached_property
    def _exact(self) -> Arrays:
        return self._actions({})

    @property
    def _effect(self) -> float:
        return math.hypot(*self._effects.values())

    @property
    def _size(self) -> float:
        return sum(layer.bytes_in(x.precision) for layer, x in self._stored.items()) / self._float32_bytes

    def _worst(self, most_size: float) -> WeightLayer | None:
        """Find the layer that is best to raise, of those for which there is room."""
        room = most_size - self._size
        raisable = [x for x, left in self._precisions.items() if len(left) > 1 and self._growth(x) <= room]
        return max(raisable, key=self._gain, default=None)

    def _growth(self, layer: WeightLayer) -> float:
        present, higher, *_ = self._precisions[layer]
        return (layer.bytes_in(higher) - layer.bytes_in(present)) / self._float32_bytes

    def _gain(self, layer: WeightLayer) -> float:
        """Divide the layer's share of the squared error by its share of the weights or multiplications."""
        cost = max(layer.array.nbytes / self._float32_bytes, layer.multiplications / self._multiplications)
        return (self._effects[layer] / self._effect) ** 2 / cost

    def _raise(self, layer: WeightLayer) -> None:
        del self._precisions[layer][0]
        self._stored[layer] = store(layer, self._precisions[layer][0], self._inputs.get(layer))
        self._effects[layer] = self._measure(layer)

    def _measure(self, layer: WeightLayer) -> float:
        stored = self._stored[layer]
        if stored.precision == FLOAT32:
            return 0.0
        errors, differs = self._compare(self._exact, self._actions({layer: stored}))
        typical = math.sqrt(np.mean(np.square(errors.clip(max=_WORST_ERROR))))
        return max(typical, float(differs.mean()), _LEAST_EFFECT[stored.precision])

    def _actions(self, chosen: Mapping[WeightLayer, StoredLayer]) -> Arrays:
        program = with_stored(self._program, chosen, simulated=True)
        actions = {name: program.outputs[name] for name in self._action_names}
        return calibration.run(Program(program.inputs, actions), self._held_out)

    def _plan(self) -> PrecisionPlan:
        return PrecisionPlan(
            with_stored(self._program, self._stored),
            self._name(),
            {layer.name: stored.precision for layer, stored in self._stored.items()},
            {layer.name: effect for layer, effect in self._effects.items()},
            self._size,
        )

    def _name(self) -> str:
        for name, lower in ((INT8, (INT8, INT8_WEIGHTS)), (FLOAT16, (INT8, INT8_WEIGHTS, FLOAT16))):
            held = sum(layer.array.nbytes for layer, x in self._stored.items() if x.precision in lower)
            if 2 * held >= self._float32_bytes:
                return name
        return "mixed precision"

    def _affordable(self, multiplications: float, fewest: int, most: int) -> int:
        return int(np.clip(multiplications / self._multiplications, fewest, most))
