"""Keeping the log lines of native libraries off the user's terminal."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_STDERR = 2
_lock = threading.RLock()  # two threads that swapped the descriptor in turn would never put it back


@contextmanager
def native_silence() -> Iterator[None]:
    """Drop what the process writes to standard error inside, which C++ does behind Python's back."""
    with _lock, ExitStack() as stack:
        with suppress(OSError):  # a daemon may have no standard error
            saved = os.dup(_STDERR)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, _STDERR)
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, _STDERR)
            os.close(nowhere)
        yield
