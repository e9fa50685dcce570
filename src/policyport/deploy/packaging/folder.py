"""Writing a folder that appears whole or not at all, and never at the cost of a user's file.

A bundle is replaced file by file, since its readers hold a lock. A package's readers know of no lock, so here
the folder itself is renamed into place.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from policyport.bundle.commit import flush, locked
from policyport.contract.errors import InputError
from policyport.files.reading import read_json, sha256

RECORD = ".policyport-package.json"  # the sha256 of each file that we wrote


@contextmanager
def whole_folder(out: Path) -> Iterator[Path]:
    """A hidden folder to fill, which then becomes `out`. That may exist: empty, or just as we left it."""
    created: list[Path] = []
    try:
        destination = out.resolve()
        created = [folder for folder in destination.parents if not folder.exists()]
        _check_replaceable(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".policyport-", dir=destination.parent) as scratch:
            new = Path(scratch, "new")
            new.mkdir()
            yield new
            (new / RECORD).write_text(json.dumps(_hashes(new), indent=2) + "\n")
            for path in new.rglob("*"):
                flush(path)
            with locked(destination.parent):
                _check_replaceable(destination)
                _swap(new, destination, Path(scratch, "old"))
    except (OSError, shutil.Error) as error:
        raise InputError(
            f"Cannot write the package to {out}: {error.strerror or error}. "
            "Check the path, and the free space and permissions there."
        ) from error
    finally:
        with suppress(OSError):  # stops at the first folder that holds something
            for empty in created:
                empty.rmdir()


def _swap(new: Path, destination: Path, old: Path) -> None:
    if destination.exists():
        destination.rename(old)
    try:
        new.rename(destination)
    finally:
        if old.exists() and not destination.exists():
            old.rename(destination)


def _hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256(path) for path in files}


def _check_replaceable(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise InputError(f"{destination} is a file. A package is a folder: choose another output path.")
    if destination == Path.cwd():
        raise InputError(
            f"{destination} is the working folder, which cannot be replaced. Name a folder in it."
        )
    ours = _record(destination)
    for path in destination.rglob("*"):
        name = path.relative_to(destination).as_posix()
        if path.is_symlink() or not _is_ours(path, name, ours):
            problem = "was changed since policyport wrote it" if name in ours else "is not policyport's"
            raise InputError(
                f"{path} {problem}, so {destination} will not be replaced. "
                "Move it away, or choose another output folder."
            )


def _record(folder: Path) -> dict[str, str]:
    with suppress(InputError):
        if isinstance(record := read_json(folder / RECORD), dict):
            return record
    return {}


def _is_ours(path: Path, name: str, ours: dict[str, str]) -> bool:
    if path.is_dir():
        return any(file.startswith(f"{name}/") for file in ours)
    return bool(ours) if name == RECORD else name in ours and path.is_file() and sha256(path) == ours[name]
