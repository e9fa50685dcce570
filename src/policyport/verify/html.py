"""report.html: one self-contained page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from string import Template

from policyport.spec.manifest import Manifest
from policyport.spec.spaces import describe
from policyport.verify.report import Check, Report
from policyport.verify.snippets import snippets

PAGE_FILE = "report.html"
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 720, 220, 48, 24
_SMALLEST, _LARGEST = -9, 1  # the chart's decades


def render(report: Report, manifest: Manifest) -> str:
    source = manifest.source
    sections = {
        "First difference": _mismatches(report),
        "Warnings": _list(report.warnings),
        "From observation to action": _pipeline(manifest),
        "Signature": _signature(manifest),
        "Checks": _checks(report),
        f"Returns in {report.env}": _returns(report),
        "Error over time": _charts(report),
        "Not checked": _list(report.not_checked),
        "Notes": _list(report.notes),
        "Calling it": _snippets(manifest) if report.passed else "",
    }
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        title=escape(f"{source.algorithm} from {source.framework}"),
        about=escape(
            ", ".join([source.file] * bool(source.file) + [" ".join(v) for v in source.versions.items()])
        ),
        status="passed" if report.passed else "failed",
        verdict=escape(_verdict(report)),
        sections="\n".join(f"<h2>{escape(title)}</h2>\n{body}" for title, body in sections.items() if body),
    )


def _verdict(report: Report) -> str:
    targets = dict.fromkeys(check.target for check in report.checks if report.passed or not check.passed)
    if not report.passed:
        return f"Failed: {', '.join(targets)} did not act like the original."
    steps = sum(check.steps for check in report.checks)
    return (
        f"Verified: {', '.join(targets)} acted like the original on all {steps:,} steps that were compared."
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "\n".join(line("td", row) for row in rows)
    return f'<div class="wide"><table>{line("th", headings)}\n{body}</table></div>' if body else ""


def _list(items: Sequence[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(item)}</li>" for item in items) + "</ul>" if items else ""


def _mismatches(report: Report) -> str:
    first: dict[str, Check] = {}
    for check in report.checks:
        if not check.passed:
            first.setdefault(check.target, check)
    return "".join(
        f'<div class="mismatch"><b>{escape(check.target)}, {escape(check.name)}: step {found.step}</b>'
        + _table(("", found.output), (("original", found.expected), ("export", found.actual)))
        + f"<p>Likely cause: {escape(found.cause)}</p></div>"
        for check in first.values()
        if (found := check.mismatch)
    )


def _pipeline(manifest: Manifest) -> str:
    steps = [(stage.name, stage.detail) for stage in manifest.built_in]
    if manifest.kind == "policy":
        steps.insert(0, ("observation", describe(manifest.observation_space)))
        steps.append(("action", describe(manifest.action_space)))
    items = "".join(f"<li><b>{escape(name)}</b> {escape(detail)}</li>" for name, detail in steps)
    return f'<ol class="pipeline">{items}</ol>'


def _signature(manifest: Manifest) -> str:
    sides = (("in", manifest.signature.inputs), ("out", manifest.signature.outputs))
    return _table(
        ("", "name", "type", "shape", "role"),
        (
            (
                side,
                spec.name,
                spec.dtype,
                spec.shape_text,
                f"{spec.noise} {spec.role.value.replace('_', ' ')}",
            )
            for side, specs in sides
            for spec in specs
        ),
    )


def _checks(report: Report) -> str:
    return _table(
        (
            "target",
            "check",
            "result",
            "steps",
            "differing",
            "near-ties",
            f"max error (limit {report.tolerance:g})",
        ),
        (
            (
                *(check.target, check.name, "passed" if check.passed else "FAILED"),
                *(check.steps, check.differing, check.near_ties),
                "–" if check.max_error is None else f"{check.max_error:.1e}",
            )
            for check in report.checks
        ),
    )


def _returns(report: Report) -> str:
    seeds = max(map(len, report.returns.values()), default=0)
    return _table(
        ("", "mean", *(f"seed {seed}" for seed in range(seeds))),
        (
            (name, *(f"{x:.1f}" for x in (mean, *report.returns[name])))
            for name, mean in report.mean_returns.items()
        ),
    )


def _charts(report: Report) -> str:
    names = ("replay, batch 1", "closed loop")
    groups = ([check for check in report.checks if check.name == name and check.errors] for name in names)
    return "".join(_chart(checks, report.tolerance) for checks in groups if checks)


def _chart(checks: Sequence[Check], tolerance: float) -> str:
    marks = [
        f'<line class="grid" x1="{_LEFT}" x2="{_WIDTH}" y1="{_y(10.0**e)}" y2="{_y(10.0**e)}"/>'
        + _label(_LEFT - 6, _y(10.0**e) + 4, "0" if e == _SMALLEST else f"1e{e}")
        for e in range(_SMALLEST, _LARGEST, 3)
    ]
    marks.append(
        f'<line class="limit" x1="{_LEFT}" x2="{_WIDTH}" y1="{_y(tolerance)}" y2="{_y(tolerance)}"/>'
        + _label(_WIDTH, _y(tolerance) - 5, "tolerance")
        + _label(_LEFT + 30, _HEIGHT - 6, "step 0")
        + _label(_WIDTH, _HEIGHT - 6, str(max(check.steps for check in checks)))
    )
    legend = ""
    for index, check in enumerate(checks):
        stride = (_WIDTH - _LEFT) / max(len(check.errors) - 1, 1)
        points = " ".join(f"{_LEFT + i * stride:.0f},{_y(error)}" for i, error in enumerate(check.errors))
        marks.append(f'<polyline class="series-{index % 4}" points="{points}"/>')
        legend += f' <span class="series-{index % 4}">━ {escape(check.target)}</span>'
    meaning = "1 where an action differs" if checks[0].max_error is None else "error as a share of the scale"
    return (
        f"<figure><figcaption>{escape(checks[0].name)}: {meaning}{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(marks)}</svg></figure>'
    )


def _label(right: int, baseline: int, text: str) -> str:
    return f'<text x="{right}" y="{baseline}" text-anchor="end">{text}</text>'


def _y(error: float) -> int:
    decade = min(math.log10(max(error, 10.0**_SMALLEST)), _LARGEST)
    return round((_HEIGHT - _BOTTOM) * (_LARGEST - decade) / (_LARGEST - _SMALLEST))


def _snippets(manifest: Manifest) -> str:
    return "".join(
        f"<h3>{escape(title)}</h3><pre>{escape(code)}</pre>" for title, code in snippets(manifest).items()
    )
