"""Optional dependencies, imported on first use."""

from __future__ import annotations

import importlib
import os
from types import ModuleType

from policyport.spec.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it once, when first imported
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f'Install it with: pip install "policyport[{extra}]"'
        ) from error
