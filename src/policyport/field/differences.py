"""What differs between two bundles, short of running them."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.contract import space_json
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import describe
from policyport.graph.variants import find_normalizers

_FOR_THE_CALLER = (
    "period",
    "joint_names",
    "motors",
    "wheels",
)  # which the program around a policy is built on
_GAINS = ("stiffness", "damping", "torque_limits")
_ABSENT = "none"


@dataclass(frozen=True)
class Difference:
    part: str  # signature, spaces, steps, normaliser, gains, controller, facts or precision
    name: str
    old: str
    new: str
    breaks_callers: bool = False


def differences(old: Manifest, new: Manifest, graphs: tuple[ir.Model, ir.Model]) -> list[Difference]:
    return [*_signature(old, new), *_described(old, new), *_normalizers(*graphs), *_controller(old, new)]


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            yield name, old.get(name, _ABSENT), new.get(name, _ABSENT)


def _signature(old: Manifest, new: Manifest) -> Iterator[Difference]:
    """State is the policy's own affair, and an added output harms nobody."""
    specs = [{x.name: x for x in side.signature.having(*Role)} for side in (old, new)]
    texts = ({name: f"{x.dtype} {x.shape_text} {x.role.value}" for name, x in side.items()} for side in specs)
    for name, before, after in _changed(*texts):
        role = (specs[0].get(name) or specs[1][name]).role
        is_harmless = role in (Role.STATE, Role.NEXT_STATE) or (role is Role.EXTRA and name not in specs[0])
        yield Difference("signature", name, before, after, not is_harmless)
    for name in ("observation_space", "action_space"):
        spaces = getattr(old, name), getattr(new, name)
        if space_json.to_json(spaces[0]) != space_json.to_json(spaces[1]):
            yield Difference("spaces", name, describe(spaces[0]), describe(spaces[1]))


def _described(old: Manifest, new: Manifest) -> Iterator[Difference]:
    def parts(manifest: Manifest) -> dict[str, dict[str, str]]:
        steps = {
            x.name: "; ".join(y.detail or "built in" for y in manifest.built_in if y.name == x.name)
            for x in manifest.built_in
        }
        steps |= {f"{x.name}, left to you": f"repeats {x.repeats}" for x in manifest.wrappers_left}
        precision = {name: f"{x.name}, within {x.max_error:g}" for name, x in manifest.reduced.items()}
        return {"steps": steps, "facts": {x.name: x.value for x in manifest.facts}, "precision": precision}

    for (part, before), after in zip(parts(old).items(), parts(new).values(), strict=True):
        for name, was, now in _changed(before, after):
            yield Difference(part, name, was, now, breaks_callers=name.endswith("left to you"))


def _normalizers(old: ir.Model, new: ir.Model) -> Iterator[Difference]:
    def numbers(model: ir.Model) -> dict[str, list[float]]:
        found = enumerate(find_normalizers(model), 1)
        parts = ((x.input_name or f"number {at}", x) for at, x in found)
        return {
            f"{kind} of {name}": getattr(x, kind).ravel().tolist()
            for name, x in parts
            for kind in ("mean", "std")
        }

    return (_of_lists("normaliser", *entry) for entry in _changed(numbers(old), numbers(new)))


def _controller(old: Manifest, new: Manifest) -> Iterator[Difference]:
    def settings(manifest: Manifest) -> dict[str, Any]:
        data = manifest.controller.to_json() if manifest.controller else {}
        terms, action = data.pop("observation", []), data.pop("action", {})
        data |= {f"{term['name']}'s {key}": x for term in terms for key, x in term.items() if key != "name"}
        return {
            key: x for key, x in (data | {f"action's {key}": x for key, x in action.items()}).items() if x
        }

    labels = new.controller.joint_labels if new.controller else ()
    for name, before, after in _changed(settings(old), settings(new)):
        is_by_joint = name in (*_GAINS, "default_position")
        found = _of_lists(
            "gains" if name in _GAINS else "controller", name, before, after, labels if is_by_joint else ()
        )
        is_only_named = name == "joint_names" and _ABSENT in (before, after)
        yield replace(found, breaks_callers=name in _FOR_THE_CALLER and not is_only_named)


def _of_lists(part: str, name: str, old: Any, new: Any, labels: tuple[str, ...] = ()) -> Difference:
    """Of two long lists of numbers, show the number that changed most."""
    if (
        isinstance(old, list)
        and isinstance(new, list)
        and len(old) == len(new) > 3
        and isinstance(old[0], float)
    ):
        gaps = np.abs(np.subtract(old, new))
        at = int(gaps.argmax())
        name += f", in {np.count_nonzero(gaps)} of {len(old)}; most in {labels[at] if labels else at}"
        old, new = f"{old[at]:.6g}", f"{new[at]:.6g}"
    return Difference(part, name, textwrap.shorten(str(old), 120), textwrap.shorten(str(new), 120))
