"""Optional dependencies, imported on first use."""

import importlib
import os
from types import ModuleType

from policyport.contract.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it once, when first imported
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f'Install it, in your clone of policyport, with: pip install ".[{extra}]"'
        ) from error
