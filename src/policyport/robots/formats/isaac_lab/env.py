"""The params/env.yaml of an Isaac Lab run."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from policyport.contract.errors import MissingFacts
from policyport.contract.facts import Facts
from policyport.contract.findings import left_to_user
from policyport.contract.records import Length
from policyport.contract.settings import TERM_SIZES
from policyport.files.yaml_files import read_yaml
from policyport.robots.formats.imported import (
    OWN_FORMAT,
    Imported,
    JoinedActions,
    JointAction,
    input_term,
    require_joint_action,
)
from policyport.robots.formats.isaac_lab.env_terms import Task, Term, read_groups, translate_terms
from policyport.robots.formats.isaac_lab.joints import articulation_of
from policyport.robots.formats.isaac_lab.stock import stock_name
from policyport.robots.formats.patterns import Articulation, ByPattern, Patterns, RangeByPattern
from policyport.robots.formats.records import Entry, Limits, Numbers, Place, Record, Seconds, read


class _Action(Record, kw_only=True):
    harmless = ("debug_vis",)
    class_type: str
    asset_name: str
    joint_names: Patterns
    scale: ByPattern = ByPattern()
    offset: ByPattern = ByPattern()
    clip: RangeByPattern = RangeByPattern()
    preserve_order: bool = False
    use_default_offset: bool = True
    chunk_length: Literal[1] = 1
    interpolate: bool = False  # within a chunk

    @property
    def is_before_2_0(self) -> bool:
        return self.class_type.startswith("omni.")


class _Actuator(Record, kw_only=True):
    harmless = None
    joint_names_expr: Patterns
    stiffness: ByPattern = ByPattern()
    damping: ByPattern = ByPattern()
    effort_limit: ByPattern = ByPattern()
    effort_limit_sim: ByPattern = ByPattern()


class _Start(Record, kw_only=True):
    harmless = None
    joint_pos: ByPattern = ByPattern()
    joint_vel: ByPattern = ByPattern()


class _Robot(Record, kw_only=True):
    harmless = None
    init_state: _Start
    actuators: dict[str, _Actuator] = msgspec.field(default_factory=dict)


class _Simulation(Record, kw_only=True):
    harmless = None
    dt: Seconds | None = None


class Settings(Record, kw_only=True):
    harmless = None  # a task may add any key, but only these reach Isaac Lab's own terms
    decimation: Length
    sim: _Simulation
    scene: Entry
    observations: Entry = Entry()
    actions: Entry = Entry()
    commands: Entry = Entry()
    curriculum: Entry = Entry()


def translate(top: Settings, facts: Facts, file: Path) -> Imported:
    if top.scene.get("entities"):
        raise top.place.error("is mjlab's", "Pass the run's ONNX file as --controller.")
    if not (top.observations and top.actions):
        raise top.place.error(
            "is of a direct task, whose observations and actions lie in its code", OWN_FORMAT
        )
    if not top.sim.dt:
        raise top.sim.place.of("dt").error("is missing", "Add it.")
    given = _read_actions(top)
    task = Task(given[0].asset_name, top.scene, top.commands.parts(), list(top.actions.parts()))
    beside = file.with_name("agent.yaml")
    agent = Entry(read_yaml(beside) if beside.is_file() else None, Place(str(beside)))
    terms, layout = read_groups(_groups_of_the_network(top, agent), top.scene)
    _open_questions(terms, task, facts)
    joints = articulation_of(file, task.asset, _listed_joints(given, terms.values()), facts)
    robot = _read_robot(top.scene, task.asset)
    resting = {"joint_pos_rel": robot.init_state.joint_pos, "joint_vel_rel": robot.init_state.joint_vel}
    actions = JoinedActions()
    for action in given:
        _add_action(actions, action, joints, robot.init_state)
    # The network has this clip already if it lies in the run, but it may have been copied out.
    if limit := agent.get("clip_actions") or agent.get("params", "env", "clip_actions"):
        limit = read(limit, float, agent.place.of("clip_actions"))
        actions.data["action"]["clip"] = (-limit, limit)
    data = {
        "period": round(top.sim.dt * top.decimation, 12),
        "joint_names": joints.names,
        "default_position": joints.of_all(robot.init_state.joint_pos),
        "command_limits": task.command_limits(top.curriculum),
        "history_layout": layout,
        "observation": list(translate_terms(terms, task, joints, resting, facts)),
        **actions.data,
        **_actuation(robot.actuators.values(), joints),
    }
    job = "setting the PD gains, which lie in the robot's USD file or in a model of its actuators"
    return Imported(data, findings=[] if "stiffness" in data else [left_to_user("pd-gains", job)])


def _read_robot(scene: Entry, name: str) -> _Robot:
    robot = scene.parts().get(name, Entry(place=scene.place.of(name)))
    actuators = [x.place for x in robot.parts().get("actuators", Entry()).parts().values()]
    if stray := [place for place in _actuators_within(robot) if place not in actuators]:
        raise stray[0].error("is an actuator, which belongs right under actuators", "Indent it so.")
    return robot.read_as(_Robot)


def _actuators_within(section: Entry) -> Iterator[Place]:
    if section.get("joint_names_expr"):
        yield section.place
    for part in section.parts().values() if isinstance(section.value, dict) else ():
        yield from _actuators_within(part)


def _read_actions(top: Settings) -> list[_Action]:
    entries = top.actions.parts().values()
    for entry in entries:  # before its keys are read, since another kind has others
        require_joint_action(stock_name(entry.get("class_type")), entry.get("class_type"), entry.place)
    actions = [entry.read_as(_Action) for entry in entries]
    if len({action.asset_name for action in actions}) != 1:
        raise top.actions.place.error("does not drive one robot", OWN_FORMAT)
    return actions


def _groups_of_the_network(top: Settings, agent: Entry) -> dict[str, Entry]:
    """Choose the groups that the agent's config names, as rsl_rl 3 and rl_games do, or else `policy`."""
    sets = Entry(agent.get("obs_groups") or agent.get("params", "env", "obs_groups"))
    named = (sets.get(role) for role in ("student", "actor", "policy", "obs"))
    names = next((x for x in named if x and isinstance(x, list)), ["policy"])
    groups = top.observations.parts()
    if stray := [group for group in groups.values() if isinstance(group.get("func"), str)]:
        raise stray[0].place.error("is a term, which belongs in a group", "Indent it.")
    if missing := [str(name) for name in names if str(name) not in groups]:
        fix = "Keep the run's agent.yaml beside it, which names the groups that the network takes."
        raise top.observations.place.error(f"has no group {missing[0]}", fix)
    return {name: groups[name] for name in names}


