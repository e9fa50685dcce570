"""What every kind of package takes and gives."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from policyport.spec.bundle import Bundle
from policyport.spec.trace import TRACE_FILE, Trace


@dataclass(frozen=True)
class PackageOptions:
    name: str
    backend: str | None = None
    java_package: str | None = None


@dataclass(frozen=True)
class Package:
    name: str
    folder: Path
    notes: list[str]  # how to use it, and what remains the caller's job


def read_trace(bundle: Bundle) -> Trace:
    bundle.check(TRACE_FILE)
    return Trace.load(bundle.folder / TRACE_FILE, bundle.manifest.signature)


def write_file(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_file(bundle: Bundle, name: str, path: Path) -> None:
    """Copy a file of the bundle that has been checked against its hash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(bundle.folder / name, path)
