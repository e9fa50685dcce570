"""The metadata in mjlab's ONNX files: lists with commas, and lists within them with semicolons."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract.controller import JOINT_TERMS
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import left_to_user, note
from policyport.contract.settings import (
    DRIVEN_JOINTS,
    PERIOD,
    TERM_CLIPS,
    TERM_HISTORY,
    TERM_SCALES,
    TERM_SIZES,
    Setting,
)
from policyport.robots.formats.imported import OWN_FORMAT, Imported, input_term
from policyport.robots.formats.mjlab.config import Config, config_beside
from policyport.robots.formats.patterns import Articulation, Asset
from policyport.robots.formats.records import Entry, Joints, Numbers, Record

# By the names that mjlab's own tasks give them, with the functions that those tasks use.
_TERMS = {
    "base_lin_vel": ("linear_velocity", {"base_lin_vel", "builtin_sensor"}),
    "base_ang_vel": ("angular_velocity", {"base_ang_vel", "builtin_sensor"}),
    "projected_gravity": ("gravity", {"projected_gravity", "projected_gravity_from_sensor"}),
    "joint_pos": ("joint_position", {"joint_pos_rel"}),
    "joint_vel": ("joint_velocity", {"joint_vel_rel"}),
    "actions": ("last_action", {"last_action"}),
}
_SPEED_COMMANDS = (("twist",), ("base_velocity",))
_INPUT_SIZES = {"motion_anchor_pos_b": 3, "motion_anchor_ori_b": 6}
_TERM_OPTIONS: dict[str, tuple[Setting[Any], str]] = {
    "scale": (TERM_SCALES, "mjlab's own tasks scale only height_scan, by 0.2 from 1.2.0."),
    "clip": (TERM_CLIPS, "mjlab's own tasks clip only height_scan, to ±1 in 1.1.1."),
    "history_length": (TERM_HISTORY, "mjlab's own tasks have none."),
}


class _ByTerm(Entry):
    stored_as = list[Any]

    def each(self, count: int) -> list[Any]:
        if len(self.value) != count:
            raise self.place.error(f"has {len(self.value)} entries, but there are {count} terms")
        return list(self.value)


class Settings(Record, kw_only=True):
    harmless = ("body_names",)
    joint_names: Joints
    default_joint_pos: Numbers
    action_scale: Numbers
    observation_names: list[str]
    command_names: tuple[str, ...] = ()
    joint_stiffness: Numbers = Numbers()
    joint_damping: Numbers = Numbers()
    observation_terms_scale: _ByTerm = _ByTerm()
    observation_terms_clip: _ByTerm = _ByTerm()
    observation_terms_history_length: _ByTerm = _ByTerm()
    observation_terms_flatten_history_dim: tuple[float, ...] = ()


def as_lists(metadata: Mapping[str, str]) -> dict[str, Any]:
    def entry(text: str) -> Any:
        return text.split(";") if ";" in text else text.strip()

    return {key: [entry(x) for x in value.split(",")] for key, value in metadata.items() if value}


def translate(top: Settings, facts: Facts, file: Path) -> Imported:
    joints, names = top.joint_names.names(), top.observation_names
    if not all(top.observation_terms_flatten_history_dim):
        raise top.place.error("turns a term's flatten_history_dim off", OWN_FORMAT)
    robot, config = Articulation(joints), config_beside(file, names)
    if config:
        facts.found(PERIOD, period := config.period, "env.yaml")
    else:
        where = "mjlab's metadata lacks it. It is the task's simulation timestep times its `decimation`."
        period = facts.settle(PERIOD, where, 0.02)
    terms = [
        _term(name, top.command_names, robot, config) | {"scale": scale, "clip": clip, "history": history}
        for name, scale, clip, history in zip(names, *_term_options(top, config, facts), strict=True)
    ]
    driven = _driven(top, robot, config, facts)
    unknown = [term["name"] for term in terms if term.get("size") == 0]
    if unknown and not config and len(driven) < len(joints):
        # Such a task may also observe only some joints, which the size of a term would hide.
        facts.settle(TERM_SIZES, f"Give those of {', '.join(unknown)}, like {TERM_SIZES}.")
    data = {
        "period": period,
        "joint_names": joints,
        "default_position": top.default_joint_pos.each(len(joints)),
        "observation": terms,
        "action": _action(top, robot, driven, config),
    }
    text = "mjlab's metadata has three decimals."
    if not config:
        text += " It names each term but not its function, so they are read as those of mjlab's own tasks."
    found = Imported(data, findings=[note("mjlab-metadata", text)])
    if gains := _gains(top, driven):
        data |= gains
    else:
        job = "setting the PD gains from the task's actuators, since the metadata does not hold them"
        found.findings.append(left_to_user("pd-gains", job))
    return found


def _term_options(top: Settings, config: Config | None, facts: Facts) -> Iterator[list[Any]]:
    """Give each term's scale, then each one's clip, then each one's history."""
    names = top.observation_names
    for key, (setting, usually) in _TERM_OPTIONS.items():
        if written := getattr(top, f"observation_terms_{key}"):
            yield written.each(len(names))
        elif config:
            yield [getattr(term, key) for term in config.terms.values()]
        else:
            where = (
                "Before 1.5.1, mjlab's metadata has gains and action scales, but of the terms only their "
                f"names. Put the run's params/env.yaml beside it, or see the task's config. {usually}"
            )
            usual = "height_scan:0.2" if key == "scale" and "height_scan" in names else "none"
            given = facts.settle(setting, where, usual)
            if unknown := ", ".join(given.keys() - set(names)):
                raise InputError(f"--set {setting.name} names {unknown}. The terms are: {', '.join(names)}.")
            yield [np.squeeze(given[name]).tolist() if name in given else None for name in names]


