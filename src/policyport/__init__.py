"""Export whole reinforcement-learning policies, and prove that each file acts like the original."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from policyport._version import __version__
from policyport.contract.errors import InputError, MissingFacts, PolicyportError, VerificationError

if TYPE_CHECKING:
    from policyport.learn.trainer import Trainer, load_trainer
    from policyport.runtime.policy import Policy, load
    from policyport.verification.report import Report
    from policyport.workflows.bench import bench
    from policyport.workflows.compare import compare
    from policyport.workflows.diagnose import diagnose
    from policyport.workflows.export import export
    from policyport.workflows.finetune import finetune
    from policyport.workflows.inspect import inspect
    from policyport.workflows.package import package
    from policyport.workflows.record import record
    from policyport.workflows.run import run
    from policyport.workflows.verify import verify

# Recent onnxruntime wheels report to Microsoft from a background thread, unless told before they start.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "InputError",
    "MissingFacts",
    "Policy",
    "PolicyportError",
    "Report",
    "Trainer",
    "VerificationError",
    "__version__",
    "bench",
    "compare",
    "diagnose",
    "export",
    "finetune",
    "inspect",
    "load",
    "load_trainer",
    "package",
    "record",
    "run",
    "verify",
]

# Imported on first use: loading a policy must not pay for exporting one. The others are workflows.
_HOMES = {
    "load": "runtime.policy",
    "Policy": "runtime.policy",
    "load_trainer": "learn.trainer",
    "Trainer": "learn.trainer",
    "Report": "verification.report",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, f"workflows.{name}")
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return __all__
