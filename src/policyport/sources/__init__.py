"""One adapter per framework: it recognises a source, loads it safely, captures it and supplies the reference.

An adapter is a module or package with these names, and it imports its framework only in `capture`:

    NAME                        what to call it in messages
    OPTIONS                     the optional SourceOptions that it honours
    recognises(source)          for a live object or an existing Path
    describe(path)              a few facts about a checkpoint, without running it
    capture(source, options)    a Captured
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from policyport.sources import hub
from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.sniff import unrecognised
from policyport.spec.errors import InputError
from policyport.spec.limits import check_file
from policyport.spec.user_code import load_object, names_code

# The first that recognises a source takes it, so the general ones come last.
ADAPTERS = (
    "sb3",
    "tianshou",
    "torchscript",
    "decision_transformer",
    "tensorflow",
    "module",
    "onnx_file",
    "torch_file",
)


def capture(source: Any, options: SourceOptions) -> Captured:
    found = locate(source)
    adapter = adapter_for(found)
    options.refuse_others(adapter.OPTIONS, adapter.NAME)
    captured = adapter.capture(found, options)
    if isinstance(source, (str, os.PathLike)):
        named = replace(captured.manifest.source, file=Path(options.weights or source).name)
        captured = replace(captured, manifest=replace(captured.manifest, source=named))
    return captured


def locate(source: Any) -> Any:
    """A live object, or the Path of a file or folder that exists."""
    if not isinstance(source, (str, os.PathLike)):
        return source
    text = os.fspath(source)
    if names_code(text):
        return load_object(text)
    path = Path(text).expanduser()
    if not path.exists() and Path(f"{path}.zip").is_file():  # Stable-Baselines3 leaves the extension out
        path = Path(f"{path}.zip")
    if not path.exists() and hub.is_hub_id(source):
        return _checkpoint_in(hub.download(text), text)
    if path.suffix == ".py" and path.is_file():
        raise InputError(f"Name the policy in {path}, or a function that returns it: {path}:make_policy")
    if not path.is_dir():
        check_file(path)
    return path


def adapter_for(source: Any) -> ModuleType:
    for adapter in _adapters():
        if adapter.recognises(source):
            return adapter
    raise unrecognised(source)


def _adapters() -> Iterator[ModuleType]:
    return (importlib.import_module(f"{__name__}.{name}") for name in ADAPTERS)


def _checkpoint_in(folder: Path, hub_id: str) -> Path:
    """A downloaded repository itself, or else the one checkpoint in it."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in hub.CHECKPOINT_SUFFIXES)
    for adapter in _adapters():
        if adapter.recognises(folder):
            return folder
        if len(found := list(filter(adapter.recognises, files))) > 1:
            raise InputError(f"{hub_id} holds several checkpoints. Pass one: {', '.join(map(str, found))}")
        if found:
            return found[0]
    raise InputError(f"{hub_id} holds no checkpoint of a kind that policyport knows. Check the id.")
