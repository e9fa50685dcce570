"""Isaac Lab's IO descriptors. The robot's order of joints is the articulation's."""

import collections
import math
import re
from collections.abc import Sequence
from typing import Any

from policyport.contract.sections import Section, duration, joint_names, whole_number
from policyport.contract.settings import flag, lengths, text
from policyport.robots.formats.imported import JOINT_ACTIONS, Imported, JoinedActions, input_term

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
_DESCRIBING = ("dtype", "extras", "mdp_type", "observation_type", "action_type", "shape", "export")


def read(top: Section) -> Imported:
    actions, articulations = top.sections("actions"), top.section("articulations")
    driven = set(actions[0].get("joint_names", joint_names, ()))
    robots = map(articulations.section, articulations.data)
    if (robot := next((x for x in robots if driven <= set(x.get("joint_names", joint_names))), None)) is None:
        raise top.error("articulations", "has no robot with the joints of the actions")
    names = robot.get("joint_names", joint_names)
    gains = {key: robot.any_numbers(f"default_joint_{key}", len(names)) for key in ("stiffness", "damping")}
    has_gains = any(
        value for values in gains.values() for value in values or ()
    )  # a modelled actuator has none
    data = {
        "period": top.section("scene").get("dt", duration),
        "joint_names": names,
        "default_position": robot.numbers("default_joint_pos", len(names)),
        "position_limits": robot.ranges("default_joint_pos_limits", len(names)),
        **(gains if has_gains else {}),
        **_actions(actions, names),
    }
    given = top.section("observations").sections("policy")
    terms = [_term(term, names, len(data["action"]["joints"])) for term in given]
    top.refuse_unknown()
    return Imported(data | {"observation": _told_apart(terms)})


def _stock_name(given: Section) -> str | None:
    found = _STOCK.fullmatch(given.get("full_path", text))
    return found[1] if found else None


def _actions(sections: list[Section], names: Sequence[str]) -> dict[str, Any]:
    actions = JoinedActions()
    for given in sections:
        if (kind := _stock_name(given) or "") not in JOINT_ACTIONS:
            raise given.error(
                "full_path", "is an unknown action", f"Those that are read: {', '.join(JOINT_ACTIONS)}."
            )
        actions.add(given, given.indices("joint_names", names), are_wheels="Velocity" in kind)
        given.refuse_unknown(_DESCRIBING)
    return actions.data


def _term(given: Section, names: Sequence[str], action_size: int) -> dict[str, Any]:
    size, stock = math.prod(given.get("shape", lengths)), _stock_name(given)
    name, options = _TERMS.get(stock or ""), given.section("overloads")
    # A command of another size is no speed, and a smaller last action is that of one of several terms.
    if name is None or size != {"command": 3, "last_action": action_size}.get(name, size):
        term = input_term(given.get("name", text), size)
    elif name.startswith("joint_"):
        key = "joint_pos_offsets" if name == "joint_position" else "joint_vel_offsets"
        offset = given.numbers(key, size) if str(stock).endswith("_rel") else 0
        term = {"name": name, "joints": given.indices("joint_names", names), "offset": offset}
    else:
        term = {"name": name}
    if "modifiers" in given.section("extras"):
        raise given.error("extras.modifiers", "changes the term by code that the file lacks", "Leave it out.")
    term |= {"scale": options.numbers("scale", size, 1, per="values"), "clip": options.ranges("clip", 1)}
    term["history"] = options.get("history_length", whole_number, 1)
    if term["history"] > 1 and not options.get("flatten_history_dim", flag, True):
        raise options.error(
            "flatten_history_dim", "is false, which is not read", "Write it in policyport's format."
        )
    options.refuse_unknown(["flatten_history_dim"])
    return term


def _told_apart(terms: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A term is named after its function, and two commands or scans have the same one."""
    seen = collections.Counter[str]()
    for index, term in enumerate(terms):
        seen[name := term["name"]] += 1
        if seen[name] > 1 and (name == "command" or "size" in term):
            terms[index] = term | input_term(f"{name}_{seen[name]}", term.get("size", 3))
    return terms
