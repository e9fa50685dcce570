"""Running a trace through a target's real engine, one row at a time and many rows at once."""

import itertools
from dataclasses import replace

import numpy as np

from policyport.contract.controller import WANTED
from policyport.contract.errors import PolicyportError, first_line
from policyport.contract.manifest import Manifest
from policyport.contract.progress import with_progress
from policyport.contract.signature import Role, Signature
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.runtime.runners import Runner
from policyport.verification.budget import Budget
from policyport.verification.judge import Judge
from policyport.verification.report import Check, Mismatch

MANY_ROWS = 37  # a prime, so that engines meet both whole tiles and a remainder
_FEWEST_ROWS, _FEWEST_CALLS = 2, 2  # for a network that is too costly for more
_MOST_BATCH_STEPS = 32
_COST_OF_A_ROW = 4  # in runs of the budget, since a large batch falls out of the caches
_ROWS_INTERFERE = (
    "one row alone is right, so rows of a batch affect each other, or the batch size is built in."
)
_DRAWS_DIFFER = (
    "it turns the same noise into another action: its spread differs, or the model that it plans with."
)


class EngineFault(PolicyportError):
    """The engine failed, or broke the signature, as the Mismatch in its arguments says."""


def replay(judge: Judge, target: str, runner: Runner, trace: Trace) -> list[Check]:
    alone = replay_alone(judge, target, runner, trace)
    return [alone, replay_together(judge, target, runner, trace, alone)]


def replay_together(judge: Judge, target: str, runner: Runner, trace: Trace, alone: Check) -> Check:
    together = _replay(judge, target, runner, trace, _lanes(trace, judge.manifest))
    if alone.passed and together.mismatch:
        return replace(together, mismatch=replace(together.mismatch, cause=_ROWS_INTERFERE))
    return together


def replay_alone(judge: Judge, target: str, runner: Runner, trace: Trace) -> Check:
    return _replay(judge, target, runner, trace, one_by_one(trace))


def replay_drawn(judge: Judge, target: str, runner: Runner, trace: Trace) -> list[Check]:
    """Replay the steps with real noise, if the trace has any."""
    if trace.drawn is None:
        return []
    check = replay_alone(judge, target, runner, trace.drawn)
    mismatch = check.mismatch and replace(check.mismatch, cause=_DRAWS_DIFFER)
    return [replace(check, name="replay with real noise", mismatch=mismatch)]


def one_by_one(trace: Trace) -> np.ndarray:
    return np.arange(len(trace))[:, np.newaxis]


def _run_checked(runner: Runner, signature: Signature, inputs: Arrays, step: int) -> Arrays:
    """One call, whose outputs must have the signature's names, types and shapes, and a finite state."""
    rows = len(next(iter(inputs.values())))
    try:
        outputs = runner(inputs)
    except Exception as error:
        raise EngineFault(Mismatch(step, "the call", "an action", "an error", first_line(error))) from error
    for spec in signature.outputs:
        wanted, got = f"{spec.dtype}{[rows, *spec.shape]}", outputs.get(spec.name)
        found = "missing" if got is None else f"{got.dtype}{list(got.shape)}"
        if found != wanted:
            raise EngineFault(
                Mismatch(step, spec.name, wanted, found, "the file does not have the manifest's signature.")
            )
    for _, spec in signature.state_pairs:
        if not np.isfinite(outputs[spec.name]).all():
            raise EngineFault(
                Mismatch(step, spec.name, "finite values", "NaN or infinity", "the state overflows.")
            )
    return outputs


def play_back(runner: Runner, manifest: Manifest, trace: Trace, schedule: np.ndarray) -> Arrays:
    """The outputs, call after call. `schedule[i, row]` is the trace's step that `row` takes in call i."""
    signature = manifest.signature
    state, results = signature.initial_state(schedule.shape[1]), []
    # Of a controller: the output that shows most of what its network gave.
    showing = [x.name for x in signature.step_outputs if x.role is Role.ACTION or x.path == (WANTED,)]
    targets = manifest.controller and next((x for x in showing[::-1] if x in trace.outputs), None)
    for steps in with_progress(schedule):
        for array in state.values():
            array[trace.episode_start[steps]] = 0
        inputs = {key: array[steps] for key, array in trace.inputs.items()}
        outputs = _run_checked(runner, signature, inputs | state, int(steps[0]))
        state = {before.name: outputs[after.name].copy() for before, after in signature.state_pairs}
        if targets and not manifest.has_action_wrappers:
            align_last_action(state, manifest, trace.outputs[targets][steps] - outputs[targets])
        results.append({spec.name: outputs[spec.name] for spec in signature.step_outputs})
    return concatenate(results)


def align_last_action(state: Arrays, manifest: Manifest, error: np.ndarray) -> None:
    """Move a controller's last action by this step's error, which is judged where it arises.

    No robot answers in a replay, so rounding could otherwise grow without bound as the action is fed back.
    """
    controller = manifest.controller
    if (
        controller
        and not manifest.has_action_wrappers
        and any(x.name == "last_action" for x in controller.observation)
    ):
        remembered = next(x.name for x in manifest.signature.having(Role.STATE) if x.path == ("last_action",))
        state[remembered] += np.nan_to_num(controller.action_behind(error))


def _replay(judge: Judge, target: str, runner: Runner, trace: Trace, schedule: np.ndarray) -> Check:
    name, steps = f"replay, batch {schedule.shape[1]}", schedule.ravel()
    try:
        outputs = play_back(runner, judge.manifest, trace, schedule)
    except EngineFault as fault:
        return Check(target, name, len(steps), mismatch=fault.args[0])
    return judge.check(target, name, trace.take(steps), outputs, steps)


def _lanes(trace: Trace, manifest: Manifest) -> np.ndarray:
    """A schedule in which neighbouring rows hold unrelated steps, and reset at different times."""
    rng, runs = np.random.default_rng(0), Budget.of(manifest).runs
    rows = MANY_ROWS if runs >= _FEWEST_CALLS * MANY_ROWS else _FEWEST_ROWS
    if not manifest.signature.state_pairs:
        return np.resize(rng.permutation(len(trace)), (-(-len(trace) // rows), rows))
    episodes = trace.episodes()
    calls = min(
        max(map(len, episodes)), _MOST_BATCH_STEPS, max(runs // rows // _COST_OF_A_ROW, _FEWEST_CALLS)
    )
    openings = {0: [max(episodes, key=len)], 1: [episodes[-1][:1]]}  # one row goes on while the next resets
    lanes = []
    for lane in range(rows):
        others = [episodes[index][: rng.integers(1, calls + 1)] for index in rng.permutation(len(episodes))]
        order = [*openings.get(lane % 4, []), *others]
        lanes.append(list(itertools.islice(itertools.chain.from_iterable(itertools.cycle(order)), calls)))
    return np.array(lanes).T
