"""Telling a controller's format from its content, and reading it."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from policyport.contract.controller import Controller
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import LABELS, Level, left_to_user, lines
from policyport.contract.settings import FOR_CONTROLLERS, PERIOD, TERM_SIZES, Settings, refuse_unknown
from policyport.files.reading import check_file, is_onnx
from policyport.files.yaml_files import read_yaml
from policyport.robots.additions import with_additions
from policyport.robots.fitting import ControllerFile, with_width
from policyport.robots.formats import own, rl_sar, unitree_gym, unitree_lab
from policyport.robots.formats.imported import Imported
from policyport.robots.formats.isaac_lab import descriptors, env
from policyport.robots.formats.mjlab import metadata
from policyport.robots.formats.records import Place, read

# Each format by keys of which a file has one, with the module of its `Settings` and `translate`.
_FORMATS: dict[str, tuple[set[str], ModuleType]] = {
    "unitree_rl_gym": ({"default_angles", "kps", "cmd_scale"}, unitree_gym),
    "unitree_rl_lab": ({"joint_ids_map", "step_dt"}, unitree_lab),
    "Isaac Lab": ({"articulations"}, descriptors),
    "Isaac Lab's env.yaml": ({"sim"}, env),
    "mjlab": ({"observation_names"}, metadata),
}
_OWN, _RL_SAR = {"default_position", "observation"}, {"num_of_dofs", "dof_pos_scale", "rl_kp"}


def read_controller(path: Path, facts: Facts) -> ControllerFile:
    """Raises InputError for a file of no known format, or one that cannot be followed exactly."""
    check_file(path)
    if is_onnx(path):
        from policyport.frontends.onnx.reading import metadata_of

        content, origin = metadata.as_lists(metadata_of(path)), f"the metadata of {path}"
    else:
        content, origin = read_yaml(path), str(path)
    kind, found = _imported(content if isinstance(content, dict) else {}, origin, facts, path)
    if period := PERIOD.read(facts.given):
        found.data["period"] = period
    # An imported controller is read exactly as it would be from what `inspect` prints.
    data = found.data if kind == "policyport" else json.loads(json.dumps(found.data))
    controller = own.as_controller(read(data, own.Settings, Place(origin)))
    controller = with_additions(controller, facts)
    needless = {x.name for x in FOR_CONTROLLERS} - {PERIOD.name, TERM_SIZES.name, *facts.used}
    if unused := sorted(needless & facts.given.keys()):
        raise InputError(
            f"--set {unused[0]} does not apply to {origin}, which says it or has no use for it. Leave it out."
        )
    controller = _with_sizes(controller, TERM_SIZES.read(facts.given) or {})
    if found.width:
        controller = with_width(controller, found.width, f"{path.name} states", by_step=True)
    if controller.motors:
        job = (
            f"reading and driving the {controller.joint_count} joints as the robot's motors "
            f"{list(controller.motors)}, in that order"
        )
        found.findings.append(left_to_user("motor-numbers", job))
    return ControllerFile(controller, path.name, kind, found.findings, found.if_too_narrow)


def _imported(top: dict[str, Any], origin: str, facts: Facts, path: Path) -> tuple[str, Imported]:
    if top.keys() & _OWN:
        return "policyport", Imported(top)
    for kind, (keys, module) in _FORMATS.items():
        if top.keys() & keys:
            return kind, module.translate(read(top, module.Settings, Place(origin)), facts, path)
    if len(top) == 1 and isinstance(inner := next(iter(top.values())), dict) and inner.keys() & _RL_SAR:
        return "rl_sar", rl_sar.translate(read(rl_sar.over_base(top, origin), rl_sar.Settings, Place(origin)))
    raise InputError(
        f"There is no controller in {origin}. Pass the settings of unitree_rl_gym, unitree_rl_lab, "
        "unitree_rl_mjlab or rl_sar, Isaac Lab's env.yaml or IO descriptors, an ONNX file with mjlab's "
        "metadata, or a file in policyport's own format."
    )


def _with_sizes(controller: Controller, sizes: Mapping[str, tuple[int, ...]]) -> Controller:
    open_names = [term.name for term in controller.observation if not term.size]
    if unknown := sizes.keys() - set(open_names):
        raise InputError(
            f"--set term_sizes names {', '.join(unknown)}. The terms of unknown size are: "
            f"{', '.join(open_names) or 'none'}."
        )
    return controller.with_sizes({name: math.prod(shape) for name, shape in sizes.items()})


def describe_controller(path: Path, settings: Settings) -> dict[str, Any]:
    refuse_unknown(settings, FOR_CONTROLLERS, "a controller")
    facts = Facts(settings)
    file = read_controller(path, facts)
    remarks = lines(file.findings, Level.NOTE, Level.WARNING)
    remarks += [f"{LABELS[Level.LEFT_TO_USER]}{job}." for job in lines(file.findings, Level.LEFT_TO_USER)]
    remarks += [f"The file does not give `{name}`, so check it. {x.where}" for name, x in facts.open.items()]
    return {
        "kind": f"a controller in the format of {file.kind}",
        "notes": remarks,
        "controller": file.controller.to_json(),
    }
