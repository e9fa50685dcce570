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
from policyport.contract.settings import DRIVEN_JOINTS, PERIOD, TERM_CLIPS, TERM_HISTORY, TERM_SCALES, Setting
from policyport.files.yaml_files import read_yaml
from policyport.robots.formats.imported import OWN_FORMAT, Imported, input_term
from policyport.robots.formats.records import Entry, Joints, Numbers, Place, Record, Seconds, read

# By the names that mjlab's own tasks give them.
_TERMS = {
    "base_lin_vel": "linear_velocity",
    "base_ang_vel": "angular_velocity",
    "projected_gravity": "gravity",
    "joint_pos": "joint_position",
    "joint_vel": "joint_velocity",
    "actions": "last_action",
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
    period, stated_terms = _config_beside(file, names)
    if period:
        facts.found(PERIOD, period, "env.yaml")
    else:
        where = "mjlab's metadata lacks it. It is the task's simulation timestep times its `decimation`."
        period = facts.settle(PERIOD, where, 0.02)
    terms = [
        _term(name, top.command_names, len(joints)) | {"scale": scale, "clip": clip, "history": history}
        for name, scale, clip, history in zip(names, *_term_options(top, stated_terms, facts), strict=True)
    ]
    driven, scale = _driven(top, facts), top.action_scale.each()
    for term in terms:
        if term["name"] in JOINT_TERMS:
            term["joints"] = joints
    data = {
        "period": period,
        "joint_names": joints,
        "default_position": top.default_joint_pos.each(len(joints)),
        "observation": terms,
        "action": {
            "joints": driven,
            "scale": scale[0] if len(scale) == 1 else top.action_scale.each(len(driven), "driven joints"),
        },
    }
    text = (
        "mjlab's metadata has three decimals, and names each term but not its function. The terms are read "
        "as those of mjlab's own tasks."
    )
    found = Imported(data, findings=[note("mjlab-metadata", text)])
    if gains := _gains(top, driven):
        data |= gains
    else:
        job = "setting the PD gains from the task's actuators, since the metadata does not hold them"
        found.findings.append(left_to_user("pd-gains", job))
    return found


def _config_beside(file: Path, names: Sequence[str]) -> tuple[float | None, list[Entry]]:
    """Read the period and the terms from the run's env.yaml, if there is one with these terms."""
    folder = file.absolute().parent
    path = (folder.parent if folder.name == "exported" else folder) / "params" / "env.yaml"
    config = Entry(read_yaml(path) if path.is_file() else None, Place(str(path)))
    terms = config.get("observations", "actor", "terms") or config.get("observations", "policy", "terms")
    if list(stated := Entry(terms, config.place.of("terms")).parts()) != list(names):
        return None, []
    steps = (config.get("decimation"), config.get("sim", "mujoco", "timestep"))
    period = math.prod(read(steps, tuple[Seconds, Seconds], config.place.of("decimation or timestep")))
    group = config.get("observations", "actor") or config.get("observations", "policy")
    of_the_group = {} if group.get("history_length") is None else {"history_length": group["history_length"]}
    return round(period, 12), [Entry(x.read_as(dict[str, Any]) | of_the_group) for x in stated.values()]


def _term_options(top: Settings, stated: Sequence[Entry], facts: Facts) -> Iterator[list[Any]]:
    """Give each term's scale, then each one's clip, then each one's history."""
    names = top.observation_names
    for key, (setting, usually) in _TERM_OPTIONS.items():
        if written := getattr(top, f"observation_terms_{key}"):
            yield written.each(len(names))
        elif stated:
            yield [term.get(key) for term in stated]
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


def _driven(top: Settings, facts: Facts) -> tuple[str, ...]:
    joints, scales = top.joint_names.names(), len(top.action_scale.each())
    count = scales if scales > 1 else len(top.joint_stiffness.each()) or len(joints)
    if count >= len(joints):
        return joints
    where = f"mjlab's metadata does not say which {count} of the joints are actuated: {', '.join(joints)}."
    driven = facts.settle(DRIVEN_JOINTS, where, possible=[joints[:count]])
    if len(driven) != count or not set(driven) <= set(joints):
        raise InputError(f"--set driven_joints={','.join(driven)} does not fit. {where}")
    return driven


def _gains(top: Settings, driven: Sequence[str]) -> dict[str, list[float]]:
    """The metadata has a pair for each actuator, in the joints' order. A passive joint gets zeros."""
    joints, stiffness = top.joint_names.names(), top.joint_stiffness.each()
    damping = top.joint_damping.each(len(stiffness), "actuators")
    actuated = [x for x in joints if x in driven] if len(stiffness) < len(joints) else joints
    # Where mjlab runs the PD loop itself, these are the gain and the bias of a plain motor.
    if not damping or len(stiffness) != len(actuated) or (1, 0) in zip(stiffness, damping, strict=True):
        return {}
    gains = {"stiffness": stiffness, "damping": damping}
    return {
        key: [x[actuated.index(name)] if name in actuated else 0 for name in joints]
        for key, x in gains.items()
    }


def _term(name: str, commands: tuple[str, ...], joints: int) -> dict[str, Any]:
    if name == "command" and commands in _SPEED_COMMANDS:
        return {"name": "command"}
    if name == "command" and commands == ("motion",):
        return input_term("motion_command", 2 * joints)
    return {"name": _TERMS[name]} if name in _TERMS else input_term(name, _INPUT_SIZES.get(name, 0))
