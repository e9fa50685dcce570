"""Reading a bundle: its manifest, files that match the manifest's hashes, and the weights that learn."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from policyport.bundle.commit import PENDING, settled
from policyport.contract.errors import InputError
from policyport.contract.manifest import MANIFEST_FILE, METADATA_KEY, REPORT_FILE, Manifest
from policyport.contract.precision import steps_file
from policyport.contract.targets import ONNX, TARGETS, target_named
from policyport.contract.trace import TRACE_FILE, Trace
from policyport.contract.training import ACT, STEP, TRAIN_FOLDER, WEIGHTS_FILE, Training
from policyport.files.arrays import read_trace
from policyport.files.reading import PathLike, as_path, onnx_metadata, parse_json, read_json, sha256
from policyport.shell import command_line

CONVERTED_LINE_ENDS = (
    "its line ends were converted between LF and CRLF, as Git does on Windows. Put the line `* -text` in a "
    ".gitattributes in the bundle's folder. Then delete the changed files and check them out again, or "
    "export again."
)


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    def files_under(self, *roots: str) -> list[str]:
        """List the manifest's files at or below `roots`, or all of them if there are no roots."""
        prefixes = tuple(f"{root}/" for root in roots) or ""
        return [name for name in self.manifest.files if f"{name}/".startswith(prefixes)]

    def damaged(self, *roots: str) -> list[str]:
        """List the files at or below `roots` that are missing or differ from what was verified."""
        listed = self.manifest.files
        unlisted = [root for root in roots if not self.files_under(root)]
        return unlisted + [
            name
            for name in self.files_under(*roots)
            if not (self.folder / name).is_file() or sha256(self.folder / name) != listed[name]
        ]

    def has_converted_line_ends(self, name: str) -> bool:
        """Say whether the damaged file `name` would match its hash with other line ends."""
        if name not in self.manifest.files or not (self.folder / name).is_file():
            return False
        with_lf, with_crlf = hashlib.sha256(), hashlib.sha256()
        with (self.folder / name).open(encoding="latin-1") as file:  # reads every line end as LF
            while chunk := file.read(2**20).encode("latin-1"):
                with_lf.update(chunk)
                with_crlf.update(chunk.replace(b"\n", b"\r\n"))
        return self.manifest.files[name] in (with_lf.hexdigest(), with_crlf.hexdigest())

    def edited(self) -> list[str]:
        """List the files that are there, but not as they were written. That may be the manifest itself."""
        present = [name for name in self.damaged() if (self.folder / name).is_file()]
        changed = [name for name in present if not self.has_converted_line_ends(name)]
        return changed if self._is_manifest_as_written() else [*changed, MANIFEST_FILE]

    def _is_manifest_as_written(self) -> bool:
        """Compare what the manifests say, not their text: a later release spells out more."""
        stored, understood = read_json(self.folder / MANIFEST_FILE), json.loads(self.manifest.dumps())
        if any(understood.get(key) != value for key, value in stored.items()):
            return False
        if "onnx" not in self.manifest.targets or self.damaged(ONNX.path):
            return True
        embedded, info = self._embedded_manifest(), self.manifest.targets["onnx"]
        return embedded is not None and embedded.dumps() == self.manifest.embedded("onnx", info)

    def check(self, *roots: str) -> None:
        damaged = self.damaged(*roots)
        if converted := list(filter(self.has_converted_line_ends, damaged)):
            raise InputError(
                f"{', '.join(converted)} in {self.folder} does not match its sha256: {CONVERTED_LINE_ENDS}"
            )
        if damaged:
            raise InputError(
                f"{', '.join(damaged)} in {self.folder} is missing or does not match its sha256 in "
                f"{MANIFEST_FILE}, so it is not what was verified. Copy the bundle or export it again."
            )

    def require_target(self, name: str) -> None:
        """Raise InputError unless the bundle holds the target `name`, intact."""
        target = target_named(name)
        if name not in self.manifest.targets:
            raise InputError(
                f"{self.folder} holds {', '.join(self.manifest.targets)}, but not {name}. "
                f"Add it with: {command_to_add(name, self.folder)}"
            )
        self.check(target.path)
        embedded = self._embedded_manifest()  # every target has the signature of policy.onnx
        if embedded and embedded.signature != self.manifest.signature:
            raise InputError(
                f"The signature in {self.folder / MANIFEST_FILE} was edited, and is not that of the files. "
                "Undo the edit. To rename a tensor, export again with --rename."
            )

    def _embedded_manifest(self) -> Manifest | None:
        """Read the manifest as it was exported, unless policy.onnx is missing or damaged."""
        with suppress(InputError):
            text = onnx_metadata(self.folder / ONNX.path).get(METADATA_KEY, "")
            return Manifest.from_json(parse_json(text, ONNX.path))
        return None

    def files_of(self, name: str) -> list[str]:
        """List the files of the target `name`, with its programs in train/ and the steps of its rule."""
        target = TARGETS[name]
        programs = (f"{TRAIN_FOLDER}/{x}{suffix}" for x in (ACT, STEP) for suffix in target.program_suffixes)
        return self.files_under(target.path, *programs, steps_file(name))

    def copy(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, folder / name)

    def report(self) -> dict[str, Any]:
        """Read the bundle's report.json, once it has matched its hash."""
        self.check(REPORT_FILE)
        return read_json(self.folder / REPORT_FILE)

    def trace(self, file: str = TRACE_FILE) -> Trace:
        """Read a trace of the bundle, once it has matched its hash."""
        self.check(file)
        return read_trace(self.folder / file, self.manifest.signature)