def _driven(top: Settings, robot: Articulation, config: Config | None, facts: Facts) -> list[int]:
    """Find the joints of the action, which mjlab drives in the robot's order."""
    joints, scales = robot.names, len(top.action_scale.each())
    most = scales if scales > 1 else len(top.joint_stiffness.each()) or len(joints)
    # A pattern may match passive joints too, which mjlab passes over.
    matched = robot.find(config.action.actuator_names) if config else list(range(len(joints)))
    if len(matched) <= most and DRIVEN_JOINTS.name not in facts.given:
        return matched
    where = f"mjlab's metadata does not say which {most} of the joints are actuated: {', '.join(joints)}."
    driven = facts.settle(DRIVEN_JOINTS, where, possible=[joints[:most]])
    if len(driven) > most or not set(driven) <= set(joints):
        raise InputError(f"--set driven_joints={','.join(driven)} does not fit. {where}")
    return sorted(map(joints.index, driven))


def _action(top: Settings, robot: Articulation, driven: list[int], config: Config | None) -> dict[str, Any]:
    scales = top.action_scale.each()
    scale = scales[0] if len(scales) == 1 else top.action_scale.each(len(driven), "driven joints")
    action: dict[str, Any] = {"joints": driven, "scale": scale}
    if config and not config.action.use_default_offset:
        action["offset"] = robot.values(config.action.offset, driven, 0)
    if config and config.action.clip:
        action["target_limits"] = robot.values(config.action.clip, driven, (-math.inf, math.inf))
    return action


def _gains(top: Settings, driven: Sequence[int]) -> dict[str, list[float]]:
    """The metadata has a pair for each actuator, in the joints' order. A passive joint gets zeros."""
    joints, stiffness = range(len(top.joint_names.names())), top.joint_stiffness.each()
    damping = top.joint_damping.each(len(stiffness), "actuators")
    actuated = driven if len(stiffness) < len(joints) else joints
    # Where mjlab runs the PD loop itself, these are the gain and the bias of a plain motor.
    if not damping or len(stiffness) != len(actuated) or (1, 0) in zip(stiffness, damping, strict=True):
        return {}
    gains = {"stiffness": stiffness, "damping": damping}
    return {
        key: [x[actuated.index(at)] if at in actuated else 0 for at in joints] for key, x in gains.items()
    }


def _term(name: str, commands: tuple[str, ...], robot: Articulation, config: Config | None) -> dict[str, Any]:
    stated = config.terms[name] if config else None
    if name == "command" and (not stated or stated.function == "generated_commands"):
        if commands in _SPEED_COMMANDS:
            return {"name": "command"}
        if commands == ("motion",):
            return input_term("motion_command", 2 * len(robot.names))
    ours, functions = _TERMS.get(name, ("", ()))
    if not ours or (stated and (stated.function not in functions or stated.asset.name != "robot")):
        return input_term(name, _INPUT_SIZES.get(name, 0))
    if ours in JOINT_TERMS:
        return {"name": ours, "joints": robot.chosen_by(stated.asset if stated else Asset())}
    return {"name": ours}
