"""Export whole reinforcement-learning policies, and prove that each file acts like the original."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from policyport._version import __version__
from policyport.spec.errors import InputError, PolicyportError, VerificationError

if TYPE_CHECKING:
    from policyport.learn.trainer import Trainer, load_trainer
    from policyport.runtime.policy import Policy, load
    from policyport.verify.report import Report
    from policyport.workflows.export import export

# Recent onnxruntime wheels report to Microsoft from a background thread, unless told before they start.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "InputError",
    "Policy",
    "PolicyportError",
    "Report",
    "Trainer",
    "VerificationError",
    "__version__",
    "export",
    "load",
    "load_trainer",
]

# Imported on first use: loading a policy must not pay for exporting one.
_HOMES = {
    "export": "workflows.export",
    "load": "runtime.policy",
    "load_trainer": "learn.trainer",
    "Trainer": "learn.trainer",
    "Policy": "runtime.policy",
    "Report": "verify.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
