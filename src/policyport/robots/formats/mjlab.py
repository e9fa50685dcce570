"""The metadata in mjlab's ONNX files: lists with commas, and lists within them with semicolons."""

from collections.abc import Mapping
from typing import Any

from policyport.contract.findings import note
from policyport.robots.formats.imported import Imported, input_term
from policyport.robots.formats.records import Entry, Joints, Numbers, Record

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


class _ByTerm(Entry):
    stored_as = list[Any]

    def each(self, count: int) -> list[Any]:
        if self and len(self.value) != count:
            raise self.place.error(f"has {len(self.value)} entries, but there are {count} terms")
        return self.value or [None] * count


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


def translate(top: Settings) -> Imported:
    count, names = len(top.joint_names.names()), top.observation_names
    if not all(top.observation_terms_flatten_history_dim):
        raise top.place.error("turns a term's flatten_history_dim off", "Write it in policyport's format.")
    options = (top.observation_terms_scale, top.observation_terms_clip, top.observation_terms_history_length)
    terms = [
        _term(name, top.command_names, count) | {"scale": scale, "clip": clip, "history": history}
        for name, scale, clip, history in zip(names, *(x.each(len(names)) for x in options), strict=True)
    ]
    scale = top.action_scale.each()
    data = {
        "joint_names": top.joint_names.names(),
        "default_position": top.default_joint_pos.each(count),
        "stiffness": top.joint_stiffness.each(count),
        "damping": top.joint_damping.each(count),
        "observation": terms,
        "action": {"scale": scale[0] if len(scale) == 1 else top.action_scale.each(count)},
    }
    text = (
        "mjlab's metadata has three decimals, and names each term but not its function. The terms are read "
        "as those of mjlab's own tasks."
    )
    return Imported(data, findings=[note("mjlab-metadata", text)])


def _term(name: str, commands: tuple[str, ...], joints: int) -> dict[str, Any]:
    if name == "command" and commands in _SPEED_COMMANDS:
        return {"name": "command"}
    if name == "command" and commands == ("motion",):
        return input_term("motion_command", 2 * joints)
    return {"name": _TERMS[name]} if name in _TERMS else input_term(name, _INPUT_SIZES.get(name, 0))
