"""Telling how far a long stage has come. It goes to the log, and the command line draws a bar from it."""

import logging
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")
_log = logging.getLogger(__name__)
_SECONDS_BETWEEN = 0.5


def with_progress(items: Collection[T]) -> Iterator[T]:
    """Yield `items`. If that takes long, log the share that is done, as the record's `progress`."""
    last = time.monotonic()
    for done, item in enumerate(items):
        if (now := time.monotonic()) - last > _SECONDS_BETWEEN:
            last = now
            _log.info("%d of %d", done, len(items), extra={"progress": done / len(items)})
        yield item
