"""A diagnosis as one self-contained page, with a plot for each finding."""

from dataclasses import dataclass

import numpy as np

from policyport import templating
from policyport.contract.manifest import Manifest
from policyport.field.disagreement import LOGGED_ACTION
from policyport.field.findings import Diagnosis, LogFinding, element_labels
from policyport.field.log import ACTION

_LEFT, _WIDTH, _HEIGHT = 56, 664, 130
_STEPS, _LEAD_IN, _PLOTS = 250, 25, 2


@dataclass(frozen=True)
class _Plot:
    title: str
    steps: tuple[int, int]
    low: float
    high: float
    paths: dict[str, str]  # for SVG, by curve


def render(diagnosis: Diagnosis, manifest: Manifest, log_name: str) -> str:
    plots = [_plots(finding, manifest) for finding in diagnosis.findings]
    return templating.render(
        "policyport.verification", "diagnosis.html", diagnosis=diagnosis, plots=plots, log_name=log_name
    )


def _plots(finding: LogFinding, manifest: Manifest) -> list[_Plot]:
    """Plot the elements that show the finding best, from shortly before its first step."""
    first = max(finding.steps[0] - _LEAD_IN, 0)
    count = min([_STEPS, *(len(curve) - first for curve in finding.curves.values())])
    curves = {label: x[first : first + count].astype(float) for label, x in finding.curves.items()}
    if not curves or count < 1:
        return []
    one, *others = curves.values()
    name = ACTION if LOGGED_ACTION in curves else finding.input
    elements = [at for at in finding.elements if name == finding.input and at < one.shape[1]] or list(
        range(one.shape[1])
    )
    if others:
        elements.sort(key=lambda at: -np.nansum(np.abs(one - others[0])[:, at]))
    plots = []
    for at, label in zip(elements[:_PLOTS], element_labels(manifest, name, elements), strict=False):
        lines = {curve: x[:, at] for curve, x in curves.items()}
        shown = np.concatenate([x[np.isfinite(x)] for x in lines.values()])
        low, high = (float(shown.min()), float(shown.max())) if len(shown) else (0.0, 1.0)
        paths = {curve: _path((high - x) / (high - low or 1)) for curve, x in lines.items()}
        plots.append(_Plot(f"{name}[{label}]", (first, first + count - 1), low, high, paths))
    return plots


def _path(depths: np.ndarray) -> str:
    """Join the points, which lie from 0 at the top to 1, and leave a gap at each NaN."""
    xs, is_known = _LEFT + np.linspace(0, _WIDTH, len(depths)), np.isfinite(depths)
    follows = np.append(False, is_known[:-1])
    return " ".join(
        f"{'L' if follows[at] else 'M'}{xs[at]:.1f},{8 + _HEIGHT * depths[at]:.1f}"
        for at in np.flatnonzero(is_known)
    )
