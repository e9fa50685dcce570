"""The observation terms and commands of an env.yaml."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from policyport.contract.facts import Facts
from policyport.robots.formats.imported import OWN_FORMAT, gait_phase, input_term
from policyport.robots.formats.isaac_lab.stock import TERMS, require_plain_term, stock_name
from policyport.robots.formats.patterns import Articulation, Asset, ByPattern
from policyport.robots.formats.records import Count, Entry, Limits, Numbers, Record, Seconds

_SPEEDS = ("lin_vel_x", "lin_vel_y", "ang_vel_z")
_GAIT_PHASE = "unitree_rl_lab.tasks.locomotion.mdp.observations:gait_phase"
# Of Isaac Lab's terms and commands that become inputs.
_SIZES = {
    "base_pos_z": 1,
    **dict.fromkeys(("root_pos_w", "root_lin_vel_w", "root_ang_vel_w"), 3),
    **dict.fromkeys(("imu_ang_vel", "imu_lin_acc", "imu_projected_gravity", "NormalVelocityCommand"), 3),
    **dict.fromkeys(
        ("root_quat_w", "imu_orientation", "UniformPose2dCommand", "TerrainBasedPose2dCommand"), 4
    ),
    "UniformPoseCommand": 7,
}


class _Group(Record, kw_only=True):
    harmless = None  # the other keys are its terms
    concatenate_terms: bool = True
    concatenate_dim: Literal[-1, 0] = -1
    enable_corruption: bool = False
    history_length: Count | None = None
    flatten_history_dim: bool = True
    history_order: Literal["term", "time"] = "term"


class _Parameters(Record, kw_only=True):
    harmless = ("offset",)  # of a height scan, which is an input
    asset_cfg: Asset = msgspec.field(default_factory=Asset)
    sensor_cfg: Asset = msgspec.field(default_factory=Asset)
    command_name: str = ""
    action_name: str = ""
    period: Seconds | None = None


class Term(Record, kw_only=True):
    harmless = ("noise", "delay_min_lag", "delay_max_lag", "delay_hold_prob")  # which stand for real sensors
    func: str
    params: Entry = Entry()
    modifiers: Entry = Entry()
    clip: Limits = Limits()
    scale: Numbers = Numbers(1.0)
    history_length: Count = 0
    flatten_history_dim: bool = True

    @property
    def parameters(self) -> _Parameters:
        """Those of a user's own function may be anything, so they are read only on demand."""
        return self.params.read_as(_Parameters)

    def joints_of(self, asset: str) -> Asset | None:
        """Say how a term of the robot's joint positions or velocities chooses its joints."""
        is_of_joints = TERMS.get(stock_name(self.func), "").startswith("joint_")
        return self.parameters.asset_cfg if is_of_joints and self.parameters.asset_cfg.name == asset else None


class _Command(Record, kw_only=True):
    harmless = None
    ranges: Entry
    limit_ranges: Entry = Entry()
    rel_standing_envs: float = 0.0


class _Grid(Record, kw_only=True):
    harmless = None
    size: tuple[Seconds, Seconds]
    resolution: Seconds


def read_groups(groups: Mapping[str, Entry], scene: Entry) -> tuple[dict[str, Term], str]:
    """Give the terms of `groups`, in turn and by name, and the layout of their history."""
    terms, layouts = {}, set()
    for group_name, entry in groups.items():
        group, parts = entry.read_as(_Group), entry.parts()
        if not group.concatenate_terms:
            raise group.place.error("turns concatenate_terms off", OWN_FORMAT)
        if _is_sorted([*map(str, entry.value)], list(scene.parts())):
            fix = "Put its terms, and the actions, back in the order of the task's config."
            raise group.place.error("has been sorted by name, which loses the order of its terms", fix)
        layouts.add(group.history_order if group.history_length and group.flatten_history_dim else "term")
        for name in (key for key in parts if key not in _Group.__struct_fields__):
            term = parts[name].read_as(Term)
            if group.history_length is not None:
                term.history_length, term.flatten_history_dim = (
                    group.history_length,
                    group.flatten_history_dim,
                )
            require_plain_term(
                term.place, term.modifiers.value, term.history_length, term.flatten_history_dim
            )
            terms[f"{group_name}_{name}" if name in terms else name] = term
        if "time" in layouts and len(groups) > 1:
            raise group.place.error("is one of several groups, with a history by time", OWN_FORMAT)
    return terms, layouts.pop()


