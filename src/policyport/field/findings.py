"""What is wrong with a log, as data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.field.log import ACTION

_NAMES_SHOWN = 6


@dataclass(frozen=True)
class LogFinding:
    input: str  # a tensor's name, or "action"
    cause: str  # a short phrase that stays the same, such as "degrees" or "joint order"
    text: str
    steps: tuple[int, int]  # the first and the last, counted from 0
    elements: list[int]  # of the tensor, flattened
    curves: dict[str, np.ndarray] = field(
        default_factory=dict, repr=False, compare=False
    )  # [steps, elements]

    def to_json(self) -> dict[str, Any]:
        data = {"input": self.input, "cause": self.cause, "text": self.text}
        return data | {"steps": list(self.steps), "elements": self.elements}


@dataclass(frozen=True)
class Diagnosis:
    findings: list[LogFinding]  # the likeliest first
    steps: int
    compared: int  # the steps whose actions could be held against the policy's
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {"findings": findings, "steps": self.steps, "compared": self.compared, "notes": self.notes}


def span(where: np.ndarray) -> tuple[int, int]:
    """Give the first and the last step at which `where` holds."""
    return int(where.argmax()), len(where) - 1 - int(where[::-1].argmax())


def sensor_named(manifest: Manifest, name: str) -> str | None:
    """Say which of a controller's sensors an array of a log is, or "" for its action."""
    specs = manifest.signature.having(Role.ACTION) if name == ACTION else manifest.signature.inputs
    return next((manifest.sensor_of(x) for x in specs if name in (ACTION, x.name)), None)


def element_labels(manifest: Manifest, name: str, elements: Sequence[int] | np.ndarray) -> list[str]:
    sensor, controller = sensor_named(manifest, name), manifest.own_controller
    names = controller.element_names(sensor) if controller and sensor is not None else ()
    return [names[at] if names else str(at) for at in elements]


def subject(manifest: Manifest, name: str, elements: Sequence[int] | np.ndarray, size: int) -> str:
    """Name a tensor, with its elements unless all are meant."""
    return name if len(elements) == size else f"{name}[{listed(element_labels(manifest, name, elements))}]"


def listed(words: Sequence[str]) -> str:
    more = f" and {len(words) - _NAMES_SHOWN} more" if len(words) > _NAMES_SHOWN else ""
    return ", ".join(words[:_NAMES_SHOWN]) + more
