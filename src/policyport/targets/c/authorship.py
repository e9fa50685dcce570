"""A record of the C files that policyport wrote for this user, by their digests.

It is kept outside every bundle, so a bundle cannot vouch for its own code; and outside the cache, which is
safe to delete.
"""

from contextlib import suppress
from pathlib import Path

import platformdirs

from policyport.files.reading import sha256


def record(file: Path) -> None:
    with suppress(OSError):  # an export must also work where the home folder cannot be written
        entry = _entry(file)
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.touch()


def is_recorded(file: Path) -> bool:
    with suppress(OSError):
        return _entry(file).is_file()
    return False


def _entry(file: Path) -> Path:
    return platformdirs.user_state_path("policyport") / "written" / sha256(file)
