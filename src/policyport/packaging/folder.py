"""Writing a folder that appears whole or not at all, and never at the cost of a user's file.

A bundle is replaced file by file, since its readers hold a lock. A package's readers know of no lock, so here
the folder itself changes places with the earlier one, in one step.
"""

import ctypes
import json
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from policyport.bundle.commit import STAGING, created_folder, file_hashes, flush, flush_tree, hidden_folder
from policyport.contract.errors import InputError
from policyport.files.reading import read_json, sha256

RECORD = ".policyport-package.json"  # the sha256 of each file that we wrote

_SET_ASIDE = "old"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # macOS calls that flag RENAME_SWAP


@contextmanager
def whole_folder(out: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, which then becomes `out`. That may exist, empty or as we left it."""
    try:
        destination = out.resolve()
        _check_replaceable(destination)
        parent = destination.parent
        with created_folder(parent), hidden_folder(parent, _prefix(destination), _put_back) as scratch:
            new = scratch / "new"
            new.mkdir()
            yield new
            (new / RECORD).write_text(json.dumps(file_hashes(new), indent=2) + "\n")
            flush_tree(new)
            _check_replaceable(destination)
            _move_in(new, destination)
            flush(parent)
    except OSError as error:
        raise InputError(
            f"Cannot write the package to {out}: {error.strerror or error}. "
            "Check the path, and the free space and permissions there."
        ) from error


def _prefix(destination: Path) -> str:
    # Windows has no lock to tell a killed writer from one that is writing a neighbouring package.
    return f"{STAGING}{zlib.crc32(bytes(destination)):08x}" if sys.platform == "win32" else STAGING


def _move_in(new: Path, destination: Path) -> None:
    if destination.exists():
        if _exchange(new, destination):
            return
        new.with_name(_SET_ASIDE).mkdir()
        destination.rename(new.with_name(_SET_ASIDE) / destination.name)
    new.rename(destination)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. Returns False where the system or the file system cannot."""
    if sys.platform == "win32":
        return False
    libc, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(one, other, _RENAME_EXCHANGE) == 0


def _put_back(scratch: Path) -> None:
    """Restore a package that was set aside for one that never moved in."""
    for old in scratch.glob(f"{_SET_ASIDE}/*"):
        if not scratch.with_name(old.name).exists():
            old.rename(scratch.with_name(old.name))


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
