"""Keeping the log lines of native libraries off the user's terminal."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_lock = threading.RLock()  # two threads that swapped a descriptor in turn would never put it back


@contextmanager
def native_silence() -> Iterator[None]:
    """Drop what the process writes to standard error inside, which C++ does behind Python's back."""
    with _lock, dropped(2):
        yield


@contextmanager
def dropped(*descriptors: int) -> Iterator[None]:
    """Send what is written to these file descriptors nowhere."""
    with ExitStack() as undo:
        for descriptor in descriptors:
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:  # a daemon may lack the stream
                saved = os.dup(descriptor)
                undo.callback(os.close, saved)
                undo.callback(os.dup2, saved, descriptor)
                os.dup2(nowhere.fileno(), descriptor)
        yield
