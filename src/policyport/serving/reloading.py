"""Noticing that a bundle was replaced."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from policyport.contract.errors import InputError, first_line
from policyport.contract.manifest import MANIFEST_FILE, REPORT_FILE
from policyport.contract.names import printable
from policyport.contract.targets import TARGETS
from policyport.serving.metrics import Metrics

POLL_SECONDS = 0.5

log = logging.getLogger("policyport.serve")


class Reloader:
    """Calls `adopt(name, folder)` for each bundle now, and again whenever its files have changed.

    It polls, since change notifications miss network file systems and links that are pointed elsewhere.
    """

    def __init__(
        self, folders: Mapping[str, Path], target: str, adopt: Callable[[str, Path], None], metrics: Metrics
    ) -> None:
        self._folders, self._target, self._adopt, self._metrics = folders, target, adopt, metrics
        self._seen = {name: self._stamps(folder) for name, folder in folders.items()}
        for name, folder in folders.items():
            adopt(name, folder)

    def poll(self) -> None:
        for name, folder in self._folders.items():
            stamps = self._stamps(folder)  # taken first, so that a change during the load is seen next time
            if stamps != self._seen[name]:
                self._seen[name] = stamps
                self._reload(name, folder)

    def _reload(self, name: str, folder: Path) -> None:
        try:
            self._adopt(name, folder)
        except Exception as error:  # whatever is wrong with the new one, the old one still works
            reason = str(error) if isinstance(error, InputError) else first_line(error)
            log.warning("Still serving the earlier %s: %s", name, printable(reason))
            self._metrics.count_reload(name, "refused")
        else:
            log.info("Reloaded %s.", name)
            self._metrics.count_reload(name, "loaded")

    def _stamps(self, folder: Path) -> dict[Path, tuple[int, ...]]:
        # The model's files count too: a plain copy may bring them after the manifest.
        stamps: dict[Path, tuple[int, ...]] = {}
        with suppress(OSError, KeyError):  # loading says what is missing
            root = folder / TARGETS[self._target].path
            for path in (folder / MANIFEST_FILE, root, *root.rglob("*"), folder / REPORT_FILE):
                found = path.stat()
                stamps[path] = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        return stamps
