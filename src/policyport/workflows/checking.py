"""What the workflows share in checking: the options, the environment, and failing with a report."""

import logging
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from policyport.bundle.reading import Bundle, read_weights
from policyport.contract.errors import InputError, VerificationError, as_input_error
from policyport.contract.manifest import REPORT_FILE, Manifest
from policyport.contract.reference import DEFAULT_TOLERANCE
from policyport.contract.signature import Role
from policyport.contract.trace import Trace
from policyport.contract.training import ACT, CHECKS_FILE, STEP, TRAIN_FOLDER, training_of
from policyport.contract.walks import DEFAULT_COMMAND, DEFAULT_SECONDS
from policyport.environments import Environment, open_environment
from policyport.extras import require
from policyport.files.arrays import read_trace
from policyport.files.reading import as_path
from policyport.runtime.policy import infinity_limits, require_policy
from policyport.runtime.runners import Runner, open_policy, open_program
from policyport.sources.user_code import load_object, names_code
from policyport.steps.wrappers import can_build_in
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
    recording: Path | None = None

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
        recording = read_recording(self.recording, manifest) if self.recording else None
        return kind(manifest, runners, new_report(manifest, self.tolerance), loop, recording)


def new_report(manifest: Manifest, tolerance: float) -> Report:
    """Start a report with what the manifest has to tell."""
    return Report(tolerance, findings=list(manifest.findings), facts=list(manifest.facts))


def read_recording(path: Path, manifest: Manifest) -> Trace:
    return read_trace(path, manifest.signature, manifest.observation_space)


def open_target(target: str, folder: Path, manifest: Manifest) -> Runner:
    _log.info(f"Loading {target}")
    return open_policy(target, folder, manifest)


def stored_report(bundle: Bundle) -> Report:
    with as_input_error(f"{REPORT_FILE} in {bundle.folder} is not a report", "Export the policy again."):
        return replace(Report.from_json(bundle.report()), infinity=infinity_limits(bundle))


def check_playable(manifest: Manifest, env: Environment, target_return: float | None) -> None:
    require_policy(manifest)
    env.check_observations(manifest.observation_space)
    env.check_actions(manifest.action_space, manifest.ignores_action_start)
    if manifest.signature.having(Role.TARGET_RETURN) and target_return is None:
        raise InputError("This policy aims for a return. To play episodes with it, pass --target-return.")


@contextmanager
def opened(
    env: Any,
    manifest: Manifest | None = None,
    *,
    command: Sequence[float] = DEFAULT_COMMAND,
    seconds: float = DEFAULT_SECONDS,
    renders: bool = False,
) -> Iterator[Any]:
    """Open what a user passed as `env`, to give an Environment. None stays None.

    It lacks the wrappers that the policy of `manifest` has built in. A MuJoCo scene is driven by that
    policy's controller, which follows `command` for `seconds`.
    """
    if env is None:
        yield None
        return
    _log.info("Making the environment")
    name = env if isinstance(env, str) else ""
    if is_scene(env):
        if manifest is None or (controller := manifest.controller) is None:
            raise InputError(
                f"{env} is a MuJoCo scene, which needs a robot's controller. Export with --controller."
            )
        require("mujoco", "mujoco")
        from policyport.robots.scene import Scene

        name, env = as_path(env).name, partial(Scene, as_path(env), controller, command, seconds)
    elif names_code(name):
        # The name goes into the bundle's report, so it must not hold this machine's folders.
        location, _, factory = name.rpartition(":")
        name, env = f"{Path(location).name}:{factory}", partial(load_object, name)
    with open_environment(env, can_build_in, name, renders) as made:
        yield made.unwrapped(manifest.wrappers) if manifest and manifest.wrappers else made


def is_scene(env: Any) -> bool:
    return isinstance(env, (str, os.PathLike)) and Path(env).suffix.lower() in (".xml", ".mjcf", ".mjb")


def require_passed(report: Report, manifest: Manifest) -> None:
    if not report.passed:
        raise failure(report.failure(), report, manifest)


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
