"""What a deployed policy is called, and its tensors by name, as servers and apps deal in them."""

import os
from pathlib import Path

from policyport.contract.errors import InputError
from policyport.contract.manifest import MANIFEST_FILE, Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import Leaf, leaves
from policyport.files.reading import PathLike, as_path


def bundle_folder(path: PathLike) -> Path:
    """Links stay unresolved: `current -> v7` is named current, and may point elsewhere tomorrow."""
    folder = Path(os.path.abspath(as_path(path)))  # noqa: PTH100
    return folder.parent if folder.name == MANIFEST_FILE and folder.is_file() else folder


def check_model_name(name: str, fix: str) -> str:
    """A model's name is one part of a URL, and one folder."""
    if name in ("", ".", "..") or not name.isprintable() or "/" in name or os.sep in name:
        raise InputError(f"{name!r} cannot name a model, which takes printable text without a slash. {fix}")
    return name


def spaces_by_name(manifest: Manifest) -> dict[str, Leaf]:
    """The space of each observation and action tensor."""
    spaces = {
        Role.OBSERVATION: leaves(manifest.observation_space),
        Role.ACTION: leaves(manifest.action_space),
    }
    return {spec.name: spaces[spec.role][spec.path] for spec in manifest.signature.having(*spaces)}
