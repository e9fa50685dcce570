"""A robot's controller as a step. Its original is `robots.reference`, which shares no code with it.

It works on all terms at once, as one vector, so that a controller costs little beside its network.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.controller import LARGEST, WANTED, Controller, Term
from policyport.contract.errors import InputError
from policyport.contract.manifest import Stage
from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import Box, KeyPath, Space
from policyport.graph import stages
from policyport.graph.builder import Tensor, op
from policyport.robots import reference
from policyport.steps.base import Memory, State, Step, Tree
from policyport.steps.history import History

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
class ControllerStep(Step):
    """Takes the sensors to what the network observes, and the network's action to each joint's target."""

    controller: Controller
    network_space: Space

    @property
    def stages_in(self) -> Sequence[Stage]:
        controller, length = self.controller, self._history.length
        fill = "zeros" if controller.history_fill == "zeros" else "the first reading"
        terms = Stage("controller terms", controller.list_widths())
        history = Stage("history", f"{length} steps by {controller.history_layout}, starting as {fill}")
        return [terms, history] if length > 1 else [terms]

    @property
    def stages_out(self) -> Sequence[Stage]:
        wheels = len(self.controller.wheels)
        targets = Stage(
            "joint targets", f"{self.controller.joint_count - wheels} positions, {wheels} velocities"
        )
        if most := self.controller.action.max_target_change:
            return [Stage("rate limit", f"of the targets, from {min(most):g} in a step"), targets]
        return [targets]

    @property
    def extra_outputs(self) -> Sequence[str]:
        return [WANTED] if self.controller.action.max_target_change else []

    @property
    def usual_observations(self) -> Mapping[KeyPath, InputStatistics]:
        return reference.usual_readings(self.controller)

    @property
    def episode_length(self) -> int:
        return self._history.episode_length

    def observation_space(self, outer: Space) -> Space:
        return self.network_space

    def action_space(self, inner: Space) -> Space:
        count = len(self.controller.action.joints)
        if not isinstance(inner, Box) or inner.dtype != "float32" or inner.low.size != count:
            raise InputError(
                f"The controller drives {count} joints, but the network gives {spaces.describe(inner)}. Pass "
                "the settings that belong to this network. Of several outputs, choose one with --set action=."
            )
        return self.controller.action_space

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        terms, state = self.controller.observation, {}
        if any(term.name == "last_action" for term in terms):
            state["last_action"] = np.zeros(len(self.controller.action.joints), np.float32)
        if most := self.controller.action.max_target_change:
            state["last_target"] = np.zeros(len(most), np.float32)  # less the resting one
        if self._phases:
            state["phase"] = np.zeros(len(self._phases), np.float32)
        state |= self._history.initial_state(spaces.box((sum(term.size for term in terms),)))
        if self._history.started:
            state["history_filled"] = np.zeros(1, np.float32)
        return state

    def observe(self, observation: Tree, state: State) -> Tree:
        terms = self._terms(observation, state)
        (width,), history = terms.shape, self._history
        readings = history.observe(terms, state).reshape((history.length * width,))
        seen, parts, start = _picked(readings, self._places(width)), {}, 0
        for path, leaf in spaces.leaves(self.network_space).items():
            stop = start + leaf.low.size
            part = seen if leaf.low.size == seen.shape[0] else stages.window(seen, 1, start, stop)
            parts[path], start = part.reshape(leaf.shape).astype(leaf.dtype), stop
        return spaces.nest(self.network_space, parts)

    def act(self, action: Tensor, state: State) -> Tensor:
        action, limits = action.reshape((len(self.controller.action.joints),)), self.controller.action.clip
        state["last_action"] = stages.clip(action, *np.transpose(limits)) if limits else action
        return self._targets(state["last_action"], state)

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        return reference.observe(self.controller, self.network_space, observation, memory, memory.taken)

    def original_act(self, action: Tree, memory: Memory) -> Tree:
        return reference.act(self.controller, action, memory)

    @property
    def _history(self) -> History:
        length = 1 + max(age for term in self.controller.observation for age in term.history)
        repeats_first = length > 1 and self.controller.history_fill == "first"
        started = (lambda state: state.raise_flag("history_filled")) if repeats_first else None
        return History(name="history", length=length, started=started, newest_first=True)

    def _terms(self, sensors: Mapping[str, Tensor], state: State) -> Tensor:
        """Compute one step's terms, joined."""
        terms, values = self.controller.observation, {**state, **sensors}
        if limits := self.controller.command_limits:
            values["command"] = stages.clip(values["command"], *np.transpose(limits))
        values["gravity"] = _gravity(values["orientation"])
        if self._phases:
            values["phase"], state["phase"] = self._phase(state["phase"], values["command"])
        used = {term.name: values[term.name] for term in terms}
        starts = dict(zip(used, np.cumsum([0, *(x.shape[0] for x in used.values())]), strict=False))
        places = np.concatenate([starts[term.name] + self._places_within(term) for term in terms])
        return self._conditioned(_picked(op("Concat", *used.values(), axis=1), places))

    @property
    def _phases(self) -> list[Term]:
        return list(dict.fromkeys(term for term in self.controller.observation if term.name == "phase"))

    @property
    def _legs(self) -> list[tuple[Term, float]]:
        return [(term, leg) for term in self._phases for leg in term.legs]

    def _places_within(self, term: Term) -> np.ndarray:
        if term.name != "phase":
            return np.array(term.joints or range(term.size))
        sines = np.flatnonzero([phase == term for phase, _ in self._legs])
        cosines = sines + len(self._legs)
        return np.concatenate([cosines, sines] if term.cos_first else [sines, cosines])

    def _phase(self, count: Tensor, command: Tensor) -> tuple[Tensor, Tensor]:
        """Count in whole numbers that wrap at the end of a cycle, so that no rounding builds up."""
        period, phases, legs = self.controller.period, self._phases, self._legs
        shares = {term: term.advance(period) for term in phases}
        step, whole = np.array([[x.numerator, x.denominator] for x in shares.values()], np.float32).T
        ahead = np.array([(float(shares[term] * term.first_step % 1) + leg) % 1 for term, leg in legs])
        of_each_leg = _picked(count / whole, np.array([phases.index(term) for term, _ in legs]))
        angle = (of_each_leg + ahead) * (2 * math.pi)
        waves = op("Concat", op("Sin", angle), op("Cos", angle), axis=1)
        if any(least := [term.still_below for term, _ in legs] * 2):
            speed = op("Sqrt", op("ReduceSum", command * command, [1]))
            at_rest = [_at_rest(term, wave) for wave in (math.sin, math.cos) for term, _ in legs]
            waves = op("Where", speed < np.array(least), np.array(at_rest, np.float32), waves)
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

    def _places(self, width: int) -> np.ndarray:
        """Say where each number that the network takes lies among the readings, the newest first."""
        terms = self.controller.observation
        inputs, starts = [term.input for term in terms], np.cumsum([0, *(term.size for term in terms)])
        copies = [(index, copy) for index, term in enumerate(terms) for copy in range(len(term.history))]
        if self.controller.history_layout == "time":
            copies.sort(key=lambda pair: (inputs.index(inputs[pair[0]]), pair[1]))
        return np.concatenate(
            [terms[i].history[copy] * width + starts[i] + np.arange(terms[i].size) for i, copy in copies]
        )

    def _targets(self, clipped: Tensor, state: State) -> Tensor:
        controller, action = self.controller, self.controller.action
        targets = _scaled(clipped, np.array(action.scale)) + np.array(action.offset)
        if action.target_limits:
            targets = stages.clip(targets, *np.transpose(action.target_limits))
        if action.max_target_change:
            state[WANTED] = self._of_every_joint(targets)
            resting, most = (
                controller.resting_targets[list(action.joints)],
                np.array(action.max_target_change),
            )
            # A pose that lies outside the limits is no reason to send a target there.
            resting = resting.clip(*np.transpose(action.target_limits or [(-LARGEST, LARGEST)]))
            last = state["last_target"] + resting
            targets = op("Min", op("Max", targets, last - most), last + most)
            state["last_target"] = targets - resting
        return self._of_every_joint(targets)

    def _of_every_joint(self, targets: Tensor) -> Tensor:
        controller, action = self.controller, self.controller.action
        joints = range(controller.joint_count)
        targets = _picked(
            targets, np.array([action.joints.index(x) if x in action.joints else 0 for x in joints])
        )
        if len(action.joints) == len(joints):
            return targets
        return op("Where", np.isin(joints, action.joints), targets, controller.resting_targets.astype("f4"))


def _at_rest(phase: Term, wave: Callable[[float], float]) -> float:
    return 0.0 if phase.still_at is None else wave(2 * math.pi * phase.still_at)


def _gravity(quaternion: Tensor) -> Tensor:
    """A quaternion of any length stands for its rotation. Zeros, as from an idle sensor, give zeros."""
    left, right = (_picked(quaternion, np.array(places)) for places in _FACTORS)
    sums = op("MatMul", left * right, _GRAVITY.T)
    return stages.window(sums, 1, 0, 3) / op("Max", stages.window(sums, 1, 3, 4), np.float32(1e-6))


def _picked(x: Tensor, places: np.ndarray) -> Tensor:
    return x if np.array_equal(places, np.arange(x.shape[0])) else op("Gather", x, places, axis=1)


def _scaled(x: Tensor, scale: np.ndarray) -> Tensor:
    return x if (scale == 1).all() else x * scale
