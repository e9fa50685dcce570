"""report.html: one self-contained page, with no script and nothing to fetch."""

import math
from functools import partial

from policyport import templating
from policyport.contract.manifest import Manifest
from policyport.contract.signature import DYNAMIC, TensorSpec
from policyport.contract.spaces import describe
from policyport.verification.report import Report

PAGE_FILE = "report.html"
_CHARTED = ("replay, batch 1", "closed loop")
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
        describe=describe,
        y=_y,
        usage=partial(_usage, manifest),
    )


def _usage(manifest: Manifest, target: str) -> str:
    """Write a program that calls `target`, from the template that is named after it."""
    values = {"signature": manifest.signature, "info": manifest.targets[target]}
    return templating.render(__package__, f"usage/{target}.jinja", **values, repr=repr, shape_of=_shape_of)


def _shape_of(spec: TensorSpec, rows: int) -> tuple[int, ...]:
    return (rows, *(1 if length == DYNAMIC else length for length in spec.shape))


def _y(error: float) -> int:
    decade = min(math.log10(max(error, 10.0**_SMALLEST)), _LARGEST)
    return round(_HEIGHT * (_LARGEST - decade) / (_LARGEST - _SMALLEST))
