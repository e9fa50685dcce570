"""A robot's controller in plain numpy, as a deployment program would write it: the graph's reference."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyport.contract.controller import Controller, Term
from policyport.contract.reference import InputStatistics, Reference, ReferenceInput, ReferenceOutput
from policyport.contract.sections import Ranges
from policyport.contract.spaces import Space, leaves, nest

_DOWN = np.array([0.0, 0.0, -1.0])


@dataclass(frozen=True)
class _Memory:
    steps: int
    last_action: np.ndarray
    readings: list[list[np.ndarray]]  # of each term, at each earlier step, the newest first
    network: Any
    targets: Any = None


def with_controller(controller: Controller, network: Reference, space: Space) -> Reference:
    """Put `controller` around `network`, which observes `space`."""
    depth = max(max(term.history) for term in controller.observation)

    def act(query: ReferenceInput) -> ReferenceOutput:
        memory = query.state or _Memory(0, np.zeros(len(controller.action.joints)), [], None)
        if (
            query.taken is not None
        ):  # else rounding would grow through the last action, with no robot to damp it
            rounding = controller.action_behind(query.taken - memory.targets)
            memory = replace(memory, last_action=memory.last_action + rounding)
        sensors = {name: row[0].astype(float) for name, row in query.observation.items()}
        now = [
            _conditioned(term, _value(term, controller, sensors, memory)) for term in controller.observation
        ]
        filler = now if controller.history_fill == "first" else [np.zeros_like(value) for value in now]
        readings = [now, *(memory.readings or [filler] * depth)]
        seen = _network_input(controller, readings, space)
        output = network(replace(query, observation=seen, state=memory.network))
        action = _within(np.ravel(output.action).astype(float), controller.action.clip)
        targets = _targets(controller, action)
        after = _Memory(memory.steps + 1, action, readings[:depth], output.state, targets)
        return replace(output, action=targets[np.newaxis], state=after)

    return act


def usual_readings(controller: Controller) -> dict[str, InputStatistics]:
    """Say where the sensors of a walking robot lie, so that made-up ones tilt and move as it does."""
    return {
        "orientation": InputStatistics.of([1, 0, 0, 0], [0.3, 0.1, 0.1, 0.5]),
        "angular_velocity": InputStatistics.of(np.zeros(3), 0.7),
        "joint_position": InputStatistics.of(controller.default_position, 0.15),
        "joint_velocity": InputStatistics.of(np.zeros(controller.joint_count), 1.5),
        "command": InputStatistics.of(np.zeros(3), 0.6),
    }


def _value(term: Term, controller: Controller, sensors: dict[str, np.ndarray], memory: _Memory) -> np.ndarray:
    command = _within(sensors["command"], controller.command_limits)
    if term.name == "gravity":
        return _in_base_frame(_DOWN, sensors["orientation"])
    if term.name == "phase":
        seconds = (memory.steps + term.first_step) * controller.period
        angle = 2 * np.pi * (seconds % term.cycle) / term.cycle
        is_still = np.linalg.norm(command).astype(np.float32) < np.float32(term.still_below)
        return np.zeros(2) if is_still else np.array([np.sin(angle), np.cos(angle)])
    values = {**sensors, "command": command, "last_action": memory.last_action}[term.name]
    return values[list(term.joints)] if term.joints else values


def _in_base_frame(vector: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    unit = quaternion / max(np.linalg.norm(quaternion), 1e-3)
    w, axis = unit[0], unit[1:]
    return (w * w - axis @ axis) * vector + 2 * (axis @ vector) * axis - 2 * w * np.cross(axis, vector)


def _conditioned(term: Term, value: np.ndarray) -> np.ndarray:
    low, high = term.clip or (-np.inf, np.inf)
    if term.scale_first:
        return np.clip((value - term.offset) * term.scale, low, high)
    return np.clip(value - term.offset, low, high) * term.scale


def _network_input(controller: Controller, readings: list[list[np.ndarray]], space: Space) -> Any:
    parts = []
    for name in dict.fromkeys(term.input for term in controller.observation):
        terms = {index: term for index, term in enumerate(controller.observation) if term.input == name}
        if controller.history_layout == "time":
            parts += [readings[age][index] for age in next(iter(terms.values())).history for index in terms]
        else:
            parts += [readings[age][index] for index, term in terms.items() for age in term.history]
    joined, inputs = np.concatenate(parts), {}
    for path, leaf in leaves(space).items():
        own, joined = np.split(joined, [math.prod(leaf.shape)])
        inputs[path] = own.reshape(1, *leaf.shape).astype(leaf.dtype)
    return nest(space, inputs)


def _targets(controller: Controller, action: np.ndarray) -> np.ndarray:
    targets = np.array(controller.default_position)
    targets[list(controller.wheels)] = 0
    driven = action * controller.action.scale + controller.action.offset
    targets[list(controller.action.joints)] = _within(driven, controller.action.target_limits)
    return targets


def _within(values: np.ndarray, limits: Ranges | None) -> np.ndarray:
    return (
        values
        if limits is None
        else np.array([np.clip(x, *pair) for x, pair in zip(values, limits, strict=True)])
    )
