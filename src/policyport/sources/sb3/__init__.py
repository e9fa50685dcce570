"""Stable-Baselines3 and sb3-contrib: a live model, or what its `save` wrote."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.sb3.checkpoint import Checkpoint, find_checkpoint
from policyport.sources.sniff import comes_from
from policyport.spec.extras import require

NAME = "a Stable-Baselines3 model"
OPTIONS = ("sample",)


def recognises(source: Any) -> bool:
    if isinstance(source, Path):
        return find_checkpoint(source) is not None
    return comes_from(source, "stable_baselines3") and hasattr(source, "predict")


def describe(path: Path) -> dict[str, str]:
    from policyport.sources.sb3.vec_normalize import normalizer_candidates

    checkpoint = Checkpoint.open(path)
    found = ", ".join(map(str, normalizer_candidates(checkpoint.path)))
    missing = (
        "none found, but it was trained under VecNormalize" if checkpoint.shows_normalizer else "none found"
    )
    return {**checkpoint.facts(), "normaliser": found or missing}


def capture(source: Any, options: SourceOptions) -> Captured:
    checkpoint = Checkpoint.open(source) if isinstance(source, Path) else None
    require("torch", "sb3")
    require("stable_baselines3", "sb3")
    from policyport.sources.sb3.acting import capture_agent
    from policyport.sources.sb3.agent import live_agent
    from policyport.sources.sb3.rebuild import rebuilt_agent

    return capture_agent(rebuilt_agent(checkpoint, options) if checkpoint else live_agent(source), options)
