"""Checking a sampling policy: its distribution against the original's, and its targets against each other."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from policyport.contract.noise import Drawing, GivenNoise
from policyport.contract.progress import with_progress
from policyport.contract.signature import Role, Signature
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.runtime.noise import draw_noise
from policyport.runtime.runners import Runner
from policyport.verification.compare import differences, has_near_ties
from policyport.verification.judge import Judge
from policyport.verification.oracle import Oracle, OutsideDomain
from policyport.verification.replay import one_by_one, play_back
from policyport.verification.report import Check, Mismatch
from policyport.verification.stability import SAFETY, perturb, with_what_follows

_DRAWN, _DRAWN_PER_EPISODE = 128, 16  # steps that a trace keeps with real noise
_OBSERVATIONS = 8
_ORIGINAL_DRAWS = 400
_TIMES_AS_MANY = 10  # draws of the export, which are quicker
_CHUNK_ELEMENTS = 2**22
_QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
_MOST_CHOICES = 32  # up to this many values, each gets its own bin
_ALARM_SIGMAS = 5.5  # one false alarm in fifty million, per statistic
_NOISE_DIFFERS = "the noise is scaled, squashed, clipped or masked differently from the original's sampling."


def check_distribution(
    oracle: Oracle, runner: Runner, trace: Trace, rng: np.random.Generator, share: float
) -> Check:
    """Run a chi-squared test of the original's draws against the export's, on first steps of episodes."""
    signature, count = oracle.manifest.signature, math.ceil(share * _ORIGINAL_DRAWS)
    steps = _without_ties(oracle, runner, trace, _TIMES_AS_MANY * count)
    statistics = []
    for step in with_progress(steps):
        row = {name: array[step : step + 1] for name, array in trace.inputs.items()}
        theirs = concatenate([oracle.step(row, sample=True)[0].outputs for _ in range(count)])
        ours = concatenate(list(_draws(signature, runner, row, _TIMES_AS_MANY * count, rng)))
        pairs = zip(_columns(signature, theirs), _columns(signature, ours), strict=True)
        statistics.append([_chi_squared(*pair) for pair in pairs])
    table = np.array(statistics)  # [observation, column, (statistic, bins)]
    sigmas = max(_sigmas(*total) for total in (*table.sum(axis=0), *table.reshape(-1, 2)))
    check = Check("onnx", "distribution", len(steps) * count)
    if sigmas <= _ALARM_SIGMAS:
        return check
    step = int(steps[table[..., 0].sum(axis=1).argmax()])
    mismatch = Mismatch(step, "the distribution", "its own", f"{sigmas:.0f} sigma off", _NOISE_DIFFERS)
    return replace(check, mismatch=mismatch)


def check_given_noise(
    judge: Judge, oracle: Oracle, drawing: Drawing, drawn: Trace, uses_all: bool
) -> Check | None:
    """Give the original the noise on which the ONNX file took the steps `drawn`, and compare the actions.

    Gives None if its draws cannot be paired with the noise inputs. Unless it `uses_all`, some may be spare.
    """
    noise, steps, state = judge.manifest.signature.having(Role.NOISE), list[Trace](), None
    for at in with_progress(range(len(drawn))):
        row = drawn.take(np.array([at])).inputs
        given = GivenNoise([(spec, row[spec.name]) for spec in noise])
        try:
            with drawing(given):
                step, state = oracle.step(row, None if drawn.episode_start[at] else state, sample=True)
        except OutsideDomain:
            break
        if given.lacked_some or (given.left and uses_all):
            return None
        steps.append(replace(step, scores={}))  # those rank the choices without the noise
    if not steps:
        return None
    check = judge.check(
        "onnx", "same noise as the original", Trace.join(steps), drawn.take(np.arange(len(steps))).outputs
    )
    return replace(check, mismatch=check.mismatch and replace(check.mismatch, cause=_NOISE_DIFFERS))


def check_same_noise(
    judge: Judge, runners: dict[str, Runner], trace: Trace, rng: np.random.Generator
) -> list[Check]:
    """Check that every target turns the same noise into the action that the ONNX file takes."""
    signature, checks = judge.manifest.signature, []
    if "onnx" not in runners:
        return []
    neutral = trace.inputs | signature.initial_state(len(trace))
    noisy = neutral | draw_noise(signature.having(Role.NOISE), len(trace), rng)
    expected = Trace(noisy, np.ones(len(trace), bool), runners["onnx"](noisy))
    greedy = runners["onnx"](neutral)
    for name, run in runners.items():
        if name != "onnx":
            # Where the greedy choices differ, the replay has judged that a tie, and exploring inherits it.
            rows = np.flatnonzero(_same_choice(signature, greedy, run(neutral)))
            rows = rows if len(rows) else np.arange(len(trace))
            actual = {key: array[rows] for key, array in run(noisy).items()}
            check = judge.check(name, "same noise as onnx", expected.take(rows), actual, rows)
            checks.append(replace(check, near_ties=len(trace) - len(rows)))
    return checks


def drawn_steps(judge: Judge, onnx: Runner, trace: Trace, rng: np.random.Generator) -> Trace | None:
    """Play the first steps of `trace`'s episodes with real noise, in an ONNX file that draws as it should.

    With neutral noise a planner tries nothing, and a Gaussian hides its spread. Steps at which rounding could
    decide the action are left out, since other engines and processors must repeat these.
    """
    manifest, signature = judge.manifest, judge.manifest.signature
    first = trace.take(np.concatenate([steps[:_DRAWN_PER_EPISODE] for steps in trace.episodes()])[:_DRAWN])
    noise = signature.having(Role.NOISE)
    asked = Trace(first.inputs | draw_noise(noise, len(first), rng), first.episode_start)
    drawn = replace(asked, outputs=play_back(onnx, manifest, asked, one_by_one(asked)))
    perturbed = replace(asked, inputs=asked.inputs | perturb(noise, asked.inputs, {}, rng))
    again = play_back(onnx, manifest, perturbed, one_by_one(perturbed))
    unstable = differences(manifest, drawn, again, judge.tolerance / SAFETY).differs
    for scores in first.scores.values():
        unstable |= [has_near_ties(row, judge.tolerance) for row in scores]
    kept = np.flatnonzero(~with_what_follows(unstable, drawn, signature))
    if not len(kept):
        return None
    stable = drawn.take(kept)
    stable.episode_start[0] = True
    return stable


def _same_choice(signature: Signature, first: Arrays, second: Arrays) -> np.ndarray:
    """Say for each row whether every discrete action is the same."""
    rows = len(next(iter(second.values())))
    names = [spec.name for spec in signature.having(Role.ACTION) if spec.dtype != "float32"]
    same = [(first[name] == second[name]).reshape(rows, -1).all(axis=1) for name in names]
    return np.asarray(np.all([np.ones(rows, bool), *same], axis=0))


def _without_ties(oracle: Oracle, runner: Runner, trace: Trace, rows: int) -> np.ndarray:
    """Spread some steps over `trace`, but none at which a tie parts the greedy choices of the two."""
    signature, chosen = oracle.manifest.signature, []
    for span in filter(len, np.array_split(np.arange(len(trace)), _OBSERVATIONS)):
        for step in span:
            row = {name: array[step : step + 1] for name, array in trace.inputs.items()}
            theirs = oracle.answer(Trace(row, np.array([True]))).steps
            if (
                theirs
                and _same_choice(signature, theirs[0].outputs, runner(_repeated(signature, row, rows))).all()
            ):
                chosen.append(step)
                break
    return np.array(chosen or [0])


def _repeated(signature: Signature, row: Arrays, most: int) -> Arrays:
    """Repeat `row` as often as one call should take it, each time at the start of an episode."""
    size = sum(math.prod(spec.shape) for spec in signature.inputs)
    rows = min(max(_CHUNK_ELEMENTS // size, 1), most)
    copies = {name: np.repeat(array, rows, axis=0) for name, array in row.items()}
    return copies | signature.initial_state(rows)


def _draws(
    signature: Signature, runner: Runner, row: Arrays, count: int, rng: np.random.Generator
) -> Iterator[Arrays]:
    repeated = _repeated(signature, row, count)
    rows = len(next(iter(repeated.values())))
    for _ in range(count // rows):
        outputs = runner(repeated | draw_noise(signature.having(Role.NOISE), rows, rng))
        yield {spec.name: outputs[spec.name] for spec in signature.having(Role.ACTION)}


def _columns(signature: Signature, draws: Arrays) -> np.ndarray:
    """Return each part of the action, and differences of neighbours, which show wrongly shared noise."""
    parts = [draws[spec.name].reshape(len(draws[spec.name]), -1) for spec in signature.having(Role.ACTION)]
    values = np.hstack(parts).astype(float)
    return np.hstack([values, np.diff(values, axis=1)]).T


def _chi_squared(theirs: np.ndarray, ours: np.ndarray) -> tuple[float, int]:
    if not (np.isfinite(theirs).all() and np.isfinite(ours).all()):
        return math.inf, 1
    values = np.unique(np.concatenate([theirs, ours]))
    are_choices = len(values) <= _MOST_CHOICES and (values % 1 == 0).all()
    edges = values if are_choices else np.quantile(ours, _QUANTILES)
    # Clipping piles draws up on a bound, and rounding must not decide on which side of an edge they fall.
    gap = 1e-4 * max(1.0, float(np.abs(ours).max()))
    edges = edges[np.append(np.diff(edges) > 2 * gap, True)] + gap  # just above each cluster
    observed = np.bincount(np.searchsorted(edges, theirs), minlength=len(edges) + 1)
    reference = np.bincount(np.searchsorted(edges, ours), minlength=len(edges) + 1)
    expected = reference * len(theirs) / len(ours)
    # Square roots give counts unit variance, and keep nearly empty bins from raising alarms.
    residuals = 2 * (np.sqrt(observed + 3 / 8) - np.sqrt(expected + 3 / 8))
    return float(np.sum(residuals**2) / (1 + len(theirs) / len(ours))), int(np.sum(observed + reference > 0))


def _sigmas(statistic: float, degrees: float) -> float:
    """Turn a chi-squared statistic into sigmas, by Wilson and Hilferty's approximation."""
    variance = 2 / (9 * degrees)
    return ((statistic / degrees) ** (1 / 3) - 1 + variance) / math.sqrt(variance)
