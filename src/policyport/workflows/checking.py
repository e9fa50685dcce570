"""What the workflows share in checking: the options, the environment, and failing with a report."""

import logging
import math
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path

from policyport.bundle.reading import Bundle, read_weights
from policyport.contract.errors import InputError, VerificationError, as_input_error
from policyport.contract.manifest import REPORT_FILE, Manifest
from policyport.contract.reference import DEFAULT_TOLERANCE
from policyport.contract.signature import Role
from policyport.contract.trace import Trace
from policyport.contract.training import ACT, CHECKS_FILE, STEP, TRAIN_FOLDER, training_of
from policyport.environments import Environment
from policyport.files.arrays import Recording
from policyport.runtime.hardware import ONE_CORE, Hardware
from policyport.runtime.policy import infinity_limits, require_policy
from policyport.runtime.runners import Runner, open_policy, open_program
from policyport.verification.closed_loop import ClosedLoop
from policyport.verification.html import render
from policyport.verification.judge import Judge
from policyport.verification.models import ModelVerifier
from policyport.verification.report import Report
from policyport.verification.training import TrainingChecks, check_act, check_act_outputs, check_step
from policyport.verification.verifier import Verifier

DEFAULT_EPISODES = 3
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckOptions:
    env: Environment | None = None
    tolerance: float = DEFAULT_TOLERANCE
    episodes: int = DEFAULT_EPISODES
    target_return: float | None = None
    recording: Recording | None = None
    expect_fall: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.tolerance, Real) and 0 < self.tolerance < math.inf):
            raise InputError(f"--tolerance must be a number above zero, not {self.tolerance!r}.")
        if self.episodes < 1:
            raise InputError(f"--episodes must be at least 1, not {self.episodes}.")

    def closed_loop(self, manifest: Manifest) -> ClosedLoop | None:
        if self.env is None:
            return None
        check_playable(manifest, self.env, self.target_return)
        return ClosedLoop(self.env, manifest, self.episodes, self.target_return)

    def verifier(self, manifest: Manifest, runners: dict[str, Runner]) -> Verifier:
        loop = self.closed_loop(manifest)
        kind = ModelVerifier if manifest.kind == "model" else Verifier
        return kind(manifest, runners, new_report(manifest, self.tolerance), loop, self.recorded(manifest))

    def recorded(self, manifest: Manifest) -> Trace | None:
        return (
            self.recording.steps(manifest.signature, manifest.observation_space) if self.recording else None
        )


def new_report(manifest: Manifest, tolerance: float) -> Report:
    """Start a report with what the manifest has to tell."""
    return Report(tolerance, findings=list(manifest.findings), facts=list(manifest.facts))


def open_target(target: str, folder: Path, manifest: Manifest, hardware: Hardware = ONE_CORE) -> Runner:
    _log.info(f"Loading {target}")
    return open_policy(target, folder, manifest, hardware)


def stored_report(bundle: Bundle) -> Report:
    with as_input_error(f"{REPORT_FILE} in {bundle.folder} is not a report", "Export the policy again."):
        return replace(Report.from_json(bundle.report()), infinity=infinity_limits(bundle))


def check_playable(manifest: Manifest, env: Environment, target_return: float | None) -> None:
    require_policy(manifest)
    env.spec.check_observations(manifest.observation_space)
    env.spec.check_actions(manifest.action_space, manifest.ignores_action_start)
    if manifest.signature.having(Role.TARGET_RETURN) and target_return is None:
        raise InputError("This policy aims for a return. To play episodes with it, pass --target-return.")


def require_passed(report: Report, manifest: Manifest, advice: str = "") -> None:
    if not report.passed:
        raise failure(f"{report.failure()}\n{advice}".strip(), report, manifest)


def failure(reason: str, report: Report, manifest: Manifest) -> VerificationError:
    """There is no bundle for the page that says why, so it is temporary."""
    message = f"Verification failed: {reason}"
    with (
        suppress(OSError),
        tempfile.NamedTemporaryFile(
            "w", prefix="policyport-report-", suffix=".html", encoding="utf-8", delete=False
        ) as page,
    ):
        page.write(render(report, manifest))
        message += f"\nThe full report is in {page.name}"
    return VerificationError(message, report)


def check_training(verifier: Verifier, targets: Iterable[str], folder: Path, trace: Trace) -> None:
    """Replay the stored training steps of the bundle in `folder`, if it has any, in each of `targets`."""
    manifest, report = verifier.manifest, verifier.report
    if manifest.training is None:
        return
    training, judge = training_of(manifest), Judge(manifest, report.tolerance)
    weights, checks = read_weights(folder, training), TrainingChecks.load(folder / CHECKS_FILE, training)
    for target in targets:
        _log.info("Checking the training step in %s", target)
        act, step = (open_program(target, folder / TRAIN_FOLDER, name) for name in (ACT, STEP))
        report.checks += [
            check_act(judge, target, act, training, weights, trace),
            check_act_outputs(target, act, training, checks, report.tolerance),
            check_step(target, step, training, checks, report.tolerance),
        ]