def _open_questions(terms: Mapping[str, Term], task: Task, facts: Facts) -> None:
    """Reading stops at the joints' order, so the terms' questions come first, and all are asked at once."""
    task.phases(terms, facts)
    unknown = [input_term(name)["name"] for name, term in terms.items() if task.input_size(term) == 0]
    if len(unknown) > 1:
        where = f"Isaac Lab prints them as it starts. Give those of {', '.join(unknown)}, like {TERM_SIZES}."
        with suppress(MissingFacts):
            facts.settle(TERM_SIZES, where)


def _listed_joints(actions: Sequence[_Action], terms: Iterable[Term]) -> list[str]:
    """Name the joints, if every action and term spells out its own in an order that it keeps."""
    assets = [asset for term in terms if (asset := term.joints_of(actions[0].asset_name))]
    choices = [(x.joint_names, x.preserve_order) for x in actions]
    choices += [(x.joint_names, x.preserve_order) for x in assets]
    if actions[0].is_before_2_0 or not all(patterns and is_kept for patterns, is_kept in choices):
        return []
    names = list(dict.fromkeys(name for patterns, _ in choices for name in patterns.all()))
    return names if all(re.fullmatch(r"[\w-]+", name) for name in names) else []


def _add_action(actions: JoinedActions, given: _Action, joints: Articulation, start: _Start) -> None:
    kind, listed = stock_name(given.class_type), joints.find(given.joint_names, given.preserve_order)
    # Before 2.0, an action of all the joints drove them in the robot's order, whatever it was told.
    driven = sorted(listed) if given.is_before_2_0 and len(listed) == len(joints.names) else listed
    offsets = joints.values(given.offset, listed, 0)
    if given.use_default_offset:
        defaults = joints.of_all(start.joint_vel if "Velocity" in kind else start.joint_pos)
        offsets = [defaults[joint] for joint in driven]
    clips = joints.values(given.clip, listed, (-math.inf, math.inf))
    action = JointAction(
        scale=Numbers(joints.values(given.scale, listed, 1), given.scale.place),
        offset=Numbers(offsets, given.offset.place),
        clip=Limits(clips, replace(given.clip.place, line="")),  # with no line, since these are surely pairs
    )
    actions.add(kind, action, driven)


def _actuation(actuators: Iterable[_Actuator], joints: Articulation) -> dict[str, list[Any]]:
    """Give the gains and the torque limits, if the file has them all. A joint with no actuator gets zeros."""
    found: dict[str, dict[int, Any]] = {"stiffness": {}, "damping": {}, "torque_limits": {}}
    for actuator in actuators:
        own = joints.find(actuator.joint_names_expr)
        limit = actuator.effort_limit or actuator.effort_limit_sim
        for key, given in zip(found, (actuator.stiffness, actuator.damping, limit), strict=True):
            found[key] |= zip(own, joints.values(given, own, 0 if given else math.inf), strict=True)
    known = {key for key, values in found.items() if values and math.inf not in values.values()}
    if not {"stiffness", "damping"} <= known:
        known -= {"stiffness", "damping"}
    return {key: [found[key].get(joint, 0) for joint in range(len(joints.names))] for key in known}
