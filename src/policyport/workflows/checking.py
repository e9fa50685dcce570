"""What export and verify share: setting up the checks, and failing with a report."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from policyport.environments import Environment, open_environment
from policyport.runtime.policy import require_policy
from policyport.runtime.runners import open_policy
from policyport.spec.errors import InputError, VerificationError
from policyport.spec.manifest import Manifest
from policyport.spec.signature import Role
from policyport.verify.closed_loop import ClosedLoop
from policyport.verify.compare import DEFAULT_TOLERANCE
from policyport.verify.html import render
from policyport.verify.models import ModelVerifier
from policyport.verify.report import Report
from policyport.verify.verifier import Verifier
from policyport.workflows.progress import announce

DEFAULT_EPISODES = 3


@dataclass(frozen=True)
class CheckOptions:
    env: Environment | None = None
    tolerance: float = DEFAULT_TOLERANCE
    episodes: int = DEFAULT_EPISODES
    target_return: float | None = None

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

    def verifier(self, manifest: Manifest, folder: Path, targets: Iterable[str]) -> Verifier:
        loop, runners = self.closed_loop(manifest), {}
        for target in targets:
            announce(f"Loading {target}")
            runners[target] = open_policy(target, folder, manifest)
        kind = ModelVerifier if manifest.kind == "model" else Verifier
        return kind(manifest, runners, Report(self.tolerance, notes=list(manifest.notes)), loop, announce)


def check_playable(manifest: Manifest, env: Environment, target_return: float | None) -> None:
    require_policy(manifest)
    env.check_observations(manifest.observation_space)
    env.check_actions(manifest.action_space)
    if manifest.signature.having(Role.TARGET_RETURN) and target_return is None:
        raise InputError("This policy aims for a return. To play episodes with it, pass --target-return.")


@contextmanager
def optional_environment(env: Any) -> Iterator[Environment | None]:
    if env is None:
        yield None
        return
    announce("Making the environment")
    with open_environment(env) as environment:
        yield environment


def require_passed(report: Report, manifest: Manifest) -> None:
    """Raise unless every check passed. There is no bundle for the page that says why, so it is temporary."""
    if report.passed:
        return
    message = f"Verification failed: {report.failure()}"
    with (
        suppress(OSError),
        tempfile.NamedTemporaryFile(
            "w", prefix="policyport-report-", suffix=".html", encoding="utf-8", delete=False
        ) as page,
    ):
        page.write(render(report, manifest))
        message += f"\nThe full report is in {page.name}"
    raise VerificationError(message, report)
