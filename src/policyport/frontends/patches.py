"""Changing what the whole process shares, for a while: under one lock, and undone on every way out."""

import logging
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from policyport.contract.errors import InputError

_LOCK = threading.RLock()


@dataclass(frozen=True)
class Patch:
    """An attribute of a module or class, and what stands in for it."""

    owner: Any
    name: str
    replacement: Any


@contextmanager
def patched(*patches: Patch) -> Iterator[None]:
    """Apply `patches` inside the block. Other threads that patch anything wait until it ends."""
    with _LOCK, ExitStack() as undo:
        for patch in patches:
            is_new = not hasattr(patch.owner, patch.name)
            undo.enter_context(mock.patch.object(patch.owner, patch.name, patch.replacement, create=is_new))
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Drop the warnings and log records of other libraries."""
    is_enabled, thread = logging.Logger.isEnabledFor, threading.get_ident()

    def is_heard(logger: logging.Logger, level: int) -> bool:
        is_muted = threading.get_ident() == thread and logger.name.partition(".")[0] != "policyport"
        return not is_muted and is_enabled(logger, level)

    # A bare logging.info() would set up the root logger for good, and print our own records from then on.
    patches = (
        Patch(logging.Logger, "isEnabledFor", is_heard),
        Patch(logging, "basicConfig", lambda **_: None),
    )
    with patched(*patches), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def own_randomness(seed: int | None = None) -> Iterator[None]:
    """Put the global random generators back afterwards. With `seed`, they are seeded meanwhile."""
    torch = sys.modules.get("torch")
    with patched(), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch:
            restore.callback(torch.set_rng_state, torch.get_rng_state())
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            if torch:
                torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def importable(*folders: Path) -> Iterator[None]:
    """Let user code import from `folders`, and hide our own arguments from any parser that it runs."""
    with patched(Patch(sys, "argv", sys.argv[:1])), ExitStack() as undo:
        for folder in map(str, folders):
            sys.path.insert(0, folder)  # the list stays the same one, so what user code adds to it lasts
            undo.callback(sys.path.remove, folder)
        try:
            yield
        except SystemExit as error:
            raise InputError(
                f"Code in {folders[-1]} called sys.exit({error.code!r}). Guard it with __main__."
            ) from None
