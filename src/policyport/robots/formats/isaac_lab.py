"""Isaac Lab's IO descriptors. The robot's order of joints is the articulation's."""

import collections
import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from policyport.contract.records import Length
from policyport.robots.formats.imported import (
    Imported,
    JoinedActions,
    JointAction,
    input_term,
    require_joint_action,
)
from policyport.robots.formats.records import Count, Entry, Joints, Limits, Numbers, Record, Seconds, read

_STOCK = re.compile(r"(?:isaaclab|omni\.isaac\.lab)\.envs\.mdp\.[\w.]+\.(\w+)")
_TERMS = {
    "base_lin_vel": "linear_velocity",
    "base_ang_vel": "angular_velocity",
    "projected_gravity": "gravity",
    "generated_commands": "command",
    **dict.fromkeys(("joint_pos", "joint_pos_rel"), "joint_position"),
    **dict.fromkeys(("joint_vel", "joint_vel_rel"), "joint_velocity"),
    "last_action": "last_action",
}


class _Robot(Record, kw_only=True):
    harmless = None
    joint_names: Joints
    default_joint_pos: Numbers
    default_joint_pos_limits: Limits = Limits()
    default_joint_stiffness: Numbers = Numbers()
    default_joint_damping: Numbers = Numbers()


class _Action(JointAction, kw_only=True):
    harmless = ("dtype", "extras", "mdp_type", "observation_type", "action_type", "shape", "export")
    full_path: str
    joint_names: Joints


class _Overloads(Record, kw_only=True):
    scale: Numbers = Numbers(1.0)
    clip: Limits = Limits()
    history_length: Count = 1
    flatten_history_dim: bool = True


class _Term(Record, kw_only=True):
    harmless = None
    name: str
    full_path: str
    shape: list[Length]
    joint_names: Joints = Joints()
    joint_pos_offsets: Numbers = Numbers()
    joint_vel_offsets: Numbers = Numbers()
    overloads: _Overloads = msgspec.field(default_factory=_Overloads)
    extras: dict[str, Any] = msgspec.field(default_factory=dict)


class _Groups(Record, kw_only=True):
    harmless = None
    policy: list[_Term]


class _Scene(Record, kw_only=True):
    harmless = None
    dt: Seconds


class Settings(Record, kw_only=True):
    observations: _Groups
    actions: list[Entry]
    articulations: dict[str, Entry]
    scene: _Scene


def translate(top: Settings) -> Imported:
    for entry in top.actions:  # before its keys are read, since another kind has others
        require_joint_action(
            _stock_name(isinstance(entry.value, dict) and entry.value.get("full_path")), entry.place
        )
    given = [read(entry.value, _Action, entry.place) for entry in top.actions]
    robots = (read(entry.value, _Robot, entry.place) for entry in top.articulations.values())
    driven = set(given[0].joint_names.names())
    if (robot := next((x for x in robots if driven <= set(x.joint_names.names())), None)) is None:
        raise top.place.error("has no articulation with the joints of the actions")
    names, actions = robot.joint_names.names(), JoinedActions()
    for action in given:
        actions.add(_stock_name(action.full_path), action, action.joint_names.among(names))
    stiffness, damping = (
        x.each(len(names)) for x in (robot.default_joint_stiffness, robot.default_joint_damping)
    )
    terms = [_term(term, names, len(actions.data["action"]["joints"])) for term in top.observations.policy]
    data = {
        "period": top.scene.dt,
        "joint_names": names,
        "default_position": robot.default_joint_pos.each(len(names)),
        "position_limits": robot.default_joint_pos_limits.each(len(names)),
        "observation": _told_apart(terms),
        **actions.data,
    }
    if any((*stiffness, *damping)):  # a modelled actuator has none
        data |= {"stiffness": stiffness, "damping": damping}
    return Imported(data)


def _stock_name(full_path: object) -> str:
    found = _STOCK.fullmatch(str(full_path))
    return found[1] if found else ""


def _term(given: _Term, names: Sequence[str], action_size: int) -> dict[str, Any]:
    size, stock, options = math.prod(given.shape), _stock_name(given.full_path), given.overloads
    if given.extras.get("modifiers"):
        raise given.place.error("has modifiers, which change it by code that the file lacks", "Leave it out.")
    if options.history_length > 1 and not options.flatten_history_dim:
        raise options.place.error("turns flatten_history_dim off", "Write it in policyport's format.")
    name = _TERMS.get(stock)
    # A command of another size is no speed, and a smaller last action is that of one of several terms.
    if name is None or size != {"command": 3, "last_action": action_size}.get(name, size):
        term = input_term(given.name, size)
    elif name.startswith("joint_"):
        offsets = given.joint_pos_offsets if name == "joint_position" else given.joint_vel_offsets
        if not given.joint_names or (stock.endswith("_rel") and not offsets):
            raise given.place.error("lacks its joint_names or its offsets", "Add them.")
        offset = offsets.each(size) if stock.endswith("_rel") else 0
        term = {"name": name, "joints": given.joint_names.among(names), "offset": offset}
    else:
        term = {"name": name}
    scale = options.scale.each(size, "values")
    return term | {"scale": scale, "clip": options.clip.each(1), "history": options.history_length}


def _told_apart(terms: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A term is named after its function, and two commands or scans have the same one."""
    seen = collections.Counter[str]()
    for index, term in enumerate(terms):
        seen[name := term["name"]] += 1
        if seen[name] > 1 and (name == "command" or "size" in term):
            terms[index] = term | input_term(f"{name}_{seen[name]}", term.get("size", 3))
    return terms
