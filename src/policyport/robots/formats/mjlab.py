"""The metadata in mjlab's ONNX files: lists with commas, and lists within them with semicolons."""

from collections.abc import Mapping
from typing import Any

from policyport.contract.findings import note
from policyport.contract.sections import Section, joint_names, whole_number
from policyport.robots.formats.imported import Imported, input_term

# By the names that mjlab's own tasks give them.
_TERMS = {
    "base_lin_vel": "linear_velocity",
    "base_ang_vel": "angular_velocity",
    "projected_gravity": "gravity",
    "joint_pos": "joint_position",
    "joint_vel": "joint_velocity",
    "actions": "last_action",
}
_SPEED_COMMANDS = (["twist"], ["base_velocity"])
_INPUT_SIZES = {"motion_anchor_pos_b": 3, "motion_anchor_ori_b": 6}


def as_section(metadata: Mapping[str, str], origin: str) -> Section:
    def entry(text: str) -> Any:
        return text.split(";") if ";" in text else text.strip()

    return Section(
        {key: [entry(x) for x in value.split(",")] for key, value in metadata.items() if value}, origin
    )


def read(top: Section) -> Imported:
    joints, names = top.get("joint_names", joint_names), top.get("observation_names", list)
    count, commands = len(joints), top.get("command_names", list, [])
    options = {
        key: _by_term(top, f"observation_terms_{key}", len(names))
        for key in ("scale", "clip", "history_length")
    }
    terms = [
        _term(str(name), commands, count) | {"scale": scale, "clip": clip, "history": history}
        for name, scale, clip, history in zip(names, *options.values(), strict=True)
    ]
    key = "observation_terms_flatten_history_dim"
    if not all(top.get(key, lambda flags: [whole_number(x) for x in flags], ())):
        raise top.error(key, "is false, which is not read", "Write it in policyport's format.")
    is_shared = len(top.get("action_scale", list)) == 1
    data = {
        "joint_names": joints,
        "default_position": top.numbers("default_joint_pos", count),
        **{key: top.any_numbers(f"joint_{key}", count) for key in ("stiffness", "damping")},
        "observation": terms,
        "action": {
            "scale": top.numbers("action_scale")[0] if is_shared else top.numbers("action_scale", count)
        },
    }
    top.refuse_unknown(["body_names"])
    text = (
        "mjlab's metadata has three decimals, and names each term but not its function. The terms are read "
        "as those of mjlab's own tasks."
    )
    return Imported(data, findings=[note("mjlab-metadata", text)])


def _by_term(top: Section, key: str, count: int) -> list[Any]:
    values = top.get(key, list, [None] * count)
    if len(values) != count:
        raise top.error(key, f"has {len(values)} entries, but there are {count} terms")
    return values


def _term(name: str, commands: list[str], joints: int) -> dict[str, Any]:
    if name == "command" and commands in _SPEED_COMMANDS:
        return {"name": "command"}
    if name == "command" and commands == ["motion"]:
        return input_term("motion_command", 2 * joints)
    return {"name": _TERMS[name]} if name in _TERMS else input_term(name, _INPUT_SIZES.get(name, 0))