def command_to_add(targets: str, folder: PathLike) -> str:
    """Return the command that adds `targets` to the bundle in `folder`."""
    return command_line("policyport", "export", folder, "-o", folder, "--to", targets)


def is_bundle(source: object) -> bool:
    if not isinstance(source, (str, os.PathLike)):
        return False
    path = as_path(source)
    return path.name == MANIFEST_FILE or any((path / name).exists() for name in (MANIFEST_FILE, PENDING))


@contextmanager
def open_bundle(path: PathLike) -> Iterator[Bundle]:
    """Open the bundle at `path`, which no export replaces until the block ends."""
    folder, fix = as_path(path), "Pass the folder that `policyport export -o` wrote."
    if folder.name == MANIFEST_FILE and folder.is_file():
        folder = folder.parent
    if not folder.is_dir():
        problem = "is a file, not a bundle" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. {fix}")
    with settled(folder):
        file = folder / MANIFEST_FILE
        if not file.exists():
            raise InputError(f"{folder} is not a bundle: it has no {MANIFEST_FILE}. {fix}")
        yield Bundle(folder, Manifest.from_json(read_json(file), str(file)))


def read_weights(folder: Path, training: Training) -> np.ndarray:
    data = (folder / WEIGHTS_FILE).read_bytes()
    if len(data) != 4 * training.size:
        raise InputError(f"{folder / WEIGHTS_FILE} does not hold {training.size} floats. Export it again.")
    return np.frombuffer(data, "<f4").astype(np.float32)


def write_weights(folder: Path, weights: np.ndarray) -> None:
    (folder / WEIGHTS_FILE).write_bytes(weights.astype("<f4").tobytes())


def bundle_folder(path: PathLike) -> Path:
    """Return a bundle's absolute folder. Links stay unresolved, as `current -> v7` may change."""
    folder = Path(os.path.abspath(as_path(path)))  # noqa: PTH100
    return folder.parent if folder.name == MANIFEST_FILE and folder.is_file() else folder


def check_model_name(name: str, fix: str) -> str:
    # A model's name is one part of a URL, and one folder.
    if name in ("", ".", "..") or not name.isprintable() or "/" in name or os.sep in name:
        raise InputError(f"{name!r} cannot name a model, which takes printable text without a slash. {fix}")
    return name
