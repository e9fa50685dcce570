"""Playing episodes with an exported policy."""

import logging
import statistics
from dataclasses import dataclass
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.environments import Episode, play
from policyport.files.reading import PathLike
from policyport.frontends.patches import quiet
from policyport.runtime.policy import load
from policyport.workflows.checking import check_playable, opened

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollouts:
    episodes: list[Episode]

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)


def run(
    bundle: PathLike,
    env: Any,
    *,
    episodes: int = 10,
    target: str = "onnx",
    seed: int = 0,
    max_steps: int = 100_000,
    target_return: float | None = None,
) -> Rollouts:
    """Play episodes with an exported policy, on the seeds from `seed` upwards.

    Args:
        bundle: The folder that `export` wrote.
        env: A Gymnasium id, a factory or an environment.
        target: Which of the bundle's files acts.
        max_steps: Where an episode is cut off.
        target_return: What a return-conditioned policy aims for.

    Returns:
        Each episode's seed, return and length.

    Raises:
        InputError: The bundle cannot be loaded, or the environment does not fit it.
    """
    if env is None or min(episodes, max_steps) < 1 or seed < 0:
        raise InputError("Running needs an env, at least 1 episode and step, and a seed of at least 0.")
    with quiet():
        policy = load(bundle, target, seed=seed)
        manifest, played = Manifest.from_json(policy.manifest), []
        with opened(env) as environment:
            check_playable(manifest, environment, target_return)
            for number in range(episodes):
                _log.info("Playing episode %d of %d", number + 1, episodes)
                policy.reset(target_return=target_return)
                played.append(play(environment, manifest.signature, policy.act, seed + number, max_steps))
    return Rollouts(played)
