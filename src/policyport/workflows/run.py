"""Playing episodes with an exported policy."""

from __future__ import annotations

from typing import Any

from policyport.environments import Episode, open_environment, play
from policyport.runtime.policy import load
from policyport.spec.bundle import PathLike
from policyport.spec.manifest import Manifest
from policyport.workflows.checking import check_playable
from policyport.workflows.isolation import quiet
from policyport.workflows.progress import announce


def run(
    path: PathLike,
    env: Any,
    *,
    episodes: int,
    target: str,
    seed: int,
    max_steps: int,
    target_return: float | None,
) -> list[Episode]:
    """Episodes on the seeds from `seed` upwards."""
    with quiet():
        policy = load(path, target, seed=seed)
        manifest, played = Manifest.from_json(policy.manifest), []
        with open_environment(env) as environment:
            check_playable(manifest, environment, target_return)
            for number in range(episodes):
                announce(f"Playing episode {number + 1} of {episodes}")
                policy.reset(target_return=target_return)
                played.append(play(environment, manifest.signature, policy.act, seed + number, max_steps))
    return played
