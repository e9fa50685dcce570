"""Writing a bundle, so that it appears whole or not at all."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from policyport.bundle.commit import (
    PENDING,
    created_folder,
    file_hashes,
    finish_pending,
    flush,
    flush_tree,
    hidden_folder,
    inside,
    listed_files,
    locked,
)
from policyport.bundle.reading import Bundle, open_bundle
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, warning
from policyport.contract.manifest import MANIFEST_FILE, Manifest
from policyport.contract.targets import ONNX
from policyport.contract.training import WEIGHTS_FILE
from policyport.files.reading import PathLike, as_path, sha256

_KEPT_BUNDLE = "tuned.kept"


@dataclass(frozen=True)
class Staging:
    """A hidden folder in which to write and verify the new files."""

    folder: Path
    destination: Path

    def keep_earlier_work(self) -> list[Finding]:
        """Copy aside what the commit would destroy: files that the user changed, and tuned weights."""
        if not (self.destination / MANIFEST_FILE).exists():
            return []
        with open_bundle(self.destination) as earlier:
            findings = [self._keep_tuned(earlier)] if self._loses_tuned_weights(earlier) else []
            for name in earlier.edited():
                path = inside(self.destination, name)
                kept = shutil.copy2(path, _free_place(f"{path}.edited"))
                text = f"{name} had been edited since its export. Your version is kept as {kept}."
                findings.append(warning("edited-file-kept", text))
        return findings

    def _loses_tuned_weights(self, earlier: Bundle) -> bool:
        files = earlier.manifest.files
        name = WEIGHTS_FILE if WEIGHTS_FILE in files else ONNX.path
        stays = (self.folder / name).is_file() and sha256(self.folder / name) == files.get(name)
        return earlier.manifest.tuned_from is not None and not stays

    def _keep_tuned(self, earlier: Bundle) -> Finding:
        # Nothing tells whether there is another copy, and no export can make these weights again.
        names = [name for name in earlier.manifest.files if inside(earlier.folder, name).is_file()]
        kept = _free_place(str(self.destination / _KEPT_BUNDLE))
        with hidden_folder(self.destination) as copy:
            earlier.copy([*names, MANIFEST_FILE], copy)
            flush_tree(copy)
            copy.rename(kept)
        return warning(
            "tuned-bundle-kept",
            f"The bundle that was replaced held other tuned weights. It is kept whole as {kept}.",
            "Delete that folder if you no longer need them.",
        )

    def commit(self, manifest: Manifest) -> Manifest:
        """Publish everything in the folder. Returns the manifest with its files listed."""
        manifest = replace(manifest, files=file_hashes(self.folder))
        (self.folder / MANIFEST_FILE).write_text(manifest.dumps(), encoding="utf-8", newline="\n")
        flush_tree(self.folder)
        with locked(self.destination):
            finish_pending(self.destination)
            _check_ours(self.destination, manifest.files)
            self.folder.rename(self.destination / PENDING)
            flush(self.destination)
            finish_pending(self.destination)
        return manifest


@contextmanager
def staged(out: PathLike) -> Iterator[Staging]:
    """Start a bundle at `out`. Unless it is committed, `out` is afterwards as it was before."""
    destination = as_path(out).absolute()
    if destination.exists() and not destination.is_dir():
        raise InputError(f"{out} is a file. A bundle is a folder: choose another output path.")
    try:
        with created_folder(destination), ExitStack() as held:
            with locked(destination):
                finish_pending(destination)
                _check_ours(destination, ())
                folder = held.enter_context(hidden_folder(destination))
            yield Staging(folder, destination)
    except OSError as error:
        if isinstance(error.filename, (str, Path)) and not _is_on_the_way(Path(error.filename), destination):
            raise InputError(f"{error.filename} cannot be used: {error.strerror}. Check the path.") from error
        raise InputError(
            f"Cannot write the bundle to {out}: {error.strerror or error}. "
            "Check the free space and permissions there. An earlier bundle is unchanged."
        ) from error


def _check_ours(destination: Path, names: Iterable[str]) -> None:
    """Refuse to overwrite anything that the present manifest does not list."""
    try:
        ours = listed_files(destination)
    except InputError as error:
        raise InputError(
            f"{destination} holds a {MANIFEST_FILE} that this export will not overwrite. "
            f"Move it away or choose another output folder. The reason: {error}"
        ) from error
    for name in names:
        path = inside(destination, name)
        blocked = path.is_dir() or any(parent.is_file() for parent in path.parents)
        if blocked or (name not in ours and (path.exists() or path.is_symlink())):
            raise InputError(
                f"{path} is in the way, and is not part of an earlier bundle, so it will not be overwritten. "
                "Move it away or choose another output folder."
            )


def _free_place(path: str) -> Path:
    places = (Path(f"{path}{number or ''}") for number in itertools.count())
    return next(place for place in places if not os.path.lexists(place))


def _is_on_the_way(path: Path, destination: Path) -> bool:
    return path.absolute().is_relative_to(destination) or destination.is_relative_to(path.absolute())
