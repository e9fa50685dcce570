"""Stable-Baselines3 and sb3-contrib."""

from __future__ import annotations

from typing import Any


def recognises(source: Any) -> bool:
    return False
