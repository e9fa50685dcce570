"""report.html: one self-contained page, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from functools import partial

from policyport import templating
from policyport.contract.manifest import Manifest
from policyport.contract.signature import DYNAMIC, TensorSpec
from policyport.contract.spaces import describe
from policyport.contract.targets import TARGETS
from policyport.contract.walks import command_text
from policyport.verification.display import branch_table, joint_table, loads_text, precision_table
from policyport.verification.report import Report

PAGE_FILE = "report.html"
_CHARTED = ("replay, batch 1", "closed loop")
_MAP = (720, 240)
_SMALLEST, _LARGEST, _HEIGHT = -9, 1, 196  # the chart's decades, and their height


def render(report: Report, manifest: Manifest) -> str:
    charts = ([check for check in report.checks if check.name == name and check.errors] for name in _CHARTED)
    return templating.render(
        __package__,
        PAGE_FILE,
        report=report,
        manifest=manifest,
        source=manifest.source,
        signature=manifest.signature,
        charts=list(filter(None, charts)),
        precision=precision_table(report.precision),
        branches=branch_table(report.branches),
        joints=joint_table(manifest.controller) if manifest.controller else [],
        command_text=command_text,
        loads_text=loads_text,
        colour=_colour,
        describe=describe,
        y=_y,
        map=_Map([place for x in report.walks.values() for path in x["paths"] for place in path]),
        usage=partial(_usage, manifest),
    )


def _colour(target: str) -> str:
    """Give a target the same class in every plot. The original comes last."""
    return f"series-{list(TARGETS).index(target) if target in TARGETS else len(TARGETS)}"


def _usage(manifest: Manifest, target: str) -> str:
    """Write a program that calls `target`, from the template that is named after it."""
    values = {"signature": manifest.signature, "info": manifest.targets[target]}
    return templating.render(__package__, f"usage/{target}.jinja", **values, repr=repr, shape_of=_shape_of)


def _shape_of(spec: TensorSpec, rows: int) -> tuple[int, ...]:
    return (rows, *(1 if length == DYNAMIC else length for length in spec.shape))


def _y(error: float) -> int:
    decade = min(math.log10(max(error, 10.0**_SMALLEST)), _LARGEST)
    return round(_HEIGHT * (_LARGEST - decade) / (_LARGEST - _SMALLEST))


class _Map:
    """Lays a robot's paths on the plot, at one scale for both axes, with forward to the right."""

    def __init__(self, places: Sequence[Sequence[float]]) -> None:
        self._back = min((forward for forward, _ in places), default=0)
        length = max((max(x - self._back, 2 * abs(y) * _MAP[0] / _MAP[1]) for x, y in places), default=0)
        self._pixels = 0.9 * _MAP[0] / max(length, 1)  # for a metre
        self.spacing = 10 ** math.floor(math.log10(max(length, 1)))
        marks = range(math.ceil(self._back / self.spacing), int((self._back + length) / self.spacing) + 2)
        self.lines = [self._x(mark * self.spacing) for mark in marks]

    def points(self, path: Sequence[Sequence[float]]) -> str:
        return " ".join(f"{self._x(x)},{_MAP[1] / 2 - self._pixels * y:.1f}" for x, y in path)

    def _x(self, forward: float) -> float:
        return round(0.05 * _MAP[0] + self._pixels * (forward - self._back), 1)
