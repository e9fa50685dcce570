"""Graph in, files out. A target is a module here, one in `runtime`, and an entry in `TARGET_PATHS`."""

from __future__ import annotations

import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from policyport.graph.program import Program
    from policyport.spec.manifest import TargetInfo
    from policyport.targets.base import PolicyGraph, TargetOptions


def write(target: str, policy: PolicyGraph, folder: Path, options: TargetOptions) -> TargetInfo:
    """Write a policy at its place in the bundle `folder`."""
    return _module(target).write(policy, folder, options)


def write_program(target: str, program: Program, folder: Path, name: str, **settings: str) -> None:
    """Write any static program, for `runtime.runners.open_program` to run."""
    _module(target).write_program(program, folder, name, **settings)


def _module(target: str) -> ModuleType:
    return importlib.import_module(f"policyport.targets.{target}")
