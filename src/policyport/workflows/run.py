"""Playing episodes with an exported policy."""

import logging
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import Finding, Level, lines
from policyport.contract.manifest import Manifest
from policyport.contract.settings import finite, not_negative, numbers, positive
from policyport.contract.walks import DEFAULT_SECONDS, Disturbances, summary, walk_warnings
from policyport.environments import Episode, play
from policyport.environments.video import recording, render_without_display
from policyport.files.reading import PathLike, as_path
from policyport.frontends.patches import quiet
from policyport.runtime.policy import load
from policyport.workflows.checking import check_playable
from policyport.workflows.environments import is_scene, opened

_log = logging.getLogger(__name__)
_LONGEST_LATENCY = 0.5
_FOR_SCENES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "command": (
        lambda x: np.asarray_chkfinite(numbers(x)).reshape(3).tolist(),
        "Write three speeds, like 0.5,0,0.",
    ),
    "seconds": (lambda x: finite(positive(x)), "Give a time above zero."),
    **dict.fromkeys(("latency", "noise", "push"), (not_negative, "Give a number of at least zero.")),
}


@dataclass(frozen=True)
class Rollouts:
    episodes: list[Episode]
    findings: Sequence[Finding] = ()
    min_return: float | None = None

    @property
    def failures(self) -> list[str]:
        """Say why the command exits with 1, if it does."""
        failures = []
        if falls := self.walk.get("falls"):
            failures.append(f"The robot fell in {falls} of {len(self.episodes)} walks.")
        if self.min_return is not None and not self.mean_return >= self.min_return:
            failures.append(f"The mean return is {self.mean_return:.5g}, below {self.min_return:g}.")
        return failures

    @property
    def passed(self) -> bool:
        return not self.failures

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
    latency: float | None = None,
    noise: float | None = None,
    push: float | None = None,
    min_return: float | None = None,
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
        latency: In a scene, the seconds until each step's targets take effect.
        noise: In a scene, the sensors' noise, where 1 is what training usually adds.
        push: In a scene, the m/s that the base gains in a push from any side, every 2 seconds.
        min_return: The mean return below which the result has not `passed`. A fall fails it too.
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
    walking = _walking(env, command=command, seconds=seconds, latency=latency, noise=noise, push=push)
    with as_input_error(f"--min-return {min_return} cannot be read", "Give a number."):
        min_return = None if min_return is None else finite(min_return)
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
            findings = [*shared, *environment.findings, *walk_warnings(walks, environment.name)]
            return Rollouts(played, findings, min_return)


def _walking(env: Any, **options: Any) -> dict[str, Any]:
    """Read the options that are for a scene, as keywords of `opened`."""
    given = {name: x for name, x in options.items() if x is not None}
    for name, value in given.items():
        if not is_scene(env):
            raise InputError(f"--{name} is for a MuJoCo scene, such as --env scene.xml. Leave it out.")
        parse, fix = _FOR_SCENES[name]
        with as_input_error(f"--{name} {value} cannot be read", fix):
            given[name] = parse(value)
    disturbances = Disturbances(**{x: given.pop(x) for x in ("latency", "noise", "push") if x in given})
    if disturbances.latency > _LONGEST_LATENCY:
        raise InputError(f"--latency is in seconds, and at most {_LONGEST_LATENCY}. Write 20 ms as 0.02.")
    return given | {"disturbances": disturbances}