def _is_sorted(group: list[str], scene: list[str]) -> bool:
    """Tell by settings that Isaac Lab writes in another order than that of their names."""
    is_telling = (
        "concatenate_terms" in group[1:]
        or {"flatten_history_dim", "history_length"} <= {*group}
        or ({"env_spacing", "num_envs"} <= {*scene} and scene == sorted(scene))
    )
    return is_telling and group == sorted(group)


@dataclass(frozen=True)
class Task:
    """What a term can refer to."""

    asset: str  # the robot's name in the scene
    scene: Entry
    commands: Mapping[str, Entry]
    actions: Sequence[str]

    @property
    def speed_command(self) -> str:
        """Name the command that is the robot's forward, sideways and turning speed."""
        ranges = {name: x.get("ranges") for name, x in self.commands.items()}
        speeds = (
            name for name, x in ranges.items() if isinstance(x, dict) and x.keys() - {"heading"} == {*_SPEEDS}
        )
        return next(speeds, "")

    def command_limits(self, curriculum: Entry) -> list[tuple[float, ...]] | None:
        """Give the widest commands of training, where the file shows them."""
        if not self.speed_command:
            return None
        command = self.commands[self.speed_command].read_as(_Command)
        functions = {str(x.get("func")).rpartition(":")[2] for x in curriculum.parts().values()}
        if not command.limit_ranges and functions - {"terrain_levels_vel", "modify_reward_weight"}:
            return None  # a curriculum may have widened the ranges
        ranges = (command.limit_ranges or command.ranges).read_as(dict[str, Entry])
        limits = [ranges.get(name, Entry()).read_as(tuple[float, float]) for name in _SPEEDS]
        if command.rel_standing_envs:  # those are told to stand
            return [(min(low, 0), max(high, 0)) for low, high in limits]
        return list(limits)

    def input_size(self, term: Term) -> int | None:
        """Give the size of a term that the caller supplies, or 0 if unknown. None is one that is computed."""
        stock, scales = stock_name(term.func), len(term.scale.each())
        if stock == "generated_commands" and term.parameters.command_name != self.speed_command:
            if (name := term.parameters.command_name) not in self.commands:
                raise term.place.error(f"reads the command {name}, which `commands` lacks")
            stock = stock_name(self.commands[name].get("class_type"))
        elif stock == "last_action":
            if not term.parameters.action_name or len(self.actions) == 1:
                return None
        elif stock == "height_scan":
            pattern = (
                self.scene.parts().get(term.parameters.sensor_cfg.name, Entry()).parts().get("pattern_cfg")
            )
            if pattern and str(pattern.get("func")).endswith("patterns.patterns:grid_pattern"):
                grid = pattern.read_as(_Grid)
                return math.prod(math.ceil((length + 1e-9) / grid.resolution) for length in grid.size)
        elif stock in TERMS:
            if stock == "generated_commands" or term.parameters.asset_cfg.name == self.asset:
                return None
        elif term.func == _GAIT_PHASE and list(term.params.parts()) == ["period"]:
            return None
        return _SIZES.get(stock, scales if scales > 1 else 0)

    def phases(self, terms: Mapping[str, Term], facts: Facts) -> dict[str, dict[str, Any]]:
        computed = {
            name: x for name, x in terms.items() if x.func == _GAIT_PHASE and self.input_size(x) is None
        }
        return {name: gait_phase(term.parameters.period, 0, facts) for name, term in computed.items()}


def translate_terms(
    terms: Mapping[str, Term], task: Task, robot: Articulation, resting: Mapping[str, ByPattern], facts: Facts
) -> Iterator[dict[str, Any]]:
    """`resting` has the default positions and velocities, by the function that subtracts each."""
    phases = task.phases(terms, facts)
    for name, term in terms.items():
        stock = stock_name(term.func)
        if (size := task.input_size(term)) is not None:
            own = input_term(name, size)
        elif asset := term.joints_of(task.asset):
            joints, offsets = robot.chosen_by(asset), robot.of_all(resting.get(stock, ByPattern()))
            own = {"name": TERMS[stock], "joints": joints, "offset": [offsets[joint] for joint in joints]}
        else:
            own = phases.get(name) or {"name": TERMS[stock]}
        yield own | {"scale": term.scale.value, "clip": term.clip.each(1), "history": term.history_length}
