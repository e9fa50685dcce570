"""Any torch.nn.Module, or one of its methods."""

from __future__ import annotations

import inspect
from typing import Any

from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.sniff import comes_from

NAME = "a torch.nn.Module"
OPTIONS = ("weights", "example", "example_state", "head", "sample")


def recognises(source: Any) -> bool:
    owner = source.__self__ if inspect.ismethod(source) else source
    return comes_from(owner, "torch") and hasattr(owner, "named_modules")


def capture(source: Any, options: SourceOptions) -> Captured:
    from policyport.sources.module.network import capture_module

    return capture_module(source, options)
