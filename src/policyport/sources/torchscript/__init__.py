"""TorchScript: a file from torch.jit.save, or a live scripted or traced module."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.sniff import comes_from, zip_members
from policyport.spec.extras import require

NAME = "a TorchScript module"
OPTIONS = ("example", "example_state", "head", "sample")


def recognises(source: Any) -> bool:
    if isinstance(source, Path):
        return any(name.partition("/")[2] == "constants.pkl" for name in zip_members(source))
    return comes_from(source, "torch") and hasattr(type(source), "save_to_buffer")


def describe(path: Path) -> dict[str, str]:
    from policyport.sources.torchscript.archive import facts

    return facts(path)


def capture(source: Any, options: SourceOptions) -> Captured:
    require("torch", "torch")
    from policyport.sources.torchscript.network import capture_script

    return capture_script(source, options)
