"""Any torch.nn.Module."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.sniff import comes_from

NAME = "a torch.nn.Module"
OPTIONS = ("weights", "example", "example_state", "head", "sample")


def recognises(source: Any) -> bool:
    return not isinstance(source, Path) and comes_from(source, "torch") and hasattr(source, "named_modules")


def capture(source: Any, options: SourceOptions) -> Captured:
    from policyport.sources.module.network import capture_module

    return capture_module(source, options)
