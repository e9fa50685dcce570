"""Telling what a source is from its content, without loading it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from policyport.spec.errors import InputError
from policyport.spec.limits import open_archive

BARE_WEIGHTS = (
    "holds only weights (a state dict), which do not say what network or policy they belong to. "
    "Build the policy in a function and pass both: policyport export file.py:make_policy --weights"
)


def head(path: Path, size: int = 16) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def is_safetensors(path: Path) -> bool:
    """The length of a header, in eight bytes, and then its JSON."""
    return head(path)[4:10] == b'\0\0\0\0{"'


def zip_members(source: Any) -> list[str]:
    """The names in a zip file; none for anything else. A damaged zip is refused."""
    if not isinstance(source, Path) or not source.is_file() or not head(source).startswith(b"PK"):
        return []
    with open_archive(source) as archive:
        return archive.namelist()


def comes_from(thing: object, *packages: str) -> bool:
    """Whether the class of `thing`, or one of its bases, is defined in one of `packages`."""
    return any(str(base.__module__).partition(".")[0] in packages for base in type(thing).__mro__)


def unrecognised(source: Any) -> InputError:
    if isinstance(source, Mapping):
        return InputError(f"The source {BARE_WEIGHTS} FILE")
    what = (
        f"{source} is not a checkpoint"
        if isinstance(source, Path)
        else f"A {type(source).__name__} is no policy"
    )
    return InputError(
        f"{what} of a kind that policyport knows, or it is truncated. Pass a Stable-Baselines3 model, "
        "a Tianshou policy, a torch.nn.Module, a TF-Agents policy folder, a SavedModel or Keras model, "
        "a Decision Transformer, a TorchScript or ONNX file, or a bundle."
    )
