"""Isaac Lab's IO descriptors."""

import collections
import math
from collections.abc import Sequence
from dataclasses import replace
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
from policyport.robots.formats.isaac_lab.stock import TERMS, require_plain_term, stock_name
from policyport.robots.formats.records import (
    Count,
    Entry,
    Joints,
    Limits,
    Magnitudes,
    Numbers,
    Record,
    Seconds,
)

_IF_TOO_NARROW = (
    "Isaac Lab leaves out of its descriptors each term that has none, such as height_scan. Pass the run's "
    "params/env.yaml, in which no term is missing, or the settings that belong to this network."
)


class _Robot(Record, kw_only=True):
    harmless = None
    joint_names: Joints
    default_joint_pos: Numbers
    default_joint_pos_limits: Limits = Limits()
    default_joint_stiffness: Magnitudes = Magnitudes()
    default_joint_damping: Magnitudes = Magnitudes()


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


def translate(top: Settings, *_: object) -> Imported:
    for entry in top.actions:  # before its keys are read, since another kind has others
        require_joint_action(stock_name(entry.get("full_path")), entry.get("full_path"), entry.place)
    given = [_for_one_robot(entry).read_as(_Action) for entry in top.actions]
    robots = (entry.read_as(_Robot) for entry in top.articulations.values())
    driven = set(given[0].joint_names.names())
    if (robot := next((x for x in robots if driven <= set(x.joint_names.names())), None)) is None:
        raise top.place.error("has no articulation with the joints of the actions")
    names, actions = robot.joint_names.names(), JoinedActions()
    for action in given:
        actions.add(stock_name(action.full_path), action, action.joint_names.among(names))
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
    return Imported(data, if_too_narrow=_IF_TOO_NARROW)


def _for_one_robot(action: Entry) -> Entry:
    """A scale for each joint is written once for each simulated robot."""
    scale = action.get("scale")
    is_by_robot = (
        isinstance(scale, list) and scale and all(row == scale[0] and isinstance(row, list) for row in scale)
    )
    return replace(action, value=action.value | {"scale": scale[0]}) if is_by_robot else action


def _term(given: _Term, names: Sequence[str], action_size: int) -> dict[str, Any]:
    size, stock, options = math.prod(given.shape), stock_name(given.full_path), given.overloads
    require_plain_term(
        given.place, given.extras.get("modifiers"), options.history_length, options.flatten_history_dim
    )
    name = TERMS.get(stock)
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
