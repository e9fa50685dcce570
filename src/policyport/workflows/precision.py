"""`--precision`: writing targets again in fewer bits, with more in each try, until they are accepted."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from statistics import median
from typing import Any

from policyport import targets
from policyport.contract.errors import InputError, VerificationError
from policyport.contract.findings import not_checked, warning
from policyport.contract.manifest import Manifest
from policyport.contract.precision import DEFAULT_MAX_LOSS, FLOAT16, FLOAT32, INT8, Precision, steps_file
from policyport.contract.signature import Role
from policyport.contract.targets import TARGETS
from policyport.contract.trace import Trace
from policyport.files.arrays import write_trace
from policyport.graph.precision.plans import PrecisionPlan, PrecisionPlanner
from policyport.runtime.policy import Policy
from policyport.runtime.runners import Runner, open_policy
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.verification.acceptance import BoundedJudge, Outcome, apply_rule, note_outcome
from policyport.verification.compare import action_errors
from policyport.verification.real_steps import RealSteps
from policyport.verification.replay import replay_alone
from policyport.verification.returns import NoGain, ReturnTrial
from policyport.verification.verifier import Verifier
from policyport.workflows.bench import step_durations
from policyport.workflows.checking import failure

_log = logging.getLogger(__name__)
_MARGIN = 2  # a measured bound is this many times the error, since other machines round differently
_SPARE_STEPS = 3  # and it lets this many more discrete actions differ
_WARNED_SIZE = {INT8: 0.40, FLOAT16: 0.55}
_TIMING_ROUNDS, _ROUND_SECONDS = 3, 0.03
_NO_GAIN = warning(
    "no-gain", "The original has no clear gain over a random policy, so only --max-error judged the files."
)


@dataclass(frozen=True)
class PrecisionOptions:
    name: str
    max_loss: float | None  # None without an environment
    max_error: float | None  # None where the return alone decides
    needs_gain: bool = False  # whether `max_error` cannot stand in for a return that says nothing

    @staticmethod
    def of(
        name: Any, max_loss: Any, max_error: Any, has_env: bool, has_trace: bool
    ) -> PrecisionOptions | None:
        """Read what the user gave. Gives None for float32."""
        limits = {"--max-loss": max_loss, "--max-error": max_error}
        given = {flag: limit for flag, limit in limits.items() if limit is not None}
        if name not in (None, FLOAT32, FLOAT16, INT8):
            raise InputError(f"Unknown precision {name!r}. Choose from: {FLOAT32}, {FLOAT16}, {INT8}.")
        for flag, limit in given.items():
            if name in (None, FLOAT32):
                raise InputError(
                    f"{flag} is a limit for --precision float16 or int8. Add that, or leave it out."
                )
            if not (isinstance(limit, Real) and 0 < float(limit) < 1):
                raise InputError(f"{flag} must be a share between 0 and 1, such as 0.03, not {limit!r}.")
        if name in (None, FLOAT32):
            return None
        if has_env:
            needs_gain = max_loss is not None or max_error is None
            max_error = None if max_error is None else float(max_error)
            return PrecisionOptions(name, float(max_loss or DEFAULT_MAX_LOSS), max_error, needs_gain)
        if not has_trace:
            raise InputError(
                f"--precision {name} can ruin a policy, so it needs something to be judged by. Pass --env, "
                "to judge the return, or --trace with --max-error, to judge the actions."
            )
        if max_loss is not None:
            raise InputError(
                "--max-loss judges the return, which needs --env. With --trace alone, pass --max-error."
            )
        if max_error is None:
            raise InputError(
                f"A trace does not show how much error this task bears, and --precision {name} adds some. "
                "Pass --env, to judge the return, or say it with --max-error, such as 0.01."
            )
        return PrecisionOptions(name, None, float(max_error))


def taking_precision(names: Iterable[str]) -> list[str]:
    """Pick the targets that --precision applies to. Raises InputError if there is none."""
    if not (chosen := [name for name in names if TARGETS[name].takes_precision]):
        possible = [name for name, target in TARGETS.items() if target.takes_precision]
        raise InputError(
            f"--precision applies only to {', '.join(possible)}; the other targets stay in float32. "
            f"Add one, as in --to {possible[0]}."
        )
    return chosen


class Reduction:
    """A search that replaces targets which `verifier` passed in float32, and their results in its report."""

    def __init__(self, wanted: PrecisionOptions, verifier: Verifier, folder: Path) -> None:
        self._wanted, self._verifier, self._folder = wanted, verifier, folder
        self._manifest = manifest = verifier.manifest
        master, loop, recording = open_policy("onnx", folder, manifest), verifier.loop, verifier.recording
        try:
            self._trial = ReturnTrial(loop, master) if loop else None
        except NoGain:
            if wanted.needs_gain:
                raise
            self._trial, self._wanted = None, replace(wanted, max_loss=None)
            verifier.report.add(_NO_GAIN)
        _log.info("Calibrating")
        if loop:
            self._real = RealSteps.from_play(loop, master, recording)
        else:
            assert recording is not None  # or the options would have been refused
            self._real = RealSteps.from_recording(manifest, master, recording)
        if self._real.cut_off_at and manifest.signature.state_pairs:
            text = f"The error past step {self._real.cut_off_at:,} of an episode, where it was cut off."
            verifier.report.add(not_checked("longer-episodes", text))

    def write(self, policy: PolicyGraph, names: Sequence[str], options: TargetOptions) -> Manifest:
        """Give the manifest with each target's rule. Raises VerificationError if no plan passes."""
        actions = [spec.name for spec in self._manifest.signature.having(Role.ACTION)]
        compare, steps = partial(action_errors, self._manifest), self._real.calibration
        planner = PrecisionPlanner(policy.one_row(), actions, compare, self._wanted.name, steps)
        float32_bytes = {name: targets.size(name, self._folder) for name in names}
        accepted, refused = dict(self._manifest.targets), {name: list[Outcome]() for name in names}
        for plan in planner.plans():
            for name in list(refused):
                _log.info(f"Writing {name} at {plan.size:.0%} of the weights' size")
                info = targets.write(name, replace(policy, reduced=plan.program), self._folder, options)
                runner = open_policy(name, self._folder, self._manifest)
                outcome = self._judge(name, runner, plan)
                if not outcome.passed:
                    refused[name].append(outcome)
                    continue
                accepted[name] = replace(info, precision=outcome.rule)
                self._keep(name, runner, outcome, plan)
                self._verifier.report.precision[name] |= {
                    "float32_bytes": float32_bytes[name],
                    "tries": len(refused.pop(name)) + 1,
                }
            if not refused:
                return replace(self._manifest, targets=accepted)
        raise self._refusal(*next(iter(refused.items())))

    def _judge(self, name: str, runner: Runner, plan: PrecisionPlan) -> Outcome:
        wanted, traces = self._wanted, self._real.judged
        max_error = wanted.max_error or max(self._measured_bound(name, runner, steps) for steps in traces)
        rule = Precision(plan.name, plan.layers, max_error, wanted.max_loss)
        return apply_rule(rule, self._manifest, name, runner, traces, self._trial)

    def _measured_bound(self, name: str, runner: Runner, steps: Trace) -> float:
        """Measure the bound that `verify` holds the file to where it has no environment."""
        check = replay_alone(BoundedJudge(self._manifest, math.inf), name, runner, steps)
        bound = _MARGIN * check.max_error if check.max_error and math.isfinite(check.max_error) else 0.0
        if any(spec.dtype != "float32" for spec in self._manifest.signature.having(Role.ACTION)):
            bound += _SPARE_STEPS / max(len(steps), len(self._real.stored))
        return _rounded_up(max(bound, self._verifier.report.tolerance))

    def _keep(self, name: str, runner: Runner, outcome: Outcome, plan: PrecisionPlan) -> None:
        verifier, report, steps = self._verifier, self._verifier.report, self._real.stored
        (self._folder / steps_file(name)).parent.mkdir(exist_ok=True)
        write_trace(self._folder / steps_file(name), steps)
        report.checks = [check for check in report.checks if check.target != name]
        note_outcome(verifier, name, runner, outcome, steps)
        microseconds, float32_microseconds = self._time([runner, verifier.runners[name]])
        report.precision[name] |= {
            "effects": plan.effects,
            "bytes": targets.size(name, self._folder),
            "microseconds": microseconds,
            "float32_microseconds": float32_microseconds,
        }
        if plan.size > _WARNED_SIZE[self._wanted.name]:
            text = (
                f"so many layers stay above {self._wanted.name} that its weights take {plan.size:.2f} of "
                "float32's size."
            )
            text += "" if plan.name == self._wanted.name else f" The file counts as {plan.name}."
            report.add(warning("barely-smaller", text, target=name))

    def _time(self, runners: Sequence[Runner]) -> list[float]:
        """Measure the microseconds of one `act` from Python, for each runner in its best round."""
        manifest, steps = self._manifest, self._real.stored
        policies = [Policy(manifest, runner, 0) for runner in runners]
        medians = [
            [median(step_durations(policy, manifest, steps, _ROUND_SECONDS)) for policy in policies]
            for _ in range(_TIMING_ROUNDS)
        ]
        return [1e6 * min(times) for times in zip(*medians, strict=True)]

    def _refusal(self, name: str, outcomes: Sequence[Outcome]) -> VerificationError:
        best = min(outcomes, key=lambda x: (0, x.loss.high) if x.loss else (1, x.error))
        if best.loss:
            found, flag, enough = str(best.loss), "--max-loss", best.loss.high
        else:
            found = f"has an error of {best.error:.3g}, and the limit is {best.rule.max_error:g}"
            flag, enough = "--max-error", best.error
        looser = f"{flag} {_rounded_up(enough):g} would accept that. " if 0 < enough < 0.99 else ""
        reason = (
            f"{name} does not pass in {self._wanted.name}, even with its worst layers raised. The best try "
            f"{found}. {looser}Without --precision it passes."
        )
        report = replace(self._verifier.report, checks=best.checks, precision={name: best.to_json()})
        return failure(reason, report, self._manifest)


def _rounded_up(number: float) -> float:
    """Round up to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 1)
    return float(f"{math.ceil(number / unit) * unit:.2g}")
