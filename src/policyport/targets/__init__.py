"""Graph in, files out. The targets are listed in `policyport.contract.targets`."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from policyport.contract.targets import TARGETS

if TYPE_CHECKING:
    from policyport.contract.manifest import TargetInfo
    from policyport.graph.program import Program
    from policyport.targets.base import PolicyGraph, TargetOptions


def write(target: str, policy: PolicyGraph, folder: Path, options: TargetOptions) -> TargetInfo:
    """Write a policy at its place in the bundle `folder`."""
    return importlib.import_module(TARGETS[target].writer).write(policy, folder, options)


def size(target: str, folder: Path) -> int:
    """Return the bytes that a device stores, for a target that takes --precision."""
    return importlib.import_module(TARGETS[target].writer).size(folder)


def write_program(target: str, program: Program, folder: Path, name: str, **settings: object) -> None:
    """Write any static program, for `runtime.runners.open_program` to run."""
    importlib.import_module(TARGETS[target].writer).write_program(program, folder, name, **settings)
