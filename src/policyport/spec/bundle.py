"""Reading a bundle: its manifest, and files that match the manifest's hashes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from policyport.spec.commit import PENDING, settled
from policyport.spec.errors import InputError
from policyport.spec.limits import read_json
from policyport.spec.manifest import MANIFEST_FILE, Manifest

PathLike = str | os.PathLike[str]

# The file or folder that each target writes.
TARGET_PATHS = {"onnx": "policy.onnx", "tflite": "policy.tflite", "savedmodel": "saved_model", "c": "c"}


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    def files_under(self, *roots: str) -> list[str]:
        """The listed files at or below `roots`; all of them without any."""
        prefixes = tuple(f"{root}/" for root in roots) or ""
        return [name for name in self.manifest.files if f"{name}/".startswith(prefixes)]

    def damaged(self, *roots: str) -> list[str]:
        """The files at or below `roots` that are missing or differ from what was verified."""
        listed = self.manifest.files
        unlisted = [root for root in roots if not self.files_under(root)]
        return unlisted + [
            name
            for name in self.files_under(*roots)
            if not (self.folder / name).is_file() or sha256(self.folder / name) != listed[name]
        ]

    def check(self, *roots: str) -> None:
        if damaged := self.damaged(*roots):
            raise InputError(
                f"{', '.join(damaged)} in {self.folder} is missing or does not match its sha256 in "
                f"{MANIFEST_FILE}, so it is not what was verified. Copy the bundle or export it again."
            )

    def require_target(self, target: str) -> None:
        """Refuse unless the bundle holds `target`, intact."""
        if target not in TARGET_PATHS:
            raise InputError(f"Unknown target {target!r}. Choose from: {', '.join(TARGET_PATHS)}.")
        if target not in self.manifest.targets:
            raise InputError(
                f"{self.folder} holds {', '.join(self.manifest.targets)}, but not {target}. "
                f"Add it with: policyport export {self.folder} -o {self.folder} --to {target}"
            )
        self.check(TARGET_PATHS[target])


def is_bundle(source: object) -> bool:
    if not isinstance(source, (str, os.PathLike)):
        return False
    path = Path(source)
    return path.name == MANIFEST_FILE or any((path / name).exists() for name in (MANIFEST_FILE, PENDING))


@contextmanager
def open_bundle(path: PathLike) -> Iterator[Bundle]:
    """The bundle at `path`, which no export replaces until the block ends."""
    folder = Path(path)
    if folder.name == MANIFEST_FILE and folder.is_file():
        folder = folder.parent
    if not folder.is_dir():
        problem = "is a file, not a bundle" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. Pass the folder that `policyport export -o` wrote.")
    with settled(folder):
        file = folder / MANIFEST_FILE
        if not file.exists():
            raise InputError(
                f"{folder} is not a bundle: it has no {MANIFEST_FILE}. "
                "Pass the folder that `policyport export -o` wrote."
            )
        yield Bundle(folder, Manifest.from_json(read_json(file), str(file)))


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()
