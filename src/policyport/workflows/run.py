"""Playing episodes with an exported policy."""

import logging
import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import Finding, Level, lines
from policyport.contract.manifest import Manifest
from policyport.contract.settings import numbers, positive
from policyport.contract.walks import DEFAULT_SECONDS, summary, walk_warnings
from policyport.environments import Episode, play
from policyport.environments.video import recording, render_without_display
from policyport.files.reading import PathLike, as_path
from policyport.frontends.patches import quiet
from policyport.runtime.policy import load
from policyport.workflows.checking import check_playable
from policyport.workflows.environments import is_scene, opened

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollouts:
    episodes: list[Episode]
    findings: Sequence[Finding] = ()

    @property
    def warnings(self) -> list[str]:
        return lines(self.findings, Level.WARNING)

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def walk(self) -> dict[str, Any]:
        """For a robot in a scene: its `falls`, and by episode `forward`, `sideways` and `tracking_error`."""
        walks = [episode.walk for episode in self.episodes if episode.walk]
        return summary(walks) if walks else {}


def run(
    bundle: PathLike,
    env: Any,
    *,
    episodes: int = 10,
    target: str = "onnx",
    seed: int = 0,
    max_steps: int = 100_000,
    target_return: float | None = None,
    command: Sequence[float] | str | None = None,
    seconds: float | None = None,
    video: PathLike | None = None,
    threads: int = 1,
    provider: str | None = None,
) -> Rollouts:
    """Play episodes with an exported policy, on the seeds from `seed` upwards.

    Args:
        bundle: The folder that `export` wrote.
        env: A Gymnasium id, a factory or an environment; or for a robot's controller a MuJoCo scene.
        target: Which of the bundle's files acts.
        max_steps: Where an episode is cut off.
        target_return: What a return-conditioned policy aims for.
        command: In a scene, the forward, sideways and turning speed: 0.5 m/s forward.
        seconds: In a scene, how long an episode lasts: 10.
        video: A file in which to record the first episode.
        threads: How many share one step.
        provider: One of onnxruntime's execution providers, such as "cuda", on which to run the ONNX file.

    Returns:
        Each episode's seed, return and length.

    Raises:
        InputError: The bundle cannot be loaded, or the environment does not fit it.
    """
    if env is None or min(episodes, max_steps) < 1 or seed < 0:
        raise InputError("Running needs an env, at least 1 episode and step, and a seed of at least 0.")
    walking = _walking(env, command, seconds)
    if video:
        render_without_display()
    with quiet():
        policy = load(bundle, target, seed=seed, threads=threads, provider=provider)
        manifest, played = Manifest.from_json(policy.manifest), []
        if manifest.controller and is_scene(env):  # the scene ends its episodes, and reports on them then
            walking["seconds"] = min(
                walking.get("seconds", DEFAULT_SECONDS), max_steps * manifest.controller.period
            )
        with opened(env, manifest, renders=bool(video), **walking) as environment:
            check_playable(manifest, environment, target_return)
            for number in range(episodes):
                _log.info("Playing episode %d of %d", number + 1, episodes)
                policy.reset(target_return=target_return)
                with (
                    recording(environment, as_path(video)) if video and not number else nullcontext() as film
                ):
                    played.append(
                        play(environment, manifest.signature, policy.act, seed + number, max_steps, film)
                    )
            walks = [episode.walk for episode in played if episode.walk]
            shared = [policy.provider_share.finding] if policy.provider_share else []
            return Rollouts(played, [*shared, *environment.findings, *walk_warnings(walks, environment.name)])


def _walking(env: Any, command: Any, seconds: Any) -> dict[str, Any]:
    given = {name: x for name, x in (("command", command), ("seconds", seconds)) if x is not None}
    if given and not is_scene(env):
        raise InputError(
            f"--{next(iter(given))} is for a MuJoCo scene, such as --env scene.xml. Leave it out."
        )
    with as_input_error(f"--command {command} cannot be read", "Write three speeds, like 0.5,0,0."):
        if command is not None:
            given["command"] = np.asarray_chkfinite(numbers(command)).reshape(3).tolist()
    with as_input_error(f"--seconds {seconds} cannot be read", "Give a time above zero."):
        if seconds is not None:
            given["seconds"] = float(np.asarray_chkfinite(positive(seconds)))
    return given
