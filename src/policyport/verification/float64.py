"""Refusing a policy whose float64 observations lose more in the signature's float32 than it can bear."""

from dataclasses import replace

import numpy as np

from policyport.contract.reference import InputStatistics, Original
from policyport.contract.signature import Role
from policyport.contract.spaces import Box, leaves
from policyport.contract.trace import Arrays, Trace
from policyport.verification.boundaries import boundary_probes
from policyport.verification.judge import Judge
from policyport.verification.oracle import Oracle
from policyport.verification.probes import usual_inputs
from policyport.verification.report import Check

_EPSILON_STD = 2e-4  # up to this, a std is mostly the usual epsilon of 1e-8 under the root
_PRIOR_STD = 1e-3  # running statistics that start at a variance of 1 leave this much on a constant
_ON_GRID = 0.05  # of one step of float32
_LARGEST_COUNT = 2**16  # a smaller whole number is a count, a flag or an id, and was never rounded
_ROUNDED = (
    "its observations are float64, and rounding them to the signature's float32 changes the original's own "
    "action. Subtract an origin from large values, such as map coordinates, in the environment and from the "
    "normaliser's mean."
)
_IF_FLOAT32 = "If they are float32 after all, or constant, show that with --env or --trace."
_IF_HARMLESS = "If an error of {:.1e} of the action's scale is harmless, say so with --tolerance."


def check_float64(
    judge: Judge, oracle: Oracle, original: Original, played: Trace | None, recording: Trace | None
) -> list[Check]:
    """Ask the original about observations before and after rounding. Gives the check that failed, if any.

    `played` holds the original's steps in an environment, and `recording` those of `--trace`.
    """
    around_offsets = {name: InputStatistics.of(offset, 1) for name, offset in original.offsets.items()}
    original = replace(original, statistics={**around_offsets, **original.statistics})
    real = [trace for trace in (played, recording) if trace]
    rng, features = np.random.default_rng(0), _float64_features(oracle, original, played, recording)
    if original.rounds_observations or not features or not _takes_float64(oracle, original, features, rng):
        return []
    rounded = [trace for trace in real if _rounded_inputs(trace)]
    made_up = _made_up(oracle, original, features, rng)
    if rounded:
        made_up = [_with_constants_of(rounded[0], trace) for trace in made_up]
    for trace in [*rounded, *made_up]:
        if (check := _compare(judge, oracle, trace)) and check.mismatch:
            advice = [_ROUNDED]
            if not rounded:
                advice.append(_IF_FLOAT32)
            if check.max_error and check.max_error > judge.tolerance:
                advice.append(_IF_HARMLESS.format(check.max_error))
            return [replace(check, mismatch=replace(check.mismatch, cause=" ".join(advice)))]
    return []


def _rounded_inputs(trace: Trace) -> list[str]:
    return [name for name, values in trace.unrounded.items() if (values != trace.inputs[name]).any()]


def _float64_features(
    oracle: Oracle, original: Original, played: Trace | None, recording: Trace | None
) -> Arrays:
    """Flag, by input, the elements that are float64 by what was seen, declared or measured."""
    features = {name: np.array(True) for x in (played, recording) if x for name in _rounded_inputs(x)}
    if played:  # the environment has shown what it gives, whatever it declares
        return features
    spaces = leaves(oracle.manifest.observation_space)
    for spec in oracle.manifest.signature.having(Role.OBSERVATION):
        leaf, statistics = spaces[spec.path], original.statistics.get(spec.name)
        if not isinstance(leaf, Box) or spec.dtype != "float32" or spec.mask_groups:
            continue
        if leaf.source_dtype == "float64":
            features[spec.name] = np.array(True)
        elif statistics and not leaf.source_dtype and not recording:
            features[spec.name] = ~_is_constant(statistics)
    return features


def _is_constant(statistics: InputStatistics) -> np.ndarray:
    """Flag the features whose spread does not show that they were finer than float32."""
    nearest = statistics.mean.astype(np.float32)
    is_on_grid = np.abs(statistics.mean - nearest) <= _ON_GRID * np.spacing(np.abs(nearest))
    return statistics.std <= np.where(is_on_grid, _PRIOR_STD, _EPSILON_STD)


def _takes_float64(oracle: Oracle, original: Original, features: Arrays, rng: np.random.Generator) -> bool:
    """Say whether the original takes float64. If not, whoever calls it rounds the observations already."""
    steps = usual_inputs(oracle.manifest, original, rng).take(np.arange(4))
    widened = replace(steps, inputs=steps.inputs | {x: steps.inputs[x].astype(float) for x in features})
    return bool(oracle.answer(widened).kept) or not oracle.answer(steps).kept


def _made_up(oracle: Oracle, original: Original, features: Arrays, rng: np.random.Generator) -> list[Trace]:
    """Make usual inputs, copies of the example and inputs near a change of choice, with digits to lose."""
    usual = usual_inputs(oracle.manifest, original, rng)
    traces = [usual]
    if original.example:
        copies = {
            name: np.repeat(row, len(usual), axis=0).astype(usual.inputs[name].dtype)
            for name, row in original.example.items()
        }
        traces.append(Trace(usual.inputs | copies, usual.episode_start))
    answered = oracle.answer(usual).steps
    if answered and (near := boundary_probes(oracle, Trace.join(answered), rng)):
        traces.append(near)
    unrounded = [{name: _unrounded(x.inputs[name], features[name], rng) for name in features} for x in traces]
    return [replace(trace, unrounded=values) for trace, values in zip(traces, unrounded, strict=True)]


def _with_constants_of(real: Trace, made_up: Trace) -> Trace:
    """Give the elements that never vary in the `real` steps their one value, such as a robot's masses."""
    unrounded = dict(made_up.unrounded)
    for name in _rounded_inputs(real):
        is_constant = (real.inputs[name] == real.inputs[name][0]).all(axis=0)
        unrounded[name] = np.where(is_constant, real.unrounded[name][0], unrounded[name])
    inputs = made_up.inputs | {name: values.astype(np.float32) for name, values in unrounded.items()}
    return replace(made_up, inputs=inputs, unrounded=unrounded)


def _unrounded(values: np.ndarray, is_float64: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw float64 numbers that round to `values`."""
    is_exact = np.isinf(values) | ((values == np.rint(values)) & (np.abs(values) < _LARGEST_COUNT))
    step = np.spacing(np.where(is_exact, 0, values)).astype(float)
    return values + np.where(is_float64 & ~is_exact, step * rng.uniform(-0.5, 0.5, values.shape), 0)


def _compare(judge: Judge, oracle: Oracle, trace: Trace) -> Check | None:
    exact = oracle.answer(Trace(trace.inputs | trace.unrounded, trace.episode_start))
    if not exact.kept:
        return None
    expected = Trace.join(exact.steps)
    rounded = oracle.answer(Trace(trace.take(np.array(exact.kept)).inputs, expected.episode_start))
    if not rounded.kept:
        return None
    actual = Trace.join(rounded.steps).outputs
    actions = {spec.name: actual[spec.name] for spec in oracle.manifest.signature.having(Role.ACTION)}
    expected = expected.take(np.array(rounded.kept))
    expected = replace(expected, outputs={name: expected.outputs[name] for name in actions})
    return judge.check("onnx", "float64 observations", expected, actions)
