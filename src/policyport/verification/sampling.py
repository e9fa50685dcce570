"""Checking a sampling policy: its distribution against the original's, and its targets against each other."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from policyport.contract.signature import Role, Signature
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.runtime.noise import draw_noise
from policyport.runtime.runners import Runner
from policyport.verification.judge import Judge
from policyport.verification.oracle import Oracle
from policyport.verification.report import Check, Mismatch

_OBSERVATIONS = 8
_ORIGINAL_DRAWS = 400
_EXPORT_DRAWS = 4000
_CHUNK_ELEMENTS = 2**22
_QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
_MOST_CHOICES = 32  # up to this many values, each gets its own bin
_ALARM_SIGMAS = 5.5  # one false alarm in fifty million, per statistic


def check_distribution(oracle: Oracle, runner: Runner, trace: Trace, rng: np.random.Generator) -> Check:
    """A chi-squared test of the original's draws against the export's, on first steps of episodes."""
    signature = oracle.manifest.signature
    steps = np.linspace(0, len(trace) - 1, _OBSERVATIONS).astype(int)
    statistics = []
    for step in steps:
        row = {name: array[step : step + 1] for name, array in trace.inputs.items()}
        theirs = concatenate([oracle.step(row, sample=True)[0].outputs for _ in range(_ORIGINAL_DRAWS)])
        ours = concatenate(list(_draws(signature, runner, row, rng)))
        pairs = zip(_columns(signature, theirs), _columns(signature, ours), strict=True)
        statistics.append([_chi_squared(*pair) for pair in pairs])
    table = np.array(statistics)  # [observation, column, (statistic, bins)]
    sigmas = max(_sigmas(*total) for total in (*table.sum(axis=0), *table.reshape(-1, 2)))
    check = Check("onnx", "distribution", _OBSERVATIONS * _ORIGINAL_DRAWS)
    if sigmas <= _ALARM_SIGMAS:
        return check
    step = int(steps[table[..., 0].sum(axis=1).argmax()])
    cause = "the noise is scaled, squashed, clipped or masked differently from the original's sampling."
    return replace(
        check, mismatch=Mismatch(step, "the distribution", "its own", f"{sigmas:.0f} sigma off", cause)
    )


def check_same_noise(
    judge: Judge, runners: dict[str, Runner], trace: Trace, rng: np.random.Generator
) -> list[Check]:
    """Every target must turn the same noise into the action that the ONNX file takes."""
    signature = judge.manifest.signature
    inputs = trace.inputs | draw_noise(signature.having(Role.NOISE), len(trace), rng)
    results = {name: run(inputs | signature.initial_state(len(trace))) for name, run in runners.items()}
    expected = Trace(inputs, np.ones(len(trace), bool), results.pop("onnx"))
    return [judge.check(name, "same noise as onnx", expected, actual) for name, actual in results.items()]


def _draws(signature: Signature, runner: Runner, row: Arrays, rng: np.random.Generator) -> Iterator[Arrays]:
    size = sum(math.prod(spec.shape) for spec in signature.inputs)
    rows = min(max(_CHUNK_ELEMENTS // size, 1), _EXPORT_DRAWS)
    repeated = {name: np.repeat(array, rows, axis=0) for name, array in row.items()}
    for _ in range(_EXPORT_DRAWS // rows):
        outputs = runner(
            repeated | signature.initial_state(rows) | draw_noise(signature.having(Role.NOISE), rows, rng)
        )
        yield {spec.name: outputs[spec.name] for spec in signature.having(Role.ACTION)}


def _columns(signature: Signature, draws: Arrays) -> np.ndarray:
    """Each part of the action, and differences of neighbours, which show noise that is wrongly shared."""
    parts = [draws[spec.name].reshape(len(draws[spec.name]), -1) for spec in signature.having(Role.ACTION)]
    values = np.hstack(parts).astype(float)
    return np.hstack([values, np.diff(values, axis=1)]).T


def _chi_squared(theirs: np.ndarray, ours: np.ndarray) -> tuple[float, int]:
    if not (np.isfinite(theirs).all() and np.isfinite(ours).all()):
        return math.inf, 1
    values = np.unique(np.concatenate([theirs, ours]))
    edges = (
        values if len(values) <= _MOST_CHOICES and (values % 1 == 0).all() else np.quantile(ours, _QUANTILES)
    )
    # Clipping piles draws up on a bound, and rounding must not decide on which side of an edge they fall.
    edges = _clear_of(edges, 1e-4 * max(1.0, float(np.abs(ours).max())))
    observed, reference = (
        np.bincount(np.searchsorted(edges, side), minlength=len(edges) + 1) for side in (theirs, ours)
    )
    expected = reference * len(theirs) / len(ours)
    # Square roots give counts unit variance, and keep nearly empty bins from raising alarms.
    residuals = 2 * (np.sqrt(observed + 3 / 8) - np.sqrt(expected + 3 / 8))
    return float(np.sum(residuals**2) / (1 + len(theirs) / len(ours))), int(np.sum(observed + reference > 0))


def _clear_of(edges: np.ndarray, gap: float) -> np.ndarray:
    """An edge just above each cluster of `edges`."""
    return edges[np.append(np.diff(edges) > 2 * gap, True)] + gap


def _sigmas(statistic: float, degrees: float) -> float:
    """Wilson and Hilferty's normal approximation of the chi-squared distribution."""
    variance = 2 / (9 * degrees)
    return ((statistic / degrees) ** (1 / 3) - 1 + variance) / math.sqrt(variance)
