"""Holding a file in lower precision to its rule: a bound on its actions' error, and on its loss of return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from policyport.contract.findings import not_checked, note
from policyport.contract.manifest import Manifest
from policyport.contract.precision import Precision
from policyport.contract.signature import Role
from policyport.contract.trace import Arrays, Trace
from policyport.runtime.runners import Runner
from policyport.verification.compare import action_errors, relative_error
from policyport.verification.judge import Judge, show
from policyport.verification.replay import one_by_one, play_back, replay_alone, replay_together
from policyport.verification.report import Check, Mismatch
from policyport.verification.returns import Loss, ReturnTrial
from policyport.verification.verifier import Verifier


@dataclass(frozen=True)
class BoundedJudge(Judge):
    """Judges only actions. `tolerance` bounds their largest error, and the share of choices that differ."""

    def check(
        self, target: str, name: str, expected: Trace, actual: Arrays, steps: np.ndarray | None = None
    ) -> Check:
        errors, differs = action_errors(self.manifest, expected.outputs, actual)
        actions = self.manifest.signature.having(Role.ACTION)
        error = max(float(errors.max()), float(differs.mean()))
        check = Check(target, name, len(expected), error, int(differs.sum()))
        if error <= self.tolerance:
            return check
        is_continuous = errors.max() > self.tolerance
        row = int((errors if is_continuous else differs).argmax())
        output = next(x.name for x in actions if (x.dtype == "float32") == is_continuous)
        found = "is off by {:.3g} of its scale" if is_continuous else "differs in {:.3g} of the steps"
        cause = f"its lower precision: the action {found.format(error)}, and the limit is {self.tolerance:g}."
        wanted, got = (show(side[output][row]) for side in (expected.outputs, actual))
        step = row if steps is None else int(steps[row])
        return replace(check, mismatch=Mismatch(step, output, wanted, got, cause))


@dataclass(frozen=True)
class Outcome:
    rule: Precision
    checks: list[Check]
    loss: Loss | None = None
    returns: dict[str, float] | None = None  # mean: the export's, float32's and a random policy's

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def error(self) -> float:
        return max(check.max_error or 0.0 for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        loss = self.loss and asdict(self.loss)
        return asdict(self.rule) | {"error": self.error, "loss": loss, "returns": self.returns}


def apply_rule(
    rule: Precision,
    manifest: Manifest,
    target: str,
    runner: Runner,
    traces: Sequence[Trace],
    trial: ReturnTrial | None,
) -> Outcome:
    """Replay `traces`, and with a `trial` judge the return as well, if the rule has a limit for it."""
    judge, first = BoundedJudge(manifest, rule.max_error), traces[0]
    checks = [replay_alone(judge, target, runner, steps) for steps in traces]
    if all(check.passed for check in checks):
        own = _with_own_choices(manifest, runner, first)
        checks.append(replay_together(judge, target, runner, own, checks[0]))
    outcome = Outcome(rule, [replace(check, name=f"{rule.name} {check.name}") for check in checks])
    if not (outcome.passed and trial and rule.max_loss):
        return outcome
    loss, returns = trial.judge(target, runner, rule.max_loss)
    check = Check(target, f"{rule.name} return", 0, mismatch=None if loss.passed else _lost(loss, returns))
    return Outcome(rule, [*outcome.checks, check], loss, returns)


def note_outcome(verifier: Verifier, target: str, runner: Runner, outcome: Outcome, steps: Trace) -> None:
    """Put into the report how a file met its rule, and what that rule leaves open."""
    report, rule = verifier.report, outcome.rule
    report.checks += outcome.checks
    report.precision[target] = outcome.to_json()
    if not outcome.passed:
        return
    if verifier.loop:
        verifier.record(target, verifier.loop.export(runner))
    if higher := ", ".join(f"{layer} in {kept}" for layer, kept in rule.layers.items() if kept != rule.name):
        report.add(note("layers-kept", f"layers that are not in {rule.name}: {higher}.", target=target))
    report.add(not_checked("other-inputs", "inputs unlike those that it was judged on.", target=target))
    if rule.max_loss is None:
        text = "its return, since its rule is the --max-error that was given."
        report.add(not_checked("return", text, target=target))
    elif outcome.loss is None:
        text = "the return by which it was accepted."
        report.add(not_checked("return", text, "That needs --env.", target=target))
    for output, error in _extra_errors(verifier.manifest, runner, steps).items():
        text = f"{output}, since its rule covers only actions. That is off by up to {error:.2g} of its scale."
        report.add(not_checked("extra-output", text, target=target))


def _extra_errors(manifest: Manifest, runner: Runner, steps: Trace) -> dict[str, float]:
    """Measure the outputs beside the action, which no rule bounds."""
    names = [x.name for x in manifest.signature.having(Role.EXTRA) if x.name in steps.outputs]
    outputs = play_back(runner, manifest, steps, one_by_one(steps)) if names else {}
    return {name: float(relative_error(steps.outputs[name], outputs[name]).max()) for name in names}


def _with_own_choices(manifest: Manifest, runner: Runner, steps: Trace) -> Trace:
    # A batch meets only some of the steps, so there choices are held to those of one row at a time.
    names = [spec.name for spec in manifest.signature.having(Role.ACTION) if spec.dtype != "float32"]
    own = play_back(runner, manifest, steps, one_by_one(steps)) if names else {}
    return replace(steps, outputs=steps.outputs | {name: own[name] for name in names})


def _lost(loss: Loss, returns: dict[str, float]) -> Mismatch:
    original, own = (f"{returns[player]:.5g}" for player in ("float32", "export"))
    return Mismatch(None, "the mean return", original, own, f"its lower precision, which {loss}.")
