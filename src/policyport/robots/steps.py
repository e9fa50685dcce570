"""A robot's controller as graph ops. Its reference is `verification.plain_controller`, which shares none.

Each step works on all terms at once, as one vector, so that a controller costs little beside its network.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from policyport.contract.controller import Controller, Term
from policyport.contract.manifest import Stage
from policyport.contract.sections import LARGEST
from policyport.graph import stages
from policyport.graph.builder import Tensor, op

Tensors = dict[Any, Tensor]
_MOST_COUNTS = 2**23  # in a cycle; float32 adds two such whole numbers exactly
# Gravity in the base's frame, and the quaternion's squared length, from products of w, x, y and z.
_FACTORS = ([0, 1, 2, 3, 0, 1, 0, 2], [0, 1, 2, 3, 2, 3, 1, 3])
_GRAVITY = np.array(
    [
        [0, 0, 0, 0, 2, -2, 0, 0],
        [0, 0, 0, 0, 0, 0, -2, -2],
        [-1, 1, 1, -1, 0, 0, 0, 0],
        [1, 1, 1, 1, 0, 0, 0, 0],
    ],
    np.float32,
)


@dataclass(frozen=True)
class Terms:
    """From the sensors, with the last action among them, to one step's terms, joined."""

    controller: Controller

    @property
    def stage(self) -> Stage:
        return Stage("controller terms", self.controller.list_widths())

    def initial_state(self) -> dict[str, np.ndarray]:
        return {"phase": np.zeros(len(self._phases), np.float32)} if self._phases else {}

    def build(self, sensors: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        terms, values = self.controller.observation, {path[0]: x for path, x in sensors.items()}
        if limits := self.controller.command_limits:
            values["command"] = stages.clip(values["command"], *np.transpose(limits))
        values["gravity"], next_state = _gravity(values["orientation"]), {}
        if self._phases:
            values["phase"], next_state["phase"] = self._phase(state["phase"], values["command"])
        used = {term.name: values[term.name] for term in terms}
        starts = dict(
            zip(used, itertools.accumulate((x.shape[0] for x in used.values()), initial=0), strict=False)
        )
        places = np.concatenate([starts[term.name] + self._places_within(term) for term in terms])
        return self._conditioned(_picked(op("Concat", *used.values(), axis=1), places)), next_state

    @property
    def _phases(self) -> list[Term]:
        return list(dict.fromkeys(term for term in self.controller.observation if term.name == "phase"))

    def _places_within(self, term: Term) -> np.ndarray:
        if term.name == "phase":
            return self._phases.index(term) + np.array([0, len(self._phases)])
        return np.array(term.joints or range(term.size))

    def _phase(self, count: Tensor, command: Tensor) -> tuple[Tensor, Tensor]:
        """Count in whole numbers that wrap at the end of a cycle, so that no rounding builds up."""
        period, phases = self.controller.period, self._phases
        shares = [Fraction(period / term.cycle).limit_denominator(_MOST_COUNTS) % 1 for term in phases]
        step, whole = np.array([[x.numerator, x.denominator] for x in shares], np.float32).T
        ahead = [float(share * term.first_step % 1) for share, term in zip(shares, phases, strict=True)]
        angle = (count / whole + np.array(ahead)) * (2 * math.pi)
        waves = op("Concat", op("Sin", angle), op("Cos", angle), axis=1)
        if any(least := [term.still_below for term in phases] * 2):
            speed = op("Sqrt", op("ReduceSum", command * command, [1]))
            waves = op("Where", speed < np.array(least), np.float32(0), waves)
        advanced = count + step
        return waves, op("Where", advanced < whole, advanced, advanced - whole)

    def _conditioned(self, x: Tensor) -> Tensor:
        def each(value_of: Callable[[Term], Any]) -> np.ndarray:
            terms = self.controller.observation
            return np.concatenate([np.broadcast_to(value_of(term), term.size) for term in terms])

        before = each(lambda term: term.scale if term.scale_first else 1)
        after = each(lambda term: 1 if term.scale_first else term.scale)
        x = _scaled(x - each(lambda term: term.offset), before)
        if any(term.clip for term in self.controller.observation):
            low = each(lambda term: term.clip[0] if term.clip else -LARGEST)
            x = stages.clip(x, low, each(lambda term: term.clip[1] if term.clip else LARGEST))
        return _scaled(x, after)


@dataclass(frozen=True)
class History:
    """From one step's terms to what the network takes, with the earlier steps as state, the newest first."""

    controller: Controller

    @property
    def depth(self) -> int:
        return max(age for term in self.controller.observation for age in term.history)

    @property
    def stage(self) -> Stage:
        fill = "zeros" if self.controller.history_fill == "zeros" else "the first reading"
        return Stage(
            "history", f"{self.depth + 1} steps by {self.controller.history_layout}, starting as {fill}"
        )

    def initial_state(self) -> dict[str, np.ndarray]:
        if not self.depth:
            return {}
        state = {
            "history": np.zeros((self.depth, sum(x.size for x in self.controller.observation)), np.float32)
        }
        return state | {"history_filled": np.zeros(1, np.float32)} if self._repeats_first else state

    def build(self, frame: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        if not self.depth:
            return frame, {}
        (width,), earlier, next_state = frame.shape, state["history"], {}
        if self._repeats_first:
            earlier = op(
                "Where", state["history_filled"].reshape((1, 1)) > 0, earlier, frame.reshape((1, width))
            )
            next_state["history_filled"] = op("Max", state["history_filled"], np.float32(1))
        frames = op("Concat", frame, earlier.reshape((self.depth * width,)), axis=1)
        next_state["history"] = stages.window(frames, 1, 0, self.depth * width)
        return _picked(frames, self._places(width)), next_state

    @property
    def _repeats_first(self) -> bool:
        return self.controller.history_fill == "first"

    def _places(self, width: int) -> np.ndarray:
        terms = self.controller.observation
        inputs, starts = [term.input for term in terms], np.cumsum([0, *(term.size for term in terms)])
        copies = [(index, copy) for index, term in enumerate(terms) for copy in range(len(term.history))]
        if self.controller.history_layout == "time":
            copies.sort(key=lambda pair: (inputs.index(inputs[pair[0]]), pair[1]))
        return np.concatenate(
            [terms[i].history[copy] * width + starts[i] + np.arange(terms[i].size) for i, copy in copies]
        )


@dataclass(frozen=True)
class JointTargets:
    """From the network's action to each joint's target, in the robot's order."""

    controller: Controller

    @property
    def stage(self) -> Stage:
        wheels = len(self.controller.wheels)
        return Stage(
            "joint targets", f"{self.controller.joint_count - wheels} positions, {wheels} velocities"
        )

    def clipped(self, action: Tensor) -> Tensor:
        """Give the action as it is remembered."""
        limits = self.controller.action.clip
        return stages.clip(action, *np.transpose(limits)) if limits else action

    def build(self, clipped: Tensor) -> Tensor:
        controller, action = self.controller, self.controller.action
        targets = _scaled(clipped, np.array(action.scale)) + np.array(action.offset)
        if action.target_limits:
            targets = stages.clip(targets, *np.transpose(action.target_limits))
        joints = range(controller.joint_count)
        targets = _picked(
            targets, np.array([action.joints.index(x) if x in action.joints else 0 for x in joints])
        )
        if len(action.joints) == len(joints):
            return targets
        resting = np.where(np.isin(joints, controller.wheels), 0, controller.default_position)
        return op("Where", np.isin(joints, action.joints), targets, resting.astype(np.float32))


def _gravity(quaternion: Tensor) -> Tensor:
    """A quaternion of any length stands for its rotation. Zeros, as from an idle sensor, give zeros."""
    left, right = (_picked(quaternion, np.array(places)) for places in _FACTORS)
    sums = op("MatMul", left * right, _GRAVITY.T)
    return stages.window(sums, 1, 0, 3) / op("Max", stages.window(sums, 1, 3, 4), np.float32(1e-6))


def _picked(x: Tensor, places: np.ndarray) -> Tensor:
    return x if np.array_equal(places, np.arange(x.shape[0])) else op("Gather", x, places, axis=1)


def _scaled(x: Tensor, scale: np.ndarray) -> Tensor:
    return x if (scale == 1).all() else x * scale
