"""Saying in words which mistake a change stands for."""

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.field.changes import DEGREES, Change
from policyport.field.findings import element_labels, listed, sensor_named, subject
from policyport.field.log import ACTION

_ORDERS = {
    "orientation": "quaternion order",
    **dict.fromkeys(("joint_position", "joint_velocity", ""), "joint order"),
}


def cause_of(manifest: Manifest, change: Change, name: str, centre: np.ndarray) -> str:
    """`centre` is the point about which the tensor is usually scaled."""
    if change.delay:
        return "delay"
    if change.choices:
        return "offset" if len({sent - own for sent, own in change.choices.items()}) == 1 else "order"
    if change.order is not None:
        return "order" if (sensor := sensor_named(manifest, name)) is None else _ORDERS.get(sensor, "order")
    scale = np.broadcast_to(change.scale, centre.shape)
    factors = scale[scale != 1]
    if not len(factors):
        return "offset"
    if np.any(change.offset) and not np.allclose(change.offset, (1 - scale) * centre, atol=1e-6):
        return "scale and offset"
    if np.allclose(factors, -1, rtol=0.01):
        return "sign"
    return "degrees" if any(np.allclose(factors, x, rtol=0.01) for x in (DEGREES, 1 / DEGREES)) else "scale"


def what_happened(manifest: Manifest, change: Change, name: str, centre: np.ndarray) -> str:
    """Say what the deployed code did between the log and the policy."""
    size, is_action = len(centre), name == ACTION
    elements, cause = change.elements(size), cause_of(manifest, change, name, centre)
    if change.choices:
        moves = [f"{own:g} as {sent:g}" for sent, own in change.choices.items() if own != sent]
        return f"The action's choices are sent under other numbers: {listed(moves)}"
    if change.delay:
        steps = count_of_steps(change.delay)
        if (change.delay < 0) != is_action:
            return (
                f"{name} is logged {steps} {'before' if is_action else 'after'} the step that it belongs to"
            )
        return f"The action is sent {steps} late" if is_action else f"The policy gets {name} {steps} late"
    if change.order is not None:
        own, others = (element_labels(manifest, name, x) for x in (elements, change.order[elements]))
        moves = [f"{a} goes to {b}" if is_action else f"{b} as {a}" for a, b in zip(own, others, strict=True)]
        start = "The action is sent" if is_action else f"The policy gets {name}"
        return f"{start} in another order: {listed(moves)}"
    scale, offset = (np.broadcast_to(x, size)[elements] for x in (change.scale, change.offset))
    if is_action and scale.all():  # the change undoes what happened to an action
        scale, offset = 1 / scale, -offset / scale
    about = " about the default pose" if offset.any() else ""
    how = {
        "sign": f"with the opposite sign{about}",
        "degrees": "times 57.3, as if turned into degrees"
        if scale[0] > 1
        else "over 57.3, as if taken for degrees",
        "scale": f"times {figures(scale)}{about}",
        "offset": f"with {figures(offset)} added",
        "scale and offset": f"times {figures(scale)}, with {figures(offset)} added",
    }[cause]
    named = subject(manifest, name, elements, size)
    return f"{named} is sent {how}" if is_action else f"The policy gets {named} {how}"


def figures(numbers: np.ndarray) -> str:
    words = [f"{x + 0.0:.3g}" for x in numbers]
    return words[0] if len(set(words)) == 1 else f"[{listed(words)}]"


def count_of_steps(delay: int) -> str:
    return "1 step" if abs(delay) == 1 else f"{abs(delay)} steps"
