"""What every kind of package takes and gives."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from policyport.bundle.reading import Bundle
from policyport.contract.settings import Settings


@dataclass(frozen=True)
class PackageOptions:
    name: str
    backend: str | None = None
    java_package: str | None = None
    settings: Settings = field(default_factory=dict)  # what `--set` gives


@dataclass(frozen=True)
class Package:
    name: str
    folder: Path
    notes: list[str]  # how to use it, and what remains the caller's job


def write_file(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_file(bundle: Bundle, name: str, path: Path) -> None:
    """Copy a file of the bundle that has been checked against its hash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(bundle.folder / name, path)
