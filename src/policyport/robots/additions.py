"""What `--set` adds to a controller of any format: names for its joints, and limits on its targets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from policyport.contract.controller import LARGEST, Controller
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.settings import JOINT_NAMES, MAX_TARGET_CHANGE, TARGET_LIMITS, Setting

T = TypeVar("T")


def with_additions(controller: Controller, facts: Facts) -> Controller:
    """Add what the user gave. A limit only ever narrows the file's own."""
    if not controller.joint_names and JOINT_NAMES.name in facts.given:
        names = facts.settle(JOINT_NAMES, "")
        if len(names) != controller.joint_count:
            raise InputError(f"--set joint_names has {len(names)} names for {controller.joint_count} joints.")
        controller = replace(controller, joint_names=names)
    action, count = controller.action, len(controller.action.joints)
    if given := _by_place(controller, TARGET_LIMITS, facts):
        limits = np.array(action.target_limits or [(-LARGEST, LARGEST)] * count)
        for place, (low, high) in given.items():
            if low.ndim or high.ndim or low > limits[place, 1] or high < limits[place, 0]:
                raise InputError(
                    f"--set target_limits leaves {controller.joint_labels[action.joints[place]]} no target "
                    f"within the file's own limits, or gives it a list. Write it like {TARGET_LIMITS}."
                )
            limits[place] = limits[place].clip(low, high)
        action = replace(action, target_limits=tuple(map(tuple, limits.tolist())))
    if changes := _by_place(controller, MAX_TARGET_CHANGE, facts):
        most = enumerate(action.max_target_change or [LARGEST] * count)
        action = replace(action, max_target_change=tuple(min(x, changes.get(at, x)) for at, x in most))
    return replace(controller, action=action)


def _by_place(controller: Controller, setting: Setting[dict[str, T]], facts: Facts) -> dict[int, T]:
    """Give the setting's value for each number of the action that it names."""
    given: Mapping[str, Any] = facts.settle(setting, "") if setting.name in facts.given else {}
    joints = controller.action.joints
    if "" in given:
        return {at: given[""] for at, joint in enumerate(joints) if joint not in controller.wheels}
    names = controller.joint_names or [str(joint) for joint in range(controller.joint_count)]
    places = {names[joint]: at for at, joint in enumerate(joints)}
    if unknown := [name for name in given if name not in places]:
        raise InputError(f"--set {setting.name} names {unknown[0]}. The action drives: {', '.join(places)}.")
    return {places[name]: value for name, value in given.items()}
