"""Writing a bundle, so that it appears whole or not at all."""

import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from policyport.bundle.commit import PENDING, finish_pending, flush, inside, listed_files, locked
from policyport.bundle.reading import open_bundle
from policyport.contract.errors import InputError
from policyport.contract.manifest import MANIFEST_FILE, Manifest
from policyport.files.reading import PathLike, as_path, sha256

_STAGING = ".policyport-staging-"


@dataclass(frozen=True)
class Staging:
    """A hidden folder in which to write and verify the new files."""

    folder: Path
    destination: Path

    def keep_edited_files(self) -> list[str]:
        """Copy aside the earlier bundle's files that the user has changed. Returns a warning for each."""
        if not (self.destination / MANIFEST_FILE).exists():
            return []
        warnings = []
        with open_bundle(self.destination) as earlier:
            for name in earlier.edited():
                path = inside(self.destination, name)
                places = (Path(f"{path}.edited{number or ''}") for number in itertools.count())
                kept = next(place for place in places if not os.path.lexists(place))
                shutil.copy2(path, kept)
                warnings.append(f"{name} had been edited since its export. Your version is kept as {kept}.")
        return warnings

    def commit(self, manifest: Manifest) -> Manifest:
        """Publish everything in the folder. Returns the manifest with its files listed."""
        paths = sorted(self.folder.rglob("*"))
        files = {path.relative_to(self.folder).as_posix(): sha256(path) for path in paths if path.is_file()}
        manifest = replace(manifest, files=files)
        (self.folder / MANIFEST_FILE).write_text(manifest.dumps(), encoding="utf-8", newline="\n")
        for path in (*paths, self.folder / MANIFEST_FILE, self.folder):
            flush(path)
        with locked(self.destination):
            finish_pending(self.destination)
            _check_ours(self.destination, files)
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
    created = [folder for folder in (destination, *destination.parents) if not folder.exists()]
    folder = destination / f"{_STAGING}{uuid.uuid4().hex}"
    try:
        with ExitStack() as held:
            destination.mkdir(parents=True, exist_ok=True)
            with locked(destination):
                finish_pending(destination)
                _check_ours(destination, ())
                _sweep(destination)
                folder.mkdir()
                held.enter_context(locked(folder))
            yield Staging(folder, destination)
    except OSError as error:
        if isinstance(error.filename, (str, Path)) and not _is_on_the_way(Path(error.filename), destination):
            raise InputError(f"{error.filename} cannot be used: {error.strerror}. Check the path.") from error
        raise InputError(
            f"Cannot write the bundle to {out}: {error.strerror or error}. "
            "Check the free space and permissions there. An earlier bundle is unchanged."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # stops at the first folder that holds something
            for empty in created:
                empty.rmdir()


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


def _sweep(destination: Path) -> None:
    """Remove what killed exports left. One that is still running holds the lock on its folder."""
    for stale in destination.glob(f"{_STAGING}*"):
        with suppress(OSError), locked(stale, wait=False):
            shutil.rmtree(stale)


def _is_on_the_way(path: Path, destination: Path) -> bool:
    return path.absolute().is_relative_to(destination) or destination.is_relative_to(path.absolute())
