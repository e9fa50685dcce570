"""The usual mistakes in the code around a policy, the simplest first."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from policyport.contract.controller import JOINT_TERMS
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.field.changes import DEGREES, Change
from policyport.field.log import ACTION, Log

LONGEST_DELAY = 5
_UNITS = (-1.0, DEGREES, 1 / DEGREES)
_FACTORS = (2, 4, 10, 20, 100, 255, 1000, 2 * np.pi, 9.81)  # and one over each
_MOST_SINGLY, _MOST_IN_PAIRS = 512, 64  # elements of a tensor, for which each one, or each two, are tried
_MOST_LIMBS = 4


@dataclass(frozen=True)
class Mistakes:
    manifest: Manifest
    log: Log

    @cached_property
    def groups(self) -> list[tuple[str, ...]]:
        """List the tensors of floats, and those that go wrong together: all that a robot has by joint."""
        signature = self.manifest.signature
        floats = [x.name for x in signature.having(Role.OBSERVATION) if x.dtype == "float32"]
        is_continuous = all(x.dtype == "float32" for x in signature.having(Role.ACTION))
        joints = tuple(x.name for x in signature.inputs if self.manifest.sensor_of(x) in JOINT_TERMS)
        together = [joints, (*joints, ACTION)] if joints else []
        return [*((name,) for name in floats), *([(ACTION,)] if is_continuous else []), *together]

    def size(self, group: tuple[str, ...]) -> int:
        return int(self.log.values[group[0]].shape[1])

    def centre(self, name: str) -> np.ndarray:
        """Give the point about which a tensor is usually scaled: a robot's default pose, or zero."""
        controller, spec = (
            self.manifest.own_controller,
            next((x for x in self.manifest.signature.inputs if x.name == name), None),
        )
        if controller and (spec is None or self.manifest.sensor_of(spec) == "joint_position"):
            return controller.resting_targets
        return np.zeros(self.size((name,)))

    def of_whole_tensors(self) -> Iterator[Change]:
        observed = tuple(x.name for x in self.manifest.signature.having(Role.OBSERVATION))
        sensed = tuple(
            x.name for x in self.manifest.signature.inputs if x.name in observed and x.path != ("command",)
        )
        for delay in (*range(1, LONGEST_DELAY + 1), -1):
            yield Change((ACTION,), delay=-delay)
            for group in dict.fromkeys([*((x,) for x in observed), *self.groups, sensed, observed]):
                if group and ACTION not in group:
                    yield Change(group, delay=delay)
        for group in self.groups:
            for factor in (
                (*_UNITS, *_FACTORS, *(1 / x for x in _FACTORS), 0) if ACTION not in group[1:] else (-1,)
            ):
                yield Change(group, factor)
            if len(group) == 1 and (centre := self.centre(group[0])).any():
                yield from (Change(group, offset=sign * centre) for sign in (1, -1))
                yield from (Change(group, x, (1 - x) * centre) for x in (-1, 2, 4, 0.5, 0.25))
            yield from (Change(group, order=order) for order in self._orders(group))
        for spec in self.manifest.signature.having(Role.OBSERVATION):
            if len(spec.shape) == 3 and 3 in spec.shape:  # blue, green, red
                places = np.arange(self.size((spec.name,))).reshape(spec.shape)
                yield Change((spec.name,), order=np.flip(places, spec.shape.index(3)).ravel())

    def of_some_elements(self) -> Iterator[Change]:
        for group in self.groups:
            size = self.size(group)
            spans = [(at, at + 1) for at in range(size) if 1 < size <= _MOST_SINGLY]
            if len(group) == 1 and size <= _MOST_IN_PAIRS and (size <= 4 or not self.manifest.own_controller):
                runs = itertools.combinations(range(size + 1), 2)  # as the angles in one vector of readings
                spans += sorted((x for x in runs if 1 < x[1] - x[0] < size), key=lambda x: x[1] - x[0])
            for (start, stop), factor in itertools.product(spans, _UNITS if len(group) == 1 else (-1.0,)):
                yield Change(
                    group, np.where((start <= np.arange(size)) & (np.arange(size) < stop), factor, 1)
                )
            yield from (Change(group, order=order) for order in swaps(np.arange(size)))

    def _orders(self, group: tuple[str, ...]) -> list[np.ndarray]:
        """List other orders: as the settings' own, backwards, turned, with limbs swapped, or limb by limb."""
        size, controller = self.size(group), self.manifest.own_controller
        if size > _MOST_SINGLY:
            return []
        plain = np.arange(size)
        named = (
            [controller.action.joints, controller.motors, np.argsort(controller.joint_labels)]
            if controller
            else []
        )
        orders = [np.array(x) for x in named if x is not None and sorted(x) == plain.tolist()]
        orders += [*map(np.argsort, orders), *(np.roll(plain, by) for by in (1, -1)), plain[::-1]]
        for limbs in (plain.reshape(count, -1) for count in range(2, size + 1) if size % count == 0):
            swapped = itertools.permutations(limbs) if len(limbs) <= _MOST_LIMBS else []
            orders += [limbs.T.ravel(), *map(np.concatenate, swapped)]
        return [np.array(x) for x in dict.fromkeys(map(tuple, orders)) if x != tuple(plain)]


def swaps(order: np.ndarray) -> Iterator[np.ndarray]:
    for first, second in itertools.combinations(range(len(order)), 2) if len(order) <= _MOST_IN_PAIRS else ():
        swapped = order.copy()
        swapped[[first, second]] = order[[second, first]]
        yield swapped
