"""A file from torch.save. It is a source only if it holds a whole pickled policy, which needs --trust."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from policyport import sources
from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.sniff import BARE_WEIGHTS, head, is_safetensors, zip_members
from policyport.sources.tianshou.statistics import saved_beside
from policyport.spec.errors import InputError
from policyport.spec.extras import require

NAME = "a PyTorch file"
OPTIONS = ("weights", "example", "example_state", "head", "sample")


def recognises(source: Any) -> bool:
    if not isinstance(source, Path) or not source.is_file():
        return False
    is_archive = any(name.endswith("/data.pkl") for name in zip_members(source))
    return is_archive or head(source).startswith(b"\x80") or is_safetensors(source)


def describe(path: Path) -> dict[str, str]:
    loaded = _load(path, trust=False)
    from policyport.sources.pytorch.weights import state_dicts

    shapes = {
        name: str(tuple(weight.shape)) for found in state_dicts(loaded) for name, weight in found.items()
    }
    return {"holds": "weights only: pass it as --weights, with the policy as file.py:name", **shapes}


def capture(path: Path, options: SourceOptions) -> Captured:
    loaded = _load(path, options.trust)
    if isinstance(loaded, (dict, list, tuple)):
        raise InputError(f"{path} {BARE_WEIGHTS} {path}")
    if options.normalizer is None:
        options = replace(options, normalizer=saved_beside(path))
    return sources.capture(loaded, options)


def _load(path: Path, trust: bool) -> Any:
    require("torch", "torch")
    from policyport.sources.pytorch.weights import load_file

    return load_file(path, trust)
