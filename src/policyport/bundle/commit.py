"""Replacing a bundle's files all at once, also when the process dies halfway.

A writer puts the complete new bundle in a hidden folder, then renames that folder to PENDING. Until that
rename the old bundle is untouched. After it only renames and removals remain, policy.json last, and
whoever comes next can finish them.
"""

import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.manifest import MANIFEST_FILE, Manifest
from policyport.files.reading import read_json, sha256

PENDING = ".policyport-pending"
STAGING = ".policyport-staging-"


@contextmanager
def locked(folder: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold a lock that dies with the process. Without `wait`, raise BlockingIOError if it is taken."""
    if sys.platform == "win32":  # folders cannot be locked there; readers still check every hash
        yield
        return
    import fcntl

    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # some network file systems have no locks
            pass
        yield
    finally:
        os.close(descriptor)


@contextmanager
def hidden_folder(
    parent: Path, prefix: str = STAGING, rescue: Callable[[Path], None] | None = None
) -> Iterator[Path]:
    """Make a folder to write in, and remove it afterwards. First remove those that killed writers left.

    `rescue` may take something out of each before it goes. A writer that still runs holds its folder's lock.
    """

    def remove(folder: Path) -> None:
        if rescue:
            rescue(folder)
        shutil.rmtree(folder)

    for stale in parent.glob(f"{prefix}*"):
        with suppress(OSError), locked(stale, wait=False):
            remove(stale)
    with ExitStack() as held:
        while True:  # until it is locked, another writer takes it for a stale one
            folder = parent / f"{prefix}{uuid.uuid4().hex}"
            folder.mkdir()
            with suppress(FileNotFoundError):
                held.enter_context(locked(folder))
            if folder.exists():
                break
        try:
            yield folder
        finally:
            with suppress(OSError):  # the next writer tries again
                remove(folder)


@contextmanager
def created_folder(folder: Path) -> Iterator[None]:
    """Make `folder` and its parents. Afterwards remove those that were made and are still empty."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with suppress(OSError):  # stops at the first folder that holds something
            for path in created:
                path.rmdir()


@contextmanager
def settled(folder: Path) -> Iterator[None]:
    """Keep writers out of `folder`, after finishing a replacement that was cut short."""
    while True:
        with locked(folder, shared=True):
            if not (folder / PENDING).exists():
                yield
                return
        with locked(folder):
            finish_pending(folder)


def finish_pending(folder: Path) -> None:
    """Move a pending bundle into place. Safe to repeat. The caller holds the folder's lock."""
    pending = folder / PENDING
    if not pending.exists():
        return
    problem = f"An export to {folder} was interrupted and cannot be finished"
    with as_input_error(problem, "Make the folder writable and free some space, then try again."):
        if (pending / MANIFEST_FILE).exists():
            new_files = listed_files(pending)
            for name in new_files:
                if (pending / name).exists():
                    inside(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    (pending / name).replace(folder / name)
            for name in set(listed_files(folder)) - set(new_files):
                _remove(folder, name)
            (pending / MANIFEST_FILE).replace(folder / MANIFEST_FILE)
            flush(folder)
        shutil.rmtree(pending)


def listed_files(folder: Path) -> list[str]:
    """Return the files that the manifest in `folder` lists, if there is one."""
    file = folder / MANIFEST_FILE
    return list(Manifest.from_json(read_json(file), str(file)).files) if file.exists() else []


def inside(folder: Path, name: str) -> Path:
    """Return the path of a listed file, unless a link on the way leads out of the bundle."""
    path = folder / name
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{path.parent} is a link that leads out of {folder}. Remove the link.")
    return path


def _remove(folder: Path, name: str) -> None:
    with suppress(InputError):
        inside(folder, name).unlink(missing_ok=True)
    with suppress(OSError):  # stops at the first folder that still holds something
        for parent in list(Path(name).parents)[:-1]:
            (folder / parent).rmdir()


def file_hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256(path) for path in files}


def flush_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        flush(path)


def flush(path: Path) -> None:
    """Wait until a file or folder is on the disk."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
