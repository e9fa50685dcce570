"""Isaac Lab's own terms, told by the path of their function or class."""

import re

from policyport.robots.formats.imported import OWN_FORMAT
from policyport.robots.formats.records import Place

_PATH = re.compile(r"(?:isaaclab|omni\.isaac\.(?:lab|orbit))\.envs\.mdp\.[\w.]+[.:](\w+)")
TERMS = {
    "base_lin_vel": "linear_velocity",
    "base_ang_vel": "angular_velocity",
    "projected_gravity": "gravity",
    "generated_commands": "command",
    **dict.fromkeys(("joint_pos", "joint_pos_rel"), "joint_position"),
    **dict.fromkeys(("joint_vel", "joint_vel_rel"), "joint_velocity"),
    "last_action": "last_action",
}


def stock_name(path: object) -> str:
    """Give the name of one of Isaac Lab's own functions or classes, and nothing for a user's."""
    found = _PATH.fullmatch(str(path))
    return found[1] if found else ""


def require_plain_term(place: Place, modifiers: object, history_length: int, is_flat: bool) -> None:
    if modifiers:
        raise place.error("has modifiers, which change it by code that the file lacks", OWN_FORMAT)
    if history_length > 1 and not is_flat:
        raise place.error("turns flatten_history_dim off", OWN_FORMAT)
