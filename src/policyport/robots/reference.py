"""A robot's controller in plain numpy, as a deployment program would write it: the graph's reference."""

import math
from typing import Any

import numpy as np

from policyport.contract.controller import WANTED, Controller, Ranges, Term
from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import KeyPath, Space, leaves, nest

_DOWN = np.array([0.0, 0.0, -1.0])


def observe(
    controller: Controller, space: Space, observation: Any, memory: dict[str, Any], taken: Any
) -> Any:
    """Give what a network that observes `space` takes. `memory` is empty as an episode starts."""
    steps, last_action = memory.get("steps", 0), memory.get("action", np.zeros(len(controller.action.joints)))
    if taken is not None:  # else rounding would grow through the last action, with no robot to damp it
        last_action = last_action + controller.action_behind(taken - memory["targets"])
    sensors = {name: row[0].astype(float) for name, row in observation.items()} | {"last_action": last_action}
    now = [_conditioned(term, _value(term, controller, sensors, steps)) for term in controller.observation]
    depth = max(max(term.history) for term in controller.observation)
    filler = now if controller.history_fill == "first" else [np.zeros_like(value) for value in now]
    readings = [now, *memory.get("readings", [filler] * depth)]  # the newest first
    memory.update(steps=steps + 1, readings=readings[:depth])
    return _network_input(controller, readings, space)


def act(controller: Controller, action: Any, memory: dict[str, Any]) -> np.ndarray:
    memory["action"] = _within(np.ravel(action).astype(float), controller.action.clip)
    targets = _targets(controller, memory["action"])
    if most := controller.action.max_target_change:
        memory[WANTED], joints = targets[np.newaxis].copy(), list(controller.action.joints)
        resting = _within(controller.resting_targets[joints], controller.action.target_limits)
        last = memory["targets"][joints] if "targets" in memory else resting
        targets[joints] = last + np.clip(targets[joints] - last, np.negative(most), most)
    memory["targets"] = targets
    return memory["targets"][np.newaxis]


def usual_readings(controller: Controller) -> dict[KeyPath, InputStatistics]:
    """Say where the sensors of a walking robot lie, so that made-up ones tilt and move as it does."""
    return {
        ("orientation",): InputStatistics.of([1, 0, 0, 0], [0.3, 0.1, 0.1, 0.5]),
        ("angular_velocity",): InputStatistics.of(np.zeros(3), 0.7),
        ("joint_position",): InputStatistics.of(controller.default_position, 0.15),
        ("joint_velocity",): InputStatistics.of(np.zeros(controller.joint_count), 1.5),
        ("command",): InputStatistics.of(np.zeros(3), 0.6),
    }


def _value(term: Term, controller: Controller, sensors: dict[str, np.ndarray], steps: int) -> np.ndarray:
    command = _within(sensors["command"], controller.command_limits)
    if term.name == "gravity":
        return _in_base_frame(_DOWN, sensors["orientation"])
    if term.name == "phase":
        return _phase(term, (steps + term.first_step) * controller.period, command)
    values = command if term.name == "command" else sensors[term.name]
    return values[list(term.joints)] if term.joints else values


def _phase(term: Term, seconds: float, command: np.ndarray) -> np.ndarray:
    shares = (seconds % term.cycle) / term.cycle + np.array(term.legs)
    if np.linalg.norm(command).astype(np.float32) < np.float32(term.still_below):
        if term.still_at is None:
            return np.zeros(term.size)
        shares = np.full_like(shares, term.still_at)
    sin, cos = np.sin(2 * np.pi * shares), np.cos(2 * np.pi * shares)
    return np.concatenate([cos, sin] if term.cos_first else [sin, cos])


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
    targets = controller.resting_targets
    driven = action * controller.action.scale + controller.action.offset
    targets[list(controller.action.joints)] = _within(driven, controller.action.target_limits)
    return targets


def _within(values: np.ndarray, limits: Ranges | None) -> np.ndarray:
    return values if limits is None else np.clip(values, *np.transpose(limits))
