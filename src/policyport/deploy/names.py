"""What a deployed policy is called."""

from __future__ import annotations

import os
from pathlib import Path

from policyport.spec.bundle import PathLike
from policyport.spec.errors import InputError
from policyport.spec.manifest import MANIFEST_FILE


def bundle_folder(path: PathLike) -> Path:
    """Links stay unresolved: `current -> v7` is named current, and may point elsewhere tomorrow."""
    folder = Path(os.path.abspath(path))  # noqa: PTH100
    return folder.parent if folder.name == MANIFEST_FILE and folder.is_file() else folder


def check_model_name(name: str, fix: str) -> str:
    """A model's name is one part of a URL, and one folder."""
    if name in ("", ".", "..") or not name.isprintable() or "/" in name or os.sep in name:
        raise InputError(f"{name!r} cannot name a model, which takes printable text without a slash. {fix}")
    return name
