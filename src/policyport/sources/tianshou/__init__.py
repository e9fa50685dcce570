"""Tianshou 0.5, 1 and 2: a live Policy or Algorithm, with or without a file of weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.sniff import comes_from
from policyport.spec.reflection import kinds

NAME = "a Tianshou policy"
OPTIONS = ("weights", "example", "sample")


def recognises(source: Any) -> bool:
    """Tianshou's bare networks are left to the adapter for modules."""
    is_policy = bool(kinds(source) & {"BasePolicy", "Policy", "Algorithm"})
    return not isinstance(source, Path) and comes_from(source, "tianshou") and is_policy


def capture(source: Any, options: SourceOptions) -> Captured:
    from policyport.sources.tianshou.acting import capture_agent
    from policyport.sources.tianshou.agent import load_agent

    return capture_agent(load_agent(source, options), options)
