"""A controller's gains, pose and limits, as constants of the C header."""

import textwrap
from collections.abc import Iterable

from policyport.contract.controller import Controller
from policyport.targets.c import text

_MEANINGS = {
    "default_position": "The pose around which the policy acts, in radians.",
    "stiffness": "The gains of each PD loop, in N m/rad and N m s/rad. A wheel's target is a velocity.",
    "torque_limits": "In N m. Your motor loop must hold them: the policy does not.",
    "position_limits": "Low and high, in radians. The targets are not held to them.",
    "command_limits": "Low and high. The policy clamps the command to them.",
    "motors": "Each joint's number on the robot's bus.",
}


def controller_constants(controller: Controller | None, prefix: str) -> str:
    if controller is None:
        return ""
    count, joints = f"{prefix.upper()}_JOINTS", range(controller.joint_count)
    lines = [
        "/* The robot, in its own order of joints. The controller acts once in each period, in seconds. */",
        f"#define {count} {controller.joint_count}",
        f"#define {prefix.upper()}_PERIOD {text.literal(controller.period)}",
    ]

    def add(kind: str, name: str, shape: str, entries: Iterable[str]) -> None:
        if name in _MEANINGS:
            lines.append(text.comment(_MEANINGS[name]))
        rows = textwrap.wrap(", ".join(entries), 104, break_long_words=False, break_on_hyphens=False)
        lines.extend([f"static {kind} {prefix}_{name}{shape} = {{", *text.indent(rows), "};"])

    if controller.joint_names:
        add("const char *const", "joint_names", f"[{count}]", map(text.string, controller.joint_names))
    else:
        lines.append(text.comment("The settings name no joints, so the order is that of their lists."))
    for name in ("default_position", "stiffness", "damping", "torque_limits"):
        if values := getattr(controller, name):
            add("const float", name, f"[{count}]", map(text.literal, values))
    for name, rows in (("position_limits", count), ("command_limits", "3")):
        if pairs := getattr(controller, name):
            entries = (f"{{{text.literal(low)}, {text.literal(high)}}}" for low, high in pairs)
            add("const float", name, f"[{rows}][2]", entries)
    add("const uint8_t", "is_wheel", f"[{count}]", (str(int(joint in controller.wheels)) for joint in joints))
    add("const int32_t", "motors", f"[{count}]", map(str, controller.motors or joints))
    return "\n".join(lines)
