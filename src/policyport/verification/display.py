"""The tables that the terminal and the report's page both show."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from policyport.contract.branches import BranchCoverage

if TYPE_CHECKING:
    from policyport.contract.controller import Controller


def precision_table(by_target: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Give a column for each target. The first row holds the headings."""
    columns = [_cells(figures) for figures in by_target.values()]
    labels = dict.fromkeys(label for column in columns for label in column)
    headings = [f"{target} in {figures['name']}" for target, figures in by_target.items()]
    return [["", *headings], *([label, *(column.get(label, "") for column in columns)] for label in labels)]


def _cells(figures: Mapping[str, Any]) -> dict[str, str]:
    cells = {}
    if "bytes" in figures:  # measured at export, when float32's file was at hand
        size, full = figures["bytes"], figures["float32_bytes"]
        cells["bytes (float32's)"] = f"{size:,} ({full:,}), {size / full:.2f}"
        time, full_time = figures["microseconds"], figures["float32_microseconds"]
        cells["µs per act (float32's)"] = f"{time:.1f} ({full_time:.1f})"
    if loss := figures["loss"]:
        returns = figures["returns"]
        cells["return (float32's)"] = f"{returns['export']:.5g} ({returns['float32']:.5g})"
        cells["episodes"] = f"{loss['episodes']:,}"
        share, high, limit = loss["share"], loss["high"], loss["limit"]
        cells["loss of gain (limit)"] = f"{share:.1%}, at most {high:.1%} ({limit:.1%})"
    cells["error (limit)"] = f"{float(figures['error']):.2g} ({figures['max_error']:g})"
    return cells


def branch_table(branches: Sequence[BranchCoverage]) -> list[list[str]]:
    """Give a row for each side of each branch. The first row holds the headings."""
    rows = [["branch", "side", "steps", "forced steps", "beside the threshold"]]
    for branch in branches:
        for at, side in enumerate(branch.sides):
            name, near = ("", "") if at else (branch.name, str(branch.near_threshold))
            rows.append([name, side.side, str(side.steps), str(side.forced_steps), near])
    return rows


def loads_text(walks: Mapping[str, Any]) -> list[str]:
    """Say what a summary of walks asked of the joints."""
    joint, torque = max(walks["peak_torque"].items(), key=lambda pair: pair[1])
    limits = [(kind, ", ".join(walks[f"at_{kind}_limit"]) or "none") for kind in ("torque", "position")]
    return [
        f"Peak torque: {torque:g} N m, at {joint}.",
        *(f"At a limit of {x}: {names}." for x, names in limits),
    ]


def joint_table(robot: "Controller") -> list[list[str]]:
    """Give a row for each joint, with what the settings say of it. The first row holds the headings."""
    places = {joint: at for at, joint in enumerate(robot.action.joints)}

    def by_joint(values: Sequence[Any] | None) -> list[Any] | None:
        return (
            [values[places[x]] if x in places else None for x in range(robot.joint_count)] if values else None
        )

    columns = {
        "default position": robot.default_position,
        "stiffness": robot.stiffness,
        "damping": robot.damping,
        "torque limit": robot.torque_limits,
        "action's scale": by_joint(robot.action.scale),
        "target's limits": by_joint(robot.action.target_limits),
        "most change in a step": by_joint(robot.action.max_target_change),
    }
    given = {heading: map(_figure, values) for heading, values in columns.items() if values}
    return [["joint", *given], *map(list, zip(robot.joint_labels, *given.values(), strict=True))]


def _figure(value: Any) -> str:
    if isinstance(value, tuple):
        return " to ".join(map(_figure, value))
    return "–" if value is None or abs(value) > 1e38 else f"{value:.4g}"
