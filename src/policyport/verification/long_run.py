"""What shows only late in an episode: a state that drifts, and integers that overflow."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from policyport.contract.progress import with_progress
from policyport.contract.signature import Role
from policyport.contract.trace import Arrays, Trace
from policyport.runtime.runners import Runner
from policyport.verification.budget import Budget
from policyport.verification.compare import differences
from policyport.verification.judge import Judge, show
from policyport.verification.oracle import Oracle, OutsideDomain, is_finite
from policyport.verification.replay import EngineFault, one_by_one, play_back
from policyport.verification.report import Check, Mismatch
from policyport.verification.stability import JUMP

NAME = "long episode"
_USUAL_STEPS = 96  # a trace starts with real inputs, or with made-up ones of the usual size
_MOST_BYTES = 2**27  # of one input over the episode. A larger one, such as a camera's, stands still.
_STATES, _RUNS_FOR_A_STATE = 64, 3
_ROUNDED_FROM = 2**22  # a larger count loses bits in float32, so that a sine of it is a matter of rounding
_LATE = "it agrees early in an episode, and not later: a state drifts or overflows."
_OVERFLOW = "its integer arithmetic differs on large numbers, which a long episode reaches."


def long_inputs(trace: Trace, length: int, rng: np.random.Generator) -> Trace:
    """Make one episode of the first steps of `trace`, in random order."""
    rows = np.append(0, rng.integers(min(len(trace), _USUAL_STEPS), size=length - 1))
    inputs = {
        name: x[rows]
        if length * x[0].nbytes <= _MOST_BYTES
        else np.broadcast_to(x[0], (length, *x.shape[1:]))
        for name, x in trace.inputs.items()
    }
    return Trace(inputs, np.arange(length) == 0)


def ask_to_the_end(oracle: Oracle, episode: Trace) -> Trace | None:
    """Play one episode with the original, up to any step that it cannot take."""
    steps, state = list[Trace](), None
    for at in with_progress(range(len(episode))):
        try:
            step, state = oracle.step({name: x[at : at + 1] for name, x in episode.inputs.items()}, state)
        except OutsideDomain:
            break
        if not is_finite(step):
            break
        steps.append(replace(step, inputs={}))
    return replace(Trace.join(steps), inputs=first(episode, len(steps)).inputs) if steps else None


def first(episode: Trace, length: int) -> Trace:
    inputs, outputs, scores = (
        {name: x[:length] for name, x in part.items()}
        for part in (episode.inputs, episode.outputs, episode.scores)
    )
    return Trace(inputs, episode.episode_start[:length], outputs, scores)


def check_episode(judge: Judge, target: str, runner: Runner, episode: Trace) -> Check:
    try:
        outputs = play_back(runner, judge.manifest, episode, one_by_one(episode))
    except EngineFault as fault:
        return Check(target, NAME, len(episode), mismatch=fault.args[0])
    check = judge.check(target, NAME, episode, outputs)
    return replace(check, mismatch=check.mismatch and replace(check.mismatch, cause=_LATE))


def check_integer_state(
    judge: Judge,
    runners: Mapping[str, Runner],
    trace: Trace,
    ranges: Mapping[str, tuple[int, int]],
    rng: np.random.Generator,
) -> list[Check]:
    """Hold each target to the ONNX file, which has the original's own integers, on states of every size."""
    signature, onnx, tried = judge.manifest.signature, runners["onnx"], list[tuple[Arrays, Arrays]]()
    affordable = Budget.of(judge.manifest).runs // _RUNS_FOR_A_STATE
    for row in rng.integers(min(len(trace), _USUAL_STEPS), size=min(_STATES, affordable)):
        inputs = trace.take(np.array([row])).inputs
        after = onnx(inputs | signature.initial_state(1))
        inputs |= {before.name: after[following.name] for before, following in signature.state_pairs}
        inputs |= {name: _of_any_size(inputs[name].shape, *bounds, rng) for name, bounds in ranges.items()}
        if (outputs := _acted(onnx, inputs)) and _is_steady(judge, onnx, inputs, outputs, list(ranges)):
            tried.append((inputs, outputs))
    return [
        _check_states(judge, name, run, tried) for name, run in runners.items() if tried and name != "onnx"
    ]


def _of_any_size(shape: tuple[int, ...], low: int, high: int, rng: np.random.Generator) -> np.ndarray:
    sizes = rng.choice([-1, 1] if low < 0 else [1], shape) * (max(-low, high) + 1.0) ** rng.random(shape)
    return np.clip(sizes, low, high).astype(np.int32)


def _acted(runner: Runner, inputs: Arrays) -> Arrays | None:
    try:
        outputs = runner(inputs)
    except Exception:  # not every state can be reached, and an index may then leave its table
        return None
    return outputs if all(np.isfinite(x).all() for x in outputs.values()) else None


def _jumps(judge: Judge, expected: Arrays, actual: Arrays) -> np.ndarray:
    steps = Trace({}, np.ones(len(next(iter(expected.values()))), bool), expected)
    return differences(judge.manifest, steps, actual, JUMP).differs


def _is_steady(judge: Judge, onnx: Runner, inputs: Arrays, outputs: Arrays, names: list[str]) -> bool:
    nearby = {name: inputs[name] - np.fix(inputs[name] / _ROUNDED_FROM).astype(np.int32) for name in names}
    again = _acted(onnx, inputs | nearby)
    return again is not None and not _jumps(judge, outputs, again).any()


def _check_states(judge: Judge, target: str, runner: Runner, tried: list[tuple[Arrays, Arrays]]) -> Check:
    signature, wrong = judge.manifest.signature, list[Mismatch]()
    integers = [x.name for x in signature.having(Role.NEXT_STATE) if x.dtype == "int32"]
    for inputs, expected in tried:
        actual = _acted(runner, inputs)
        if actual is None:
            wrong.append(Mismatch(None, "the step", "an action", "refused", _OVERFLOW))
        elif _jumps(judge, expected, actual).any() or any((expected[x] != actual[x]).any() for x in integers):
            name = max(expected, key=lambda x: np.abs(expected[x].astype(float) - actual[x]).max())
            wrong.append(Mismatch(None, name, show(expected[name][0]), show(actual[name][0]), _OVERFLOW))
    # A made-up state can meet a near-tie, or a threshold to the last bit. An overflow shows on many.
    return Check(
        target,
        "integer state",
        len(tried),
        differing=len(wrong),
        mismatch=wrong[0] if len(wrong) > 1 else None,
    )
